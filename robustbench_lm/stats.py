"""Statistics as pure functions. Every interval is two-sided at 95% unless a level is given."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes a second to import, and the gate has three

ALPHA = 0.05
#: The chance that the certified radius of one example is too large, for a smoothed classifier.
SMOOTHING_ALPHA = 0.001
Z = float(special.ndtri(1 - ALPHA / 2))
Verdict = Literal["better", "worse", "inconclusive"]
_SIGN_FLIPS = 20_000
_WIDEST_LOG_RATIO = 12.0


@dataclass(frozen=True)
class Estimate:
    """A mean with its interval, and the two-sided p-value against zero. NaN where the values cannot say.

    `deviation` is the standard deviation that one value, or one pair, contributes.
    """

    mean: float
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    deviation: float = math.nan

    def divided_by(self, unit: float) -> "Estimate":
        return Estimate(self.mean / unit, self.low / unit, self.high / unit, self.p, self.deviation / unit)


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
    mean, deviation = float(values.mean()), max(float(values.std(ddof=1)), resolution)
    if (error := deviation / math.sqrt(count)) == 0:
        return Estimate(mean, mean, mean, float(mean == 0), 0.0)
    half = float(special.stdtrit(count - 1, 1 - alpha / 2)) * error
    p = float(2 * special.stdtr(count - 1, -abs(mean) / error))
    return Estimate(mean, mean - half, mean + half, p, deviation)


def welch(first: ArrayLike, second: ArrayLike, *, resolution: float = 0.0) -> Estimate:
    """Welch's t-test of the mean of `first` less that of `second`, which are independent.

    A side with one value is taken as fixed, which leaves the one-sample test of the other.
    """
    sides = [np.asarray(values, dtype=float) for values in (first, second)]
    a, b = (mean_interval(values, resolution=resolution) for values in sides)
    mean, varying = a.mean - b.mean, [(len(v), e) for v, e in zip(sides, (a, b), strict=True) if len(v) > 1]
    if not (varying and math.isfinite(mean)):
        return Estimate(mean)
    variances = [(count, found.deviation**2 / count) for count, found in varying]
    if (error := math.sqrt(sum(variance for _, variance in variances))) == 0:
        return Estimate(mean, mean, mean, float(mean == 0), 0.0)
    degrees = error**4 / sum(variance**2 / (count - 1) for count, variance in variances)
    half = float(special.stdtrit(degrees, 1 - ALPHA / 2)) * error
    return Estimate(mean, mean - half, mean + half, float(2 * special.stdtr(degrees, -abs(mean) / error)))


def share_interval(hits: float, total: int, *, alpha: float = ALPHA) -> Estimate:
    """The exact (Clopper-Pearson) interval for a share. `hits` may be a mean over seeds."""
    if total == 0:
        return Estimate(math.nan, 0.0, 1.0)
    low = special.betaincinv(hits, total - hits + 1, alpha / 2) if hits else 0.0
    high = special.betaincinv(hits + 1, total - hits, 1 - alpha / 2) if hits < total else 1.0
    return Estimate(hits / total, float(low), float(high))


def below_the_rest(hits: Sequence[int], totals: Sequence[int]) -> np.ndarray:
    """Whether each group's share is below that of the others together, by Fisher's test and Holm's correction."""
    from scipy.stats import hypergeom

    return holm(hypergeom.cdf(hits, sum(totals), sum(hits), totals)) < ALPHA


def mcnemar(lost: int, gained: int) -> float:
    """The exact chance of at least `lost` losses, if losses and gains were equally likely."""
    return float(special.betainc(lost, gained + 1, 0.5)) if lost else 1.0


def share_difference(differences: np.ndarray, weights: ArrayLike, step: float) -> Estimate:
    """The weighted mean of paired `differences` [N] between -1 and 1. The `weights` add up to 1.

    The interval is Wald's after adding one loss and one gain of weight `step`, so that a few examples that happen to
    agree do not count as certainty. With equal weights it is Bonett and Price's, and the test is McNemar's.
    """
    weights = np.broadcast_to(weights, differences.shape)
    mean, values, shares = float(weights @ differences), np.r_[differences, 1, -1], np.r_[weights, step, step]
    shares /= shares.sum()
    centre = float(shares @ values)
    half = Z * float(np.linalg.norm(shares * (values - centre)))
    deviation = math.sqrt(len(weights)) * float(np.linalg.norm(weights * (differences - mean)))
    p = min(1.0, 2 * _sign_flip_test(weights * differences))
    return Estimate(mean, max(centre - half, -1), min(centre + half, 1), p, deviation)


