"""The columns that an attack may change in some rows, and the features that a model makes of their values."""

import warnings
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from robustbench_lm.data.columns import numbers_of
from robustbench_lm.exact.estimators import Model
from robustbench_lm.exact.forms import UnreadableError
from robustbench_lm.exact.pipelines import CONSTANT, Feature, Term, follow, stepped
from robustbench_lm.models.adapters import Predictor, transformed
from robustbench_lm.models.table_input import TableInput
from robustbench_lm.threat import LINF, Constraints, Threat

#: About so many rows go through a pipeline at a time, since the call itself costs as much as they do.
ROWS_AT_ONCE = 2000


@dataclass(frozen=True)
class Column:
    """A number, which has one coordinate in a point, or a category, which has a one-hot group."""

    positions: tuple[int, ...]
    #: A unit of the coordinate, in the column's own units.
    span: float = 1.0
    #: Whether the model gets whole numbers only, and how many make a unit if the threat counts them.
    rounded: bool = False
    steps: float = 0.0
    name: str | None = None
    #: The type in which the model gets a number.
    dtype: type = np.float32

    @property
    def is_number(self) -> bool:
        return len(self.positions) == 1


class Columns:
    """The C columns that may change in some of the rows `x` [N, ...].

    The arrays [N, C] are float64. `own`, `least` and `most` are values: a number in its own units, or the place of a
    category in its group. `at`, `low` and `high` are a number's coordinates.
    """

    def __init__(self, predictor: Predictor, model: Model, x: Tensor, threat: Threat) -> None:
        if not isinstance(predictor.feed, TableInput | None):
            raise UnreadableError("its inputs are made by a function")
        self.predictor, self.model, self.table = predictor, model, predictor.feed
        self.shape, self.x, size = x.shape[1:], x.flatten(1).cpu().numpy(), x[0].numel()
        valid = threat.constraints or Constraints(threat.bounds[:1] * size, threat.bounds[1:] * size)
        low, high = (end.numpy() for end in valid.reach(torch.from_numpy(self.x), LINF, np.inf))
        free = low < high
        self.each = [column for column in self._all_columns(valid) if free[:, column.positions].any()]
        self._first = np.array([column.positions[0] for column in self.each], int)
        self.at, self.low, self.high = (
            part[:, self._first].astype(np.float64) for part in (self.x, low, high)
        )
        self.is_number = np.array([column.is_number for column in self.each], bool)
        self.span, self.steps = (
            np.array([getattr(c, name) for c in self.each]) for name in ("span", "steps")
        )
        self.own, self.movable = self.numbers(self.x), self.low < self.high
        categories = np.flatnonzero(~self.is_number)
        for number in categories:
            group = self.each[number].positions
            self.movable[:, number], self.own[:, number] = free[:, group].all(1), self.x[:, group].argmax(1)
        rows, ends = np.arange(len(self.x)), np.where(self.is_number, [self.low, self.high], self.own)
        self.least, self.most = (self.numbers(self.points(rows, end)) for end in ends)
        self.least[:, categories] = 0
        self.most[:, categories] = [len(self.each[number].positions) - 1 for number in categories]
        self.features = follow(model.steps, self._inputs())
        for at, levels in model.form.categories.items():
            self.features[at] = stepped(self.features[at], levels)
        #: For each column, the features that depend on it, each with its term.
        self.terms: dict[int, list[tuple[int, Term]]] = defaultdict(list)
        for at, feature in enumerate(self.features):
            for term in feature:
                self.terms[term.column].append((at, term))
        #: What the estimator itself gets for the rows, and the same as values [N, Z].
        self.given = self.transformed(self.x)
        self.clean = model.form.values(self.given)
        if self.clean.shape[1] != len(self.features):
            raise UnreadableError("its pipeline gives other features than it seems to")

    def _all_columns(self, valid: Constraints) -> list[Column]:
        steps = dict(zip(valid.integer, valid.steps or [1.0] * len(valid.integer), strict=True))
        if self.table:
            numbers, types = [], self.table.encoding.frame.dtypes
            for column, (at, *_) in self.table.encoding.placed:
                single = self.table.container == "float32" or str(types[column.name]).lower() == "float32"
                how = (
                    column.kind == "whole",
                    steps.get(at, 0),
                    column.name,
                    np.float32 if single else np.float64,
                )
                numbers += [Column((at,), column.span, *how)] if column.is_number else []
        else:
            free = sorted(set(range(len(valid.low))).difference(*valid.categorical))
            numbers = [Column((at,), steps=steps.get(at, 0)) for at in free]
        return [*numbers, *map(Column, valid.categorical)]

    def _inputs(self) -> list[Feature]:
        """What each of the model's inputs is made from."""
        owner = {at: number for number, column in enumerate(self.each) for at in column.positions}
        if not self.table:
            return [frozenset([Term(owner.get(at, CONSTANT))]) for at in range(self.x.shape[1])]
        owners = {column.name: owner.get(at.start, CONSTANT) for column, at in self.table.encoding.placed}
        found = []
        for given in self.table.features:
            number = owners.get(given.column, CONSTANT)
            feature = frozenset([Term(number)])
            if given.category is not None and number != CONSTANT and self.is_number[number]:
                feature = stepped(feature, [pd.to_numeric(given.category, errors="coerce")])
            found.append(feature)
        return found

    def numbers(self, points: np.ndarray) -> np.ndarray:
        """The values [M, C] of the numbers at those points."""
        if not self.table:
            return points[:, self._first].astype(np.float64)
        rows, values = self.table.encoding.decode(points), np.zeros((len(points), len(self.each)))
        for number in np.flatnonzero(self.is_number):
            values[:, number] = numbers_of(rows[self.each[number].name])
        return values

    def extent(self, number: int) -> tuple[float, float]:
        """The least and the largest value that any row can be given in a column."""
        rows = self.movable[:, number]
        return self.least[rows, number].min(initial=np.inf), self.most[rows, number].max(initial=-np.inf)

    def transformed(self, points: np.ndarray) -> Any:
        """What the estimator gets for the `points` [M, F]."""
        return self._through_pipeline(self.predictor.inputs(torch.from_numpy(points).view(-1, *self.shape)))

    def probe(self, numbers: list[int], values: np.ndarray) -> Any:
        """What the estimator gets for one row, with those columns of numbers set to the `values` [M, len(numbers)].

        The values need not be those of any point, whose coordinates are only float32.
        """
        columns = [self.each[number] for number in numbers]
        if not self.table:
            points = self.x[:1].repeat(len(values), 0)
            points[:, self._first[numbers]] = values
            return self.transformed(points)
        rows = dict(
            self.table.encoding.decode(self.x[:1]).take(np.zeros(len(values), int)).reset_index(drop=True)
        )
        for column, new in zip(columns, values.T, strict=True):
            dtype = rows[column.name].dtype
            keeps_type = dtype.kind == "f" or (column.rounded and dtype.kind in "iub")
            rows[column.name] = pd.Series(new.round() if column.rounded else new).astype(
                dtype if keeps_type else float
            )
        return self._through_pipeline(self.table.of(pd.DataFrame(rows, copy=False)))

    def _through_pipeline(self, given: Any) -> Any:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return transformed(self.model.steps, given)

    def points(self, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The points [M, F] that give those rows the `targets` [M, C]: coordinates of numbers, places of categories."""
        points, movable, numbers = self.x[rows], self.movable[rows], self._first[self.is_number]
        points[:, numbers] = np.where(movable, targets, self.at[rows])[:, self.is_number]
        for number in np.flatnonzero(~self.is_number):
            group = self.each[number].positions
            chosen = targets[:, [number]] == np.arange(len(group))
            points[:, group] = np.where(movable[:, [number]], chosen, points[:, group])
        return points

    def unmoved(self, rows: np.ndarray | int) -> np.ndarray:
        """The `targets` of those rows themselves."""
        return np.where(self.is_number, self.at[rows], self.own[rows])
