"""A table's rows as the points that attacks work on, and those points as rows again."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robustbench_lm.data.columns import category_key, numbers_of
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError
from robustbench_lm.threat import Constraints
from robustbench_lm.threat.columns import Column, Schema

#: So many ranges away stands for no limit, since attacks need a finite one.
_NO_LIMIT = 1000.0
#: Whole numbers that lie closer than this, as features, are too fine for float32. `decode` alone rounds them.
_FINEST_STEP = 2.0**-20
#: What stands for a missing number and a missing category, where `run` has put nothing in their place.
_NO_NUMBER, _NO_CATEGORY = 0.4567891, 1e-30
_MOST_ROWS = 2**24
_VALUES_AT_ONCE = 2**22


class Encoding:
    """Encodes rows as they are asked for. A point is a row's features, followed by a last one that numbers the row.

    `decode` takes that row of the user's frame, and applies only the ways in which the point differs from the row's
    own. Whatever an attack left alone is therefore the user's own value, in its own type.
    """

    thread_safe: ClassVar[bool] = True

    def __init__(self, schema: Schema, frame: pd.DataFrame) -> None:
        if len(frame) > _MOST_ROWS:
            raise InputError(f"the table has more rows than the limit of {_MOST_ROWS:,}")
        self.schema, self.frame, self.placed = schema, frame, schema.placed()
        self.low, self.span = schema.scale()
        self.shape = (schema.width + 1,)
        #: [N, columns]: a number, or the position of a category. NaN where it is missing or unknown.
        self.values = np.stack([_values(column, frame[column.name]) for column, _ in self.placed], 1)
        self._starts = np.array([at.start for _, at in self.placed])
        self._owner = np.repeat(np.arange(len(self.placed)), [len(at) for _, at in self.placed])
        self._category = np.array([column.kind == "category" for column, _ in self.placed])
        self.whole = np.array([column.kind == "whole" for column, _ in self.placed])[self._owner]
        self.held = np.array([column.held for column, _ in self.placed])[self._owner]
        self._groups = [list(group) for group in schema.groups().values()]
        for group in self._groups:
            self.held[group] |= len(group) == 1
        self._ends, self._own_categories = self._limits(), dict[str, np.ndarray]()
        self._count = 1 << len(frame).bit_length()  # by which float32 divides a row's number exactly
        self.missing = np.concatenate([self._stand_in(number) for number in range(len(self.placed))])

    def __getstate__(self) -> dict[str, Any]:
        """Nothing: a model that holds an encoding is the same model, whichever rows it is tested on."""
        return {}

    def __deepcopy__(self, _memo: object) -> "Encoding":
        return self

    def _stand_in(self, number: int) -> np.ndarray:
        """The features for a missing value in that column. No other value has them, so that they can be held still."""
        column, at = self.placed[number]
        features = np.array(
            column.fill or [_NO_CATEGORY if column.categories else _NO_NUMBER] * len(at), np.float32
        )
        taken = (self.values[:, number] - self.low[at.start]) / self.span[at.start]
        while (clash := np.isin(features, [0, 1] if column.categories else taken.astype(np.float32))).any():
            features = np.where(clash, features + np.float32(1e-7) * np.maximum(1, abs(features)), features)
        return features

    def unscaled(self, rows: np.ndarray) -> np.ndarray:
        """The features of those rows in the table's own units, as float64 with NaN for a missing value."""
        values = self.values[rows][:, self._owner]
        one_hot = values == np.arange(len(self._owner)) - self._starts[self._owner]
        return np.where(self._category[self._owner] & ~np.isnan(values), one_hot, values)

    def scaled(self, unscaled: np.ndarray) -> np.ndarray:
        features = ((unscaled - self.low) / self.span).astype(np.float32)
        return np.where(np.isfinite(features), features, self.missing)

    def batches(self) -> Iterator[Tensor]:
        """Every row's features, without its number, a few megabytes at a time."""
        for rows in torch.arange(len(self.frame)).split(_VALUES_AT_ONCE // self.shape[0] + 1):
            yield torch.from_numpy(self.scaled(self.unscaled(rows.numpy())))

    def features(self) -> Tensor:
        """Those all at once [N, F], as the input of a network that `run` trains."""
        return torch.cat(list(self.batches()))

    def encode(self, rows: np.ndarray) -> Tensor:
        numbers = (rows / self._count).astype(np.float32)
        return torch.from_numpy(np.column_stack([self.scaled(self.unscaled(rows)), numbers]))

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each point: its row, that row's `unscaled` features, and how far each was moved in those units."""
        rows = np.nan_to_num(points[:, -1] * self._count).round().clip(0, len(self.frame) - 1).astype(int)
        own = self.unscaled(rows)
        change = (points[:, :-1].astype(np.float64) - self.scaled(own)) * self.span
        # A point at a limit stands for that very limit, which float32 alone would miss: trees split at exactly 0.
        for side, limit in zip((-1, 1), self._ends, strict=True):
            at = np.flatnonzero(np.isfinite(limit) & (abs(limit) < 2**53))
            room, moved = side * (limit[at] - own[:, at]), side * change[:, at]
            rounding = 2**-22 * (abs(own[:, at] - self.low[at]) + abs(limit[at] - self.low[at]))
            change[:, at] = side * np.where((moved > 0) & (moved > room - rounding), room.clip(0), moved)
        return rows, own, np.where(np.isfinite(own) & ~self.held, change, 0)

    def decode(self, points: np.ndarray) -> pd.DataFrame:
        """The rows that the points [N, F + 1] stand for."""
        rows, own, change = self.locate(points)
        change = np.where(self.whole, change.round(), change)
        for group in self._groups:
            chosen = (own[:, group] + change[:, group]).argmax(1)[:, None] == np.arange(len(group))
            change[:, group] = np.nan_to_num(chosen - own[:, group])
        moved = np.logical_or.reduceat(change != 0, self._starts, 1)
        columns = {name: values.take(rows) for name, values in self._arrays.items()}
        for number in np.flatnonzero(moved.any(0)):
            (column, at), where = self.placed[number], moved[:, number]
            old, by = columns[column.name], change[where, at.start : at.stop]
            if column.kind == "category":
                columns[column.name] = _with_values(old, where, self._typed(column)[by.argmax(1)])
            else:
                columns[column.name] = _moved(old, where, by[:, 0], column)
        typed = {name: pd.Series(v, dtype=object) if v.dtype == object else v for name, v in columns.items()}
        return pd.DataFrame(typed, copy=False).set_axis(self.frame.index[rows])

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        return {n: v.to_numpy() if isinstance(v.dtype, np.dtype) else v.array for n, v in self.frame.items()}

    def _typed(self, column: Column) -> np.ndarray:
        """A column's categories as the frame holds them, which may be dates or intervals."""
        if column.name not in self._own_categories:
            own = {category_key(value): value for value in pd.Categorical(self.frame[column.name]).categories}
            typed = [own.get(category_key(category), category) for category in column.categories]
            self._own_categories[column.name] = pd.Series(typed, dtype=object).to_numpy()
        return self._own_categories[column.name]

    def check_round_trip(self, rows: np.ndarray) -> None:
        """Refuse a table whose rows do not come back from their points as they are, in value and type."""
        back, own = self.decode(self.encode(rows).numpy()), self.frame.take(rows)
        for name in (name for name in own if not back[name].equals(own[name])):
            raise InputError(
                f"the column {name!r}, of type {own[name].dtype}, cannot be given to the model as it is. Convert it to "
                "numbers or text."
            )

    def limit(self, limits: Mapping[str, tuple[float, float]]) -> None:
        """Keep the named columns within these values."""
        columns = (
            column.but(limits=limits.get(column.name, column.limits)) for column in self.schema.columns
        )
        self.schema = self.schema.with_columns(columns)
        self.placed = self.schema.placed()
        self._ends = self._limits()

    def constraints(self, *, numbered: bool = True) -> Constraints:
        """Which points are valid. Without `numbered`, they are the features alone."""
        far = _NO_LIMIT + max(map(abs, self._extent))
        ends = (self._ends - self.low) / self.span
        (low, high), held = (
            (ends.clip(-far, far) if self.schema.scaled else ends).tolist(),
            self.held.tolist(),
        )
        whole = np.flatnonzero(self.whole & ~self.held & (self.span * _FINEST_STEP < 1))
        missing = self.missing.tolist() if not np.isfinite(self.values).all() else []
        if numbered:
            low, high, held, missing = [*low, 0.0], [*high, 1.0], [*held, True], missing and [*missing, -1.0]
        return Constraints(
            tuple(low),
            tuple(high),
            tuple(np.flatnonzero(held).tolist()),
            tuple(whole.tolist()),
            tuple(tuple(group) for group in self._groups if len(group) > 1),
            tuple(self.span[whole].tolist()),
            tuple(missing),
            self._extent if self.schema.scaled else None,
        )

    @cached_property
    def _extent(self) -> tuple[float, float]:
        numbers = self._starts[~self._category]
        features = (self.values[:, ~self._category] - self.low[numbers]) / self.span[numbers]
        features = features[np.isfinite(features)]
        return float(features.min(initial=0)), float(features.max(initial=1))

    def _limits(self) -> np.ndarray:
        return np.array([self._valid(column) for column, _ in self.placed], np.float64)[self._owner].T

    def _valid(self, column: Column) -> tuple[float, float]:
        """The least and the largest valid value. A whole number stays within its type."""
        dtype = self.frame[column.name].dtype
        if not column.is_number or dtype.kind == "b":
            return 0, 1
        low, high = column.limits or (0 if column.never_negative else -np.inf, np.inf)
        if column.kind == "whole" and dtype.kind in "iu":
            held = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
            return max(low, float(held.min)), min(high, float(held.max))
        return low, high

    # As the source of a stream:

    def stream(self) -> Stream:
        return Stream(self, torch.arange(len(self.frame)))

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        return list(self.encode(np.array(rows)))

    def digest(self, row: int) -> bytes:
        return self._digests[0] + self._digests[1][row].tobytes()

    @cached_property
    def _digests(self) -> tuple[bytes, np.ndarray]:
        frame = self.frame[sorted(self.frame)]
        hashable = frame.astype({name: str for name, dtype in frame.dtypes.items() if dtype == object})  # noqa: E721
        rows = pd.util.hash_pandas_object(hashable, index=False).to_numpy()
        return hashlib.sha256(repr([(n, str(t)) for n, t in frame.dtypes.items()]).encode()).digest(), rows


def category_positions(column: Column) -> dict[str, int]:
    """By its `category_key`, each category's place among the column's features."""
    return {category_key(category): number for number, category in enumerate(column.categories)}


def _values(column: Column, values: pd.Series) -> np.ndarray:
    if column.kind != "category":
        return numbers_of(values)
    codes, distinct = values.factorize()
    positions = category_positions(column)
    return np.array([*(positions.get(category_key(value), np.nan) for value in distinct), np.nan])[codes]


def _moved(old: Any, where: np.ndarray, by: np.ndarray, column: Column) -> Any:
    """The numbers `old`, with those at `where` moved. A continuous column of integers becomes one of floats."""
    if column.kind != "continuous" and old.dtype.kind in "iu":
        own = np.asarray(old[where], getattr(old.dtype, "numpy_dtype", old.dtype))
        return _with_values(old, where, own + by.astype(np.int64).astype(own.dtype))
    numbers = (
        old.astype(np.float64)
        if isinstance(old, np.ndarray) and old.dtype != object
        else numbers_of(pd.Series(old))
    )
    keeps_type = old.dtype.kind == "f" or (column.kind != "continuous" and old.dtype.kind == "b")
    return _with_values(old if keeps_type else numbers, where, numbers[where] + by)


def _with_values(old: Any, where: np.ndarray, new: np.ndarray) -> Any:
    """The array `old`, in its own type, with the `new` values at `where`."""
    if isinstance(old, pd.Categorical):
        old = old.add_categories(pd.Index(pd.unique(new)).difference(old.categories, sort=False))
    elif not isinstance(old, np.ndarray):
        new = pd.array(new, dtype=old.dtype)
    old[where] = new
    return old
