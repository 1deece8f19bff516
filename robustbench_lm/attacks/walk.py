"""A minimum-norm attack: walk along the decision boundary towards the clean input."""

import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.geometry import TINY, best_rivals, gap_to, step_to_plane
from robustbench_lm.attacks.target import Attack, Target, input_gradient
from robustbench_lm.registry import register
from robustbench_lm.threat import DUAL, Threat, length, per_example

#: The share of the way to the input that a step is pulled: at first, and by the end of a trial and of the walk.
_PULL, _TRIAL_PULL, _LAST_PULL = 0.7, 0.2, 0.03
#: How far the final search first looks along the ray, as multiples of the walk's distance.
_STRETCHES = (1.0001, 1.002, 1.02, 1.1, 1.5, 3.0, 10.0)


@dataclass(frozen=True)
class _Lead:
    """For each example: a rival class, and a point near the boundary with it."""

    rival: Tensor
    point: Tensor


def _nearest(followed: list[tuple[_Lead, Tensor]], keep: int) -> list[_Lead]:
    """Each example's `keep` nearest leads, from leads with their distances."""
    leads, distances = zip(*followed, strict=True)
    rivals, points = torch.stack([lead.rival for lead in leads]), torch.stack([lead.point for lead in leads])
    order = torch.stack(distances).nan_to_num(torch.inf).argsort(dim=0, stable=True)[:keep]
    rows = torch.arange(order.shape[1], device=order.device)
    return [_Lead(rivals[place, rows], points[place, rows]) for place in order]


class _Walk:
    """One batch's walk. Every misclassified point on the way is a candidate for the answer."""

    def __init__(self, model: Target, x: Tensor, y: Tensor, threat: Threat) -> None:
        self.model, self.x, self.y, self.threat = model, x, y, threat
        self.found, self.distance = x.clone(), torch.full_like(y, torch.inf, dtype=x.dtype)

    def note(self, rows: Tensor, point: Tensor, logits: Tensor) -> Tensor:
        """Keep the points that are the closest misclassified ones so far. Returns which are misclassified."""
        wrong = gap_to(logits, self.y[rows]) < -self.model.clearance(logits)
        distance = length(point - self.x[rows], self.threat.norm)
        closer = (wrong & (distance < self.distance[rows])).nonzero()[:, 0]
        self.found[rows[closer]], self.distance[rows[closer]] = point[closer], distance[closer]
        return wrong

    def first_leads(self, rivals: int, smoothing: float) -> list[_Lead]:
        """Each rival's boundary, linearised at the input. For a linear model that is the answer."""
        x, leads = self.x.detach().requires_grad_(), []
        with torch.enable_grad():
            logits = self.model.surrogate_logits(x, smoothing)
            for rival in best_rivals(logits.detach(), self.y, rivals).T:
                gap = gap_to(logits, self.y, rival)
                gradient = input_gradient(gap, x, retain_graph=True)
                leads.append(
                    _Lead(rival, step_to_plane(self.x, gap.detach(), gradient, self.threat, iterations=3))
                )
        return leads

    def follow(self, lead: _Lead, steps: int, last_pull: float, smoothing: float) -> tuple[_Lead, Tensor]:
        """Each step pulls the point towards the input, then projects it back onto the linearised boundary.

        Returns where it got to, and that point's distance plus the first-order distance still to go.
        """
        point, everyone = lead.point, torch.arange(len(self.x), device=self.x.device)
        for step in range(steps):
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            logits, gradient = self.model.gap_gradient(
                point, self.y, lead.rival, smoothing=smoothing * decay**2
            )
            self.note(everyone, point, logits)
            gap = gap_to(logits, self.y, lead.rival) + 1.5 * self.model.clearance(logits)
            anchor = point.lerp(self.x, last_pull + (_PULL - last_pull) * decay)
            gap = gap + (gradient * (anchor - point)).flatten(1).sum(1)
            point = step_to_plane(anchor, gap, gradient, self.threat, iterations=1)
        gap = gap + (gradient * (point - anchor)).flatten(1).sum(1)
        to_go = gap.clamp_min(0) / length(gradient, DUAL[self.threat.norm]).clamp_min(TINY)
        return _Lead(lead.rival, point), length(point - self.x, self.threat.norm) + to_go

    def cross(self, point: Tensor) -> None:
        """Find where the ray from the input through `point` first changes the prediction."""
        rows, inner = torch.arange(len(point), device=point.device), torch.zeros_like(self.distance)
        outer = torch.full_like(inner, torch.inf)
        for stretch in _STRETCHES:
            wrong = self._try(rows, point, torch.full_like(inner, stretch))
            outer[rows[wrong]], inner[rows[~wrong]] = stretch, stretch
            rows = rows[~wrong]
            if not len(rows):
                break
        # A walk that ended just past the boundary needs no bisection, which one look tells.
        rows = (inner == 0).nonzero()[:, 0]
        if len(rows):
            inner[rows[~self._try(rows, point, torch.full_like(inner, 0.9997))]] = 0.9997
        self.bisect(point, inner, outer)

    def bisect(self, point: Tensor, inner: Tensor, outer: Tensor) -> None:
        for _ in range(24):
            rows = (outer - inner > 5e-4 * outer).nonzero()[:, 0]
            if not len(rows):
                return
            middle = (inner + outer) / 2
            wrong = self._try(rows, point, middle)
            outer[rows[wrong]], inner[rows[~wrong]] = middle[rows[wrong]], middle[rows[~wrong]]

    def _try(self, rows: Tensor, point: Tensor, stretch: Tensor) -> Tensor:
        x = self.x[rows]
        trial = x.lerp(point[rows], per_example(stretch[rows], x)).clamp_(*self.threat.bounds)
        return self.note(rows, trial, self.model.logits(trial))

    def borrow(self) -> None:
        """Where gradients led nowhere, bisect towards an input that is given another class."""
        lost = self.distance.isinf()
        if lost.any():
            other = self.y[:, None] != self.y[None, :]
            apart = torch.cdist(self.x.flatten(1), self.x.flatten(1)).masked_fill_(~other, torch.inf)
            outer = torch.ones_like(self.distance).masked_fill_(~(lost & other.any(1)), 0)
            self.bisect(self.x[apart.argmin(1)], torch.zeros_like(outer), outer)


@register.attack("boundary-walk", minimum_norm=True)
def boundary_walk(
    *,
    rivals: PositiveInt = 10,
    heats: tuple[tuple[PositiveInt, PositiveInt], ...] = ((1, 4), (4, 1)),
    steps: PositiveInt = 24,
    smoothing: NonNegativeFloat = 0.4,
) -> Attack:
    """Follow the boundaries with `rivals` classes, dropping the farther ones, and the nearest for `steps`.

    Each of `heats` gives the steps that every remaining boundary gets, and how many stay in after them.
    """

    def walk(model: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        state = _Walk(model, x, y, threat)
        leads = state.first_leads(rivals, smoothing)
        for trial_steps, keep in heats:
            leads = _nearest(
                [state.follow(lead, trial_steps, _TRIAL_PULL, smoothing) for lead in leads], keep
            )
        (best,) = _nearest([state.follow(lead, steps, _LAST_PULL, smoothing) for lead in leads], 1)
        state.cross(best.point)
        state.borrow()
        return state.found

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        return model.in_batches(lambda x, y: walk(model, x, y, threat), x, y)

    return attack
