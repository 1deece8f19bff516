"""Give the evaluation a score for each class, from models that are not networks or that answer in another form."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.data.examples import class_key
from robustbench_lm.errors import EvaluationError, InputError
from robustbench_lm.models.boosters import as_estimator
from robustbench_lm.models.probe import scores_of

_SCORING = ("decision_function", "predict_proba")
#: Stands in for a probability of zero, as trees give.
_LEAST_PROBABILITY = 1e-30


def is_model(candidate: object) -> bool:
    """Whether `Predictor` can call it."""
    return callable(candidate) or any(hasattr(candidate, name) for name in (*_SCORING, "predict"))


class WithSurrogate(nn.Module):
    """A model, with a similar network that lends attacks its gradients."""

    def __init__(self, model: nn.Module, surrogate: nn.Module) -> None:
        super().__init__()
        self.model, self.surrogate = model, surrogate

    def forward(self, x: Tensor) -> Any:
        return self.model(x)

    @staticmethod
    def split(model: nn.Module) -> tuple[nn.Module, nn.Module | None]:
        return (model.model, model.surrogate) if isinstance(model, WithSurrogate) else (model, None)


class Predictor(nn.Module):
    """A function of NumPy arrays, or an estimator in the style of scikit-learn, as a module.

    An estimator's `predict` decides, and its scores guide the attacks. `classes` names the outputs: an estimator's
    own, or else the data's, where it answers with names. On a table, `feed` turns points into the model's rows.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not is_model(model):
            raise InputError(
                "the model must be a torch.nn.Module, a function, or an object with predict_proba, decision_function "
                f"or predict, not {type(model).__name__}"
            )
        self.owner = owner = getattr(model, "__self__", model)
        self.estimator = estimator = as_estimator(owner)
        method = getattr(model, "__name__", None) if owner is not model else None
        self.decide: Callable[..., Any] | None = None
        self.score: Callable[..., Any] = model
        if method == "predict" or (owner is model and hasattr(model, "predict")):
            self.decide = estimator.predict
        if self.decide or not callable(model):
            method = next((name for name in _SCORING if hasattr(estimator, name)), None)
            self.score, self.decide = getattr(estimator, method or "predict"), self.decide if method else None
        self.method, self.classes = method, tuple(map(str, getattr(estimator, "classes_", ())))
        names = list(map(str, getattr(estimator, "feature_names_in_", ())))
        # LightGBM makes up names for the columns of an array.
        self.feature_names = [] if names == [f"Column_{number}" for number in range(len(names))] else names
        self.width: int | None = getattr(estimator, "n_features_in_", None)
        self.threshold: float | None = None
        self.feed: Callable[[np.ndarray], Any] | None = None

    def adopt(self, names: Sequence[str], x: Tensor) -> None:
        """Take the data's classes as its own, if it has none and answers the inputs `x` with names."""
        with suppress(Exception):  # which the probe will meet too, and explain
            answer = np.asarray(self.score(self.inputs(x)))
            signed = answer.dtype.kind == "i" and any(name.startswith("-") for name in names)
            if not self.classes and answer.size == len(x) and (answer.dtype.kind in "OUS" or signed):
                self.classes = (*names, "(any other)")

    def decide_at(self, threshold: float) -> bool:
        """Decide by a threshold on the second class's probability, or else on its score. False if it has neither."""
        if self.method not in _SCORING:
            return False
        self.method = next(name for name in reversed(_SCORING) if hasattr(self.estimator, name))
        if not (0 < threshold < 1 if self.method == "predict_proba" else math.isfinite(threshold)):
            raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold:g}")
        self.score, self.decide, self.threshold = getattr(self.estimator, self.method), None, threshold
        return True

    def inputs(self, x: Tensor) -> Any:
        """The frame or array that the model is given for the points `x` [N, ...]."""
        array = x.detach().cpu().numpy()
        if self.feed:
            return self.feed(array)
        array = (array.reshape(len(array), -1) if self.width else array).copy()
        return pd.DataFrame(array, columns=self.feature_names) if self.feature_names else array

    def forward(self, x: Tensor) -> Tensor:
        given, score, decide = self.inputs(x), self.score, self.decide
        if (
            decide and self.method and _is_plain_pipeline(self.estimator)
        ):  # whose transformers need run only once
            given, last = (
                transformed((step for _, step in self.estimator.steps[:-1]), given),
                self.estimator[-1],
            )
            score, decide = getattr(last, self.method), last.predict
        answer = score(deepcopy(given) if decide else given)
        answer = answer.detach().cpu().numpy() if isinstance(answer, Tensor) else np.asarray(answer)
        if answer.size == len(x) and self.classes and self.method not in _SCORING:
            return F.one_hot(self._positions(answer), len(self.classes)).to(x)
        if answer.dtype.kind not in "fiub":
            raise InputError(f"the model must return numbers, not {answer!r:.60}")
        scores = scores_of(torch.from_numpy(answer.astype(np.float64)), len(x))
        if self.method == "predict_proba":
            # In float64, since probabilities within 1e-7 of 1 still tell an attack which way to go.
            scores = scores.clamp_min(_LEAST_PROBABILITY).log()
        elif self.method == "decision_function":
            scores = F.pad(scores, (1, 0)) if scores.shape[1] == 1 else self._by_class(scores)
        if (threshold := self.threshold) is not None:
            even = math.log(threshold / (1 - threshold)) if self.method == "predict_proba" else threshold
            decided = torch.from_numpy(answer.reshape(len(x), -1)[:, -1] >= threshold).long()
            scores = _led_by(scores - scores.new_tensor([0, even]), decided)
        elif decide:
            scores = _led_by(scores, self._positions(np.asarray(decide(given))))
        return scores.to(x)

    def _by_class(self, scores: Tensor) -> Tensor:
        """Where there is a score for each pair of classes, give each class its worst."""
        last = self.estimator
        while hasattr(last, "best_estimator_") or hasattr(last, "steps"):
            last = last.best_estimator_ if hasattr(last, "best_estimator_") else last.steps[-1][1]
        if getattr(last, "decision_function_shape", None) != "ovo":
            return scores
        count = len(self.classes)
        pairs, (first, second) = (
            scores.new_full((len(scores), count, count), math.inf),
            torch.triu_indices(count, count, 1),
        )
        pairs[:, first, second], pairs[:, second, first] = scores, -scores
        return pairs.amin(2)

    def _positions(self, labels: np.ndarray) -> Tensor:
        distinct, inverse = np.unique(labels.ravel(), return_inverse=True)
        if not self.classes:
            return torch.from_numpy(distinct.astype(np.int64)[inverse])
        known = {class_key(name): number for number, name in enumerate(self.classes)}
        known |= {name: number for number, name in enumerate(self.classes)}
        names = (name if name in known else class_key(name) for name in map(str, distinct))
        return torch.tensor([known.get(name, len(self.classes) - 1) for name in names])[inverse]

    def check_decisions(self, x: Tensor, rows: Any) -> None:
        """Refuse to go on unless the classes at the points `x` are those that `predict` gives the user's `rows`."""
        if self.decide and (
            differing := int((self(x).argmax(1) != self._positions(np.asarray(self.decide(rows)))).sum())
        ):
            raise EvaluationError(
                f"the model's own predict gives {differing} of {len(x)} clean rows another class than it does when "
                "they are evaluated. Is it random, or does it keep state between calls?"
            )


