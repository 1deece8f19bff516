"""Decide rows for a linear model, whose scores are sums of one term for each column."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse

from robustbench_lm.exact.columns import Columns
from robustbench_lm.exact.forms import Linear, UnreadableError
from robustbench_lm.exact.intervals import Intervals
from robustbench_lm.exact.knapsack import Knapsack, shortest
from robustbench_lm.exact.pipelines import Shape
from robustbench_lm.exact.question import Answer, Question
from robustbench_lm.threat import LINF

_CHECKED = 64
#: The least rounding that is allowed to a term of a score. It is generous, since an SVM sums over its support vectors.
_LEAST_ROUNDING = 2.0**-40
#: Weights that are multiples of this, times whole numbers, add up without rounding.
_EXACT_WEIGHT = 2.0**-8


class LinearSolver:
    """The K scores change by `slopes` [A, K] along the `affine` columns, and between the intervals of the others."""

    def __init__(self, form: Linear, columns: Columns) -> None:
        self.form, self.columns = form, columns
        shapes = [{term.shape for _, term in columns.terms[number]} for number in range(len(columns.each))]
        numbers = np.flatnonzero(columns.is_number).tolist()
        self.affine = [number for number in numbers if max(shapes[number], default=0) <= Shape.AFFINE]
        listed = sorted(set(range(len(shapes))).difference(self.affine))
        if any(shapes[number] != {Shape.STEPS} for number in listed if columns.is_number[number]):
            raise UnreadableError("its pipeline transforms a number by a function that is not linear")
        self.steps, self.intervals = columns.steps[self.affine], Intervals(columns, listed, {})
        self.step = np.divide(1, self.steps, out=np.zeros(len(self.steps)), where=self.steps > 0)
        self.interval_scores = np.zeros((len(self.intervals.first), len(form.weights)))
        for (column, feature), values in self.intervals.values.items():
            self.interval_scores[self.intervals.of[column]] += np.outer(values, form.weights[:, feature])
        per_unit = self._feature_slopes()
        self.slopes = per_unit @ form.weights.T * columns.span[self.affine, None]
        self.scores = columns.clean @ form.weights.T + form.bias
        self.rounding = self._rounding(columns.clean, np.arange(len(columns.x)), 0)
        parts = (
            per_unit.data,
            columns.clean,
            *self.intervals.values.values(),
            np.append(form.weights, form.bias) / _EXACT_WEIGHT,
        )
        #: Whether the model works out every score without rounding, and so decides all ties between two classes alike.
        self.is_exact = (
            all((part % 1 == 0).all() for part in parts) and not self.slopes[self.steps == 0].any()
        )
        self._check()
        self.scores[:, 1] -= columns.model.lead

    def _feature_slopes(self) -> sparse.csr_array:
        """The change [A, Z] in the features for a unit of each affine column's own, from one end of it to the other."""
        columns, count = self.columns, len(self.affine)
        if not count:
            return sparse.csr_array((0, len(columns.features)))
        least, most = np.array([columns.extent(number) for number in self.affine]).T
        # One row shows all the columns, unless features mix them.
        row = np.arange(count) if max(map(len, columns.features)) > 1 else np.zeros(count, int)
        ends = np.asarray(np.where(np.arange(-1, row.max() + 1)[:, None] == row, most, least))
        features = self.form.values(columns.probe(self.affine, ends))
        pairs = {(place, at) for place, number in enumerate(self.affine) for at, _ in columns.terms[number]}
        place, at = np.array(sorted(pairs), int).reshape(-1, 2).T
        slopes = (features[1 + row[place], at] - features[0, at]) / (most - least)[place]
        return sparse.csr_array((slopes, (place, at)), (count, len(columns.features)))

    def _rounding(self, features: np.ndarray, rows: np.ndarray, moved: np.ndarray | float) -> np.ndarray:
        """How far the scores [M, K] may be from the model's, at those rows after a move of the affine columns."""
        columns, each = self.columns, [self.columns.each[number] for number in self.affine]
        types = [
            *getattr(columns.given, "dtypes", [getattr(columns.given, "dtype", None)]),
            *(c.dtype for c in each),
        ]
        unit = 2.0**-24 if any(dtype in (np.float32, np.float16) for dtype in types) else 2.0**-53
        count = len(columns.features)
        summed = (min(count, 4 * count**0.5) + 4) * (
            abs(features) @ abs(self.form.weights.T) + abs(self.form.bias)
        )
        values = np.nan_to_num(abs(columns.own[rows][:, self.affine])) / columns.span[self.affine]
        # Whole numbers that are too fine for the threat to count are still rounded for the model.
        halves = np.array([0.5 / c.span * (c.rounded and not c.steps) for c in each])
        return np.asarray(
            max(unit, _LEAST_ROUNDING) * summed
            + (unit * (4 * values + 8 * np.abs(moved)) + halves) @ abs(self.slopes)
        )

    def _check(self) -> None:
        """Compare the sums with the model's scores, at points all over the columns' ranges."""
        columns, intervals, random = self.columns, self.intervals, np.random.default_rng(0)
        count = max([_CHECKED, *(where.stop - where.start for where in intervals.of.values())])
        rows = np.arange(count) % len(columns.x)
        size = (count, len(self.affine))
        change = random.normal(size=size) * 10 ** random.uniform(-3, 3, (count, 1))
        change = np.where(self.steps > 0, np.round(change * self.steps) * self.step, change)
        targets, moves = self.targets(rows, change), intervals.moves(rows, LINF)
        change = np.nan_to_num(
            (columns.numbers(columns.points(rows, targets)) - columns.own[rows]) / columns.span
        )[:, self.affine]
        scores, picked = self.scores[rows] + change @ self.slopes, intervals.scatter(moves, targets)
        for column, where in intervals.of.items():
            moved = np.flatnonzero(picked[:, column] >= 0)
            own = where.start + moves.distance[moved, where].argmin(1)
            scores[moved] += self.interval_scores[picked[moved, column]] - self.interval_scores[own]
        self.checked = columns.points(rows, targets)
        given = columns.transformed(self.checked)
        real = self.form.scores(given)
        self.checked_rounding = self._rounding(self.form.values(given), rows, change) + self.rounding[rows]
        if real.shape != scores.shape or not (abs(real - scores) <= self.checked_rounding).all():
            raise UnreadableError("the weights that were read do not give the model's scores")
        scores[:, 1] -= columns.model.lead
        self.checked_scores = scores

    def clear_cases(self) -> tuple[np.ndarray, np.ndarray]:
        clear = np.diff(np.sort(self.checked_scores)[:, -2:])[:, 0] > 2 * self.checked_rounding.max(1)
        return self.checked[clear], self.checked_scores.argmax(1)[clear]

    def targets(self, rows: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The targets [R, C] of a `change` [R, A] of the affine columns. Continuous ones are rounded outwards."""
        targets = self.columns.unmoved(rows)
        at, low, high = (
            part[rows][:, self.affine] for part in (self.columns.at, self.columns.low, self.columns.high)
        )
        near = (at + change).astype(np.float32)
        short = (self.steps == 0) & (abs(near - at) < abs(change))
        targets[:, self.affine] = np.where(
            short, np.nextafter(near, np.float32(np.copysign(np.inf, change))), near
        ).clip(low, high)
        return targets

    def rooms(self, rows: np.ndarray) -> np.ndarray:
        """How far [2, R, A] the affine columns can go down and up."""
        columns = self.columns
        rooms = abs(np.stack([columns.least[rows], columns.most[rows]]) - columns.own[rows]) / columns.span
        return np.asarray(np.where(columns.movable[rows], rooms, 0)[..., self.affine])

    def boundaries(self, rows: np.ndarray, y: np.ndarray) -> Iterator[np.ndarray]:
        """For each boundary, the nearest first, signs [R, K] for the scores. Their sum is positive at the row."""
        label = np.arange(self.scores.shape[1]) == y[:, None]
        for other in np.where(label, np.inf, -self.scores[rows]).argsort(1).T[:-1]:
            yield 1.0 * label - (np.arange(label.shape[1]) == other[:, None])

    def solve(self, question: Question) -> Answer:
        closest = Closest(self, question)
        bounds = [closest.cross(signs) for signs in self.boundaries(question.rows, question.y[question.rows])]
        question.advance(len(question.rows))
        return Answer(np.min(bounds, 0), closest.points, closest.rounding)


class Closest:
    """Keeps the closest `points` [R, F] at which the real model was seen to be wrong, and their distances `upper`."""

    def __init__(self, solver: LinearSolver, question: Question) -> None:
        self.solver, self.question, self.rows = solver, question, question.rows
        self.points, self.upper = solver.columns.x[self.rows], np.full(len(self.rows), np.inf)
        self.rounding = np.zeros(len(self.rows))
        self.moves = solver.intervals.moves(self.rows, question.norm)
        self.deadline = time.monotonic() + question.seconds * len(self.rows)

    def offer(self, at: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Try the `targets` for the rows at those places. Returns the places at which the model kept the label."""
        points = self.solver.columns.points(self.rows[at], targets)
        wrong = self.question.predict(points) != self.question.y[self.rows[at]]
        self.upper[at[wrong]], self.points[at[wrong]] = lengths[wrong], points[wrong]
        return at[~wrong]

    def cross(self, signs: np.ndarray) -> np.ndarray:
        """Bound the distance [R] to a boundary from below, as far as it matters, and try the closest points past it."""
        solver, question = self.solver, self.question
        problem, ways, places = self._knapsack(signs)
        rounding = (abs(signs) * solver.rounding[self.rows]).sum(1) + 1e-10 * abs(problem.need.numpy())
        limit, radii = (
            (np.inf, None) if question.margins else (question.radii[0] * (1 + 1e-6), question.radii)
        )

        def attempt(beyond: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            wanted = replace(problem, need=problem.need + torch.from_numpy(beyond))
            found = shortest(
                wanted, question.norm, torch.from_numpy(self.upper.clip(0, limit)), radii, self.deadline
            )
            bound, move, length = (part.numpy() for part in found)
            at = np.flatnonzero(length < self.upper)
            change, taken = np.split(move[at], [len(solver.affine)], 1)
            targets = solver.targets(self.rows[at], ways[at] * change)
            for column, place, option in zip(solver.intervals.of, places, taken.T.astype(int), strict=True):
                targets[:, column] = self.moves.target[at, place[at, option]]
            return bound, self.offer(at, targets, length[at])

        # The proof allows for rounding in one direction, and a point must be wrong despite rounding in the other.
        (bound, ties), (past_ties, _) = attempt(-rounding), attempt(2 * rounding)
        self.rounding = self.rounding.clip(
            np.subtract(past_ties, bound, out=self.rounding * 0, where=past_ties < np.inf)
        )
        if solver.is_exact:
            ties = ties[rounding[ties] < _EXACT_WEIGHT / 4]
            bound[ties] = past_ties[ties]
        return bound

    def _knapsack(self, signs: np.ndarray) -> tuple[Knapsack, np.ndarray, list[np.ndarray]]:
        """The problem of crossing a boundary, the way [R, A] to move, and the interval [R, O] of each option."""
        solver, rows, moves = self.solver, self.rows, self.moves
        rise, each = signs @ solver.slopes.T, np.arange(len(rows))[:, None]
        options, places = [], []
        for column, where in solver.intervals.of.items():
            distance, scores = moves.distance[:, where], signs @ solver.interval_scores[where].T
            own = distance.argmin(1)[:, None]
            fall = np.where(distance < np.inf, scores[each, own] - scores, 0)
            # All changes of a category are equally far, so only the best one counts.
            others = (
                np.indices(fall.shape)[1] if solver.columns.is_number[column] else fall.argmax(1)[:, None]
            )
            taken = np.hstack([own, others])
            distance, fall = distance[each, taken], fall[each, taken]
            distance[:, 0] = 0
            options.append((torch.from_numpy(distance), torch.from_numpy(fall)))
            places.append(where.start + taken)
        down, up = solver.rooms(rows)
        parts = (signs * solver.scores[rows]).sum(1), abs(rise), np.where(rise > 0, down, up), solver.step
        need, slope, room, step = map(torch.from_numpy, parts)
        return Knapsack(need, slope, room, step, options), -np.sign(rise), places
