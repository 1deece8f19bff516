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
_SMALLEST_WAVE = 8

#: A heat's steps, its pairs per wave for each example in the race, and its ReLU smoothing.
Heat = tuple[PositiveInt, PositiveFloat, NonNegativeFloat]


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

    def heat(self, steps: int, wave: int, smoothing: float, *, reach: float, restart: bool) -> None:
        """Run the leading pairs, wave after wave, for as long as the next one is within reach.

        A pair is within reach if `reach` times the largest gain of this heat so far would break it. So the
        effort follows how much more steps are seen to help on this model.
        """
        waiting = self.score.argsort(stable=True)
        limit, gain = math.inf, 0.0
        while True:
            waiting = waiting[(self.best[self.example[waiting]] > -math.inf) & (self.score[waiting] <= limit)]
            if not len(waiting):
                return
            pairs, waiting = waiting[:wave], waiting[wave:]
            before = self.score[pairs]
            for batch in pairs.split(self.model.batch_size):
                self._run(batch, steps, smoothing, restart)
            gain = max(gain, (before - self.score[pairs]).max().item())
            limit = reach * gain if reach < math.inf else math.inf

    def _run(self, pairs: Tensor, steps: int, smoothing: float, restart: bool) -> None:
        rows = self.example[pairs]
        points, gaps, broken = descend(
            self.model,
            self.x[rows],
            self.y[rows],
            self.rival[pairs],
            self.threat,
            steps=steps,
            smoothing=smoothing,
            restart=restart,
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
    heats: Annotated[tuple[Heat, ...], Field(min_length=1)] = (
        (1, 1, 0.2),
        (4, 0.5, 0.3),
        (12, 0.15, 0.3),
        (40, 0.04, 0.5),
    ),
    reach: NonNegativeFloat = 1.0,
    restarts_from: PositiveInt = 2,
) -> Attack:
    """Descent on the gap to each of the `rivals` likeliest classes, in heats of growing length.

    Every pair runs in the first heat. Heats from number `restarts_from` on start at a random point.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        standings = _Race(model, x, y, threat, rivals)
        for number, (steps, share, smoothing) in enumerate(heats, 1):
            wave = max(_SMALLEST_WAVE, math.ceil(share * len(x)))
            standings.heat(
                steps,
                wave,
                smoothing,
                reach=math.inf if number == 1 else reach,
                restart=number >= restarts_from,
            )
        return standings.points

    return attack
