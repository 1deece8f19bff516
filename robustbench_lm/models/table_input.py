"""Give a model a table's rows in the form that it takes: a frame, an array or a tensor, one-hot or not."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, groupby
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from robustbench_lm.data.columns import category_key, is_numeric
from robustbench_lm.data.encoding import Encoding, category_positions
from robustbench_lm.data.examples import class_key
from robustbench_lm.errors import InputError
from robustbench_lm.models.probe import placement
from robustbench_lm.threat.columns import Column, Schema, column_key, listed

#: A data frame, also with its text as `category`; an array in the type that its columns share; or an array of floats.
Container = Literal["frame", "categories", "array", "float64", "float32"]


@dataclass(frozen=True)
class Feature:
    """One of a model's inputs: a column, or whether it holds the `category`, which is a `category_key`."""

    name: str
    column: str
    category: str | None = None


def named_features(names: Sequence[str], frame: pd.DataFrame) -> list[Feature]:
    """Find the inputs that a model was fitted on: columns, or the dummies COLUMN_CATEGORY that pandas makes of one."""
    if list(frame) == list(map(str, range(len(names)))) and set(names) != set(frame):  # an array's
        return [Feature(name, column) for name, column in zip(names, frame, strict=True)]
    loose = {_loose(column): column for column in frame}
    found = {n: Feature(n, c) for n in names if (c := n if n in frame else loose.get(_loose(n)))}
    taken = {feature.column for feature in found.values()}
    for column in sorted((column for column in frame if column not in taken), key=len, reverse=True):
        start, prefix = len(column) + 1, column_key(column)
        left = (name for name in names if name not in found and name[start - 1 : start] in ("_", "="))
        dummies = {name: name[start:] for name in left if column_key(name[: start - 1]) == prefix}
        own = {category_key(value) for value in frame[column].dropna().unique()} if dummies else set()
        similar = {class_key(key): key for key in own - set(dummies.values())}
        dummies = {
            name: key if key in own else similar.get(class_key(key), key) for name, key in dummies.items()
        }
        # `drop_first` leaves no dummy for the first category, which may be the only one in these rows.
        dropped = len(own) == 1 and not is_numeric(frame[column]) and min(own) < min(dummies.values())
        if dropped or own & set(dummies.values()):
            found |= {name: Feature(name, column, key) for name, key in dummies.items()}
    for name in (name for name in names if name not in found):
        raise InputError(f"the model takes the column {name!r}, which is not among the features")
    return [found[name] for name in names]


def _loose(name: str) -> str:
    """What is left of a name after LightGBM or an exporter has replaced its spaces and signs."""
    return column_key(re.sub(r"\W", "_", name))


def layouts(schema: Schema) -> dict[str, list[Feature]]:
    """The usual ways to lay out a table for a model that does not name its inputs, each with its description."""
    columns = [column for column, _ in schema.placed()]
    coded = {column.name: column for column in _coded(schema)}

    def features(ordered: list[Column], first: int = 0) -> list[Feature]:
        return [
            f for c in ordered for f in (one_hot(c)[first:] if c.name in coded else [Feature(c.name, c.name)])
        ]

    last = [column for column in columns if column.name not in coded] + list(coded.values())
    ways = {
        "one-hot, each in its column's place": features(columns),
        "one-hot after the other columns, as by pandas.get_dummies": features(last),
        "one-hot after the other columns, as by pandas.get_dummies with drop_first": features(last, 1),
        "as they are": [Feature(column.name, column.name) for column in columns],
    }
    return {way: found for way, found in ways.items() if way == next(w for w in ways if ways[w] == found)}


def layouts_with_more_categories(schema: Schema, width: int) -> Iterator[list[Feature]]:
    """The layouts of that width that `drop_first` gives if the model knows categories which the `schema` lacks."""
    coded = _coded(schema)
    others = [Feature(column.name, column.name) for column, _ in schema.placed() if column not in coded]
    lacking = width - len(others) - sum(len(column.categories) - 1 for column in coded)
    places = [(column.name, at) for column in coded for at in range(len(column.categories), -1, -1)]
    for chosen in combinations_with_replacement(places, lacking) if lacking > 0 else ():
        groups = {column.name: one_hot(column) for column in coded}
        for name, at in chosen:
            groups[name].insert(at, Feature(f"{name}_", name, "(any other)"))
        yield others + [feature for group in groups.values() for feature in group[1:]]


def _coded(schema: Schema) -> list[Column]:
    return [c for c, _ in schema.placed() if c.categories and not isinstance(c.categories[0], bool)]


def in_words(features: Sequence[Feature]) -> str:
    """List the features by their columns. The categories themselves are values of the user's rows."""
    runs = ((column, len(list(run))) for column, run in groupby(features, lambda feature: feature.column))
    return listed([column if count == 1 else f"{column} (one-hot, {count})" for column, count in runs])


def one_hot(column: Column) -> list[Feature]:
    return [Feature(f"{column.name}_{key}", column.name, key) for key in map(category_key, column.categories)]


