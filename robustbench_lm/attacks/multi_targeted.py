"""Multi-targeted PGD, and the attacks that are settings of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.descent import TargetedRuns, chunk_scale, least_chunk
from robustbench_lm.attacks.fast_copy import FastCopy
from robustbench_lm.attacks.gradient_estimators import Averaged, Jittered
from robustbench_lm.attacks.restarts import CHUNK, STEPS, Restarts
from robustbench_lm.attacks.schedule import Schedule
from robustbench_lm.attacks.stages import Stage, by_name_or_position
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat

Stages = Annotated[tuple[Annotated[Stage, by_name_or_position(Stage)], ...], Field(min_length=1)]


@dataclass(frozen=True)
class MultiTargetedPGD:
    """PGD on the logit margin to each likely wrong class (MultiTargeted, Gowal et al. 2019), in stages.

    Every (example, class) pair runs in the first of `stages`, and later ones go to the pairs nearest to breaking.
    Runs start at random points, since a margin loss can leave the gradient at the input itself all but useless.

    target_classes: how many of the likeliest wrong classes to try.
    reach: a stage goes on while this many times its largest gain would break the next pair.
    round_budget: the most steps that a later stage spends, for each example.
    patience, restart_budget: chunks of restarts after the stages; more follow while any break, up to the budget.
    restart_runs, restart_steps: the fewest runs of such a chunk, and the usual length of one.
    narrowing: the power with which the ReLU smoothing falls over a run.
    scale_chunks: whether large inputs may go in chunks of fewer than `SMALLEST_CHUNK` pairs.
    """

    stages: Sequence[Stage]
    target_classes: int = 9
    reach: float = 2.0
    round_budget: int = 30
    patience: int = 0
    restart_budget: int = 0
    restart_runs: int = CHUNK
    restart_steps: int = STEPS
    narrowing: int = 2
    scale_chunks: bool = False

    def __call__(self, model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        runs = TargetedRuns(model, x, y, threat, self.target_classes)
        scale = chunk_scale(x) if self.scale_chunks else 1
        stages, patience = list(self.stages), self.patience
        if model.width:
            # Calls cost and rows do not, so the longest runs alone follow the first, on many pairs.
            stages, patience = stages[:1] + stages[1:][-1:], math.ceil(patience / 2)
        for number, stage in enumerate(stages):
            schedule = Schedule(stage.steps, stage.smoothing, stage.noise, self.narrowing)
            chunk = max(least_chunk(model, scale), math.ceil(max(stage.share, bool(model.width)) * len(x)))
            if number == 0 and stage.steps == 1 and not stage.noise and isinstance(model, FastCopy):
                runs.screen(model, stage.smoothing)
            elif number == 0:
                runs.run_stage(schedule, chunk, reach=math.inf, most=self.target_classes * len(x))
            else:
                most = max(chunk, self.round_budget * len(x) // stage.steps)
                runs.run_stage(schedule, chunk, reach=self.reach, most=most)
        if patience:
            fewest, most = (math.ceil(scale * count) for count in (self.restart_runs, CHUNK))
            restarts = Restarts(runs, fewest, max(fewest, most), self.restart_steps)
            restarts.run(patience=patience, most=self.restart_budget, reach=self.reach)
        return runs.points


def _omit_zero_noise(*stages: Stage) -> Any:
    """The stages as the keys of `race` hold them."""
    return tuple(stage if stage.noise else stage[:3] for stage in stages)


# Another random start mostly ends where the last one did; another smoothing finds another local minimum.
_PLAIN = _omit_zero_noise(
    Stage(steps=1, share=1, smoothing=0.6),
    Stage(steps=3, share=0.4, smoothing=0.6),
    Stage(steps=10, share=0.1, smoothing=0.5),
    Stage(steps=25, share=0.04, smoothing=0.2),
    Stage(steps=50, share=0.03, smoothing=1.5),
)
# Noise pays only from about 20 steps.
_ANNEALED = (
    Stage(steps=1, share=2, smoothing=0.8, noise=0),
    Stage(steps=3, share=0.4, smoothing=1.2, noise=0),
    Stage(steps=10, share=0.3, smoothing=1.5, noise=0),
    Stage(steps=24, share=0.12, smoothing=1.2, noise=1.2),
)
_JITTERED = (
    Stage(steps=1, share=9, smoothing=0.25),
    Stage(steps=4, share=2, smoothing=0.25),
    Stage(steps=24, share=1, smoothing=0.2),
    Stage(steps=50, share=0.2, smoothing=0.3),
)


@register.attack("race", smooths_gradients=True)
def plain_pgd(
    *,
    target_classes: PositiveInt = 9,
    rounds: Annotated[Stages, AfterValidator(lambda given: _omit_zero_noise(*given))] = _PLAIN,
    reach: NonNegativeFloat = 2.0,
    round_budget: PositiveInt = 30,
) -> Attack:
    """Multi-targeted PGD (Gowal et al. 2019), in stages of growing length.

    `rounds` are the stages, and the other settings are those of `MultiTargetedPGD`.
    """
    return MultiTargetedPGD([Stage(*stage) for stage in rounds], target_classes, reach, round_budget)


@register.attack("annealed-race", smooths_gradients=True)
def annealed_pgd(
    *,
    target_classes: PositiveInt = 9,
    rounds: Stages = _ANNEALED,
    reach: NonNegativeFloat = 2.0,
    round_budget: PositiveInt = 100,
    patience: NonNegativeInt = 0,
    restart_budget: PositiveInt = 80,
    restart_runs: Annotated[PositiveInt, KEYED_IF_SET] = CHUNK,
    restart_steps: Annotated[PositiveInt, KEYED_IF_SET] = STEPS,
) -> Attack:
    """Multi-targeted PGD with fading noise and restarts, for a logit margin with many local minima.

    `rounds` are the stages, and the other settings are those of `MultiTargetedPGD`.
    """
    restarts = patience, restart_budget, restart_runs, restart_steps
    pgd = MultiTargetedPGD(rounds, target_classes, reach, round_budget, *restarts)
    # A ramp that starts wide and narrows fast suits more models than any one width does.
    return replace(pgd, narrowing=4, scale_chunks=True)


@register.attack("jittered-race", norms=["linf", "l2"])
def jittered_pgd(*, trial_classes: PositiveInt = 9, trial_steps: PositiveInt = 24) -> Attack:
    """Multi-targeted PGD with gradients from noisy copies of each point, for a net that thresholds its pixels.

    It runs in full only if a trial breaks any of the first examples, which in a suite are the nearest to breaking.
    The trial tries `trial_classes` wrong classes, and gives the best of them `trial_steps` steps.
    """
    stages = Stage(steps=1, share=trial_classes, smoothing=0.2), Stage(trial_steps, share=1, smoothing=0.2)
    trial = MultiTargetedPGD(stages, trial_classes, round_budget=trial_steps)

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        model, points = Jittered(model, threat), x.clone()
        count = max(least_chunk(model, chunk_scale(x)), math.ceil(len(x) / 25))
        tried = trial(model, x[:count], y[:count], threat=threat)
        broken = model.crossed(model.logits(tried), y[:count]).nonzero()[:, 0]
        if len(broken):
            points = MultiTargetedPGD(_JITTERED, round_budget=40)(model, x, y, threat=threat)
            points[broken] = tried[broken]
        return points

    return attack


@register.attack("averaged-pgd")
def averaged_pgd(
    *, samples: PositiveInt = 16, radius: PositiveFloat = 0.2, steps: PositiveInt = 30
) -> Attack:
    """Multi-targeted PGD on the gradient's mean over nearby points, which ignores ripples and NaN.

    `samples` and `radius` are those of `Averaged`. `steps` is the length of the last stage.
    """
    stages = Stage(steps=4, share=1, smoothing=0.3), Stage(steps, share=0.3, smoothing=0.3)
    pgd = MultiTargetedPGD(stages, target_classes=3)

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        return pgd(Averaged(model, threat, samples, radius), x, y, threat=threat)

    return attack
