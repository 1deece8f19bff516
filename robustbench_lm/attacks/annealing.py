"""The race with annealed noise and restarts, for models whose logit margin has many local minima."""

import itertools
import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.race import NoisyRound, Pairs
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat

# Noise pays only from about 20 steps.
_ROUNDS = ((1, 1, 0.6, 0), (3, 0.4, 0.6, 0), (10, 0.1, 0.8, 0), (30, 0.06, 0.5, 1.4))
#: The ReLU smoothing and the noise that restarts take in turn, since no one choice suits every model.
_RESTARTS = ((0.45, 1.4), (0.9, 1.0), (0.2, 1.0), (0.6, 0.6), (0.3, 1.4), (1.5, 1.2), (0.08, 0.6))


def apportion(score: Tensor, runs: Tensor, count: int) -> Tensor:
    """Choose `count` runs among pairs with these scores [P], which have had `runs` [P]. Returns their indices.

    A pair's next run costs its score times its number, and the cheapest are chosen. So a pair may be chosen
    several times, and in the end its runs are inversely proportional to its score.
    """
    numbers = runs[:, None] + torch.arange(1, count + 1, device=runs.device)
    return (score[:, None] * numbers).flatten().argsort(stable=True)[:count] // count


def _restart(pairs: Pairs, *, steps: int, chunk: int, patience: int, reach: float) -> None:
    """Restart the pairs that are nearest to breaking, until `patience` chunks in a row break none.

    After a chunk, only the pairs stay in whose score is within `reach` times the largest change that a restart
    has lately made to one. So it soon stops on a model where every restart ends in the same place.
    """
    runs, limit, failures = torch.zeros_like(pairs.score), math.inf, 0
    changes: list[float] = []
    for smoothing, noise in itertools.cycle(_RESTARTS):
        unbroken = pairs.best > -math.inf
        near = (unbroken[pairs.example] & (pairs.score <= limit)).nonzero()[:, 0]
        if failures == patience or not len(near):
            return
        # Without the median, a pair that is all but broken and yet robust would take every run.
        score = pairs.score[near]
        chosen = near[apportion(score + score.sort().values[:chunk].median(), runs[near], chunk)]
        before = pairs.score[chosen]
        after = pairs.run(chosen, steps=steps, smoothing=smoothing, noise=noise)
        runs.index_add_(0, chosen, torch.ones_like(before))
        changes.append((after - before).abs().max().item())
        limit = reach * max(changes[-len(_RESTARTS) :])
        failures = failures + 1 if unbroken.equal(pairs.best > -math.inf) else 0


@register.attack("annealed-race")
def annealed_race(
    *,
    target_classes: PositiveInt = 9,
    rounds: Annotated[tuple[NoisyRound, ...], Field(min_length=1)] = _ROUNDS,
    reach: NonNegativeFloat = 2.0,
    round_budget: PositiveInt = 30,
    patience: NonNegativeInt = 0,
    restart_steps: PositiveInt = 150,
    restart_chunk: PositiveInt = 32,
) -> Attack:
    """The race, with noise that fades over each run, and then restarts of the pairs nearest to breaking.

    Each of `rounds` gives its steps, its pairs per chunk for each example, its ReLU smoothing, and its noise as
    a multiple of eps. `target_classes`, `reach` and `round_budget` are as in `race`. Restarts have
    `restart_steps`, run `restart_chunk` at a time, and stop when `patience` chunks in a row break nothing.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        pairs = Pairs(model, x, y, threat, target_classes)
        pairs.run_rounds(rounds, reach=reach, budget=round_budget)
        _restart(pairs, steps=restart_steps, chunk=restart_chunk, patience=patience, reach=reach)
        return pairs.points

    return attack
