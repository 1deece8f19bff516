"""A sum of trees as arrays over the columns' intervals, with the distance from a row to each leaf."""

from itertools import pairwise

import numpy as np
from scipy import sparse

from robustbench_lm.exact.columns import Columns
from robustbench_lm.exact.forms import Trees, UnreadableError
from robustbench_lm.exact.intervals import Intervals
from robustbench_lm.exact.pipelines import CONSTANT
from robustbench_lm.threat import LINF, Norm

#: The form is compared with the model on at least and at most so many points, apart from the rows themselves.
_CHECKED = 64, 1024
#: More than any category's number.
_CODES = 2**25
#: The least `rounding`, as a share of the largest leaf. It is ten times the tolerance of HiGHS.
_LEAST_ROUNDING = 1e-5


class Ensemble:
    """The nodes [n] of all trees, level by level, so that the roots come first.

    Nodes that test the same share one of U splits. `edge` is twice the split above a node, plus 1 on its right. A split
    divides its column's intervals into runs, which go to the two sides in turn.
    """

    def __init__(self, form: Trees, columns: Columns) -> None:
        self.form, self.columns, self.count = form, columns, len(form.trees)
        self.blank = form.blank
        if form.sparse_is_missing and sparse.issparse(columns.given):
            if not np.isnan(form.blank) and form.blank != 0:
                raise UnreadableError("it takes two values for missing")
            self.blank = 0
        self._number_nodes()
        self._cut_columns()
        self._link_columns()
        self.offset = np.zeros(form.classes)
        self._check()

    def _number_nodes(self) -> None:
        trees = self.form.trees
        starts = np.cumsum([0, *(len(tree.left) for tree in trees)])
        left, right, feature, threshold, missing_left = (
            np.concatenate([getattr(tree, name) for tree in trees])
            for name in ("left", "right", "feature", "threshold", "missing_left")
        )
        tree_of, listed = np.repeat(np.arange(self.count), np.diff(starts)), np.full(len(left), -1)
        lists: dict[tuple[int, ...], int] = {}
        for start, tree in zip(starts, trees, strict=False):
            for node, members in tree.members.items():
                listed[start + node] = lists.setdefault(tuple(members), len(lists))
        self._members = np.array([n * _CODES + code for members, n in lists.items() for code in members], int)
        levels = [starts[:-1]]
        while len(inner := levels[-1][left[levels[-1]] >= 0]):
            levels.append((np.stack([left[inner], right[inner]], 1) + starts[tree_of[inner], None]).ravel())
        order = np.concatenate(levels)
        self.levels = [slice(*ends) for ends in pairwise(np.cumsum(list(map(len, levels))).tolist())]
        self.tree, inner = tree_of[order], np.flatnonzero(left[order] >= 0)
        tests = np.stack([feature, np.where(listed < 0, threshold, 0), missing_left, listed], 1)[order[inner]]
        splits, split = np.unique(tests, axis=0, return_inverse=True)
        self.feature, self._listed = splits[:, [0, 3]].astype(int).T
        self._threshold, self._missing_left = splits[:, 1], splits[:, 2] > 0
        roots, below = np.arange(self.count), np.arange(2 * len(inner))
        self.parent = np.concatenate([roots, inner.repeat(2)])
        self.sibling = np.concatenate([roots, self.count + (below ^ 1)])
        self.edge = np.concatenate([roots * 0 + 2 * len(splits), 2 * split.ravel().repeat(2) + below % 2])
        leaves = np.flatnonzero(left[order] < 0)
        #: The leaves, tree by tree, where each tree's start, and what each adds to the scores [leaves, K].
        self.leaves = leaves[self.tree[leaves].argsort(kind="stable")]
        self.first_leaf = np.searchsorted(self.tree[self.leaves], roots)
        each = [(tree.value.ravel(), np.tile(tree.classes, len(tree.left))) for tree in trees]
        widths = np.array([len(tree.classes) for tree in trees])[tree_of]
        parts = *(np.concatenate(part) for part in zip(*each, strict=True)), np.append(0, widths.cumsum())
        self.values = sparse.csr_array(parts, shape=(len(left), self.form.classes))[order[self.leaves]]

    def goes_right(self, splits: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The side that those splits send the values of their features to. The two broadcast."""
        left, listed = values <= self._threshold[splits], self._listed[splits]
        if (listed >= 0).any():
            codes = np.nan_to_num(values, nan=-1).clip(-1, _CODES - 1).astype(int)
            left = np.where(listed >= 0, np.isin(listed * _CODES + codes, self._members) & (codes >= 0), left)
        return ~np.where(np.isnan(values) | (values == self.blank), self._missing_left[splits], left)

    def _cut_columns(self) -> None:
        """Find the intervals that the splits tell apart, and each split's runs of them."""
        features, thresholds, owners = (
            self.columns.features,
            {},
            np.full(len(self.columns.features), CONSTANT),
        )
        used, starts = np.unique(self.feature, return_index=True)
        of_feature = dict(
            zip(used.tolist(), np.split(np.arange(len(self.feature)), starts[1:]), strict=False)
        )
        for at, splits in of_feature.items():
            if len(features[at]) > 1:
                raise UnreadableError("its trees test mixtures of columns")
            owners[at], listed = next(iter(features[at])).column, self._listed[splits]
            codes = self._members[np.isin(self._members // _CODES, listed)] % _CODES
            blank = [] if np.isnan(self.blank) else [np.nextafter(self.blank, -np.inf), self.blank]
            thresholds[at] = np.unique(
                [*self._threshold[splits[listed < 0]], *codes - 0.5, *codes + 0.5, *blank]
            )
        self.column = owners[self.feature]
        self.intervals = Intervals(self.columns, sorted(set(self.column.tolist()) - {CONSTANT}), thresholds)
        runs = [
            self._runs(splits, int(owners[at]), at)
            for at, splits in of_feature.items()
            if owners[at] != CONSTANT
        ]
        #: The runs [runs], split by split: the edge that each takes, and its first and last interval.
        self.run_edge, self.run_first, self.run_last = np.hstack([np.zeros((3, 0), int), *runs])
        self._by_edge = self.run_edge.argsort(kind="stable")
        self._edges, self._edge_starts = np.unique(self.run_edge[self._by_edge], return_index=True)

    def _runs(self, splits: np.ndarray, column: int, feature: int) -> np.ndarray:
        values, where = self.intervals.values[column, feature], self.intervals.of[column]
        starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))[None]
        if (self._listed[splits] < 0).all() and (values[1:] >= values[:-1]).all():
            # Rising values change sides only at the threshold, and around the value that counts as missing.
            fixed = np.array([0, (values < self.blank).sum(), (values <= self.blank).sum()])
            passing = np.searchsorted(values, self._threshold[splits], "right")
            starts = np.sort(np.column_stack([passing, np.tile(fixed, (len(splits), 1))]) % len(values), 1)
        sides = self.goes_right(splits[:, None], values[starts])
        new = np.column_stack([np.ones(len(splits), bool), sides[:, 1:] != sides[:, :-1]])
        first = np.broadcast_to(starts, new.shape)[new]
        last = (np.roll(first, -1) - 1) % len(values)
        return np.stack([(2 * splits[:, None] + sides)[new], where.start + first, where.start + last])

    def _link_columns(self) -> None:
        """Find, for each node, the nearest one above it whose edge tests the same column. A root stands for none."""
        column = np.append(self.column, CONSTANT)[self.edge // 2]
        self._before = self.parent.copy()
        for _ in self.levels:
            self._before = np.where(column[self._before] == column, self._before, self.parent[self._before])

    def edge_costs(self, row: int, cost: np.ndarray, own: np.ndarray) -> np.ndarray:
        """What it costs a row to take each edge, given the `cost` [S] of each interval and its `own` one [C]."""
        costs = np.full(2 * len(self.feature) + 1, np.inf)
        if len(self.run_edge):
            nearest = own[self.column[self.run_edge // 2]].clip(self.run_first, self.run_last)
            costs[self._edges] = np.minimum.reduceat(cost[nearest][self._by_edge], self._edge_starts)
        splits = np.arange(len(self.feature))
        taken = 2 * splits + self.goes_right(splits, self.columns.clean[row, self.feature])
        free = np.append(self.columns.movable[row], False)[self.column]
        if (costs[taken[free]] > 0).any():
            raise UnreadableError("a row takes other branches than the intervals of its values do")
        costs[taken] = costs[-1] = 0
        return costs

    def node_costs(self, edge_costs: np.ndarray, norm: Norm) -> np.ndarray:
        """The least cost of reaching each node. Costs add up over columns, or in Linf the largest counts."""
        step = edge_costs[self.edge]
        total = np.zeros_like(step)
        for level in self.levels:
            above = total[self.parent[level]]
            if norm.is_box:
                total[level] = np.maximum(above, step[level])
            else:
                paid = step[self._before[level]]
                step[level] = np.maximum(step[level], paid)
                total[level] = above + np.subtract(
                    step[level], paid, out=np.zeros_like(paid), where=paid < np.inf
                )
        return total

    def _sums(self, sides: np.ndarray) -> np.ndarray:
        """The sums [M, K] of the leaves that are reached by going to those `sides` [M, U] of the splits."""
        child = np.arange(len(self.parent))
        child[self.parent[self.count :: 2]] = np.arange(self.count, len(child), 2)
        nodes, each = np.tile(np.arange(self.count), (len(sides), 1)), np.arange(len(sides))[:, None]
        for _ in self.levels:
            left = child[nodes]
            nodes = np.where(left == nodes, nodes, left + sides[each, self.edge[left] // 2 % sides.shape[1]])
        place = np.zeros(len(child), int)
        place[self.leaves] = np.arange(len(self.leaves))
        reached = sparse.csr_array(
            (np.ones(nodes.size), (each.repeat(self.count), place[nodes].ravel())),
            (len(sides), len(self.leaves)),
        )
        return np.asarray((reached @ self.values).toarray())

    def _check(self) -> None:
        """Find the scores' constants, and compare the sums with the model's scores across all the intervals."""
        columns, intervals = self.columns, self.intervals
        sizes = [where.stop - where.start for where in intervals.of.values()]
        count = int(np.clip(2 * max(sizes, default=0), *_CHECKED))
        count = max(_CHECKED[0], min(count, 2**22 // (len(intervals.first) + len(self.feature) + 1)))
        rows = np.arange(count) % len(columns.x)
        moves, targets = intervals.moves(rows, LINF), columns.unmoved(rows)
        splits = np.arange(len(self.feature))
        sides = self.goes_right(splits, columns.clean[rows][:, self.feature])
        picked = intervals.scatter(moves, targets)[:, self.column[self.run_edge // 2]]
        point, run = np.nonzero((self.run_first <= picked) & (picked <= self.run_last))
        sides[point, self.run_edge[run] // 2] = self.run_edge[run] % 2
        self.checked = columns.points(rows, targets)
        real, sums = self.form.scores(columns.transformed(self.checked)), self._sums(sides)
        if real.shape != sums.shape:
            raise UnreadableError("it has other scores than its trees give")
        real, sums = real - real[:, :1], sums - sums[:, :1]
        if not self.form.votes:
            self.offset = np.median(real - sums, 0)
        largest = np.maximum.reduceat(abs(self.values).max(1).toarray().ravel(), self.first_leaf)
        self.scale = largest.max() or 1.0
        size = (
            largest.sum()
            + abs(self.offset).max()
            + 1
            + np.exp(min(abs(columns.model.lead), 20)) * (not self.form.votes)
        )
        #: How far a difference of two scores may be from the model's, through rounding.
        self.rounding = max(
            np.finfo(self.form.dtype).eps * (self.count + 4) * size, _LEAST_ROUNDING * self.scale
        )
        if not (abs(real - sums - self.offset) <= self.rounding / 2).all():
            raise UnreadableError("the trees that were read do not give the model's scores")
        self.offset[1] -= columns.model.lead
        self.checked_scores = sums + self.offset
