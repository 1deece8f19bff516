"""Statistics as pure functions. Every interval is two-sided at 95% unless a level is given."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes a second to import, and the gate has three

ALPHA = 0.05
Verdict = Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True)
class Estimate:
    """A mean with its interval, and the two-sided p-value against zero. NaN where one value cannot say."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan


def mean_interval(values: ArrayLike, *, resolution: float = 0.0, alpha: float = ALPHA) -> Estimate:
    """Student's t interval. Given paired differences, it is the paired t-test.

    `resolution` is the step in which the values are measured, such as 1/n for an accuracy. It is the
    least standard deviation assumed: three seeds that tie by luck are not proof of zero variance.
    """
    values = np.asarray(values, dtype=float)
    count = len(values)
    if count == 0 or np.isnan(values).any():
        return Estimate(math.nan)
    if count == 1 or np.isinf(values).any():
        with np.errstate(invalid="ignore"):
            return Estimate(float(values.mean()))
    mean = float(values.mean())
    error = max(float(values.std(ddof=1)), resolution) / math.sqrt(count)
    if error == 0:
        return Estimate(mean, mean, mean, float(mean == 0))
    half = float(special.stdtrit(count - 1, 1 - alpha / 2)) * error
    return Estimate(mean, mean - half, mean + half, float(2 * special.stdtr(count - 1, -abs(mean) / error)))


def share_interval(hits: float, total: int, *, alpha: float = ALPHA) -> Estimate:
    """The exact (Clopper-Pearson) interval for a share. `hits` may be a mean over seeds."""
    if total == 0:
        return Estimate(math.nan, 0.0, 1.0)
    low = special.betaincinv(hits, total - hits + 1, alpha / 2) if hits else 0.0
    high = special.betaincinv(hits + 1, total - hits, 1 - alpha / 2) if hits < total else 1.0
    return Estimate(hits / total, float(low), float(high))


def holm(p_values: ArrayLike, weights: ArrayLike = 1.0) -> np.ndarray:
    """Holm's adjusted p-values, where each test has a share of the level in proportion to its weight.

    NaN stays NaN, and still takes its share.
    """
    p, weights = np.broadcast_arrays(np.asarray(p_values, dtype=float), np.asarray(weights, dtype=float))
    scaled = p / weights
    order = np.argsort(scaled)
    remaining = np.cumsum(weights[order][::-1])[::-1]
    adjusted = np.empty_like(scaled)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled[order] * remaining))
    return adjusted


def verdict(gain: float, p: float) -> Verdict:
    """Turn a difference and its p-value into a verdict. A positive `gain` is an improvement."""
    if not p < ALPHA:
        return "inconclusive"
    return "better" if gain > 0 else "worse"


def quantile(values: ArrayLike, q: float) -> float:
    """A quantile that is always one of the values, so that infinite margins stay in it."""
    return float(np.quantile(np.asarray(values, dtype=float), q, method="inverted_cdf"))


def median_interval(values: np.ndarray) -> tuple[float, float]:
    """Two order statistics that enclose the median 95% of the time, whatever the distribution."""
    count = len(values)
    rank = math.floor((count - 1.96 * math.sqrt(count)) / 2)
    if rank < 1:
        return math.nan, math.nan
    ordered = np.sort(values)
    return float(ordered[rank - 1]), float(ordered[count - rank])


def median_difference(a: np.ndarray, b: np.ndarray, *, resamples: int = 400) -> Estimate:
    """The mean over seeds of one median less another, with a paired bootstrap's interval over the examples.

    Both arrays are [seeds, examples]. There is no interval if a resampled median is infinite.
    """
    random, count = np.random.default_rng(0), a.shape[1]
    middle = (count - 1) // 2
    draws = np.vstack([np.arange(count), random.integers(count, size=(resamples, count))])
    both = np.stack([a, b])
    medians = np.array([np.partition(both[..., rows], middle)[..., middle].mean(1) for rows in draws])
    if not np.isfinite(medians).all():
        return Estimate(math.nan)
    mean, *others = (medians[:, 0] - medians[:, 1]).tolist()
    half = 1.96 * float(np.std(others, ddof=1))
    return Estimate(mean, mean - half, mean + half)


def combined(first: Estimate, second: Estimate) -> Estimate:
    """`first` with its interval widened by the independent error of `second`: each side adds in squares.

    If `first` has no interval, it gets that of `second`.
    """
    below, above = np.nan_to_num([first.mean - first.low, first.high - first.mean])
    low = first.mean - math.hypot(below, second.mean - second.low)
    return Estimate(first.mean, low, first.mean + math.hypot(above, second.high - second.mean))


def near_chance(accuracy: float, classes: int) -> bool:
    """Whether an accuracy is less than a tenth of the way from chance to 100%."""
    return accuracy <= 1 / classes + 0.1 * (1 - 1 / classes)
