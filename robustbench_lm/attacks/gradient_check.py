"""Test whether gradients are true, against finite differences."""

from itertools import product

import torch
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, top_wrong_classes
from robustbench_lm.attacks.target import Target
from robustbench_lm.threat import L2, LINF, Threat

_DIRECTIONS = 6
#: Steps for finite differences, as shares of the input range. The larger are for models that round.
_STEPS = (3e-4, 1e-2, 5e-2)
#: A gradient is trusted if its cosine with the finite differences is at least this, on average.
TRUSTED = 0.85


def gradient_agreement(
    model: Target, estimators: list[Target], x: Tensor, y: Tensor, threat: Threat
) -> float:
    """Compare gradients near the points `x` [N, ...] with finite differences in random directions.

    Returns the mean cosine between the two, for the best of the estimators. A flat logit counts as 0.
    """
    best, (low, high) = 0.0, threat.box(x)
    # A range that is vast beside the budget belongs to a table's largest feature, and not to all.
    span = (high - low + torch.zeros_like(x)).clamp_max(100 * threat.eps)
    for step, estimator in product(_STEPS, estimators):
        # Away from `x` itself, since attacks end on the kinks of a ReLU network.
        centre = (x + min(30 * step, 0.03) * span * LINF.random_step(x)).clamp(low, high)
        target_class = top_wrong_classes(estimator.logits(centre), y, 1)[:, 0]
        gradient = estimator.margin_gradient(centre, y, target_class)[1]
        moves = step * span * torch.randn(_DIRECTIONS, *x.shape, device=x.device).sign()
        up, down = ((centre + sign * moves).clamp(low, high) for sign in (1, -1))
        change = _change(estimator.surrogate or estimator, up, down)
        classes = y.repeat(_DIRECTIONS), target_class.repeat(_DIRECTIONS)
        measured = logit_margin(change, *classes).view(_DIRECTIONS, -1)
        cosine = _cosine(measured, (gradient * (up - down)).flatten(2).sum(2))
        if estimator.surrogate:  # whose logits must also move as the model's do
            own = logit_margin(_change(model, up, down), *classes).view(_DIRECTIONS, -1)
            cosine = cosine.minimum(_cosine(own, measured))
        moving = (change.view(_DIRECTIONS, len(x), -1) != 0).any(0)
        alive = moving.gather(1, torch.stack([y, target_class], 1)).sum(1) >= (
            2 if estimator.classes > 2 else 1
        )
        best = max(best, (cosine * alive).mean().item())
        if best >= TRUSTED:
            break
    return best


def _change(model: Target, up: Tensor, down: Tensor) -> Tensor:
    return model.logits(up.flatten(0, 1)) - model.logits(down.flatten(0, 1))


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    """For each example, the cosine between two sets of changes [directions, N]."""
    return (L2.normalize(a.T.double()) * L2.normalize(b.T.double())).sum(1).nan_to_num(0)
