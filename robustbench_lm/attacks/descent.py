"""Projected descent on the gap between the label's logit and one rival's."""

import math

import torch
from torch import Tensor

from robustbench_lm.attacks.geometry import gap_to, random_start, room_downhill, steepest
from robustbench_lm.attacks.target import Target
from robustbench_lm.threat import Threat


def descend(
    model: Target,
    x: Tensor,
    y: Tensor,
    rival: Tensor,
    threat: Threat,
    *,
    steps: int,
    smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attack from a random start. An example drops out the moment it breaks, and the rest close ranks, so
    that every step runs in full batches.

    Only the gradient's direction is used, so the scale of the logits cannot matter. The step and the ReLU
    smoothing shrink together. Returns the last points, the least gap to `rival` on the way, and who broke.
    """
    points, broken = torch.empty_like(x), torch.zeros_like(y, dtype=torch.bool)
    least = torch.full_like(y, torch.inf, dtype=x.dtype)
    alive = torch.arange(len(x), device=x.device)
    point = random_start(x, threat)
    for step in range(steps + 1):
        decay = (1 + math.cos(math.pi * step / steps)) / 2
        if step < steps:
            logits, gradient = model.gap_gradient(point, y, rival, smoothing=smoothing * decay**2)
        else:
            logits = model.logits(point)
        least[alive] = least[alive].minimum(gap_to(logits, y, rival))
        done = gap_to(logits, y) < -model.clearance(logits)
        broken[alive] = done
        if step == steps or done.all():
            break
        if done.any():
            points[alive[done]] = point[done]
            keep = (~done).nonzero()[:, 0]
            alive, x, y, rival, point, gradient = (
                t.index_select(0, keep) for t in (alive, x, y, rival, point, gradient)
            )
        if threat.norm == "l2":
            gradient = _inside_box(gradient, point, threat)
        # The first step spans the ball, so that where it starts hardly matters.
        point = threat.project(point.sub(steepest(gradient, threat.norm), alpha=2 * threat.eps * decay), x)
    points[alive] = point
    return points, least, broken


def _inside_box(gradient: Tensor, point: Tensor, threat: Threat) -> Tensor:
    """The gradient without the coordinates where descent would leave the box, and so waste an L2 step."""
    return room_downhill(point, gradient.sign(), threat.bounds).sign_().mul_(gradient)
