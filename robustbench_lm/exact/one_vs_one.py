"""Decide rows for linear models that vote on each pair of classes.

The closest point past one boundary mostly changes the vote. Where it does not, a mixed-integer program finds the
closest point past enough of them.
"""

import time
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from robustbench_lm.exact.columns import Columns
from robustbench_lm.exact.forms import OneVsOne
from robustbench_lm.exact.linear import Closest, LinearSolver
from robustbench_lm.exact.programs import Rows, minimise
from robustbench_lm.exact.question import Answer, Question

#: The relative width of a bracket that counts as closed, given the tolerances of HiGHS.
_PRECISION = 2e-5
#: In L2 a program is solved again, with tangents at its solution, at most so often.
_MOST_ROUNDS = 8


class OneVsOneSolver(LinearSolver):
    form: OneVsOne

    def __init__(self, form: OneVsOne, columns: Columns) -> None:
        super().__init__(form, columns)
        first, second = np.triu_indices(form.classes, 1)
        #: For each class [classes, K], 1 where a positive score votes for it, and -1 where a negative one does.
        self.sides = np.eye(form.classes)[:, first] - np.eye(form.classes)[:, second]

    def clear_cases(self) -> tuple[np.ndarray, np.ndarray]:
        scores, sums = self.checked_scores, self.checked_scores @ self.sides.T
        votes = (scores[:, None] * self.sides > 0).sum(2) + self.form.by_scores * sums / (3 * (1 + abs(sums)))
        clear = (abs(scores) > self.checked_rounding).all(1)
        return self.checked[clear], votes.argmax(1)[clear]

    def _order(self, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The pairs [R, K], those of the label first, and the nearest first."""
        return np.asarray(np.lexsort((abs(self.scores[rows]), self.sides[y] == 0)))

    def boundaries(self, rows: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
        for pair in self._order(rows, y).T:
            yield np.where(self.scores[rows] > 0, 1.0, -1.0) * (
                np.arange(self.scores.shape[1]) == pair[:, None]
            )

    def solve(self, question: Question) -> Answer:
        rows, closest = question.rows, Closest(self, question)
        bounds = np.stack([closest.cross(signs) for signs in self.boundaries(rows, question.y[rows])], 1)
        bounds = np.take_along_axis(bounds, self._order(rows, question.y[rows]).argsort(1), 1)
        lower = np.zeros(len(rows))
        for at, label in enumerate(question.y[rows]):
            contests = [
                _Contest(closest, at, label, other, bounds[at])
                for other in range(self.form.classes)
                if other != label
            ]
            deadline = time.monotonic() + question.seconds
            lower[at] = min(
                contest.narrow(deadline) for contest in sorted(contests, key=lambda contest: contest.lower)
            )
            question.advance(1)
        return Answer(lower, closest.points, closest.rounding)


class _Contest:
    """The label against another class, in one row. That wins if the `weights` of the boundaries passed are enough."""

    def __init__(self, closest: Closest, at: int, label: int, other: int, bounds: np.ndarray) -> None:
        solver, self.closest, self.at, self.row = closest.solver, closest, at, closest.rows[at]
        assert isinstance(solver, OneVsOneSolver)
        lead, self.solver = solver.sides[label] - solver.sides[other], solver
        pairs = np.flatnonzero(lead)
        self.signs, self.weights = np.diag(np.sign(lead))[pairs], abs(lead[pairs])
        self.needed = solver.form.classes - (other < label and not solver.form.by_scores)
        margins = self.signs @ solver.scores[self.row]
        self.bounds = np.where(margins > 0, bounds[pairs], 0)
        if solver.form.by_scores:
            self.signs, self.weights, self.bounds = (
                np.vstack([self.signs, lead]),
                np.append(self.weights, 1),
                np.append(self.bounds, 0),
            )
        order = self.bounds.argsort()
        self.lower = float(self.bounds[order][self.weights[order].cumsum() >= self.needed][0])

    def narrow(self, deadline: float) -> float:
        """Raise `lower` as far as the question needs, in programs of a growing radius, and return it."""
        closest, question, moves = self.closest, self.closest.question, self.closest.moves.distance[self.at]
        everything = self.solver.rooms(np.array([self.row])).sum() + moves[moves < np.inf].sum()
        while time.monotonic() < deadline:
            upper = closest.upper[self.at]
            radii = [radius for radius in question.radii if self.lower < radius < upper]
            if self.lower >= upper * (1 - _PRECISION) and not radii:
                break
            if self.lower > everything:
                return np.inf
            if not (radii or question.margins):
                break
            radius = min(upper, max(2 * self.lower, 1e-6 * everything) if question.margins else radii[0])
            program = _Program(self, radius)
            self.lower = max(self.lower, min(radius, program.solve(deadline, proving=True)))
            if self.lower < radius:
                program.solve(deadline, proving=False)
                break
        return self.lower


class _Program:
    """The variables: each affine column's move; whether each interval is taken; whether each boundary is passed; and
    the columns' costs. Lengths are in units of the radius, and squares are bounded by their tangents."""

    def __init__(self, contest: _Contest, radius: float) -> None:
        solver, norm = contest.solver, contest.closest.question.norm
        self.contest, self.radius, self.norm = contest, radius, norm
        self.distance = contest.closest.moves.distance[contest.at] / radius
        numbers, intervals, passes = len(solver.affine), len(self.distance), len(contest.signs)
        costs = 1 if norm.is_box else numbers + len(solver.intervals.of)
        variables = sparse.eye_array(numbers + intervals + passes + costs, format="csr")
        ends = np.cumsum([0, numbers, intervals, passes])
        self.move, self.taken, self.passed = (variables[ends[k] : ends[k + 1]] for k in range(3))
        self.cost = variables[ends[3] + np.arange(numbers + len(solver.intervals.of)) % costs]
        self.objective = 1e3 * variables[ends[3] :].sum(0)
        self.unit = np.where(solver.step > 0, solver.step, radius)
        down, up = solver.rooms(np.array([contest.row]))[:, 0].clip(0, radius) / self.unit + 1e-9
        near = self.distance <= 1
        self.low = np.concatenate([-down, np.zeros(variables.shape[0] - numbers)])
        self.high = np.concatenate([up, near, contest.bounds <= radius, np.ones(costs)])
        self.whole = np.concatenate(
            [solver.step > 0, np.ones(intervals + passes, bool), np.zeros(costs, bool)]
        )
        self.low, self.high = (
            np.where(self.whole, np.ceil(self.low), self.low),
            np.where(self.whole, np.floor(self.high), self.high),
        )
        member = sparse.csr_array(
            solver.intervals.column == np.array(list(solver.intervals.of), int)[:, None], dtype=float
        )
        paid = np.where(near, self.distance, 0) ** (1 if norm.is_box else norm.p)
        free = member @ near > 0
        self.rows: list[Rows] = [
            (member @ self.taken, free, free),
            (member.multiply(paid) @ self.taken - self.cost[numbers:], -np.inf, 0),
            ((contest.weights @ self.passed)[None], contest.needed, np.inf),
            (self.objective[None], -np.inf, 1e3),
        ]
        for place in np.outer([-1, 1], 0.5 ** np.arange(8 if norm.p == 2 else 1)).ravel():
            self._tangents(np.full(numbers, place))
        rise, scores = contest.signs @ solver.slopes.T, contest.signs @ solver.interval_scores.T
        self.margins = contest.signs @ solver.scores[contest.row] - scores @ (self.distance == 0)
        self.change = sparse.csr_array(rise * self.unit) @ self.move + sparse.csr_array(scores) @ self.taken
        self.rounding = abs(contest.signs) @ solver.rounding[contest.row]
        self.swing = (
            abs(self.margins) + abs(self.change) @ np.maximum(-self.low, self.high) + 4 * self.rounding
        )
        coordinates = abs(solver.columns.at[contest.row, solver.affine]) + radius
        self.clearance = 2 * self.rounding + 2e-6 * self.swing + abs(rise) @ coordinates * 2.0**-23

    def _tangents(self, places: np.ndarray) -> None:
        slope, drop = (2 * places, places**2) if self.norm.p == 2 else (places, 0)
        matrix = self.move.multiply((slope * self.unit / self.radius)[:, None]) - self.cost[: len(places)]
        self.rows.append((matrix, -np.inf, drop))

    def solve(self, deadline: float, *, proving: bool) -> float:
        """Return a lower bound on the distance, and offer the closest point found.

        A proof counts a boundary as passed within rounding of it, and otherwise the point must be clearly past it.
        """
        contest, solver, power = self.contest, self.contest.solver, 1 if self.norm.is_box else self.norm.p
        beyond = -self.rounding if proving else self.clearance
        most = self.swing + abs(beyond)
        passing = (
            self.change.multiply(1 / most[:, None]) + self.passed,
            -np.inf,
            1 - (self.margins + beyond) / most,
        )
        bound = 0.0
        for spread in 0.25 / 3 ** np.arange(_MOST_ROUNDS):
            found = minimise(
                self.objective, [*self.rows, passing], self.whole, (self.low, self.high), deadline, 1e-7
            )
            bound = max(bound, found.bound / 1e3 * (1 - _PRECISION / 2))
            if found.x is None:
                return float(bound ** (1 / power) * self.radius)
            x = np.where(self.whole, found.x.round(), found.x)
            change, taken = self.move @ x * self.unit, np.flatnonzero(self.taken @ x)
            length = np.linalg.norm([0, *change / self.radius, *self.distance[taken]], self.norm.p)
            if self.norm.p != 2 or length**2 <= found.x @ self.objective / 1e3 * (1 + 3 * _PRECISION):
                break
            for factor in (1 - spread, 1, 1 + spread):
                self._tangents(factor * change / self.radius)
        if length * self.radius < contest.closest.upper[contest.at]:
            targets = solver.targets(np.array([contest.row]), change[None])
            targets[0, solver.intervals.column[taken]] = contest.closest.moves.target[contest.at, taken]
            contest.closest.offer(np.array([contest.at]), targets, np.array([length * self.radius]))
        return float(bound ** (1 / power) * self.radius)
