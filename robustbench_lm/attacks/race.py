"""A race between (example, rival class) pairs, which spends its steps where an example may still break."""

import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.descent import descend
from robustbench_lm.attacks.geometry import best_rivals
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat

#: Fewer pairs than this cost hardly less, since the calls' overhead takes over.
SMALLEST_WAVE = 8

#: A heat's steps, its pairs per wave for each example in the race, and its ReLU smoothing.
Heat = tuple[PositiveInt, PositiveFloat, NonNegativeFloat]
# Another random start mostly ends where the last one did; another smoothing finds another local minimum.
_HEATS = ((1, 1, 0.6), (3, 0.4, 0.6), (10, 0.1, 0.5), (25, 0.04, 0.2), (50, 0.03, 1.5))


class _Race:
    """The standings. A pair's score is the share of its clean gap that is left: at zero, it breaks."""

    def __init__(self, model: Target, x: Tensor, y: Tensor, threat: Threat, rivals: int) -> None:
        self.model, self.x, self.y, self.threat = model, x, y, threat
        logits = model.logits(x)
        classes = best_rivals(logits, y, rivals)
        # Pairs are laid out rival by rival, so that ties in the score send the likeliest rival first.
        self.example = torch.arange(len(x), device=x.device).repeat(classes.shape[1])
        self.rival = classes.T.flatten()
        self.clean_gap = (logits[self.example, y[self.example]] - logits[self.example, self.rival]).clamp_min(
            1e-30
        )
        self.score = torch.ones_like(self.clean_gap)
        self.points, self.best = x.clone(), torch.full_like(y, torch.inf, dtype=x.dtype)

    def heat(self, steps: int, wave: int, smoothing: float, *, reach: float, most: int) -> None:
        """Run the leading pairs, wave after wave, while a wave breaks any or the next pair is within reach.

        A pair is within reach if `reach` times the largest gain of this heat so far would break it. So the
        effort follows how much more steps are seen to help on this model, up to `most` pairs. Each wave is
        twice the last, up to one pair per example.
        """
        waiting = self.score.argsort(stable=True)
        limit, gain = math.inf, 0.0
        while most > 0:
            waiting = waiting[self.best[self.example[waiting]] > -math.inf]
            pairs = waiting[: min(wave, most)]
            pairs = pairs[self.score[pairs] <= limit]
            if not len(pairs):
                return
            waiting, before = waiting[len(pairs) :], self.score[pairs]
            self._run(pairs, steps, smoothing)
            most -= len(pairs)
            wave = max(wave, min(2 * wave, len(self.x)))
            gain = max(gain, (before - self.score[pairs]).max().item())
            # The leaders are expected to break; breaks at the back of a wave say that more will follow.
            late_breaks = (self.score[pairs[len(pairs) // 2 :]] == 0).any()
            limit = math.inf if late_breaks or reach == math.inf else reach * gain

    def _run(self, pairs: Tensor, steps: int, smoothing: float) -> None:
        rows = self.example[pairs]
        points, gaps, broken = descend(
            self.model,
            self.x[rows],
            self.y[rows],
            self.rival[pairs],
            self.threat,
            steps=steps,
            smoothing=smoothing,
        )
        score = (gaps / self.clean_gap[pairs]).nan_to_num(1.0).clamp_min(0)
        self.score[pairs] = self.score[pairs].minimum(score)
        score[broken] = -math.inf
        self.best.scatter_reduce_(0, rows, score, "amin")
        # One winner per example, as an indexed write with repeated rows has no defined order.
        leading = (score == self.best[rows]).nonzero()[:, 0]
        winners = torch.full_like(self.y, -1).scatter_reduce_(0, rows[leading], leading, "amax")
        winners = winners[winners >= 0]
        self.points[rows[winners]] = points[winners]


@register.attack("race")
def race(
    *,
    rivals: PositiveInt = 9,
    heats: Annotated[tuple[Heat, ...], Field(min_length=1)] = _HEATS,
    reach: NonNegativeFloat = 2.0,
    heat_budget: PositiveInt = 30,
) -> Attack:
    """Descent on the gap to each of the `rivals` likeliest classes, in heats of growing length.

    Every pair runs in the first heat. A later one takes no further wave after `heat_budget` steps per example.
    Every run starts at a random point, since a margin loss can leave the gradient at the input itself all
    but useless.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        standings = _Race(model, x, y, threat, rivals)
        for number, (steps, share, smoothing) in enumerate(heats, 1):
            wave = max(SMALLEST_WAVE, math.ceil(share * len(x)))
            if number == 1:
                standings.heat(steps, wave, smoothing, reach=math.inf, most=rivals * len(x))
            else:
                most = max(wave, heat_budget * len(x) // steps)
                standings.heat(steps, wave, smoothing, reach=reach, most=most)
        return standings.points

    return attack
