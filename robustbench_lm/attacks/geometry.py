"""Logit margins, and moves inside a ball and a box. Tensors are [N, ...] throughout."""

import torch
from torch import Tensor

from robustbench_lm.threat import LINF, TINY, Box, Threat


def logit_margin(logits: Tensor, y: Tensor, target_class: Tensor | None = None) -> Tensor:
    """The label's logit minus that of `target_class`, or of the best wrong class. Negative is misclassified."""
    own = logits.gather(1, y[:, None])[:, 0]
    if target_class is None:
        return own - logits.scatter(1, y[:, None], -torch.inf).amax(1)
    return own - logits.gather(1, target_class[:, None])[:, 0]


def top_wrong_classes(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """The wrong classes [N, count] with the highest logits, or all of them if there are fewer."""
    return logits.scatter(1, y[:, None], -torch.inf).topk(min(count, logits.shape[1] - 1)).indices


def room_downhill(x: Tensor, direction: Tensor, bounds: Box) -> Tensor:
    """How far each coordinate can move against `direction`, a gradient's sign, before it meets the box."""
    low, high = bounds
    return (x - (low + high) / 2).mul_(direction).add_((high - low) / 2).clamp_min_(0)


def step_to_plane(
    x: Tensor, margin: Tensor, gradient: Tensor, threat: Threat, *, iterations: int = 4
) -> Tensor:
    """Find the point of the box closest to `x` at which a linear function (`margin` at x, `gradient`) is zero.

    Where `margin` is already negative, `x` stays.
    """
    flat, scale = x.flatten(1), LINF.length(gradient).clamp_min(TINY)
    gradient, fall = gradient.flatten(1) / scale[:, None], margin.clamp_min(0) / scale
    box, uphill = threat.box(flat), gradient.sign()
    pace, time = threat.norm.shortest_move(gradient.abs(), room_downhill(flat, uphill, box), fall, iterations)
    # The weights of stored MMA trainings rest on the rounding of this order.
    return flat.addcmul(pace * uphill, -time[:, None]).clamp_(*box).view_as(x)
