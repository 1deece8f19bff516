"""Registered metrics: the built-in ones, and how any is computed on a trained model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.data.split import as_tensor
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches
from robustbench_lm.hooks import Hook
from robustbench_lm.registry import Spec, register
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import NORMS

#: Every study measures these, wherever they apply.
ALWAYS = ("balanced_accuracy", "wrong_label_auc")
#: What a metric may ask about the training examples, each with its column in training_examples.csv.gz.
TRAINING = {"train_label": "label", "given_label": "given_label", "mean_margin": "mean_margin"}
_OF_ATTACKS = ("margin_upper", "threats")
_KEYWORDS = ("model", "x", "y", "logits", "robust", *_OF_ATTACKS, *TRAINING)

Threats = Mapping[str, tuple[float, ...]]


def class_accuracies(right: Tensor, y: Tensor) -> Tensor:
    """Each class's share of `right` examples, on the CPU. NaN for a class without any example."""
    right, y = right.cpu(), y.cpu()
    return y.bincount(right.double()) / y.bincount()


@register.metric("balanced_accuracy")
def balanced_accuracy() -> Callable[..., float]:
    """The mean over the test split's classes of each one's accuracy."""
    return lambda logits, y: class_accuracies(logits.argmax(1) == y, y).nanmean().item()


@register.metric("worst_class_accuracy")
def worst_class_accuracy() -> Callable[..., Tensor]:
    """The accuracy of the weakest class, without attack and under each threat."""
    return lambda robust, y: robust[y == int(class_accuracies(robust, y).nan_to_num(torch.inf).argmin())]


@register.metric("union_accuracy")
def union_accuracy() -> Callable[..., Tensor | None]:
    """The share of examples that are robust under every threat at once."""

    def metric(margin_upper: Mapping[str, Tensor], threats: Threats) -> Tensor | None:
        robust = [margin_upper[name] > max(levels) for name, levels in threats.items()]
        return torch.stack(robust).all(0) if robust else None

    return metric


@register.metric("calibration_error", better="lower")
def calibration_error(*, bins: PositiveInt = 15) -> Callable[..., float]:
    """The expected gap between confidence and accuracy, over `bins` equally wide ranges of confidence."""

    def metric(logits: Tensor, y: Tensor) -> float:
        confidence, predicted = logits.cpu().double().softmax(1).max(1)
        gaps = confidence - (predicted == y.cpu()).double()
        return ((confidence * bins).ceil().long().bincount(gaps).abs().sum() / len(y)).item()

    return metric


@register.metric("wrong_label_auc")
def wrong_label_auc() -> Callable[..., float | None]:
    """The chance that a wrongly labelled training example has a lower mean margin than a rightly labelled one."""

    def metric(train_label: Tensor, given_label: Tensor, mean_margin: Tensor) -> float | None:
        wrong = (given_label != train_label).cpu()
        if wrong.all() or not wrong.any():
            return None
        from sklearn.metrics import roc_auc_score

        return roc_auc_score(wrong, -mean_margin.cpu())

    return metric


@dataclass(frozen=True)
class Attacked:
    """The attacked test examples, and by threat each one's distance to the closest adversarial example found."""

    examples: Split
    distance: Mapping[str, Tensor]
    threats: Threats


