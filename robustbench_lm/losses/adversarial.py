"""Losses that train on attacked inputs. Their inner searches run with the model in eval mode."""

from collections.abc import Callable
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import logit_margin, step_to_plane
from robustbench_lm.losses.basic import Loss
from robustbench_lm.models import at_least_float32, mode
from robustbench_lm.registry import register
from robustbench_lm.threat import NormName, Threat, get_norm

Share = Annotated[float, Field(ge=0, le=1)]


def _ramp(progress: float, warmup: float) -> float:
    """The share of eps to use at `progress`. A full budget from the start can leave a net predicting one class."""
    return min(1.0, progress / warmup) if warmup else 1.0


@torch.enable_grad()
def _ascend(
    objective: Callable[[Tensor], Tensor], x: Tensor, start: Tensor, threat: Threat, steps: int
) -> Tensor:
    """Projected gradient ascent, with steps that add up to 2.5 times the budget."""
    point = start
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(objective(point.requires_grad_()), point)
        point = threat.project(point.detach() + 2.5 * threat.eps / steps * threat.norm.steepest(gradient), x)
    return point


@register.loss("adversarial")
def adversarial(
    *, norm: NormName = "linf", eps: NonNegativeFloat = 0.1, steps: PositiveInt = 7, warmup: Share = 0.2
) -> Loss:
    """Cross-entropy on PGD examples (Madry et al. 2018). eps grows over the first `warmup` of the training."""

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        threat = Threat(norm, eps * _ramp(progress, warmup))
        with mode(model, training=False):
            start = threat.random_point(x)
            worst = _ascend(
                lambda point: F.cross_entropy(model(point), y, reduction="sum"), x, start, threat, steps
            )
        return F.cross_entropy(at_least_float32(model(worst)), y, reduction="none")

    return loss


def _divergence(clean: Tensor, perturbed: Tensor) -> Tensor:
    """KL(clean || perturbed) per example, from logits."""
    p, q = (at_least_float32(logits).log_softmax(1) for logits in (clean, perturbed))
    return (p.exp() * (p - q)).sum(1)


@register.loss("trades")
def trades(
    *,
    beta: NonNegativeFloat = 6.0,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    steps: PositiveInt = 7,
    warmup: Share = 0.2,
) -> Loss:
    """Clean cross-entropy plus `beta` times the largest KL divergence in the ball (Zhang et al. 2019)."""

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        threat = Threat(norm, eps * _ramp(progress, warmup))
        with mode(model, training=False), torch.no_grad():
            clean, start = model(x), threat.random_point(x)
            worst = _ascend(lambda point: _divergence(clean, model(point)).sum(), x, start, threat, steps)
        logits = at_least_float32(model(x))
        return F.cross_entropy(logits, y, reduction="none") + beta * _divergence(logits, model(worst))

    return loss


@register.loss("mma")
def mma(
    *,
    norm: NormName = "linf",
    d_max: PositiveFloat = 0.3,
    steps: PositiveInt = 7,
    clean_weight: Share = 1 / 3,
) -> Loss:
    """Cross-entropy at each example's own closest boundary point, within `d_max` (Ding et al. 2020).

    The point is sought by `steps` projections onto the linearised boundary. A misclassified example is its
    own closest point. The result is mixed with clean cross-entropy, which gets `clean_weight`.
    """

    @torch.enable_grad()
    def closest(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        point = x
        for step in range(steps):
            point = point.detach().requires_grad_()
            margin = logit_margin(at_least_float32(model(point)), y)
            (gradient,) = torch.autograd.grad(margin.sum(), point)
            point = point.detach()
            anchor = point.lerp(x, 1 / (1 + step))
            remaining = margin.detach() + (gradient * (anchor - point)).flatten(1).sum(1)
            point = step_to_plane(anchor, remaining, gradient, Threat(norm))
        return point

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        with mode(model, training=False):
            point = closest(model, x, y)
        clean = F.cross_entropy(at_least_float32(model(x)), y, reduction="none")
        boundary = F.cross_entropy(at_least_float32(model(point)), y, reduction="none")
        near = get_norm(norm).length(point - x) < d_max
        return clean_weight * clean + (1 - clean_weight) * near * boundary

    return loss
