"""L-Softmax's successors, which put a margin on the cosine between the features and the label's weight row."""

import math
from collections.abc import Callable
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.losses.basic import Loss
from robustbench_lm.losses.calls import InputCheck, with_head_logits
from robustbench_lm.models import at_least_float32, head_of
from robustbench_lm.registry import register


class CosineHead(nn.Module):
    """A loss on the cosines between the features and the head's rows.

    `after_step` keeps the rows at length 1 and the bias at 0. The model's own logits are then the cosines times
    the features' length, so it predicts the nearest class by angle and needs no other head.
    """

    def __init__(self) -> None:
        super().__init__()
        self.check = InputCheck()

    def cross_entropy(
        self, model: nn.Module, x: Tensor, y: Tensor, scale: float, penalise: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Cross-entropy on `scale` times the cosines, where the label's [N, 1] goes through `penalise` first."""
        scaled = []

        def compute(features: Tensor, weight: Tensor) -> Tensor:
            cosines, label = _directions(features) @ F.normalize(weight).T, y[:, None]
            scaled.append(scale * cosines.scatter(1, label, penalise(cosines.gather(1, label))))
            return scaled[-1]

        logits = with_head_logits(model, x, compute)
        if self.check.due(x) and _reorders(scaled[-1], logits, head_of(model).bias):
            raise InputError(
                "a cosine loss needs a model that predicts its last torch.nn.Linear layer's largest output, "
                "and what follows that layer in this one changes the order of the classes"
            )
        return F.cross_entropy(logits, y, reduction="none")

    def after_step(self, model: nn.Module) -> None:
        head = head_of(model)
        weight = head.weight.detach()
        weight.copy_(F.normalize(at_least_float32(weight)))
        if head.bias is not None:
            head.bias.detach().zero_()


class CosineLoss(CosineHead):
    """A margin on the label's cosine that is the same for every class."""

    def __init__(self, scale: float, penalise: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.scale, self.penalise = scale, penalise

    def prepare(self, model: nn.Module, **_: object) -> None:
        self.after_step(model)

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        return self.cross_entropy(model, x, y, self.scale, self.penalise)


def _directions(rows: Tensor) -> Tensor:
    """The rows at length 1. A row of zeros gets no gradient, where `normalize` would multiply it by 1e12."""
    return F.normalize(rows) * rows.any(1, keepdim=True)


def _reorders(head_logits: Tensor, logits: Tensor, bias: Tensor | None) -> bool:
    best = (head_logits if bias is None else head_logits + bias).argmax(1, keepdim=True)
    return bool((logits.gather(1, best) < logits).any())


@register.loss("cosface")
def cosface(*, scale: PositiveFloat = 16.0, margin: NonNegativeFloat = 0.35) -> Loss:
    """Cross-entropy on scaled cosines, with `margin` taken from the label's (Wang et al. 2018)."""
    return CosineLoss(scale, lambda cosine: cosine - margin)


@register.loss("arcface")
def arcface(*, scale: PositiveFloat = 16.0, margin: Annotated[float, Field(ge=0, le=1.5)] = 0.5) -> Loss:
    """Cross-entropy on scaled cosines, with `margin` radians added to the label's angle (Deng et al. 2019)."""

    def penalise(cosine: Tensor) -> Tensor:
        limit = 1 - torch.finfo(cosine.dtype).eps
        angle = cosine.clamp(-limit, limit).acos() + margin
        # Beyond pi the cosine would rise again, so a fixed amount is taken from it there.
        return angle.cos().where(angle <= math.pi, cosine - margin * math.sin(margin))

    return CosineLoss(scale, penalise)
