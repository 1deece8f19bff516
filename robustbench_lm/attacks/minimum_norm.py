"""A minimum-norm attack, which follows the decision boundary towards the clean input."""

import math
from typing import Annotated, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.descent import chunk_scale, least_chunk
from robustbench_lm.attacks.geometry import logit_margin, step_to_plane, top_wrong_classes
from robustbench_lm.attacks.gradient_estimators import Jittered
from robustbench_lm.attacks.stages import Shortlist, by_name_or_position
from robustbench_lm.attacks.target import Attack, Target, input_gradient
from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.registry import register
from robustbench_lm.threat import TINY, Threat, per_example

#: The share of the way to the input that a step is pulled: at first, and by the end of a shortlist and of the search.
_PULL, _TRIAL_PULL, _LAST_PULL = 0.7, 0.2, 0.03
#: A sparse step adds few coordinates, so it is pulled less and the last stage is this many times as long.
_SPARSE_PULL, _SPARSE_LENGTH = 0.4, 2
#: How far the line search first looks along the ray, as multiples of the distance reached.
_STRETCHES = (1.0001, 1.002, 1.02, 1.1, 1.5, 3.0, 10.0)
#: A jittered search is worth running on every example if it brings one to this share of its distance.
_CLEARLY_CLOSER = 0.97
_SHORTLISTS = Shortlist(steps=1, keep=4), Shortlist(steps=4, keep=1)


class _Candidate(NamedTuple):
    """A target class for each example, and a point near the boundary with it."""

    target_class: Tensor
    point: Tensor


def _nearest(followed: list[tuple[_Candidate, Tensor]], keep: int) -> list[_Candidate]:
    """Keep each example's `keep` nearest candidates, given candidates with their distances."""
    candidates, distances = zip(*followed, strict=True)
    target_classes, points = (torch.stack(column) for column in zip(*candidates, strict=True))
    order = torch.stack(distances).nan_to_num(torch.inf).argsort(dim=0, stable=True)[:keep]
    rows = torch.arange(order.shape[1], device=order.device)
    return [_Candidate(target_classes[place, rows], points[place, rows]) for place in order]


class _Search:
    """The search on one batch. It keeps each example's closest misclassified point so far."""

    def __init__(self, model: Target, x: Tensor, y: Tensor, threat: Threat) -> None:
        self.model, self.x, self.y, self.threat = model, x, y, threat
        self.found, self.distance = x.clone(), torch.full_like(y, torch.inf, dtype=x.dtype)

    def note(self, rows: Tensor, point: Tensor, logits: Tensor) -> Tensor:
        """Keep the points that are the closest misclassified ones so far. Returns which are misclassified."""
        wrong = self.model.crossed(logits, self.y[rows])
        distance = self.threat.norm.length(point - self.x[rows])
        closer = (wrong & (distance < self.distance[rows])).nonzero()[:, 0]
        self.found[rows[closer]], self.distance[rows[closer]] = point[closer], distance[closer]
        return wrong

    def first_candidates(self, target_classes: int, smoothing: float) -> list[_Candidate]:
        """Project onto each target class's boundary, linearised at the input. This is exact for a linear model."""
        x, candidates = self.x.detach().requires_grad_(), []
        with torch.enable_grad():
            logits = self.model.differentiable_logits(x, smoothing)
            for target_class in top_wrong_classes(logits.detach(), self.y, target_classes).T:
                margin = logit_margin(logits, self.y, target_class)
                gradient = input_gradient(margin, x, retain_graph=True)
                point = step_to_plane(self.x, margin.detach(), gradient, self.threat, iterations=3)
                candidates.append(_Candidate(target_class, point))
        return candidates

    def follow(
        self, candidate: _Candidate, steps: int, last_pull: float, smoothing: float
    ) -> tuple[_Candidate, Tensor]:
        """Move along a boundary: pull the point towards the input, then project it back, `steps` times.

        Returns where it got to, and that point's distance plus the first-order distance still to go.
        """
        point, everyone = candidate.point, torch.arange(len(self.x), device=self.x.device)
        pull = _SPARSE_PULL if self.threat.norm.is_sparse else _PULL
        for step in range(steps):
            decay = (1 + math.cos(math.pi * step / steps)) / 2
            logits, gradient = self.model.margin_gradient(
                point, self.y, candidate.target_class, smoothing=smoothing * decay**2
            )
            self.note(everyone, point, logits)
            margin = logit_margin(logits, self.y, candidate.target_class) + 1.5 * self.model.clearance(logits)
            anchor = point.lerp(self.x, last_pull + (pull - last_pull) * decay)
            margin = margin + (gradient * (anchor - point)).flatten(1).sum(1)
            point = step_to_plane(anchor, margin, gradient, self.threat, iterations=1)
        margin = margin + (gradient * (point - anchor)).flatten(1).sum(1)
        to_go = margin.clamp_min(0) / self.threat.norm.dual.length(gradient).clamp_min(TINY)
        return _Candidate(candidate.target_class, point), self.threat.norm.length(point - self.x) + to_go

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
        # A search that ended just past the boundary needs no bisection, which one look tells.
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
        trial = x.lerp(point[rows], per_example(stretch[rows], x)).clamp_(*self.threat.box(x))
        return self.note(rows, trial, self.model.logits(trial))

    def bisect_to_other_class(self) -> None:
        """Where gradients led nowhere, bisect towards an input that is given another class."""
        lost = self.distance.isinf()
        if lost.any():
            other = self.y[:, None] != self.y[None, :]
            apart = torch.cdist(self.x.flatten(1), self.x.flatten(1)).masked_fill_(~other, torch.inf)
            outer = torch.ones_like(self.distance).masked_fill_(~(lost & other.any(1)), 0)
            self.bisect(self.x[apart.argmin(1)], torch.zeros_like(outer), outer)


