"""The race with annealed noise and restarts, for models whose logit margin has many local minima."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.race import SMALLEST_CHUNK, Pairs, chunk_scale
from robustbench_lm.attacks.restarts import Restarts
from robustbench_lm.attacks.schedule import Schedule
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat

#: A round's steps, its pairs per chunk for each example, its ReLU smoothing, and its noise.
NoisyRound = tuple[PositiveInt, PositiveFloat, NonNegativeFloat, NonNegativeFloat]
# Noise pays only from about 20 steps.
_ROUNDS = ((1, 2, 0.8, 0), (3, 0.4, 1.2, 0), (10, 0.3, 1.5, 0), (24, 0.12, 1.2, 1.2))
#: A ramp that starts wide and narrows fast suits more models than any one width does.
_NARROWING = 4
_RESTART_CHUNK = 48


@register.attack("annealed-race")
def annealed_race(
    *,
    target_classes: PositiveInt = 9,
    rounds: Annotated[tuple[NoisyRound, ...], Field(min_length=1)] = _ROUNDS,
    reach: NonNegativeFloat = 2.0,
    round_budget: PositiveInt = 100,
    patience: NonNegativeInt = 0,
    restart_budget: PositiveInt = 80,
) -> Attack:
    """The race, with noise that fades over each run, and then restarts of the pairs nearest to breaking.

    Each of `rounds` gives its steps, its pairs per chunk for each example, its ReLU smoothing, and its noise as
    a multiple of eps. `target_classes`, `reach` and `round_budget` are as in `race`. Then come `patience` chunks
    of restarts, and more for as long as they break some, up to `restart_budget` chunks.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        scale = chunk_scale(x)
        pairs = Pairs(model, x, y, threat, target_classes)
        for number, (steps, share, smoothing, noise) in enumerate(rounds, 1):
            schedule = Schedule(steps, smoothing, noise, _NARROWING)
            chunk = math.ceil(max(scale * SMALLEST_CHUNK, share * len(x)))
            if number == 1:
                pairs.run_round(schedule, chunk, reach=math.inf, most=target_classes * len(x))
            else:
                pairs.run_round(schedule, chunk, reach=reach, most=max(chunk, round_budget * len(x) // steps))
        if patience:
            restarts = Restarts(pairs, math.ceil(scale * _RESTART_CHUNK))
            restarts.run(patience=patience, most=restart_budget, reach=reach)
        return pairs.points

    return attack
