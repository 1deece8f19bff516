"""The forms into which an estimator is read: linear scores, or sums of trees."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import sparse, special


class UnreadableError(Exception):
    """The model is not one whose decisions can be read with certainty. The message says why."""


def library_class(thing: Any) -> str:
    """The name of its class, if that is a library's own. A subclass or a replaced method may do anything."""
    kind = type(thing)
    own = kind.__module__.partition(".")[0] in ("sklearn", "xgboost", "lightgbm")
    own &= getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    replaced = any(callable(getattr(kind, name, None)) for name in getattr(thing, "__dict__", ()))
    if not own or replaced:
        raise UnreadableError(
            f"{kind.__name__} is not from scikit-learn, XGBoost or LightGBM, or was altered"
        )
    return kind.__name__


def dense(features: Any, dtype: type = np.float64) -> np.ndarray:
    """A frame, an array or a sparse matrix as float64, after rounding to `dtype`."""
    if sparse.issparse(features):
        features = features.toarray()
    elif hasattr(features, "iloc"):
        features = features.astype(dtype)
    return np.asarray(features, dtype).astype(np.float64, copy=False)


def by_class(scores: np.ndarray) -> np.ndarray:
    """One score z [N] stands for the two scores 0 and z."""
    scores = np.asarray(scores, np.float64).reshape(len(scores), -1)
    return np.pad(scores, ((0, 0), (1, 0))) if scores.shape[1] == 1 else scores


def logistic(slope: float = 1.0) -> Callable[[float], float]:
    """The `lead` of a model whose probability is the logistic function of `slope` times its score."""
    return lambda probability: float(special.logit(probability)) / slope


@dataclass(frozen=True, kw_only=True)
class Form:
    """How an estimator's scores follow from its features, which are what the pipeline before it puts out."""

    #: The estimator's own scores [N, K] for some features, against which the form is checked.
    scores: Callable[[Any], np.ndarray]
    #: The features as float64 [N, Z], as the estimator compares or weighs them.
    values: Callable[[Any], np.ndarray] = dense
    #: With two classes: the lead of the second score at which that class has a given probability.
    lead: Callable[[float], float] | None = None
    #: The features that `values` encodes, with the categories of each.
    categories: Mapping[int, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Linear(Form):
    """The scores are `weights` [K, Z] times the features, plus `bias` [K]. The largest decides."""

    weights: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True, kw_only=True)
class OneVsOne(Linear):
    """Each pair of classes, in the order of `np.triu_indices`, has a score that votes for the first if positive.

    A tie in votes goes to the first class, or with `by_scores` to the one with the larger sum of scores.
    """

    classes: int
    by_scores: bool


@dataclass(frozen=True)
class Tree:
    """A tree's nodes [n], from its root. A value goes left if it is at most `threshold`, and a leaf's `left` is -1.

    The nodes in `members` send those whole numbers left instead. A leaf adds `value` [n, V] to the scores of the V
    `classes`.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_left: np.ndarray
    value: np.ndarray
    classes: Sequence[int]
    members: Mapping[int, Sequence[int]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Trees(Form):
    """The scores are the sums of the trees' leaves, plus constants that `scores` shows. The largest decides."""

    trees: Sequence[Tree]
    classes: int
    #: The type in which the estimator adds up its leaves.
    dtype: type = np.float64
    #: A value that counts as missing.
    blank: float = np.nan
    #: Whether it takes what a sparse matrix leaves out for missing, and not for zero.
    sparse_is_missing: bool = False
    #: Whether the leaves are votes with no constant, so that the decision depends on their sums alone.
    votes: bool = False
