"""The referee: the one place where an attack's points are checked against the threat and the model."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.errors import InputError
from robustbench_lm.models.probe import unrepeatable
from robustbench_lm.threat import LINF, TINY, Threat, get_norm, per_example

#: A share of the distance from the input that moves the logits by far more than rounding does.
_STEP = 3e-4
#: The share of clean predictions that may change in another batch, as those on the boundary can.
_MOST_CHANGED = 0.02


@dataclass(frozen=True)
class Verdicts:
    """The referee's findings for each point [N].

    `distance` is infinite unless the point is an adversarial example. `margin_left` is its logit margin over the
    clean input's, and `finite` is false where it held NaN or infinity.
    """

    distance: Tensor
    margin_left: Tensor
    finite: Tensor
    points: Tensor  # as they were judged


class Referee:
    """Keeps, for each example and norm, the closest point that it has itself seen misclassified.

    `distance[norm]` is float64 [N]: 0 where the clean input is misclassified, infinite where nothing was
    found. An example is robust at eps exactly if its distance exceeds eps.
    """

    def __init__(self, model: Target, x: Tensor, y: Tensor, norms: tuple[str, ...]) -> None:
        self.model, self.x, self.y = model, x, y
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
        """Classify one point for each of `rows`, after making it a valid input within the budget."""
        x, y = self.x[rows], self.y[rows]
        if not isinstance(points, Tensor) or points.shape != x.shape:
            raise InputError("an attack must return one point per example, in a tensor shaped like x")
        points = points.detach().to(x)
        finite = points.flatten(1).sum(1).isfinite()
        points = points.index_copy(0, (~finite).nonzero()[:, 0], x[~finite])
        points = threat.confine(points, x)
        scores = self.model.scores(points)
        wrong = self.model.misclassified(scores, y)
        close = ((scores.argmax(1) != y) & ~wrong).nonzero()[:, 0]
        if len(close) and not self.model.description.batch_noise:
            points[close], scores[close], wrong[close] = self._settle(
                points[close], x[close], y[close], threat
            )
        won = wrong.nonzero()[:, 0]
        distance = torch.full_like(y, math.inf, dtype=torch.float64)
        for norm, closest in self.distance.items():
            measured = replace(threat, norm=get_norm(norm)).distance(points[won], x[won])
            closer = measured < closest[rows[won]]
            claims = won[closer]
            closest[rows[claims]] = measured[closer]
            self.adversarial[norm][rows[claims]] = points[claims]
            self.adversarial_prediction[norm][rows[claims]] = scores[claims].argmax(1)
            if norm == threat.norm:
                distance[won] = measured
        margin = logit_margin(self.model.logits(points) if self.model.squashed else scores, y)
        return Verdicts(distance, margin / self.clean_margin[rows], finite, points)

    def _settle(self, points: Tensor, x: Tensor, y: Tensor, threat: Threat) -> tuple[Tensor, Tensor, Tensor]:
        """Decide points that are wrong by a tie, or by less than the tolerance for rounding.

        One counts if the model is also wrong a little nearer to the input, since rounding cannot then undo it. Else
        a point a little farther is tried in the same way. Returns the points, their scores and which of them count.
        """
        nearer = x.lerp(points, 1 - _STEP)
        farther = threat.confine(x.lerp(points, 1 + 2 * _STEP), x)
        around = self.model.scores(torch.cat([nearer, points, farther])).unflatten(0, (3, -1))
        wrong = around.argmax(2) != y
        stays = wrong[0] & (nearer != points).flatten(1).any(1)
        moves = (
            ~stays
            & wrong[2]
            & (LINF.length(farther - points) >= _STEP * LINF.length(points - x).clamp_min(TINY))
        )
        chosen = farther.where(per_example(moves, x), points)
        return chosen, around[2].where(moves[:, None], around[1]), wrong[1] & (stays | moves)

    def confirm(self) -> int:
        """Classify the inputs and the adversarial examples once more, in another order.

        Returns how many of the adversarial examples failed, and no longer count.
        """
        changed = self.model.scores(self.x.flip(0)).argmax(1).flip(0) != self.prediction
        if changed.sum() > 1 + _MOST_CHANGED * len(changed):
            raise unrepeatable(self.model.description.draws_numbers)
        failed = 0
        for norm, distance in self.distance.items():
            rows = (distance.isfinite() & self.correct).nonzero()[:, 0].flip(0)
            if len(rows):
                rows = rows[self.model.scores(self.adversarial[norm][rows]).argmax(1) == self.y[rows]]
                distance[rows], self.adversarial[norm][rows] = math.inf, self.x[rows]
                failed += len(rows)
        return failed
