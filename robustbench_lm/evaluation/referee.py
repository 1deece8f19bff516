"""The one judge of attacks' claims."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import gap_to
from robustbench_lm.errors import InputError
from robustbench_lm.threat import Bounds, Norm, Threat, length


@dataclass(frozen=True)
class Ruling:
    """Per claim: the distance if it is a witness (else infinity), the share of the clean gap left, and
    whether it was made of numbers at all."""

    distance: Tensor
    gap_left: Tensor
    finite: Tensor


class Referee:
    """Keeps, for each example and norm, the closest point that it has itself seen misclassified.

    `distance[norm]` is float64 [N]: 0 where the clean input is misclassified, infinite where nothing was
    found. An example is robust at eps exactly if its distance exceeds eps.
    """

    def __init__(self, model: Target, x: Tensor, y: Tensor, norms: tuple[Norm, ...], bounds: Bounds) -> None:
        self.model, self.x, self.y, self.bounds = model, x, y, bounds
        scores = model.scores(x)
        self.prediction = scores.argmax(1)
        self.correct = self.prediction == y
        self.clean_gap = gap_to(model.logits(x) if model.squashed else scores, y).clamp_min(1e-30)
        self.distance = {norm: self.unbroken() for norm in norms}
        self.witness = {norm: x.clone() for norm in norms}
        self.witness_prediction = {norm: self.prediction.clone() for norm in norms}

    def unbroken(self) -> Tensor:
        """The distances before any attack."""
        return torch.full_like(self.y, math.inf, dtype=torch.float64).masked_fill_(~self.correct, 0)

    def survivors(self, threat: Threat) -> Tensor:
        return (self.distance[threat.norm] > threat.eps).nonzero()[:, 0]

    def judge(self, rows: Tensor, points: object, threat: Threat) -> Ruling:
        """Rule on one point for each of `rows`, after bringing it inside the box and the budget."""
        x, y = self.x[rows], self.y[rows]
        if not isinstance(points, Tensor) or points.shape != x.shape:
            raise InputError("an attack must return one point per example, in a tensor shaped like x")
        points = points.detach().to(x)
        finite = points.flatten(1).sum(1).isfinite()
        points = points.index_copy(0, (~finite).nonzero()[:, 0], x[~finite])
        points = _with_room_for_rounding(threat, x).project(points, x)
        scores = self.model.scores(points)
        won = self.model.misclassified(scores, y).nonzero()[:, 0]
        change = points[won].double() - x[won].double()
        distance = torch.full_like(y, math.inf, dtype=torch.float64)
        for norm, closest in self.distance.items():
            measured = length(change, norm)
            closer = measured < closest[rows[won]]
            claims = won[closer]
            closest[rows[claims]] = measured[closer]
            self.witness[norm][rows[claims]] = points[claims]
            self.witness_prediction[norm][rows[claims]] = scores[claims].argmax(1)
            if norm == threat.norm:
                distance[won] = measured
        gap = gap_to(self.model.logits(points) if self.model.squashed else scores, y)
        return Ruling(distance, gap / self.clean_gap[rows], finite)


def _with_room_for_rounding(threat: Threat, x: Tensor) -> Threat:
    """A budget so slightly smaller that a float32 point within it is within `threat`, measured in float64."""
    step = max(map(abs, threat.bounds)) * 2**-23
    if threat.norm == "linf":
        return replace(threat, eps=max(0.0, threat.eps * (1 - 2**-23) - step))
    return replace(threat, eps=max(0.0, threat.eps * (1 - 4e-6) - step * math.sqrt(x.shape[1:].numel()) / 4))