def _sign_flip_test(terms: np.ndarray) -> float:
    """The chance of a sum so far from zero on its side, if each term were as likely to have the other sign."""
    sizes, counts = np.unique(abs(terms[terms != 0]), return_counts=True)
    if len(sizes) < 2:
        signs = int((terms > 0).sum()), int((terms < 0).sum())
        return mcnemar(max(signs), min(signs))
    random = np.random.default_rng(0)
    sums = sum(
        size * (2 * random.binomial(count, 0.5, _SIGN_FLIPS) - count)
        for size, count in zip(sizes, counts, strict=True)
    )
    return float(1 + np.sum(sums >= abs(terms.sum()) - 1e-12)) / (1 + _SIGN_FLIPS)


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


def median_difference(a: np.ndarray, b: np.ndarray) -> Estimate:
    """The median of `a` less that of `b`, for paired margins [N].

    The test is McNemar's on which side of the pooled median each margin lies, so margins of 0 and
    infinity take part like any other. The interval holds the rescalings of `a` that it does not reject.
    """
    first, second = quantile(a, 0.5), quantile(b, 0.5)
    if not (0 < first < math.inf and second < math.inf):
        return Estimate(math.nan)
    most = _first_rejected(lambda ratio: _median_test(a * ratio, b) < ALPHA / 2, 1)
    least = _first_rejected(lambda ratio: _median_test(b, a * ratio) < ALPHA / 2, -1)
    low, high = first - max(first * most, second), first - min(first * least, second)
    p = min(1.0, 2 * (_median_test(a, b) if first > second else _median_test(b, a)))
    deviation = (high - low) / (2 * Z) * math.sqrt(len(a)) if math.isfinite(low) else math.nan
    return Estimate(first - second, low, high, p, deviation)


def _median_test(larger: np.ndarray, smaller: np.ndarray) -> float:
    pooled = np.concatenate([larger, smaller])
    middle = quantile(pooled, 0.5)
    # Margins that tie with the median go to whichever side leaves the halves more even.
    above = min(pooled > middle, pooled >= middle, key=lambda side: abs(side.mean() - 0.5))
    first, second = above[: len(larger)], above[len(larger) :]
    return mcnemar(int((first & ~second).sum()), int((second & ~first).sum()))


def _first_rejected(rejects: Callable[[float], bool], direction: int) -> float:
    """The ratio at which `rejects` turns true, going up (+1) or down (-1); infinity or 0 if it never does."""
    kept, rejected = -direction * _WIDEST_LOG_RATIO, direction * _WIDEST_LOG_RATIO
    if not rejects(math.exp(rejected)):
        return math.inf if direction > 0 else 0.0
    for _ in range(22):
        middle = (kept + rejected) / 2
        kept, rejected = (kept, middle) if rejects(math.exp(middle)) else (middle, rejected)
    return math.exp(rejected)


def mean_median_difference(a: np.ndarray, b: np.ndarray, *, resamples: int = 400) -> Estimate:
    """The mean over seeds of one median less another, with a paired bootstrap's interval over the examples.

    Both arrays are [seeds, examples]. There is no interval if a resampled median is infinite.
    """
    random, count = np.random.default_rng(0), a.shape[1]
    middle = (count - 1) // 2
    draws = np.vstack([np.arange(count), random.integers(count, size=(resamples, count))])
    medians = np.array(
        [[np.partition(v[:, rows], middle)[:, middle].mean() for v in (a, b)] for rows in draws]
    )
    if not np.isfinite(medians).all():
        return Estimate(math.nan)
    mean, *others = (medians[:, 0] - medians[:, 1]).tolist()
    half = Z * float(np.std(others, ddof=1))
    return Estimate(mean, mean - half, mean + half)


def combined(first: Estimate, second: Estimate) -> Estimate:
    """`first` with its interval widened by the independent error of `second`: each side adds in squares.

    If `first` has no interval, it gets that of `second`.
    """
    below, above = np.nan_to_num([first.mean - first.low, first.high - first.mean])
    low = first.mean - math.hypot(below, second.mean - second.low)
    return Estimate(first.mean, low, first.mean + math.hypot(above, second.high - second.mean))


def class_weights(label: np.ndarray) -> np.ndarray:
    """Weights [N] that add up to 1 and give every class in `label` an equal part, as balanced accuracy does."""
    _, classes, sizes = np.unique(label, return_inverse=True, return_counts=True)
    return 1 / (len(sizes) * sizes[classes])


def are_unequal(sizes: ArrayLike) -> bool:
    """Whether class sizes differ by over 30%, and by more than a sample of equally common classes would."""
    sizes = np.asarray(sizes, dtype=float)
    statistic = ((sizes - sizes.mean()) ** 2).sum() / sizes.mean()
    return bool(sizes.max() > 1.3 * sizes.min() and special.chdtrc(len(sizes) - 1, statistic) < 0.01)


def near_chance(accuracy: float, classes: int) -> bool:
    """Whether an accuracy is less than a tenth of the way from chance to 100%."""
    return accuracy <= 1 / classes + 0.1 * (1 - 1 / classes)
