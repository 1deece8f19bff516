"""Early-learning regularisation (Liu, Niles-Weed, Razavian and Fernandez-Granda, NeurIPS 2020)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.models import at_least_float32, head_of
from robustbench_lm.registry import register

_LEAST = 1e-4


class EarlyLearning(nn.Module):
    """Keeps a running mean of each example's predictions, and rewards agreement with it."""

    targets: Tensor

    def __init__(self, weight: float, beta: float) -> None:
        super().__init__()
        self.weight, self.beta = weight, beta
        self.register_buffer("targets", torch.zeros(0, 0))

    def prepare(self, model: nn.Module, *, examples: int, classes: int | None = None) -> None:
        device = next(model.parameters()).device
        self.targets = torch.zeros(examples, classes or head_of(model).out_features, device=device)

    def forward(
        self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0, index: Tensor | None = None
    ) -> Tensor:
        if index is None or not len(self.targets):
            raise InputError(
                "elr keeps a target for each training example: call loss.prepare(model, examples=N) once, "
                "and give each batch's positions as loss(model, x, y, index=...)"
            )
        logits = at_least_float32(model(x))
        p = logits.softmax(1).clamp(_LEAST, 1 - _LEAST)
        targets = F.normalize(p.detach(), p=1).lerp(self.targets[index].to(p), self.beta)
        self.targets[index] = targets.to(self.targets)
        return F.cross_entropy(logits, y, reduction="none") + self.weight * (-(p * targets).sum(1)).log1p()


@register.loss("elr")
def elr(*, weight: NonNegativeFloat = 7.0, beta: Annotated[float, Field(ge=0, lt=1)] = 0.9) -> EarlyLearning:
    """Cross-entropy plus `weight` times log(1 - <p, t>), where t averages the example's past predictions p.

    t starts at zero, and keeps the share `beta` of itself each time that the example is seen.
    """
    return EarlyLearning(weight, beta)
