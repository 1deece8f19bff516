"""Cut columns into the intervals within which a model's features or decisions stay the same."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from robustbench_lm.exact.columns import Columns
from robustbench_lm.exact.forms import UnreadableError
from robustbench_lm.exact.pipelines import Shape
from robustbench_lm.threat import Norm

#: About so many rows go through a pipeline at a time, since the call itself costs as much as they do.
_ROWS_AT_ONCE = 2000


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
        cuts = _cuts(columns, [number for number in chosen if columns.is_number[number]], thresholds)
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
            for start in range(0, len(intervals), _ROWS_AT_ONCE):
                part = intervals[start : start + _ROWS_AT_ONCE]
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
            return columns.probe(
                numbers, np.where(column[:, None] == numbers, self.first[part, None], others)
            )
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


def _cuts(
    columns: Columns, numbers: list[int], thresholds: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """For each of those columns, the values at which an interval starts."""
    cuts, wanted = {}, {}
    for number in numbers:
        terms, (least, most) = columns.terms[number], columns.extent(number)
        levels = np.array([level for _, term in terms for level in term.levels])
        around = _around(levels, columns.each[number].dtype)
        cuts[number] = around[(least < around) & (around <= most)]
        tested = [(at, term) for at, term in terms if at in thresholds or not thresholds]
        if any(term.shape == Shape.ANY for _, term in tested):
            raise UnreadableError("its pipeline transforms a number in a way that cannot be followed")
        if pairs := [
            (at, t) for at, term in tested if term.shape <= Shape.RISING for t in thresholds.get(at, ())
        ]:
            wanted[number] = np.array(pairs)
    for number, found in _crossings(columns, wanted).items():
        cuts[number] = np.append(cuts[number], found)
    return cuts


def _around(levels: np.ndarray, dtype: type) -> np.ndarray:
    """Cuts that set apart the values that round to each level in `dtype`."""
    if dtype is np.float64:
        return np.concatenate([levels, np.nextafter(levels, np.inf)])
    near = levels.astype(np.float32)
    beside = np.concatenate([np.nextafter(near, np.float32(way)) for way in (-np.inf, np.inf)])
    return np.asarray(np.nextafter((np.tile(near, 2).astype(np.float64) + beside) / 2, np.inf))


def _crossings(columns: Columns, wanted: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
    """For each column's pairs of a feature and a threshold, the least value that takes the feature past it.

    It searches all floats through the pipeline itself, so no rounding on the way can be missed.
    """
    if not wanted:
        return {}
    count, numbers = max(map(len, wanted.values())), list(wanted)
    pairs = np.stack([np.resize(each, (count, 2)) for each in wanted.values()], 1)
    feature, threshold = pairs[..., 0].astype(int), pairs[..., 1]

    def past(values: np.ndarray) -> np.ndarray:
        found = columns.probe(numbers, values.reshape(-1, len(numbers))).reshape(len(values), count, -1)
        found = np.take_along_axis(found, np.broadcast_to(feature, values.shape), 2)
        if np.isnan(found).any():
            raise UnreadableError("its pipeline has no result for some valid values")
        return found > threshold

    ends = np.broadcast_to(
        np.array([columns.extent(number) for number in numbers]).T[:, None], (2, *feature.shape)
    )
    at_least, at_most = past(ends)
    crosses = at_most & ~at_least
    low, high = _ordinal(ends)
    low[~crosses] = high[~crosses]
    parts = max(2, min(256, _ROWS_AT_ONCE // count))
    while (low + 1 < high).any():
        step = np.maximum(1, high // parts - low // parts)
        tried = np.minimum(low + step * np.arange(1, parts)[:, None, None], high)
        beyond = past(_ordinal(tried))
        low, high = np.where(beyond, low, tried).max(0), np.where(beyond, tried, high).min(0)
    return {number: _ordinal(high)[crosses[:, at], at] for at, number in enumerate(numbers)}


def _ordinal(values: np.ndarray) -> np.ndarray:
    """Number the float64 values in their order, or turn such numbers back into the values."""
    bits = np.ascontiguousarray(values).view(np.int64)
    return np.where(bits < 0, np.iinfo(np.int64).min - bits, bits).view(
        np.int64 if values.dtype.kind == "f" else np.float64
    )
