"""Gaps between logits, and moves inside a ball and a box. Tensors are [N, ...] throughout."""

import torch
from torch import Tensor

from robustbench_lm.threat import Bounds, Threat, length, per_example

TINY = 1e-30


def gap_to(logits: Tensor, y: Tensor, rival: Tensor | None = None) -> Tensor:
    """The label's logit minus the rival's, or minus the best wrong one. Negative means misclassified."""
    own = logits.gather(1, y[:, None])[:, 0]
    if rival is None:
        return own - logits.scatter(1, y[:, None], -torch.inf).amax(1)
    return own - logits.gather(1, rival[:, None])[:, 0]


def best_rivals(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """The wrong classes [N, count] with the highest logits, or all of them if there are fewer."""
    return logits.scatter(1, y[:, None], -torch.inf).topk(min(count, logits.shape[1] - 1)).indices


def unit(v: Tensor) -> Tensor:
    """Each example scaled to L2 length 1. Zero stays zero."""
    return v / per_example(length(v, "l2").clamp_min(TINY), v)


def steepest(gradient: Tensor, norm: str) -> Tensor:
    """The move of length 1 in `norm` that raises a linear function the most."""
    return gradient.sign() if norm == "linf" else unit(gradient)


def random_start(x: Tensor, threat: Threat) -> Tensor:
    noise = torch.rand_like(x).mul_(2).sub_(1)
    return threat.project(x + threat.eps * (noise if threat.norm == "linf" else unit(noise)), x)


def room_downhill(x: Tensor, direction: Tensor, bounds: Bounds) -> Tensor:
    """How far each coordinate can move against `direction`, a gradient's sign, before it meets the box."""
    low, high = bounds
    return (x - (low + high) / 2).mul_(direction).add_((high - low) / 2)


def step_to_plane(x: Tensor, gap: Tensor, gradient: Tensor, threat: Threat, *, iterations: int = 4) -> Tensor:
    """The point of the box closest to `x` at which the linear function (`gap` at x, `gradient`) reaches zero.

    Every coordinate moves downhill at its own pace (equal for Linf, by its slope for L2) until it meets the
    box. The fall is concave and piecewise linear in the time t, so Newton's method rises to the answer
    without overshooting, and needs no sort. Where `gap` is already negative, `x` stays.
    """
    flat, scale = x.flatten(1), length(gradient, "linf").clamp_min(TINY)
    gradient, gap = gradient.flatten(1) / scale[:, None], gap.clamp_min(0) / scale
    direction, slope = gradient.sign(), gradient.abs()
    room = room_downhill(flat, direction, threat.bounds)
    pace = slope if threat.norm == "l2" else direction.abs()
    rate = slope * pace
    t = gap / (rate * room.sign()).sum(1).clamp_min(TINY)
    for _ in range(iterations):
        moved = torch.minimum(pace * t.clamp_max(1e20)[:, None], room)
        still_free = (room - moved).sign_().mul_(rate).sum(1)
        t = t + (gap - moved.mul_(slope).sum(1)).clamp_min(0) / still_free.clamp_min(TINY)
    return (
        flat.addcmul(gradient if threat.norm == "l2" else direction, -t.clamp_max(1e20)[:, None])
        .clamp_(*threat.bounds)
        .view_as(x)
    )
