"""Cross-Lipschitz regularisation (Hein and Andriushchenko, NeurIPS 2017)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.losses.basic import Loss
from robustbench_lm.losses.calls import logits_at, taking_gradients, twice_differentiable
from robustbench_lm.losses.gradients import BatchNormRule, per_example_gradients
from robustbench_lm.models import at_least_float32
from robustbench_lm.registry import register


@register.loss("cross-lipschitz")
def cross_lipschitz(
    *,
    weight: NonNegativeFloat = 0.06,
    projections: PositiveInt | None = None,
    batch_norm: Annotated[BatchNormRule, KEYED_IF_SET] = "per-example",
) -> Loss:
    """Cross-entropy plus `weight` times the mean over class pairs of |grad f_l - grad f_m|^2 at the input.

    That takes a backward pass for each class but one. With `projections` it takes that many, along random signs
    of the logits, for an unbiased estimate of the same value and gradient. `batch_norm` is as for `large_margin`.
    """

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        x = x.detach().requires_grad_()
        with twice_differentiable(model):
            logits = logits_at(model, x)
        classes = logits.shape[1]
        # The sum over pairs is 2K times the sum of squared distances from the mean gradient.
        centred = logits - logits.mean(1, keepdim=True)
        if projections:
            signs = 2 * torch.randint(2, (projections, *logits.shape), device=x.device) - 1
            outputs = (signs * centred).sum((1, 2)) / projections**0.5
        else:
            outputs = _contrasts(centred.sum(0))
        with per_example_gradients(logits, differentiable=True, batch_norm=batch_norm):
            gradients = [torch.autograd.grad(output, x, create_graph=True)[0] for output in outputs]
        spread = sum(at_least_float32(gradient).square().flatten(1).sum(1) for gradient in gradients)
        return F.cross_entropy(logits, y, reduction="none") + weight * 2 / classes * spread

    return loss


def _contrasts(centred: Tensor) -> Tensor:
    """K values that sum to zero, as K - 1 with the same sum of squares: a reflection makes the last one zero."""
    return centred[:-1] + centred[-1] / (len(centred) ** 0.5 - 1)
