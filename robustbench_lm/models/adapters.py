"""Give the evaluation a score for each class, from models that are not networks or that answer in another form."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.data.csv_file import column_key
from robustbench_lm.data.examples import class_key, is_number
from robustbench_lm.errors import InputError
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
    own, or else the data's, where it answers with names. `columns` and `whole` describe a table's features.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not is_model(model):
            raise InputError(
                "the model must be a torch.nn.Module, a function, or an object with predict_proba, decision_function "
                f"or predict, not {type(model).__name__}"
            )
        self.threshold: float | None = None
        self.owner = owner = getattr(model, "__self__", model)
        method = getattr(model, "__name__", None) if owner is not model else None
        self.decide: Callable[..., Any] | None = None
        self.score: Callable[..., Any] | None = model
        if method == "predict" or (owner is model and hasattr(model, "predict")):
            self.decide = owner.predict
        if self.decide or not callable(model):
            method = next((name for name in _SCORING if hasattr(owner, name)), None)
            self.score = getattr(owner, method) if method else None
        if self.score is None:
            self.score, self.decide = self.decide, None
        self.method, self.classes = method, tuple(map(str, getattr(owner, "classes_", ())))
        self.columns: tuple[str, ...] = ()
        self.whole: tuple[int, ...] = ()

    def adopt(self, names: Sequence[str], x: Tensor) -> None:
        """Take the data's classes as its own, if it has none and answers the inputs `x` with names."""
        with suppress(Exception):  # which the probe will meet too, and explain
            answer = np.asarray(self._call(self.score, x))
            signed = answer.dtype.kind == "i" and any(name.startswith("-") for name in names)
            if not self.classes and answer.size == len(x) and (answer.dtype.kind in "OUS" or signed):
                self.classes = (*names, "(any other)")

    def forward(self, x: Tensor) -> Tensor:
        answer = self._call(self.score, x)
        answer = answer.detach().cpu().numpy() if isinstance(answer, Tensor) else np.asarray(answer)
        if answer.size == len(x) and self.classes and self.method not in _SCORING:
            return F.one_hot(self._positions(answer), len(self.classes)).to(x)
        if answer.dtype.kind not in "fiub":
            raise InputError(f"the model must return numbers, not {answer!r:.60}")
        scores = scores_of(torch.from_numpy(answer.astype(np.float64)), len(x))
        if self.method in _SCORING:
            # In float64, since probabilities within 1e-7 of 1 still tell an attack which way to go.
            scores = scores.clamp_min(_LEAST_PROBABILITY).log() if self.method == "predict_proba" else scores
            scores = F.pad(scores, (1, 0)) if scores.shape[1] == 1 and self.method == _SCORING[0] else scores
        if self.decide:
            decided = self._positions(np.asarray(self._call(self.decide, x)))[:, None]
            lift = (
                scores.amax(1, keepdim=True)
                - scores.gather(1, decided)
                + 1e-3 * (1 + scores.amax(1, True).abs())
            )
            tied = (scores >= scores.gather(1, decided)).sum(1, keepdim=True) > 1
            scores = scores.scatter_add(1, decided, lift * tied)
        return scores.to(x)

    def _positions(self, labels: np.ndarray) -> Tensor:
        distinct, inverse = np.unique(labels.ravel(), return_inverse=True)
        if not self.classes:
            return torch.from_numpy(distinct.astype(np.int64)[inverse])
        known = {class_key(name): number for number, name in enumerate(self.classes)}
        return torch.tensor([known.get(class_key(str(label)), len(known) - 1) for label in distinct])[inverse]

    def _call(self, function: Any, x: Tensor) -> Any:
        return function(self.inputs(x))

    def inputs(self, x: Tensor) -> Any:
        """The frame or array that the model is given for the points `x` [N, ...]."""
        array = x.detach().cpu().numpy().copy()
        if self.whole:
            array[:, self.whole] = array[:, self.whole].round()
        if hasattr(self.owner, "n_features_in_"):
            array = array.reshape(len(array), -1)
        names = getattr(self.owner, "feature_names_in_", None)
        return array if names is None else self._frame(array, list(names))

    def _frame(self, array: np.ndarray, names: Sequence[str]) -> pd.DataFrame:
        """The features under the names that the estimator was fitted on, with one-hot groups as text if it wants."""
        if not self.columns:
            return pd.DataFrame(array, columns=names)
        keys, found = [column_key(name.replace("=", "_")) for name in self.columns], {}
        for name in names:
            group = [
                p
                for p, column in enumerate(self.columns)
                if column_key(column).startswith(f"{column_key(name)}=")
            ]
            if (key := column_key(name.replace("=", "_"))) in keys:
                found[name] = array[:, keys.index(key)]
            elif group:
                categories = [self.columns[position].partition("=")[2] for position in group]
                values = np.array(categories, dtype=int if all(map(is_number, categories)) else object)
                found[name] = values[array[:, group].argmax(1)]
            else:
                raise InputError(f"the model takes the column {name!r}, which is not among the features")
        return pd.DataFrame(found)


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
