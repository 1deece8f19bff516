"""The leaves that one row can reach within a radius, and the search among them for a misclassified point."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from robustbench_lm.exact.ensemble import Ensemble
from robustbench_lm.exact.intervals import Moves
from robustbench_lm.exact.programs import Rows, minimise

#: A neighbourhood with more pairs of a branch and a cell than this is beyond the solver, and would fill the memory.
MOST_PAIRS = 5 * 10**7
#: Votes that are multiples of this add up without rounding.
_EXACT_VOTE = 2.0**-8


class TooLargeError(Exception):
    pass


@dataclass(frozen=True)
class Row:
    """One row's moves [1, S] and its `own` intervals [C], with what it costs to reach each interval and each node.

    A cost is a distance, or its square in L2, so that costs add up. In Linf the largest counts.
    """

    moves: Moves
    own: np.ndarray
    cost: np.ndarray
    node_cost: np.ndarray
    adds_up: bool


@dataclass
class Contest:
    """The label against one other class. The label's margin is `offset` plus the `value` of each leaf reached."""

    value: np.ndarray
    offset: float
    #: Which trees have a part in it.
    trees: np.ndarray
    #: The largest margin near zero that exact votes may still lose by. The model's verdict on a tie lowers it.
    exact_limit: float


class Neighbourhood:
    """The part of an ensemble that costs a row at most `budget`.

    A branch is a node that can be reached, as can its sibling. A cell is a run of a column's intervals that no branch
    tells apart. A choice is one cell [columns] for each column that has any.
    """

    def __init__(self, ensemble: Ensemble, row: Row, contest: Contest, budget: float) -> None:
        self.ensemble, self.row, self.contest, self.budget = ensemble, row, contest, budget
        reached = (row.node_cost <= budget) & contest.trees[ensemble.tree]
        is_branch = reached & reached[ensemble.sibling]
        is_branch[: ensemble.count] = False
        branches = np.flatnonzero(is_branch)
        # The nearest branch at or above each node. One more than the last stands for none.
        place = np.full(len(reached), len(branches))
        place[branches] = np.arange(len(branches))
        for level in ensemble.levels:
            place[level] = np.where(is_branch[level], place[level], place[ensemble.parent[level]])
        self.above, leaves = place[ensemble.parent[branches]], reached[ensemble.leaves]
        at, value = place[ensemble.leaves[leaves]], contest.value[leaves]
        decided = at == len(branches)
        self.leaves, self.value = at[~decided], value[~decided]
        self.offset = contest.offset + value[decided].sum()
        inexact = (value % _EXACT_VOTE != 0) | (not ensemble.form.votes)
        self.inexact, self.may_be_exact = inexact[~decided], not inexact[decided].any()
        self.allowed = self._cut_cells(ensemble.edge[branches])
        ends = np.searchsorted(branches, [level.stop for level in ensemble.levels])
        for start, stop in pairwise(ends):
            self.allowed[start:stop] &= self.allowed[self.above[start:stop]]
        self.in_leaf = self.allowed[self.leaves]
        self.start = np.flatnonzero(self.cost == 0)

    def _cut_cells(self, edges: np.ndarray) -> np.ndarray:
        """Find the cells, and return which of them each branch takes [branches + 1, cells]."""
        ensemble, row, intervals = self.ensemble, self.row, self.ensemble.intervals
        splits, split = np.unique(edges // 2, return_inverse=True)
        place = np.full(len(ensemble.feature), -1)
        place[splits] = np.arange(len(splits))
        runs = np.flatnonzero(place[ensemble.run_edge // 2] >= 0)
        first, last = np.unique(ensemble.run_first[runs]), np.unique(ensemble.run_last[runs])
        nearest = row.own[intervals.column[first]].clip(first, last)
        within = row.cost[nearest] <= self.budget
        first, last, self.interval = first[within], last[within], nearest[within]
        if len(edges) * len(first) > MOST_PAIRS:
            raise TooLargeError
        self.cost, value = row.cost[self.interval], row.moves.value[0, self.interval]
        #: Whether a point can lie in the cell. A proof covers the others too.
        self.hit = (intervals.first[first] <= value) & (value <= intervals.last[last])
        columns, self.column = np.unique(intervals.column[first], return_inverse=True)
        self.branch_column = np.searchsorted(columns, ensemble.column[edges // 2])
        runs = runs[ensemble.run_edge[runs] % 2 == 1]
        right, owner = np.zeros((len(splits), len(first) + 1), np.int8), place[ensemble.run_edge[runs] // 2]
        np.add.at(right, (owner, np.searchsorted(first, ensemble.run_first[runs])), 1)
        np.add.at(right, (owner, np.searchsorted(first, ensemble.run_last[runs], "right")), -1)
        takes = right.cumsum(1, np.int8)[split, :-1] == (edges % 2).astype(np.int8)[:, None]
        return np.vstack([takes | (self.branch_column[:, None] != self.column), np.ones(len(first), bool)])

    def price(self, choice: np.ndarray) -> float:
        costs = self.cost[choice]
        return float(costs.sum() if self.row.adds_up else costs.max(initial=0))

    def _reached(self, choice: np.ndarray) -> np.ndarray:
        return np.asarray(self.in_leaf[:, choice].all(1))

    def margin(self, choice: np.ndarray) -> float:
        return float(self.offset + self.value[self._reached(choice)].sum())

    def _margins_nearby(self, choice: np.ndarray) -> np.ndarray:
        """The margin [cells] after moving one column to each cell."""
        barred = ~self.in_leaf[:, choice]
        count = barred.sum(1)
        near = np.flatnonzero(count <= 1)
        opened = self.in_leaf[near] & (barred[near] == count[near, None])[:, self.column]
        return np.asarray(self.offset + np.einsum("l,lc->c", self.value[near], opened))

    def descend(self, budget: float) -> np.ndarray:
        """Lower the margin one column at a time, by the most for its cost, until it is clearly negative or stays."""
        choice, margin, rounding = self.start.copy(), self.margin(self.start), self.ensemble.rounding
        while margin >= -rounding and len(choice):
            margins, extra = self._margins_nearby(choice), self.cost - self.cost[choice][self.column]
            fall = np.minimum(margin - margins, margin + 2 * rounding)
            if self.row.adds_up:
                worth = fall / np.maximum(extra, 1e-9 * budget) * (self.price(choice) + extra <= budget)
            else:
                worth = (fall - 1e-3 * rounding * self.cost / budget) * (self.cost <= budget)
            worth = worth * (self.hit & (fall > 1e-3 * rounding))
            if worth[best := worth.argmax()] <= 0:
                break
            choice[self.column[best]], margin = best, margins[best]
        return choice

    def shorten(self, choice: np.ndarray) -> np.ndarray:
        """Take back the dearest moves, as far as the margin stays clearly negative."""
        choice = choice.copy()
        while len(choice):
            now = self.cost[choice][self.column]
            cheaper = self.hit & (self.cost < now) & (self._margins_nearby(choice) < -self.ensemble.rounding)
            if not cheaper.any():
                break
            best = np.where(cheaper, now - self.cost + now * 1e6 * (not self.row.adds_up), 0).argmax()
            choice[self.column[best]] = best
        return choice

    def solve(
        self, loses: Callable[[np.ndarray], bool], deadline: float, *, closest: bool
    ) -> tuple[np.ndarray | None, float]:
        """Find a choice at which the label `loses`, by a mixed-integer program (after Kantchelian et al. 2016).

        Returns it, if one was found, and a cost below which there is none: infinite if there is none in the budget.
        """
        if not len(self.start):
            return None, np.inf
        program, usable, bound = _Program(self, closest), np.ones_like(self.hit), None
        while True:
            choice, proved = program.solve(deadline, usable)
            if choice is None:
                return None, proved if bound is None else bound
            leaves = self._reached(choice)
            same = np.where(self.in_leaf[leaves].all(0) & usable, self.cost, np.inf)
            order = np.lexsort((same, self.column))
            choice = order[np.searchsorted(self.column, np.arange(len(choice)))]
            if self.price(choice) > self.budget or self.margin(choice) > self.ensemble.rounding:
                program.exclude(leaves)  # which the solver's tolerance let through
            elif not self.hit[choice].all():
                usable, bound = self.hit, proved
            elif loses(choice):
                return choice, proved if bound is None else bound
            elif self.may_be_exact and not self.inexact[leaves].any():
                self.contest.exact_limit = self.margin(choice) - _EXACT_VOTE / 2
            else:
                program.exclude(leaves)


class _Program:
    """The variables: for each cell, whether its column is there or before; for each branch, whether it is taken; and
    whether any leaf that is reached has a vote that rounds."""

    def __init__(self, near: Neighbourhood, closest: bool) -> None:
        self.near, self.closest = near, closest
        cells, branches = len(near.cost), len(near.above)
        self.size, self.leaves = cells + branches + 1, cells + near.leaves
        follows = np.flatnonzero(near.column[1:] == near.column[:-1]) + 1
        #: Whether each cell is chosen.
        self.chosen = self._matrix(cells, (np.arange(cells), np.arange(cells), 1), (follows, follows - 1, -1))
        every, below = np.arange(branches), np.flatnonzero(near.above[::2] < branches)
        forks = self._matrix(
            branches // 2, (every // 2, cells + every, 1), (below, cells + near.above[::2][below], -1)
        )
        own = sparse.csr_array(near.allowed[:-1] & (near.branch_column[:, None] == near.column), dtype=float)
        takes = self._matrix(branches, (every, cells + every, 1)) - own @ self.chosen
        top = near.above[::2] == branches
        self.rows: list[Rows] = [(forks, top, top), (takes, -np.inf, 0)]
        self.rows.append(
            (self._row(self.leaves, -1.0 * near.inexact, 1), -np.inf, 0 if near.may_be_exact else 1)
        )
        self.cost = near.cost / near.budget @ self.chosen
        if near.row.adds_up:
            self.rows.append((self.cost[None], -np.inf, 1 + 1e-6))
        self.low = np.zeros(self.size)
        self.low[np.setdiff1d(np.arange(cells), follows - 1)] = 1

    def _matrix(self, count: int, *entries: tuple[np.ndarray, np.ndarray, int]) -> sparse.csr_array:
        rows, places, weights = (
            np.concatenate(part) for part in zip(*(np.broadcast_arrays(*e) for e in entries), strict=True)
        )
        return sparse.csr_array((weights.astype(float), (rows, places)), (count, self.size))

    def _row(self, places: np.ndarray, weights: np.ndarray | float, last: float = 0) -> np.ndarray:
        row = np.zeros((1, self.size))
        row[0, places], row[0, -1] = weights, last
        return row

    def exclude(self, leaves: np.ndarray) -> None:
        self.rows.append((self._row(self.leaves[leaves], 1), -np.inf, leaves.sum() - 1))

    def solve(self, deadline: float, usable: np.ndarray) -> tuple[np.ndarray | None, float]:
        near, scale, limit = self.near, self.near.ensemble.scale, self.near.contest.exact_limit
        margin = self._row(self.leaves, near.value, limit - near.ensemble.rounding) / scale
        rows = [*self.rows, (margin, -np.inf, (limit - near.offset) / scale), (self.chosen, 0, usable)]
        whole = np.arange(self.size) < len(near.cost)
        objective, gap = (1e3 * self.cost, 1e-7) if self.closest else (margin[0], 1e3)
        found = minimise(objective, rows, whole, (self.low, 1), deadline, gap)
        proved = max(0, found.bound) / 1e3 * near.budget if self.closest or found.bound == np.inf else 0
        return None if found.x is None else np.flatnonzero(self.chosen @ found.x.round() > 0.5), proved
