"""The referee: the one place where an attack's points are checked against the threat and the model."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.errors import InputError
from robustbench_lm.threat import Bounds, Threat, get_norm


@dataclass(frozen=True)
class Verdicts:
    """The referee's findings for each point [N].

    `distance` is infinite unless the point is an adversarial example. `margin_left` is its logit margin over the
    clean input's, and `finite` is false where it held NaN or infinity.
    """

    distance: Tensor
    margin_left: Tensor
    finite: Tensor


class Referee:
    """Keeps, for each example and norm, the closest point that it has itself seen misclassified.

    `distance[norm]` is float64 [N]: 0 where the clean input is misclassified, infinite where nothing was
    found. An example is robust at eps exactly if its distance exceeds eps.
    """

    def __init__(self, model: Target, x: Tensor, y: Tensor, norms: tuple[str, ...], bounds: Bounds) -> None:
        self.model, self.x, self.y, self.bounds = model, x, y, bounds
        scores = model.scores(x)
        self.prediction = scores.argmax(1)
        self.correct = self.prediction == y
        self.clean_margin = logit_margin(model.logits(x) if model.squashed else scores, y).clamp_min(1e-30)
        self.distance = {norm: self.unbroken() for norm in norms}
        self.adversarial = {norm: x.clone() for norm in norms}
        self.adversarial_prediction = {norm: self.prediction.clone() for norm in norms}

    def unbroken(self) -> Tensor:
        """The distances before any attack."""
        return torch.full_like(self.y, math.inf, dtype=torch.float64).masked_fill_(~self.correct, 0)

    def survivors(self, threat: Threat) -> Tensor:
        return (self.distance[threat.norm] > threat.eps).nonzero()[:, 0]

    def judge(self, rows: Tensor, points: object, threat: Threat) -> Verdicts:
        """Classify one point for each of `rows`, after bringing it inside the box and the budget."""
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
            measured = get_norm(norm).length(change)
            closer = measured < closest[rows[won]]
            claims = won[closer]
            closest[rows[claims]] = measured[closer]
            self.adversarial[norm][rows[claims]] = points[claims]
            self.adversarial_prediction[norm][rows[claims]] = scores[claims].argmax(1)
            if norm == threat.norm:
                distance[won] = measured
        margin = logit_margin(self.model.logits(points) if self.model.squashed else scores, y)
        return Verdicts(distance, margin / self.clean_margin[rows], finite)


def _with_room_for_rounding(threat: Threat, x: Tensor) -> Threat:
    """Shrink the budget so that a float32 point within it is within `threat` when measured in float64."""
    rounding = max(map(abs, threat.bounds)) * 2**-23
    return replace(threat, eps=max(0.0, threat.norm.inner_radius(threat.eps, rounding, x.shape[1:].numel())))
