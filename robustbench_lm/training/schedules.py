"""The built-in learning-rate schedules. Each gives the share of `train.lr` at a `progress` from 0 to 1."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field

from robustbench_lm.registry import register

Schedule = Callable[..., float]


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@register.schedule("one-cycle")
def one_cycle() -> Schedule:
    """A linear rise over 30% of the training, then a cosine."""
    return lambda p: 0.04 + 0.96 * p / 0.3 if p < 0.3 else _half_cosine((p - 0.3) / 0.7)


@register.schedule("cosine")
def cosine() -> Schedule:
    """Half a cosine, down to 0."""
    return _half_cosine


@register.schedule("linear")
def linear() -> Schedule:
    """A straight line down to 0."""
    return lambda progress: 1 - progress


@register.schedule("step")
def step(*, factor: Annotated[float, Field(gt=0, le=1)] = 0.1) -> Schedule:
    """Multiplies the rate by `factor` at each of `train.milestones`, by default at 50% and 75%."""

    def schedule(progress: float, *, milestones: Sequence[float]) -> float:
        return factor ** sum(progress >= milestone for milestone in milestones or (0.5, 0.75))

    return schedule


@register.schedule("constant")
def constant() -> Schedule:
    """The same rate throughout."""
    return lambda progress: 1.0
