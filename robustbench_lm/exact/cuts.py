"""Find the values of a column at which a model's features pass their thresholds, or its encoders change their codes."""

from collections.abc import Mapping, Sequence

import numpy as np

from robustbench_lm.exact.columns import ROWS_AT_ONCE, Column, Columns
from robustbench_lm.exact.forms import UnreadableError, dense
from robustbench_lm.exact.pipelines import Shape


def find_cuts(
    columns: Columns, numbers: Sequence[int], thresholds: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """For each of those columns of numbers, the values at which an interval starts. `thresholds` are by feature."""
    cuts, tests = {}, [np.zeros((0, 3))]
    for number in numbers:
        terms, (least, most) = columns.terms[number], columns.extent(number)
        levels = np.array([level for _, term in terms for level in term.levels])
        start, end = (_same_value(columns.each[number], levels, way) for way in (-1, 1))
        around = np.concatenate([start, np.nextafter(end, np.inf)])
        cuts[number] = around[(least < around) & (around <= most)]
        for at, term in terms:
            if term.shape == Shape.ANY and at in thresholds:
                raise UnreadableError("its pipeline transforms a number in a way that cannot be followed")
            if term.shape <= Shape.RISING and at in thresholds:
                tests.append(np.column_stack(np.broadcast_arrays(number, at, thresholds[at])))
    if len(joined := np.vstack(tests)):
        search = _Crossings(columns, joined[:, 0].astype(int), joined[:, 1].astype(int), joined[:, 2])
        cuts |= {number: np.append(cuts[number], found) for number, found in search.run().items()}
    return cuts


def _same_value(column: Column, values: np.ndarray, way: int) -> np.ndarray:
    """The farthest float64 in that direction that gives the model the same number as each of the `values`."""
    if column.rounded:
        near, beside = values.round(), values.round() + way
    elif column.dtype is np.float32:
        near = values.astype(np.float32)
        beside = np.nextafter(near, np.float32(way * np.inf))
    else:
        return values
    halfway = (near.astype(np.float64) + beside) / 2
    rounded = halfway.round() if column.rounded else halfway.astype(np.float32)
    return np.asarray(np.where(rounded == near, halfway, np.nextafter(halfway, -way * np.inf)))


class _Crossings:
    """For each test [T], the least value of its `column` that takes its `feature` past its `threshold`.

    It searches the floats through the pipeline itself, so no rounding on the way can be missed. A feature is not past
    at `low`, and is at `high`. The tests come column by column.
    """

    def __init__(
        self, columns: Columns, column: np.ndarray, feature: np.ndarray, threshold: np.ndarray
    ) -> None:
        numbers, place = np.unique(column, return_inverse=True)
        self.columns, self.numbers = columns, numbers.tolist()
        self.ends = np.array([columns.extent(number) for number in self.numbers]).T
        at_least, at_most = self._values(self.ends, feature[None], np.arange(2)[:, None]) > threshold
        self.place, self.feature, self.threshold = (
            part[at_most & ~at_least] for part in (place, feature, threshold)
        )
        self.low, self.high = self.ends[:, self.place]

    def _values(self, given: np.ndarray, features: np.ndarray, rows: np.ndarray) -> np.ndarray:
        found = self.columns.model.form.values(self.columns.probe(self.numbers, given))[rows, features]
        if np.isnan(found).any():
            raise UnreadableError("its pipeline has no result for some valid values")
        return np.asarray(found)

    def run(self) -> dict[int, np.ndarray]:
        if len(self.place):
            self._try(np.arange(len(self.place)), self._guesses())
        while len(tests := np.flatnonzero(np.nextafter(self.low, np.inf) < self.high)):
            parts = max(2, min(256, ROWS_AT_ONCE // np.bincount(self.place[tests]).max()))
            low, high = _ordinal(self.low[tests]), _ordinal(self.high[tests])
            step = np.maximum(1, high // parts - low // parts)
            self._try(tests, _ordinal(np.minimum(low + step * np.arange(1, parts)[:, None], high)))
        return {number: self.high[self.place == at] for at, number in enumerate(self.numbers)}

    def _guesses(self) -> np.ndarray:
        """Two values [2, T] around each crossing, if the feature is affine in its column."""
        columns = self.columns
        own = columns.own[columns.movable.argmax(0), np.arange(len(columns.each))][self.numbers]
        anchors = np.stack([own - columns.span[self.numbers], own + columns.span[self.numbers]]).clip(
            *self.ends
        )
        given = columns.probe(self.numbers, anchors)
        used, feature = np.unique(self.feature, return_inverse=True)
        exact = dense(given.iloc[:, used] if hasattr(given, "iloc") else given[:, used])
        threshold, seen = (
            self.threshold,
            np.vstack([columns.model.form.values(given), columns.clean])[:, used],
        )
        if np.array_equal(seen, seen.astype(np.float32), equal_nan=True):  # The model rounds its features.
            below = threshold.astype(np.float32)
            below = np.where(below > threshold, np.nextafter(below, np.float32(-np.inf)), below)
            threshold = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
        (start, end), (first, last) = anchors[:, self.place], exact[:, feature]
        with np.errstate(all="ignore"):
            guess = np.nan_to_num(start + (threshold - first) / (last - first) * (end - start))
        resolution = np.array([np.finfo(columns.each[number].dtype).eps for number in self.numbers])[
            self.place
        ]
        return np.asarray(
            (guess + [[-2], [2]] * resolution * (abs(start) + abs(end))).clip(self.low, self.high)
        )

    def _try(self, tests: np.ndarray, tried: np.ndarray) -> None:
        """Narrow those tests' brackets by the values `tried` [W, tests]. A row holds one test of each column."""
        place = self.place[tests]
        rank = np.arange(len(tests)) - np.searchsorted(place, place)
        rows = rank * len(tried) + np.arange(len(tried))[:, None]
        given = np.tile(self.ends[0], (rows.max() + 1, 1))
        given[rows, place] = tried
        past = self._values(given, self.feature[tests], rows) > self.threshold[tests]
        low, high = (
            np.where(past, self.low[tests], tried).max(0),
            np.where(past, tried, self.high[tests]).min(0),
        )
        for at, number in enumerate(self.numbers):
            for ends, found, way in ((self.low, low, 1), (self.high, high, -1)):
                ends[tests[place == at]] = _same_value(self.columns.each[number], found[place == at], way)


def _ordinal(values: np.ndarray) -> np.ndarray:
    """Number the float64 values in their order, or turn such numbers back into the values."""
    bits = np.ascontiguousarray(values).view(np.int64)
    numbers = np.where(bits < 0, np.iinfo(np.int64).min - bits, bits)
    return numbers.view(np.int64 if values.dtype.kind == "f" else np.float64)
