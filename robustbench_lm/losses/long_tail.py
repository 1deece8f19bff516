"""Losses for classes of very unequal sizes."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.losses.basic import Share
from robustbench_lm.losses.cosine import CosineHead
from robustbench_lm.models import at_least_float32
from robustbench_lm.registry import register


class ClassSizes(nn.Module):
    """A loss that is told each class's count of training labels. A class without any counts as one."""

    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(0))

    def prepare(self, model: nn.Module, *, class_counts: Tensor) -> None:
        self.counts = torch.as_tensor(class_counts).clamp_min(1).float().to(next(model.parameters()).device)

    def sizes(self) -> Tensor:
        if not len(self.counts):
            raise InputError(
                "this loss needs the classes' sizes: call loss.prepare(model, class_counts=...) once"
            )
        return self.counts


class LogitAdjusted(ClassSizes):
    def __init__(self, tau: float) -> None:
        super().__init__()
        self.tau = tau

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        prior = self.sizes() / self.sizes().sum()
        return F.cross_entropy(at_least_float32(model(x)) + self.tau * prior.log(), y, reduction="none")


@register.loss("logit-adjusted")
def logit_adjusted(*, tau: NonNegativeFloat = 1.0) -> LogitAdjusted:
    """Cross-entropy on the logits plus `tau` times the log of each class's share (Menon et al. 2021)."""
    return LogitAdjusted(tau)


class Ldam(ClassSizes, CosineHead):
    def __init__(self, scale: float, margin: float, reweight_from: float | None, beta: float) -> None:
        super().__init__()
        self.scale, self.margin, self.reweight_from, self.beta = scale, margin, reweight_from, beta

    def prepare(self, model: nn.Module, *, class_counts: Tensor) -> None:
        super().prepare(model, class_counts=class_counts)
        self.after_step(model)

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        sizes = self.sizes()[y]
        margins = self.margin * (self.sizes().min() / sizes) ** 0.25
        values = self.cross_entropy(model, x, y, self.scale, lambda cosine: cosine - margins[:, None])
        if self.reweight_from is None or progress < self.reweight_from:
            return values
        weights = 1 / (1 - self.beta ** sizes.double())
        return values * (weights / weights.mean()).to(values.dtype)


@register.loss("ldam")
def ldam(
    *,
    scale: PositiveFloat = 30.0,
    margin: NonNegativeFloat = 0.5,
    reweight_from: Share | None = 0.8,
    beta: Annotated[float, Field(ge=0, lt=1)] = 0.9999,
) -> Ldam:
    """Cross-entropy on scaled cosines, with a margin that is larger for rarer classes (Cao et al. 2019).

    The margin is proportional to n^(-1/4) for a class of n examples, and is `margin` for the rarest. From the share
    `reweight_from` of the training on, a batch's mean is weighted by 1 / (1 - beta^n).
    """
    return Ldam(scale, margin, reweight_from, beta)