def transformed(steps: Iterable[Any], given: Any) -> Any:
    """What those steps of a pipeline make of their input."""
    for step in steps:
        given = given if step is None or step == "passthrough" else step.transform(given)
    return given


def _is_plain_pipeline(estimator: Any) -> bool:
    kind = type(estimator)
    return (kind.__module__, kind.__name__) == ("sklearn.pipeline", "Pipeline") and "predict" not in vars(
        estimator
    )


def _led_by(scores: Tensor, decided: Tensor) -> Tensor:
    """The scores with the `decided` class ahead by more than any rounding, since a decision is never in doubt."""
    top = scores.amax(1, keepdim=True)
    return scores.scatter(1, decided[:, None], top + 1e-3 * (1 + top.abs()))


class FromLabels(nn.Module):
    """One-hot scores for a model that returns class numbers. The last stands for every other number."""

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        self.model, self.classes = model, classes

    def forward(self, x: Tensor) -> Tensor:
        labels = scores_of(self.model(x), len(x))[:, 0].long()
        last = self.classes - 1
        return F.one_hot(labels.where((labels >= 0) & (labels < last), last), self.classes).float()


class FromProbability(nn.Module):
    """Both classes' probabilities, for a model that returns that of class 1."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        p = scores_of(self.model(x), len(x))
        return torch.cat([1 - p, p], 1)


def predictor_of(model: nn.Module) -> Predictor | None:
    """The function or estimator that `model` evaluates, unless something else changes its inputs or decisions."""
    while isinstance(model, WithSurrogate | FromLabels | FromProbability):
        model = model.model
    return model if isinstance(model, Predictor) else None
