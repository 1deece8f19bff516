"""How far a metric fell and how sure that is, as pure functions. Intervals are two-sided at 95%."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from robustbench_lm import stats

_Z = float(special.ndtri(1 - stats.ALPHA / 2))
_POWER = 0.8
_WIDEST_LOG_RATIO = 12.0


@dataclass(frozen=True)
class Drop:
    """A drop (positive is worse) with its interval, and the one-sided p-value against no drop.

    `spread` is the standard deviation that one of the `count` pairs contributes. Whatever the pairs
    cannot tell is NaN.
    """

    estimate: float
    count: int
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    spread: float = math.nan


def mcnemar(lost: int, gained: int) -> float:
    """The exact chance of at least `lost` losses, if losses and gains were equally likely."""
    return float(special.betainc(lost, gained + 1, 0.5)) if lost else 1.0


def share_drop(before: np.ndarray, after: np.ndarray) -> Drop:
    """The drop in the share of True between two paired boolean arrays [N].

    The interval is Bonett and Price's: Wald's after adding one loss and one gain, so that a few
    examples that happen to agree do not count as certainty.
    """
    count, lost, gained = len(before), int((before & ~after).sum()), int((after & ~before).sum())
    estimate, centre = (lost - gained) / count, (lost - gained) / (count + 2)
    half = _Z * math.sqrt(((lost + gained + 2) / (count + 2) - centre**2) / (count + 2))
    spread = math.sqrt((lost + gained) / count - estimate**2)
    return Drop(estimate, count, max(centre - half, -1), min(centre + half, 1), mcnemar(lost, gained), spread)


def independent(before: float, after: float, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Two boolean arrays [count] with these shares of True, which overlap only by chance."""
    first, second, rows = round(before * count), round(after * count), np.arange(count)
    start = first - round(first * second / count)
    return rows < first, (rows >= start) & (rows < start + second)


def passable_tolerance(drop: Drop) -> float:
    """The least tolerance, in whole percent, that passes this drop, and nine in ten as uncertain with none true."""
    needed = max(drop.high, (drop.high - drop.low) / 2 * (1 + special.ndtri(0.9) / _Z))
    return math.ceil(100 * needed) / 100 if math.isfinite(needed) else math.nan


def median_drop(before: np.ndarray, after: np.ndarray) -> Drop:
    """The drop in the median of paired margins [N], as a share of the median `before`.

    The test is McNemar's on which side of the pooled median each margin lies, so margins of 0 and
    infinity take part like any other. The interval holds the rescalings of `after` that it does not reject.
    """
    count, old, new = len(before), stats.quantile(before, 0.5), stats.quantile(after, 0.5)
    if not (0 < old < math.inf and new < math.inf):
        return Drop(math.nan, count)
    estimate, level = 1 - new / old, stats.ALPHA / 2
    most = _first_rejected(lambda ratio: _median_p(before * ratio, after) < level, 1)
    least = _first_rejected(lambda ratio: _median_p(after, before * ratio) < level, -1)
    low, high = min(1 - most, estimate), max(1 - least, estimate)
    spread = (high - low) / (2 * _Z) * math.sqrt(count) if math.isfinite(low) else math.nan
    return Drop(estimate, count, low, high, _median_p(before, after), spread)


def _median_p(before: np.ndarray, after: np.ndarray) -> float:
    pooled = np.concatenate([before, after])
    middle = stats.quantile(pooled, 0.5)
    # Margins that tie with the median go to whichever side leaves the halves more even.
    above = min(pooled > middle, pooled >= middle, key=lambda side: abs(side.mean() - 0.5))
    old, new = above[: len(before)], above[len(before) :]
    return mcnemar(int((old & ~new).sum()), int((new & ~old).sum()))


def _first_rejected(rejects: Callable[[float], bool], direction: int) -> float:
    """The ratio at which `rejects` turns true, going up (+1) or down (-1); infinity or 0 if it never does."""
    kept, rejected = -direction * _WIDEST_LOG_RATIO, direction * _WIDEST_LOG_RATIO
    if not rejects(math.exp(rejected)):
        return math.inf if direction > 0 else 0.0
    for _ in range(22):
        middle = (kept + rejected) / 2
        kept, rejected = (kept, middle) if rejects(math.exp(middle)) else (middle, rejected)
    return math.exp(rejected)


def seed_drops(before: ArrayLike, after: ArrayLike, *, relative: bool) -> np.ndarray:
    """Each seed's drop; if `relative`, as a share of the mean `before`. NaN where that has no meaning."""
    before, after = np.asarray(before, dtype=float), np.asarray(after, dtype=float)
    scale = before.mean() if relative else 1.0
    if not (np.isfinite(before).all() and np.isfinite(after).all() and scale > 0):
        return np.full(len(before), math.nan)
    return (before - after) / scale


def mean_drop(drops: np.ndarray, *, resolution: float) -> Drop:
    """The paired t-test on each seed's drop. `resolution` is the least standard deviation assumed."""
    found = stats.mean_interval(drops, resolution=resolution)
    p = found.p / 2 if found.mean > 0 else 1 - found.p / 2
    spread = max(float(drops.std(ddof=1)), resolution) if len(drops) > 1 else math.nan
    # Rounded, or 0.95 - 0.93 would be beyond a tolerance of 0.02.
    return Drop(round(found.mean, 12), len(drops), found.low, found.high, p, spread)


def pairs_needed(drop: Drop, tolerance: float, *, alpha: float, by_seed: bool) -> int | None:
    """How many pairs would give a verdict four times in five, if the drop and its spread stayed as they are.

    `alpha` is the one-sided level at which a drop counts as supported. None if the spread is unknown, or
    the drop so near the tolerance that it would take over 1,000 seeds or 1,000,000 examples.
    """
    beyond = drop.estimate > tolerance
    gap, level = (drop.estimate, alpha) if beyond else (tolerance - drop.estimate, stats.ALPHA / 2)
    count = drop.count
    while count < (1_000 if by_seed else 1_000_000):
        count += 10 ** max(len(str(count)) - 2, 0)
        count -= count % 10 ** max(len(str(count)) - 2, 0)  # two significant digits are all this can claim
        if by_seed:
            reach = special.stdtrit(count - 1, [1 - level, _POWER]).sum() * drop.spread
        else:  # with the loss and the gain that `share_drop` adds
            reach = special.ndtri([1 - level, _POWER]).sum() * math.sqrt(drop.spread**2 + 2 / count)
        if reach / math.sqrt(count) <= gap:
            return count
    return None


def is_collapse(drops: np.ndarray, *, tolerance: float, seed_noise: float, sampling_error: float) -> bool:
    """Whether seeds fell too far to be left to the t-test, which can confirm next to nothing from 1 to 3.

    It assumes that luck with the seed moves the mean by less than `seed_noise`. A seed that gained more
    than that shows the assumption to be wrong for this recipe.
    """
    least = max(tolerance + seed_noise, 3 * sampling_error)
    return bool(drops.mean() > least and drops.min() > -seed_noise)
