"""Logit margins, and moves inside a ball and a box. Tensors are [N, ...] throughout."""

import torch
from torch import Tensor

from robustbench_lm.threat import LINF, TINY, Bounds, Threat


def logit_margin(logits: Tensor, y: Tensor, target_class: Tensor | None = None) -> Tensor:
    """The label's logit minus that of `target_class`, or of the best wrong class. Negative is misclassified."""
    own = logits.gather(1, y[:, None])[:, 0]
    if target_class is None:
        return own - logits.scatter(1, y[:, None], -torch.inf).amax(1)
    return own - logits.gather(1, target_class[:, None])[:, 0]


def top_wrong_classes(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """The wrong classes [N, count] with the highest logits, or all of them if there are fewer."""
    return logits.scatter(1, y[:, None], -torch.inf).topk(min(count, logits.shape[1] - 1)).indices


def room_downhill(x: Tensor, direction: Tensor, bounds: Bounds) -> Tensor:
    """How far each coordinate can move against `direction`, a gradient's sign, before it meets the box."""
    low, high = bounds
    return (x - (low + high) / 2).mul_(direction).add_((high - low) / 2)


def step_to_plane(
    x: Tensor, margin: Tensor, gradient: Tensor, threat: Threat, *, iterations: int = 4
) -> Tensor:
    """Find the point of the box closest to `x` at which a linear function (`margin` at x, `gradient`) is zero.

    Every coordinate moves downhill at its own pace (equal for Linf, by its slope for L2) until it meets the
    box. The fall is concave and piecewise linear in the time t, so Newton's method rises to the answer
    without overshooting, and needs no sort. Where `margin` is already negative, `x` stays.
    """
    flat, scale = x.flatten(1), LINF.length(gradient).clamp_min(TINY)
    gradient, margin = gradient.flatten(1) / scale[:, None], margin.clamp_min(0) / scale
    direction, slope = threat.norm.direction(gradient), gradient.abs()
    room, pace = room_downhill(flat, gradient.sign(), threat.bounds), direction.abs()
    rate = slope * pace
    t = margin / (rate * room.sign()).sum(1).clamp_min(TINY)
    for _ in range(iterations):
        moved = torch.minimum(pace * t.clamp_max(1e20)[:, None], room)
        still_free = (room - moved).sign_().mul_(rate).sum(1)
        t = t + (margin - moved.mul_(slope).sum(1)).clamp_min(0) / still_free.clamp_min(TINY)
    return flat.addcmul(direction, -t.clamp_max(1e20)[:, None]).clamp_(*threat.bounds).view_as(x)
