"""Cut columns into the intervals within which a model's features or decisions stay the same."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from robustbench_lm.exact.columns import ROWS_AT_ONCE, Columns
from robustbench_lm.exact.cuts import find_cuts
from robustbench_lm.threat import Norm


@dataclass(frozen=True)
class Moves:
    """For R rows, the shortest move into each of S intervals. It is infinitely long where there is none."""

    distance: np.ndarray
    #: The coordinate at which it ends, or the place of the category.
    target: np.ndarray
    #: The value there. It lies beyond an interval that is too narrow for float32 coordinates.
    value: np.ndarray


class Intervals:
    """The intervals [S] of some columns, in order: `first` to `last` of `column`. Each category is one interval.

    A number is cut where its features pass the `thresholds` (by feature), and around the levels of its encoders.
    """

    def __init__(self, columns: Columns, chosen: list[int], thresholds: Mapping[int, np.ndarray]) -> None:
        self.columns = columns
        cuts = find_cuts(columns, [number for number in chosen if columns.is_number[number]], thresholds)
        ends = [self._ends(number, cuts.get(number)) for number in chosen]
        self.first, self.last = np.hstack([np.zeros((2, 0)), *ends])
        sizes = [part.shape[1] for part in ends]
        self.column = np.repeat(np.array(chosen, int), sizes)
        starts = np.cumsum([0, *sizes]).tolist()
        self.of = {number: slice(*starts[at : at + 2]) for at, number in enumerate(chosen)}
        #: By column and feature, the feature's value in each of the column's intervals.
        self.values: dict[tuple[int, int], np.ndarray] = {}
        for is_number in (True, False):
            intervals = np.flatnonzero(columns.is_number[self.column] == is_number)
            for start in range(0, len(intervals), ROWS_AT_ONCE):
                part = intervals[start : start + ROWS_AT_ONCE]
                found = self._features(part)
                for number in set(self.column[part].tolist()):
                    for at in {at for at, _ in columns.terms[number]}:
                        known = self.values.get((number, at), ())
                        self.values[number, at] = np.append(known, found[self.column[part] == number, at])

    def _ends(self, number: int, cuts: np.ndarray | None) -> np.ndarray:
        least, most = self.columns.extent(number)
        if cuts is None:
            return np.tile(np.arange(most + 1), (2, 1))
        column = self.columns.each[number]
        if column.steps or column.rounded:
            first = np.unique([least, *np.ceil(cuts)])
            first = first[first <= most]
            last = np.append(first[1:] - 1, most)
        else:
            first = np.unique([least, *cuts])
            last = np.append(np.nextafter(first[1:], -np.inf), most)
        valid = np.ones(len(first), bool)
        for _, term in self.columns.terms[number]:
            if term.strict:
                valid &= np.searchsorted(np.sort(term.levels), first) < np.searchsorted(
                    np.sort(term.levels), last, "right"
                )
        return np.stack([first, last])[:, valid]

    def _features(self, part: np.ndarray) -> np.ndarray:
        """The features [M, Z] of a row that is moved into each of those intervals, all of numbers or of categories."""
        columns, column = self.columns, self.column[part]
        if columns.is_number[column[0]]:
            numbers = [number for number in self.of if columns.is_number[number]]
            others = self.first[[self.of[number].start for number in numbers]]
            values = np.where(column[:, None] == numbers, self.first[part, None], others)
            return columns.model.form.values(columns.probe(numbers, values))
        rows = columns.movable.argmax(0)[column]
        targets = columns.unmoved(rows)
        targets[np.arange(len(part)), column] = self.first[part]
        return columns.model.form.values(columns.transformed(columns.points(rows, targets)))

    def moves(self, rows: np.ndarray, norm: Norm) -> Moves:
        columns, where = self.columns, (rows[:, None], self.column)
        own, at, least, most = (
            part[where] for part in (columns.own, columns.at, columns.least, columns.most)
        )
        span, steps, is_number = (
            columns.span[self.column],
            columns.steps[self.column],
            columns.is_number[self.column],
        )
        wanted = own.clip(self.first, self.last)
        way = np.sign(wanted - own)
        target = (at + (wanted - own) / span).astype(np.float32)

        def value_at(coordinate: np.ndarray) -> np.ndarray:
            return own + span * (coordinate - at)

        # The first float32 that gets there. Near 0 those lie closer than the values can tell apart.
        short = (steps == 0) & (way * (value_at(target) - wanted) < 0)
        nudge = np.maximum(np.spacing(abs(target)), 4 * np.spacing(abs(own) + abs(wanted)) / span)
        target = np.where(short, (target + way * nudge).astype(np.float32), target).astype(np.float64)
        low, high = columns.low[where], columns.high[where]
        target = target.clip(low, high)
        value = np.where(target == low, least, np.where(target == high, most, value_at(target)))
        counted = (steps > 0) | ~is_number | (way == 0)
        distance = np.where(steps > 0, abs(wanted - own) / np.maximum(steps, 1e-300), abs(target - at))
        distance = np.where(is_number, distance, (way != 0) * 2 ** (1 / norm.p))
        possible = columns.movable[where] & (least <= wanted) & (wanted <= most)
        return Moves(
            np.where(possible, distance, np.inf),
            np.where(is_number, target, wanted),
            np.where(counted, wanted, value),
        )

    def scatter(self, moves: Moves, targets: np.ndarray) -> np.ndarray:
        """Spread the `targets` [R, C] of those `moves` over all intervals. Returns which, or -1 for no move."""
        picked, each, random = np.full(targets.shape, -1), np.arange(len(targets)), np.random.default_rng(0)
        inside = (self.first <= moves.value) & (moves.value <= self.last) & (moves.distance < np.inf)
        for column, where in self.of.items():
            wanted = where.start + np.resize(random.permutation(where.stop - where.start), len(targets))
            rows = each[inside[each, wanted]]
            targets[rows, column], picked[rows, column] = moves.target[rows, wanted[rows]], wanted[rows]
        return picked
