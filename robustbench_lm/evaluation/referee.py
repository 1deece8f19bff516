"""The referee: the one place where an attack's points are checked against the threat and the model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.attacks.random_models import Vote
from robustbench_lm.errors import InputError, located
from robustbench_lm.models.probe import unrepeatable
from robustbench_lm.threat import LINF, NORMS, TINY, Threat, get_norm, per_example
from robustbench_lm.threat_models import ThreatModel, threat_code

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
    """Keeps, for each example and threat, the closest point that it has itself seen misclassified.

    `distance[threat]` is float64 [N]: 0 where the clean input is misclassified, infinite where nothing was
    found. An example is robust at a level exactly if its distance exceeds that. A random model is judged by its vote.
    """

    def __init__(
        self, model: Target, x: Tensor, y: Tensor, threats: Iterable[str], draws: int | None = None
    ) -> None:
        self._given, self._draws, self.is_random = model, draws, bool(model.description.random)
        self.model, self.x, self.y = Vote(model, draws) if self.is_random else model, x, y
        scores = self.model.scores(x)
        self.prediction = scores.argmax(1)
        self.correct = self.prediction == y
        self.clean_margin = self._margin(x, scores, y).clamp_min(1e-30)
        self.distance = {name: self.unbroken() for name in threats}
        self.norms: list[str] = [name for name in self.distance if name in NORMS]
        self.adversarial = {name: x.clone() for name in self.distance}
        self.adversarial_prediction = {name: self.prediction.clone() for name in self.distance}
        #: The examples whose closest point came from a search, which may have exploited rounding or luck.
        self._to_confirm = {name: torch.zeros_like(self.correct) for name in self.distance}
        #: The least level, by threat, at which a wrong class led each example's vote without clearly winning it.
        self.close_vote = {name: torch.full_like(found, math.inf) for name, found in self.distance.items()}

    def only(self, rows: Tensor, threat: str) -> "Referee":
        """A referee for those examples alone, who starts afresh."""
        return Referee(self._given, self.x[rows], self.y[rows], [threat], self._draws)

    def _margin(self, points: Tensor, scores: Tensor, y: Tensor) -> Tensor:
        if self.is_random:
            return logit_margin(scores, y) / scores.sum(1)
        return logit_margin(self.model.logits(points) if self.model.squashed else scores, y)

    def unbroken(self) -> Tensor:
        """The distances before any attack."""
        return torch.full_like(self.y, math.inf, dtype=torch.float64).masked_fill_(~self.correct, 0)

    def survivors(self, threat: Threat) -> Tensor:
        return (self.distance[threat.norm] > threat.eps).nonzero()[:, 0]

    def judge(self, rows: Tensor, points: object, threat: Threat) -> Verdicts:
        """Classify one point for each of `rows`, after making it a valid input within the budget."""
        x, y = self.x[rows], self.y[rows]
        points, finite = _finite(points, x, "an attack must return one point per example")
        points = threat.confine(points, x)
        scores = self.model.scores(points)
        wrong = self.model.misclassified(scores, y)
        close = ((scores.argmax(1) != y) & ~wrong).nonzero()[:, 0]
        if len(close) and self.is_random:
            self._note_close(threat.norm, rows[close], threat.distance(points[close], x[close]))
        elif len(close) and not self.model.description.batch_noise:
            points[close], scores[close], wrong[close] = self._settle(
                points[close], x[close], y[close], threat
            )
        won = wrong.nonzero()[:, 0]
        distance = torch.full_like(y, math.inf, dtype=torch.float64)
        for norm in self.norms:
            measured = replace(threat, norm=get_norm(norm)).distance(points[won], x[won])
            self._keep_closer(norm, rows[won], measured, points[won], scores[won], searched=True)
            if norm == threat.norm:
                distance[won] = measured
        return Verdicts(distance, self._margin(points, scores, y) / self.clean_margin[rows], finite, points)

    def judge_claims(
        self, name: str, threat: ThreatModel, rows: Tensor, claims: Tensor, *, searched: bool
    ) -> Tensor:
        """Build one input for each of `rows` from its claim, and classify it. Returns which are right."""
        x, y = self.x[rows], self.y[rows]
        with located(f"the threat {name}"):
            with threat_code(), torch.no_grad():
                points, sizes = (
                    threat.apply(x.clone(), claims.clone()),
                    threat.size(x.clone(), claims.clone()),
                )
            points, finite = _finite(points, x, "`apply` must return one input per example")
            if not (isinstance(sizes, Tensor) and sizes.shape == y.shape):
                raise InputError("`size` must return a tensor with one number for each example")
            if not (finite & (sizes >= 0).to(x.device)).all():
                raise InputError("it gave an input or a size that is NaN or infinite, or a negative size")
        points, sizes = threat.space.valid(points, x), _as_levels(sizes).to(x.device)
        scores, searched = self.model.scores(points), searched or self.is_random
        right = scores.argmax(1) == y
        won = self.model.misclassified(scores, y) if searched else ~right
        if self.is_random:
            self._note_close(name, rows[~right & ~won], sizes[~right & ~won])
        self._keep_closer(name, rows[won], sizes[won], points[won], scores[won], searched=searched)
        return right

    def _keep_closer(
        self, name: str, rows: Tensor, sizes: Tensor, points: Tensor, scores: Tensor, *, searched: bool
    ) -> None:
        closer = (sizes < self.distance[name][rows]).nonzero()[:, 0]
        rows = rows[closer]
        self.distance[name][rows], self.adversarial[name][rows] = sizes[closer], points[closer]
        self.adversarial_prediction[name][rows], self._to_confirm[name][rows] = (
            scores[closer].argmax(1),
            searched,
        )

    def _note_close(self, name: str, rows: Tensor, sizes: Tensor) -> None:
        self.close_vote[name][rows] = self.close_vote[name][rows].minimum(sizes)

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

        Returns how many of the adversarial examples failed, and no longer count. A vote that fails was close.
        """
        if not self.is_random:
            changed = self.model.scores(self.x.flip(0)).argmax(1).flip(0) != self.prediction
            if changed.sum() > 1 + _MOST_CHANGED * len(changed):
                raise unrepeatable()
        failed = 0
        for norm, distance in self.distance.items():
            rows = self._to_confirm[norm].nonzero()[:, 0].flip(0)
            if len(rows):
                rows = rows[self.model.scores(self.adversarial[norm][rows]).argmax(1) == self.y[rows]]
                self._note_close(norm, rows, distance[rows])
                distance[rows], self.adversarial[norm][rows] = math.inf, self.x[rows]
                failed += 0 if self.is_random else len(rows)
        return failed


def _finite(points: object, x: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """The points, with the clean input in place of any that holds NaN or infinity, and which [N] did not."""
    if not isinstance(points, Tensor) or points.shape != x.shape:
        raise InputError(f"{rule}, in a tensor shaped like x")
    points = points.detach().to(x)
    finite = points.flatten(1).sum(1).isfinite()
    return points.index_copy(0, (~finite).nonzero()[:, 0], x[~finite]), finite


def _as_levels(sizes: Tensor) -> Tensor:
    """Sizes as float64. A float32 is taken a step lower, since it may be a level such as 0.1 that was rounded up."""
    if sizes.dtype != torch.float32:
        return sizes.double()
    return sizes.where(sizes == sizes.round(), sizes.nextafter(torch.zeros_like(sizes))).double()
