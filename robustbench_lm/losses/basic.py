"""Losses that need only the logits."""

from collections.abc import Callable
from typing import Annotated, Protocol

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from robustbench_lm.models import at_least_float32
from robustbench_lm.registry import register

Share = Annotated[float, Field(ge=0, le=1)]


class Loss(Protocol):
    def __call__(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        """One value per example [N]. `progress` is the fraction of the training that is done."""


def ramp(progress: float, warmup: float) -> float:
    """Rises from 0 to 1 over the first `warmup` of the training."""
    return min(1.0, progress / warmup) if warmup else 1.0


def of_log_softmax(value: Callable[[Tensor, Tensor], Tensor]) -> Loss:
    """Make a loss from `value(the label's log-probability [N], all log-probabilities [N, K])`."""

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        log_p = at_least_float32(model(x)).log_softmax(1)
        return value(log_p.gather(1, y[:, None])[:, 0], log_p)

    return loss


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
