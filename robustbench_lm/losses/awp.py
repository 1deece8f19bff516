"""Adversarial weight perturbation (Wu, Xia and Wang, NeurIPS 2020)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.func import functional_call

from robustbench_lm.losses.adversarial import InputRange, pgd_examples
from robustbench_lm.losses.basic import Loss, Share, ramp
from robustbench_lm.losses.calls import local, taking_gradients
from robustbench_lm.models import at_least_float32
from robustbench_lm.models.layers import eager
from robustbench_lm.registry import register
from robustbench_lm.threat import NormName, Threat


@register.loss("awp")
def awp(
    *,
    gamma: NonNegativeFloat = 0.01,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    steps: PositiveInt = 7,
    step_size: PositiveFloat | None = None,
    warmup: Share = 0.2,
    bounds: tuple[float, float] = (0.0, 1.0),
) -> Loss:
    """Cross-entropy on PGD examples, at weights moved up that loss by `gamma` times their norm (Wu et al. 2020).

    Each weight matrix and filter bank moves along its own gradient. The model's weights stay as they are, and get
    the gradient at the moved ones.
    """
    box = InputRange(bounds)

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        share = ramp(progress, warmup)
        threat, size = Threat(norm, eps * share, box.bounds), step_size and step_size * share
        worst = pgd_examples(model, box.checked(x), y, threat, steps, size, x.dtype).to(x.dtype)
        model = (
            model.module if isinstance(model, nn.DataParallel) else model
        )  # whose weights cannot be swapped
        moves = _uphill(local(model), worst, y)
        moved = {name: w + gamma * moves[w] for name, w in model.named_parameters() if w in moves}
        return _cross_entropy(model, moved, worst, y)

    return loss


def _cross_entropy(model: nn.Module, replaced: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
    with eager():
        return F.cross_entropy(
            at_least_float32(functional_call(model, replaced, x.clone())), y, reduction="none"
        )


def _uphill(model: nn.Module, x: Tensor, y: Tensor) -> dict[Tensor, Tensor]:
    """For each trained matrix, the loss's gradient scaled to the matrix's own norm. Batch norm keeps no trace."""
    weights = {name: w for name, w in model.named_parameters() if w.ndim > 1 and w.requires_grad}
    if not weights:
        return {}
    copies = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    total = _cross_entropy(model, copies | buffers, x, y).sum()
    gradients = torch.autograd.grad(total, list(copies.values()), materialize_grads=True)
    directions = (
        F.normalize(at_least_float32(g).flatten(), dim=0).view(g.shape).to(g.dtype) for g in gradients
    )
    return {
        w: w.detach().norm() * direction for w, direction in zip(weights.values(), directions, strict=True)
    }
