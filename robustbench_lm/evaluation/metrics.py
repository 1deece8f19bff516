"""Registered metrics: the built-in ones, and how any is computed on a trained model."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.data.dataset import as_tensor
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation.context import device_of, eval_mode, with_smaller_batches
from robustbench_lm.hooks import Hook
from robustbench_lm.registry import Spec, register

#: Every study measures these, wherever they apply.
ALWAYS = ("balanced_accuracy", "wrong_label_auc")
#: What a metric may ask about the training examples, each with its column in training_examples.csv.gz.
TRAINING = {"train_label": "label", "given_label": "given_label", "mean_margin": "mean_margin"}


@register.metric("balanced_accuracy")
def balanced_accuracy() -> Callable[..., float]:
    """The mean over the test split's classes of each one's accuracy."""

    def metric(logits: Tensor, y: Tensor) -> float:
        sizes = y.bincount()
        right = y[logits.argmax(1) == y].bincount(minlength=len(sizes))
        return (right.cpu().double() / sizes.cpu()).nanmean().item()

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


class Metrics:
    """Computes metrics of one model. `training` has the columns of its training examples, if they were recorded."""

    def __init__(self, model: nn.Module, test: Split, training: Mapping[str, np.ndarray]) -> None:
        self.model, self.test, self.training = model, test, training
        self.device = device_of(model, test.y.device)

    def compute(self, spec: Spec) -> tuple[float, int] | None:
        """The value and the number of examples behind it, or None where the metric does not apply."""
        offered: dict[str, Callable[[], Any]] = {
            "model": lambda: self.model,
            "x": lambda: self.test.inputs().to(self.device, copy=True),
            "y": lambda: self.test.y.to(self.device, copy=True),
            "logits": lambda: self._logits.clone(),
        }
        offered |= {name: partial(self._column, column) for name, column in TRAINING.items()}
        with located(f"metric {spec.name}"):
            hook = Hook(spec.build(), "it", offered)
            of_training = bool(TRAINING.keys() & hook.keywords)
            if of_training and not self.training:
                return None
            with eval_mode(self.model):
                result = hook.call_lazily(offered)
            if result is None:
                return None
            values = as_tensor(result, "its result").cpu().double()
            if values.ndim > 1:
                raise InputError(
                    f"expected a number or one for each example, not shape {tuple(values.shape)}"
                )
        count = (
            values.numel()
            if values.numel() > 1
            else len(self.training["label"] if of_training else self.test)
        )
        return values.mean().item(), count

    def _column(self, name: str) -> Tensor:
        return torch.tensor(self.training[name], device=self.device)

    @cached_property
    def _logits(self) -> Tensor:
        @torch.no_grad()
        def in_batches(size: int) -> Tensor:
            batches = torch.arange(len(self.test)).split(size)
            return torch.cat([self.model(self.test.inputs(rows).to(self.device)) for rows in batches])

        return with_smaller_batches(in_batches, default_batch_size(self.test.input_shape))
