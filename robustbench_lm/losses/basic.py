"""Losses that need only the logits."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.models import at_least_float32
from robustbench_lm.registry import register


class Loss(Protocol):
    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        """One value per example [N]. `progress` is the fraction of the training that is done."""


@register.loss("cross-entropy")
def cross_entropy() -> Loss:
    """Softmax cross-entropy."""

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        return F.cross_entropy(at_least_float32(model(x)), y, reduction="none")

    return loss


@register.loss("hinge")
def hinge() -> Loss:
    """One-vs-rest hinge: the sum over classes of max(0, 1 - t f), with t = 1 for the label and else -1."""
    return _one_vs_rest(power=1)


@register.loss("l2-svm")
def l2_svm() -> Loss:
    """One-vs-rest squared hinge (Tang 2013)."""
    return _one_vs_rest(power=2)


def _one_vs_rest(power: int) -> Loss:
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        logits = at_least_float32(model(x))
        signs = logits.new_full(logits.shape, -1).scatter_(1, y[:, None], 1)
        return (1 - signs * logits).relu().pow(power).sum(1)

    return loss