@register.attack("boundary-walk", minimum_norm=True, smooths_gradients=True)
def minimum_norm(
    *,
    target_classes: PositiveInt = 10,
    rounds: tuple[Annotated[Shortlist, by_name_or_position(Shortlist)], ...] = _SHORTLISTS,
    steps: PositiveInt = 24,
    smoothing: NonNegativeFloat = 0.4,
    jitter: Annotated[NonNegativeFloat, KEYED_IF_SET] = 0.0,
) -> Attack:
    """A minimum-norm attack that projects onto the linearised boundary, as FAB does (Croce and Hein 2020).

    target_classes: how many of the likeliest wrong classes to try.
    rounds: the stages that narrow those classes down.
    steps: the steps on the classes that remain.
    smoothing: the ReLU smoothing at the start of each stage.
    jitter: in Linf and L2, search again for the farthest few examples, with gradients from points that are this
        share of the range away. If any comes clearly closer, the rest follow.
    """

    def search(model: Target, x: Tensor, y: Tensor, threat: Threat, smoothing: float) -> _Search:
        state = _Search(model, x, y, threat)
        candidates = state.first_candidates(target_classes, smoothing)
        last = Shortlist(steps * (_SPARSE_LENGTH if threat.norm.is_sparse else 1), keep=1)
        for stage in (*rounds, last):
            pull = _LAST_PULL if stage is last else _TRIAL_PULL
            followed = [state.follow(candidate, stage.steps, pull, smoothing) for candidate in candidates]
            candidates = _nearest(followed, stage.keep)
        state.cross(candidates[0].point)
        state.bisect_to_other_class()
        return state

    def closest(model: Target, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        plain = search(model, x, y, threat, smoothing)
        if jitter and model.has_gradients and not threat.norm.is_sparse:
            order = plain.distance.argsort(descending=True, stable=True)
            for rows in order.tensor_split([least_chunk(model, chunk_scale(x))]):
                if not len(rows):
                    break
                again = search(Jittered(model, threat), x[rows], y[rows], threat, jitter)
                closer = again.distance < plain.distance[rows]
                plain.found[rows[closer]] = again.found[closer]
                if not (again.distance < _CLEARLY_CLOSER * plain.distance[rows]).any():
                    break
        return plain.found

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        return model.in_batches(lambda x, y: closest(model, x, y, threat), x, y)

    return attack
