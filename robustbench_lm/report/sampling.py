"""How much a metric, or a difference between two methods, would move with another draw of test examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from robustbench_lm import stats

#: The metrics that count test examples.
_SHARES = {f"{kind}_accuracy" for kind in ("clean", "last", "selected", "robust", "certified", "gaussian")}
_SHARES |= {"last_robust_accuracy", "selected_robust_accuracy", "union_accuracy"}
#: The column of examples.csv.gz from which a metric is computed.
_COLUMNS = {
    "robust_accuracy": "margin_upper",
    "certified_accuracy": "margin_lower",
    "median_margin": "margin_upper",
}


@dataclass(frozen=True)
class Sample:
    """One method's `values` of a metric on `count` test examples, and any per-example results, both by seed."""

    metric: str
    eps: float | None
    count: int | None
    values: Mapping[int, float]
    examples: Mapping[int, pd.DataFrame]

    def margins(self, seeds: list[int]) -> np.ndarray | None:
        """The margins behind the metric as [seeds, examples], if they were kept."""
        if self.metric not in _COLUMNS or not all(seed in self.examples for seed in seeds):
            return None
        frames = (self.examples[seed] for seed in seeds)
        return np.array(
            [f[_COLUMNS[self.metric]].to_numpy()[f["index"].to_numpy().argsort()] for f in frames]
        )


def interval(sample: Sample, seeds: list[int] | None = None) -> stats.Estimate | None:
    """The interval over test examples of the mean over seeds. None for a metric that has none."""
    seeds = seeds or list(sample.values)
    mean = float(np.mean([sample.values[seed] for seed in seeds]))
    if sample.metric in _SHARES and sample.count:
        return stats.share_interval(mean * sample.count, sample.count)
    if sample.metric == "median_margin" and math.isfinite(mean):
        if (margins := sample.margins(seeds)) is None:
            return None
        low, high = np.mean([stats.median_interval(row) for row in margins], axis=0)
        return None if math.isnan(low) else stats.Estimate(mean, float(low), float(high))
    return None


def difference(first: Sample, second: Sample) -> stats.Estimate | None:
    """The interval over test examples of `first` minus `second`, on the seeds that they share.

    It pairs the examples if their results were kept. Otherwise it takes the two methods' errors as independent,
    which is too wide whenever they fail on the same examples.
    """
    seeds = [seed for seed in first.values if seed in second.values]
    a, b = first.margins(seeds), second.margins(seeds)
    if a is not None and b is not None and a.shape == b.shape:
        if first.eps is not None:
            gains = (a > first.eps).mean(0) - (b > first.eps).mean(0)
            # Two methods that agree on every example here may still differ on one in the next sample.
            return stats.mean_interval(gains, resolution=len(gains) ** -0.5) if len(gains) > 1 else None
        if not math.isnan((paired := stats.median_difference(a, b)).low):
            return paired
    ours, theirs = interval(first, seeds), interval(second, seeds)
    if not (ours and theirs):
        return None
    found = stats.combined(ours, stats.Estimate(-theirs.mean, -theirs.high, -theirs.low))
    return stats.Estimate(ours.mean - theirs.mean, found.low - theirs.mean, found.high - theirs.mean)
