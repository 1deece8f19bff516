"""Decide rows for a sum of trees: prune the leaves beyond reach, try a greedy attack, and then solve what is left."""

import time
from bisect import bisect_left
from contextlib import suppress
from functools import partial

import numpy as np

from robustbench_lm.exact.columns import Columns
from robustbench_lm.exact.ensemble import Ensemble
from robustbench_lm.exact.forms import Trees
from robustbench_lm.exact.neighbourhood import Contest, Neighbourhood, Row, TooLargeError
from robustbench_lm.exact.question import LEEWAY, Answer, Question

#: The search for a margin starts at the bound that pruning gives, and widens its radius by this factor.
_GROWTH = 1.5
#: How often the greedy attack then tries again within a smaller radius.
_RETRIES = 4


class TreeSolver:
    def __init__(self, form: Trees, columns: Columns) -> None:
        self.ensemble, self.columns = Ensemble(form, columns), columns
        self._contests: dict[tuple[int, int], Contest] = {}

    def clear_cases(self) -> tuple[np.ndarray, np.ndarray]:
        scores = self.ensemble.checked_scores
        clear = np.diff(np.sort(scores)[:, -2:])[:, 0] > self.ensemble.rounding
        return self.ensemble.checked[clear], scores.argmax(1)[clear]

    def solve(self, question: Question) -> Answer:
        lower, targets = np.zeros(len(question.rows)), self.columns.unmoved(question.rows)
        for at, row in enumerate(question.rows):
            search = _Search(self, question, int(row))
            if question.margins:
                search.find_margin()
            for radius in question.radii:
                search.decide(radius**search.power)
            lower[at], targets[at] = search.lower.min() ** (1 / search.power), search.target
            question.advance(1)
        return Answer(lower, self.columns.points(question.rows, targets))

    def contest(self, label: int, other: int) -> Contest:
        ensemble = self.ensemble
        if (label, other) not in self._contests:
            if len(self._contests) * len(ensemble.leaves) > 2**24:
                self._contests.clear()
            classes = np.arange(ensemble.form.classes)
            signs = 1.0 * (classes == label) - (classes == other)
            trees = np.add.reduceat(abs(ensemble.values) @ abs(signs), ensemble.first_leaf) > 0
            contest = Contest(ensemble.values @ signs, ensemble.offset @ signs, trees, ensemble.rounding)
            self._contests[label, other] = contest
        return self._contests[label, other]


