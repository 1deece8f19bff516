"""A minimum-norm attack: walk along the decision boundary towards the clean input."""

import math
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.geometry import TINY, best_rivals, gap_to, step_to_plane
from robustbench_lm.attacks.target import Attack, Target, input_gradient, tolerance
from robustbench_lm.registry import register
from robustbench_lm.threat import DUAL, Threat, length, per_example

W = dict(pull0=0.5, pull1=0.3, pull2=0.01, over=0.0, it=1, pw=1.0)
#: How far the final search first looks along the ray, as multiples of the walk's distance.
_STRETCHES = (1.0001, 1.002, 1.02, 1.1, 1.5, 3.0, 10.0)


@dataclass(frozen=True)
class _Lead:
    """For each example: a rival class, a point near the boundary with it, and that point's distance."""

    rival: Tensor
    point: Tensor
    distance: Tensor

    def or_closer(self, other: "_Lead") -> "_Lead":
        rows = (other.distance < self.distance).nonzero()[:, 0]
        return _Lead(
            *(
                mine.index_copy(0, rows, theirs[rows])
                for mine, theirs in zip(self.parts, other.parts, strict=True)
            )
        )

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.rival, self.point, self.distance


class _Walk:
    """One batch's walk. Every misclassified point on the way is a candidate for the answer."""

    def __init__(self, model: Target, x: Tensor, y: Tensor, threat: Threat) -> None:
        self.model, self.x, self.y, self.threat = model, x, y, threat
        self.found, self.distance = x.clone(), torch.full_like(y, torch.inf, dtype=x.dtype)

    def note(self, rows: Tensor, point: Tensor, logits: Tensor) -> Tensor:
        """Keep the points that are the closest misclassified ones so far. Returns which are misclassified."""
        wrong = gap_to(logits, self.y[rows]) < -1.5 * tolerance(logits)
        distance = length(point - self.x[rows], self.threat.norm)
        closer = (wrong & (distance < self.distance[rows])).nonzero()[:, 0]
        self.found[rows[closer]], self.distance[rows[closer]] = point[closer], distance[closer]
        return wrong

    def first_leads(self, rivals: int, keep: int, smoothing: float) -> list[_Lead]:
        """The `keep` nearest of the boundaries linearised at the input. For a linear model they are exact."""
        x = self.x.detach().requires_grad_()
        leads: list[_Lead] = []
        with torch.enable_grad():
            logits = self.model.surrogate_logits(x, smoothing)
            for rival in best_rivals(logits.detach(), self.y, rivals).T:
                gap = gap_to(logits, self.y, rival)
                gradient = input_gradient(gap, x, retain_graph=True)
                point = step_to_plane(self.x, gap.detach(), gradient, self.threat, iterations=3)
                left = gap.detach() + (gradient * (point - self.x)).flatten(1).sum(1)
                lead = _Lead(rival, point, self._estimate(point, left, gradient))
                for place, held in enumerate(leads):  # an insertion sort, per example
                    leads[place], lead = _sorted_pair(held, lead)
                leads = [*leads, lead][:keep]
        return leads

    def _estimate(self, point: Tensor, gap: Tensor, gradient: Tensor) -> Tensor:
        """The point's distance, plus the first-order distance that is still to go."""
        slope = length(gradient, DUAL[self.threat.norm]).clamp_min(TINY)
        return length(point - self.x, self.threat.norm) + gap.clamp_min(0) / slope

    def follow(self, lead: _Lead, steps: int, pulls: tuple[float, float], smoothing: float) -> _Lead:
        """Each step pulls the point towards the input, then projects it back onto the linearised boundary."""
        point, everyone = lead.point, torch.arange(len(self.x), device=self.x.device)
        best = _Lead(lead.rival, point, torch.full_like(lead.distance, torch.inf))
        for step in range(steps):
            decay = (1 + math.cos(math.pi * step / max(1, steps - 1))) / 2
            logits, gradient = self.model.gap_gradient(
                point, self.y, lead.rival, smoothing=smoothing * decay ** W["pw"]
            )
            self.note(everyone, point, logits)
            gap = gap_to(logits, self.y, lead.rival) + 2 * tolerance(logits)
            anchor = point.lerp(self.x, pulls[1] + (pulls[0] - pulls[1]) * decay)
            gap = gap + (gradient * (anchor - point)).flatten(1).sum(1)
            point = step_to_plane(anchor, gap, gradient, self.threat, iterations=W["it"])
        gap = gap + (gradient * (point - anchor)).flatten(1).sum(1)
        return _Lead(lead.rival, point, self._estimate(point, gap, gradient))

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


def _sorted_pair(a: _Lead, b: _Lead) -> tuple[_Lead, _Lead]:
    """The closer and the farther lead of each example. Both are changed in place."""
    rows = (b.distance < a.distance).nonzero()[:, 0]
    for first, second in zip(a.parts, b.parts, strict=True):
        first[rows], second[rows] = second[rows], first[rows]
    return a, b


@register.attack("boundary-walk", minimum_norm=True)
def boundary_walk(
    *,
    rivals: PositiveInt = 10,
    leads: PositiveInt = 4,
    trial_steps: PositiveInt = 5,
    steps: PositiveInt = 30,
    smoothing: NonNegativeFloat = 0.3,
) -> Attack:
    """Linearise against `rivals` classes, follow the nearest `leads` briefly, and the best for `steps`."""

    def walk(model: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        state = _Walk(model, x, y, threat)
        best = None
        for lead in state.first_leads(rivals, leads, smoothing):
            lead = state.follow(lead, trial_steps, (W["pull0"], W["pull0"] / 4), smoothing)
            best = lead if best is None else _sorted_pair(best, lead)[0]
        state.cross(state.follow(best, steps, (W["pull1"], W["pull2"]), smoothing).point)
        state.borrow()
        return state.found

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        return model.in_batches(lambda x, y: walk(model, x, y, threat), x, y)

    return attack
