"""Follow each column through a pipeline's transformers, to learn which features depend on it, and in what way.

No value is worked out here. Those come from the transformers themselves.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm.exact.forms import UnreadableError, library_class

_SELECTORS = (
    *("VarianceThreshold", "SelectKBest", "SelectPercentile", "SelectFpr", "SelectFdr", "SelectFwe"),
    *("GenericUnivariateSelect", "SelectFromModel", "RFE", "RFECV", "SequentialFeatureSelector"),
)


class Shape(IntEnum):
    """How a term depends on its column's value. `AFFINE` and `RISING` never fall, and `STEPS` changes only at cuts."""

    SAME = 0
    AFFINE = 1
    RISING = 2
    STEPS = 3
    ANY = 4


@dataclass(frozen=True)
class Term:
    """A function of the one column with that number. With `STEPS`, it is constant between the `levels` and at each."""

    column: int
    shape: Shape = Shape.SAME
    levels: tuple[float, ...] = ()
    #: Whether the model refuses every value but those levels.
    strict: bool = False


#: A feature is a weighted sum of terms.
Feature = frozenset[Term]
#: The number of every column that no attack can change.
CONSTANT = -1


class Transformer(ABC):
    """A step that is not scikit-learn's, and that tells by itself what becomes of the features."""

    @abstractmethod
    def follow(self, features: Sequence[Feature]) -> list[Feature]: ...


def follow(steps: Iterable[Any], features: Sequence[Feature]) -> list[Feature]:
    """The features that come out of the transformers `steps`."""
    for step in steps:
        if isinstance(step, Transformer):
            features = step.follow(features)
        elif step is not None and step != "passthrough":
            name = library_class(step)
            if name not in _FOLLOWERS:
                raise UnreadableError(f"the transformer {name} is not covered")
            features = _FOLLOWERS[name](step, features)
    return list(features)


def stepped(feature: Feature, levels: Iterable[Any], *, strict: bool = False) -> Feature:
    """The feature after a function that is constant between the `levels`, as an encoder of categories is."""
    (term,) = shaped(feature, Shape.ANY)
    (before,) = feature
    known = [level for level in levels if not pd.isna(level)]
    if before.shape == Shape.SAME and all(isinstance(level, Real) for level in known):
        term = Term(term.column, Shape.STEPS, tuple(map(float, known)), strict)
    return frozenset([term])


def shaped(feature: Feature, shape: Shape) -> Feature:
    if len(feature) > 1 and shape > Shape.AFFINE:
        raise UnreadableError("it mixes columns, and then transforms them further")
    return frozenset(t if t.shape == Shape.STEPS else replace(t, shape=max(t.shape, shape)) for t in feature)


def _each(features: Sequence[Feature], shape: Shape) -> list[Feature]:
    return [shaped(feature, shape) for feature in features]


def _scaler(step: Any, features: Sequence[Feature]) -> list[Feature]:
    return _each(features, Shape.RISING if getattr(step, "clip", False) else Shape.AFFINE)


def _function(step: Any, features: Sequence[Feature]) -> list[Feature]:
    if step.func is None:
        return list(features)
    if step.kw_args or step.func not in (np.log, np.log1p, np.log2, np.log10, np.sqrt, np.cbrt, np.arcsinh):
        raise UnreadableError("it has a FunctionTransformer with a function of its own")
    return _each(features, Shape.RISING)


def _imputer(step: Any, features: Sequence[Feature]) -> list[Feature]:
    # A missing value cannot be attacked, so only one that is written as a number matters.
    features = _each(features, Shape.SAME if pd.isna(step.missing_values) else Shape.ANY)
    kept = ~pd.isna(step.statistics_) | step.keep_empty_features
    flags = [features[at] for at in step.indicator_.features_] if step.add_indicator else []
    return [*(features[at] for at in np.flatnonzero(kept)), *_each(flags, Shape.AFFINE)]


def _encoder(step: Any, features: Sequence[Feature]) -> list[Feature]:
    name, found = library_class(step), []
    rare = getattr(step, "infrequent_categories_", None) or [None] * len(features)
    for at, (feature, categories) in enumerate(zip(features, step.categories_, strict=True)):
        width = len(step.classes_) if getattr(step, "target_type_", None) == "multiclass" else 1
        if name == "OneHotEncoder":
            width = len(categories) - (0 if rare[at] is None else len(rare[at]) - 1)
            width -= step.drop_idx_ is not None and step.drop_idx_[at] is not None
        found += [
            stepped(feature, categories, strict=getattr(step, "handle_unknown", None) == "error")
        ] * width
    return found


def _bins(step: Any, features: Sequence[Feature]) -> list[Feature]:
    widths = np.ones_like(step.n_bins_) if step.encode == "ordinal" else step.n_bins_
    each = zip(features, step.bin_edges_, widths, strict=True)
    return [binned for feature, edges, width in each for binned in [stepped(feature, edges[1:-1])] * width]


def _projection(step: Any, features: Sequence[Feature]) -> list[Feature]:
    # With its constant, it is never taken for a single term, which does not fall.
    return [frozenset([Term(CONSTANT)]).union(*_each(features, Shape.AFFINE))] * len(step.components_)


def _side_by_side(step: Any, features: Sequence[Feature]) -> list[Feature]:
    if step.transformer_weights:
        raise UnreadableError("its transformers have weights")
    if library_class(step) == "FeatureUnion":
        parts = [(part, features) for _, part in step.transformer_list]
    else:
        taken = step._transformer_to_input_indices
        parts = [(part, [features[at] for at in taken[name]]) for name, part, _ in step.transformers_]
    return [feature for part, given in parts if given and part != "drop" for feature in follow([part], given)]


_FOLLOWERS: dict[str, Callable[[Any, Sequence[Feature]], list[Feature]]] = {
    **dict.fromkeys(("StandardScaler", "MinMaxScaler", "MaxAbsScaler", "RobustScaler"), _scaler),
    **dict.fromkeys(("QuantileTransformer", "PowerTransformer"), lambda _, given: _each(given, Shape.RISING)),
    **dict.fromkeys(("OneHotEncoder", "OrdinalEncoder", "TargetEncoder"), _encoder),
    **dict.fromkeys(_SELECTORS, lambda step, given: [given[at] for at in step.get_support(indices=True)]),
    **dict.fromkeys(("PCA", "TruncatedSVD"), _projection),
    **dict.fromkeys(("ColumnTransformer", "FeatureUnion"), _side_by_side),
    "Pipeline": lambda step, given: follow((part for _, part in step.steps), given),
    "FunctionTransformer": _function,
    "SimpleImputer": _imputer,
    "KBinsDiscretizer": _bins,
}
