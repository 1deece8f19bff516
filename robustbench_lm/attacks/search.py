"""A gradient-free attack: random search over patches, in the manner of Andriushchenko et al. 2020."""

import math
import random
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat, per_example

_FEWEST_ROUNDS = 4


def _patch(x: Tensor, share: float) -> tuple[tuple[Any, ...], Tensor]:
    """Choose a random patch of about `share` of each example. Returns its index, and random signs for it.

    An image gets a square with one sign per channel; anything else gets scattered coordinates.
    """
    if x.ndim == 4:
        sides = [max(1, round(size * math.sqrt(share))) for size in x.shape[2:]]
        corners = [random.randint(0, size - side) for size, side in zip(x.shape[2:], sides, strict=True)]
        where: tuple[Any, ...] = (..., *(slice(c, c + side) for c, side in zip(corners, sides, strict=True)))
        shape = (*x.shape[:2], 1, 1)
    else:
        chosen = torch.randperm(x[0].numel(), device=x.device)[: max(1, round(share * x[0].numel()))]
        where, shape = (slice(None), *torch.unravel_index(chosen, x.shape[1:])), (len(x), len(chosen))
    return where, torch.randint(2, shape, device=x.device) * 2.0 - 1


def _propose(point: Tensor, x: Tensor, threat: Threat, done: float) -> Tensor:
    """Change one random patch of `point`. As `done` goes from 0 to 1, patches shrink to a few pixels."""
    where, signs = _patch(x, 0.2 * 0.02**done)
    proposal = point.clone()
    if threat.norm.is_box:
        proposal[where] = (x[where] + threat.eps * signs).clamp_(*threat.bounds)
        return threat.project(proposal, x) if threat.constraints else proposal
    proposal[where] += signs * (threat.eps * 0.6 * 0.25**done / x[where][0].numel() ** (1 / threat.norm.p))
    return threat.project(proposal, x)


def _search(model: Target, x: Tensor, y: Tensor, threat: Threat, queries: int) -> Tensor:
    points, alive = x.clone(), torch.arange(len(x), device=x.device)
    point, margin = x.clone(), logit_margin(model.logits(x), y)
    # A wide batch tries many changes to each example at once, and keeps the best.
    rounds = (
        min(queries, max(_FEWEST_ROUNDS, queries * len(x) // (8 * model.width))) if model.width else queries
    )
    for done in range(rounds):
        each = (_propose(point, x, threat, done / rounds) for _ in range(math.ceil(queries / rounds)))
        proposals = torch.stack(list(each))
        logits = model.logits(proposals.flatten(0, 1))
        new_margin, best = logit_margin(logits, y.repeat(len(proposals))).view(-1, len(x)).min(0)
        chosen = best * len(x) + torch.arange(len(x), device=x.device)
        better = new_margin <= margin  # a tie is taken too, to cross plateaus
        point = proposals.flatten(0, 1)[chosen].where(per_example(better, x), point)
        margin = new_margin.where(better, margin)
        if not model.width and (broken := better & model.crossed(logits[chosen], y)).any():
            points[alive[broken]] = point[broken]
            alive, x, y, point, margin = (t[~broken] for t in (alive, x, y, point, margin))
            if not len(alive):
                break
    points[alive] = point
    return points


@register.attack("patch-search", gradient_free=True)
def patch_search(*, queries: PositiveInt = 100) -> Attack:
    """Try `queries` random changes to a patch, keeping each one that lowers the logit margin."""

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        return _search(model, x, y, threat, queries)

    return attack