class _Search:
    """Narrows one row's bracket, in costs: `lower` for each other class, and `upper` for the point at `target`."""

    def __init__(self, solver: TreeSolver, question: Question, number: int) -> None:
        ensemble, intervals, norm = solver.ensemble, solver.ensemble.intervals, question.norm
        self.ensemble, self.columns, self.question, self.number = ensemble, solver.columns, question, number
        self.power, self.label = 1 if norm.is_box else norm.p, int(question.y[number])
        moves = intervals.moves(np.array([number]), norm)
        cost, own = moves.distance[0] ** self.power, np.zeros(len(self.columns.each), int)
        own[intervals.column[cost == 0]] = np.flatnonzero(cost == 0)
        node_cost = ensemble.node_costs(ensemble.edge_costs(number, cost, own), norm)
        self.row, self.leaf_cost = (
            Row(moves, own, cost, node_cost, not norm.is_box),
            node_cost[ensemble.leaves],
        )
        contests = [solver.contest(self.label, k) for k in range(ensemble.form.classes) if k != self.label]
        self.contests = sorted(contests, key=lambda contest: self._least_margin(contest, 0))
        self.lower = np.full(len(contests), cost[cost > 0].min(initial=np.inf))
        self.upper, self.target = np.inf, self.columns.unmoved(number)

    def _least_margin(self, contest: Contest, budget: float) -> float:
        """A bound: the sum of each tree's worst leaf within the budget."""
        within = np.where(self.leaf_cost <= budget, contest.value, np.inf)
        return float(contest.offset + np.minimum.reduceat(within, self.ensemble.first_leaf).sum())

    def _target(self, near: Neighbourhood, choice: np.ndarray) -> np.ndarray:
        target, chosen = self.columns.unmoved(self.number), near.interval[choice]
        target[self.ensemble.intervals.column[chosen]] = self.row.moves.target[0, chosen]
        return target

    def _loses(self, near: Neighbourhood, choice: np.ndarray) -> bool:
        """Whether the label loses there. Within rounding of a tie, only the model itself can say."""
        if abs(margin := near.margin(choice)) > self.ensemble.rounding:
            return margin < 0
        point = self.columns.points(np.array([self.number]), self._target(near, choice)[None])
        return bool(self.question.predict(point)[0] != self.label)

    def _keep(self, near: Neighbourhood, choice: np.ndarray) -> None:
        choice = near.shorten(choice)
        if near.price(choice) < self.upper:
            self.upper, self.target = near.price(choice), self._target(near, choice)

    def _descend(self, near: Neighbourhood, budget: float) -> bool:
        if found := self._loses(near, choice := near.descend(budget)):
            self._keep(near, choice)
        return found

    def _solve(self, at: int, near: Neighbourhood, deadline: float, *, closest: bool = False) -> None:
        choice, proved = near.solve(partial(self._loses, near), deadline, closest=closest)
        self.lower[at] = max(self.lower[at], min(proved, near.budget))
        if choice is not None:
            self._keep(near, choice)

    def decide(self, budget: float) -> None:
        """Find a point within the budget, or prove that there is none."""
        deadline, left = time.monotonic() + self.question.seconds, []
        for at, contest in enumerate(self.contests):
            if self.upper > budget > self.lower[at]:
                if self._least_margin(contest, budget) > self.ensemble.rounding:
                    self.lower[at] = budget
                    continue
                with suppress(TooLargeError):
                    left.append((at, near := Neighbourhood(self.ensemble, self.row, contest, budget)))
                    self._descend(near, budget)
        for at, near in left:
            if self.upper > budget:
                self._solve(at, near, deadline)

    def find_margin(self) -> None:
        deadline = time.monotonic() + self.question.seconds
        levels = np.unique(self.leaf_cost[self.leaf_cost < np.inf])
        costs, column = np.where(self.row.cost < np.inf, self.row.cost, 0), self.ensemble.intervals.column
        dearest = np.maximum.reduceat(costs, np.unique(column, return_index=True)[1]) if len(costs) else costs
        everything = dearest.sum() * (1 + LEEWAY)
        for at, contest in enumerate(self.contests):
            first = bisect_left(
                levels, True, key=lambda b: self._least_margin(contest, b) <= self.ensemble.rounding
            )
            self.lower[at] = max(self.lower[at], np.append(levels, np.inf)[first])
        for work in (self._attack, self._narrow):
            for at in self.lower.argsort():
                with suppress(TooLargeError):
                    work(at, everything, deadline)

    def _attack(self, at: int, everything: float, deadline: float) -> None:
        """Lower `upper` by the greedy attack, in a growing radius and then in a shrinking one."""
        failed, budget = self.lower[at], self.lower[at]
        while budget < min(self.upper, everything) and time.monotonic() < deadline:
            budget = min(budget * _GROWTH**self.power, self.upper, everything)
            near = Neighbourhood(self.ensemble, self.row, self.contests[at], budget)
            if self._descend(near, budget):
                for _ in range(_RETRIES):
                    middle = (failed + self.upper) / 2
                    failed = failed if self._descend(near, middle) else middle
                return
            failed = budget

    def _narrow(self, at: int, everything: float, deadline: float) -> None:
        """Solve programs until the bracket is closed. In Linf each only decides one radius."""
        adds_up, failures = self.row.adds_up, 0
        while self.lower[at] < self.upper * (1 - 1e-6):
            before = self.lower[at], self.upper
            budget = self.upper if adds_up else self.upper * (1 - LEEWAY / 4)
            if self.upper == np.inf:
                budget = min(self.lower[at] * _GROWTH**self.power, everything)
            elif not adds_up and failures % 2:
                budget = (self.lower[at] + self.upper) / 2
            self._solve(
                at,
                Neighbourhood(self.ensemble, self.row, self.contests[at], budget),
                deadline,
                closest=adds_up,
            )
            failures += 1
            if self.lower[at] >= everything and self.upper == np.inf:
                self.lower[at] = np.inf
            if before == (self.lower[at], self.upper):
                return