@dataclass(frozen=True)
class TableInput:
    """Turns points [N, F + 1] into what a function or an estimator takes."""

    encoding: Encoding
    features: Sequence[Feature]
    container: Container
    #: For some columns, other spellings of their text.
    spelling: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def __call__(self, points: np.ndarray) -> Any:
        return self.of(self.encoding.decode(points))

    def of(self, rows: pd.DataFrame) -> Any:
        if all(feature.category is None for feature in self.features):
            frame = rows[[feature.column for feature in self.features]]
        else:
            runs = groupby(self.features, lambda feature: feature.column)
            frame = pd.concat([_part(rows[column], list(run)) for column, run in runs], axis=1)
        if self.spelling:
            frame = frame.replace(self.spelling)
        elif self.container == "categories":
            texts = (c for c in self.encoding.schema.columns if any(isinstance(k, str) for k in c.categories))
            frame = frame.astype(
                {c.name: pd.CategoricalDtype(c.categories) for c in texts if c.name in frame}
            )
        if self.container in ("frame", "categories"):
            return frame.set_axis([feature.name for feature in self.features], axis=1)
        if self.container == "array":
            return frame.to_numpy(copy=True)
        return frame.astype(self.container).to_numpy(copy=True)


def _part(values: pd.Series, features: list[Feature]) -> pd.Series | pd.DataFrame:
    if features[0].category is None:
        return values
    codes, distinct = values.factorize()
    keys, wanted = [*map(category_key, distinct), "nan"], [str(feature.category) for feature in features]
    return pd.DataFrame((np.array(keys)[:, None] == np.array(wanted))[codes], values.index)


class OnTable(nn.Module):
    """A network behind the decoding of points, which has gradients. Between valid rows it is affine.

    A network that `run` trained has the schema `trained_on`, whose features it takes: `scaled`, or in their own units.
    """

    def __init__(
        self,
        model: nn.Module,
        encoding: Encoding,
        features: Sequence[Feature],
        trained_on: Schema | None = None,
        *,
        scaled: bool = False,
    ) -> None:
        super().__init__()
        # A model's first parameter tells the type of its inputs, and half precision would lose the row's number.
        self.precision = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.model, self.encoding, self.exact = model, encoding, True
        placed = {column.name: (column, at, category_positions(column)) for column, at in encoding.placed}
        terms = [
            (number, *term) for number, f in enumerate(features) for term in _terms(f, *placed[f.column])
        ]
        self.targets, self.sources, weights = (torch.tensor(part) for part in zip(*terms, strict=True))
        self.weights, self.width = weights.double(), len(features)
        self.low, self.span = torch.zeros(self.width).double(), torch.ones(self.width).double()
        self.fill = torch.tensor(
            [np.nan if f.category is None or trained_on else 0.0 for f in features]
        ).double()
        if trained_on and scaled:
            self.low, self.span = map(torch.from_numpy, trained_on.scale())
            self.fill = torch.from_numpy(trained_on.fill())

    def forward(self, x: Tensor) -> Any:
        features = self._decoded(x.cpu()) if self.exact else self._affine(x)
        return self.model(features.to(*placement(self.model, x.device)))

    def _decoded(self, x: Tensor) -> Tensor:
        encoding, points = self.encoding, x.detach().float().numpy()
        _, own, change = encoding.locate(points)
        # A whole step is not quite whole in float32, and a network may use the value as an index.
        rounding = encoding.span * 2**-21 * (1 + abs(points[:, :-1]))
        change = np.where(encoding.whole & (abs(change - change.round()) < rounding), change.round(), change)
        slope = torch.from_numpy(np.isfinite(own) * encoding.span)
        values = torch.from_numpy(own + change) + (x - x.detach())[:, :-1] * slope
        features = (self._gathered(values, self.weights) - self.low) / self.span
        return features.where(~features.isnan(), self.fill)

    def _affine(self, x: Tensor) -> Tensor:
        low, span = (torch.from_numpy(part)[None] for part in (self.encoding.low, self.encoding.span))
        offset = (self._gathered(low, self.weights) - self.low) / self.span
        weights = self.weights * span[0, self.sources] / self.span[self.targets]
        return self._gathered(x, weights.to(x)) + offset.to(x)

    def _gathered(self, values: Tensor, weights: Tensor) -> Tensor:
        terms = values.index_select(1, self.sources.to(values.device)) * weights
        if len(self.targets) == self.width:
            return terms
        return terms.new_zeros(len(terms), self.width).index_add(1, self.targets.to(terms.device), terms)


def _terms(feature: Feature, column: Column, at: range, by_key: dict[str, int]) -> list[tuple[int, float]]:
    """A model's input as a weighted sum of the table's unscaled features."""
    if feature.category is not None:
        return [(at[by_key[feature.category]], 1.0) if feature.category in by_key else (at[0], 0.0)]
    values = [float(category) for category in column.categories] or [1.0]
    return [(position, value) for position, value in zip(at, values, strict=True) if value] or [(at[0], 0.0)]


@contextmanager
def affine_decoding(model: nn.Module) -> Iterator[None]:
    """Let a network on a table decode by an affine map, which bounds can follow. It differs only by rounding."""
    found = [module for module in model.modules() if isinstance(module, OnTable)]
    try:
        for module in found:
            module.exact = False
        yield
    finally:
        for module in found:
            module.exact = True