class Metrics:
    """Computes the metrics of the model that `load` makes on `device`.

    Each gets a model, tensors and random numbers of its own, so that none can change another. `training` has the
    columns of the training examples, if they were recorded.
    """

    def __init__(
        self,
        load: Callable[[], nn.Module],
        device: torch.device,
        test: Split,
        training: Mapping[str, np.ndarray],
        attacked: Attacked | None = None,
        seed: int = 0,
    ) -> None:
        self.load, self.device, self.seed = load, device, seed
        self.test, self.training, self.attacked = test, training, attacked
        self._logits: dict[bool, Tensor] = {}

    @classmethod
    def rehearsal(cls, model: nn.Module, sample: Split) -> "Metrics":
        """Offer everything that a metric may ask for, made up for an untrained model and a few examples."""
        labels = sample.y.numpy()
        training = {"label": labels, "given_label": labels, "mean_margin": np.ones(len(sample), np.float32)}
        distance: dict[str, Tensor] = dict.fromkeys(NORMS, torch.linspace(0, 1, len(sample)).double())
        attacked = Attacked(sample, distance, dict.fromkeys(NORMS, (0.1,)))
        return cls(lambda: model, sample.y.device, sample, training, attacked)

    def compute(self, spec: Spec) -> list[dict[str, Any]]:
        """Each `value`, with the number `n` of examples behind it and any `attack`, `threat` and `eps`."""
        with located(f"metric {spec.name}"), seeded(self.seed, "metric", device=self.device):
            hook = Hook(spec.build(), "it", _KEYWORDS)
            found = [(where, self._call(hook, where)) for where in self._places(set(hook.keywords))]
        return [where | result for where, result in found if result]

    @staticmethod
    def sees_attacks(spec: Spec) -> bool:
        with located(f"metric {spec.name}"), seeded(0, "metric"):
            return not {"robust", *_OF_ATTACKS}.isdisjoint(Hook(spec.build(), "it", _KEYWORDS).keywords)

    def _places(self, asked: set[str]) -> Iterator[dict[str, Any]]:
        """Yield the attack and threat of each value that a metric with these keywords has."""
        if asked & TRAINING.keys() and not self.training:
            return
        if asked.isdisjoint(_OF_ATTACKS):
            yield {}
        if self.attacked and "robust" in asked:
            for name, levels in self.attacked.threats.items():
                yield from ({"attack": "worst_case", "threat": name, "eps": level} for level in levels)
        elif self.attacked and not asked.isdisjoint(_OF_ATTACKS):
            yield {"attack": "worst_case"}

    def _call(self, hook: Hook, where: Mapping[str, Any]) -> dict[str, Any] | None:
        data, own = self._examples(bool(where)), partial(Tensor.to, device=self.device, copy=True)
        with ExitStack() as stack, torch.enable_grad():
            offered: dict[str, Callable[[], Any]] = {
                "model": partial(self._model, stack),
                "x": lambda: own(data.inputs()),
                "y": lambda: own(data.y),
                "logits": lambda: own(self._predict(bool(where))),
                "robust": lambda: self._predict(False).argmax(1) == own(data.y),
            }
            if where and (attacked := self.attacked):
                offered |= {
                    "robust": lambda: own(attacked.distance[where["threat"]] > where["eps"]),
                    "margin_upper": lambda: {norm: own(d) for norm, d in attacked.distance.items()},
                    "threats": lambda: dict(attacked.threats),
                }
            offered |= {name: partial(self._column, column) for name, column in TRAINING.items()}
            if (result := hook.call_lazily(offered)) is None:
                return None
        values = as_tensor(result, "its result").cpu().double()
        if values.ndim > 1:
            raise InputError(f"expected a number or one for each example, not shape {tuple(values.shape)}")
        everything = self.training["label"] if TRAINING.keys() & hook.keywords else data
        return {"value": values.mean().item(), "n": values.numel() if values.numel() > 1 else len(everything)}

    def _examples(self, attacked: bool) -> Split:
        return self.attacked.examples if attacked and self.attacked else self.test

    def _model(self, stack: ExitStack) -> nn.Module:
        stack.enter_context(eval_mode(model := self.load()))
        return model

    def _column(self, name: str) -> Tensor:
        return torch.tensor(self.training[name], device=self.device)

    def _predict(self, attacked: bool) -> Tensor:
        data = self._examples(attacked)

        @torch.no_grad()
        def in_batches(size: int) -> Tensor:
            batches = torch.arange(len(data)).split(size)
            return torch.cat([model(data.inputs(rows).to(self.device)) for rows in batches])

        if attacked not in self._logits:
            # Seeded apart, so that a metric draws the same numbers whether or not it is the first to ask.
            with seeded(self.seed, "logits", device=self.device), eval_mode(model := self.load()):
                self._logits[attacked] = with_smaller_batches(
                    in_batches, default_batch_size(data.input_shape)
                )
        return self._logits[attacked]
