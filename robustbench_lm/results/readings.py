"""Values and differences as a reader is given them: with intervals over both the seeds and the test examples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from robustbench_lm import stats
from robustbench_lm.results.compare import Difference, Sample
from robustbench_lm.results.schema import Row
from robustbench_lm.results.summary import OF_WEIGHTS, value_range


@dataclass(frozen=True)
class Reading:
    """A method's mean and 95% interval on one measure, with the audit's signs against it.

    The interval covers the seeds, if there are several, and the choice of test examples if `sampled`.
    """

    mean: float
    low: float = math.nan
    high: float = math.nan
    seeds: int = 0
    signs: tuple[str, ...] = ()
    deviation: float = math.nan
    sampled: bool = False


@dataclass(frozen=True)
class Comparison:
    """One method minus another.

    `over_seeds`, `p`, `verdict` and `note` are as in the run's tables. `low` to `high` adds the choice of test
    examples, if `sampled`.
    """

    difference: float
    low: float
    high: float
    over_seeds: tuple[float, float]
    p: float
    verdict: str
    note: str | None
    seeds: int
    sampled: bool
    #: Under label noise, the same comparison at the last and at the selected checkpoint.
    checkpoints: Mapping[str, "Comparison"] = field(default_factory=dict)
    paired: bool = True

    @property
    def of_weights(self) -> bool:
        """As `Difference.of_weights`."""
        return not self.paired and self.seeds == 1

    @property
    def firm(self) -> bool:
        """Whether there is a verdict that the choice of test examples cannot explain, at any checkpoint."""
        here = self.verdict != "inconclusive" and not self.low <= 0 <= self.high
        return here and all(found.firm for found in self.checkpoints.values())

    @property
    def wins(self) -> bool:
        return self.firm and self.verdict == "better"

    @property
    def loses(self) -> bool:
        return self.firm and self.verdict == "worse"


def reading_of(sample: Sample, signs: Sequence[str]) -> Reading:
    estimate, values, (least, most) = sample.over_seeds, sample.values, value_range(sample)
    estimate = stats.Estimate(estimate.mean, max(estimate.low, least), min(estimate.high, most))
    if sample.over_examples:
        estimate = stats.combined(estimate, sample.over_examples)
    return Reading(
        estimate.mean,
        max(estimate.low, least),
        min(estimate.high, most),
        len(values),
        tuple(signs),
        float(np.std(values, ddof=1)) if len(values) > 1 and np.isfinite(values).all() else math.nan,
        sampled=bool(sample.over_examples),
    )


def comparison_of(found: Difference, row: Row, checkpoints: Mapping[str, Comparison | None]) -> Comparison:
    """`row` is that of the run's tables, whose p is corrected."""
    return Comparison(
        found.over_both.mean,
        found.over_both.low,
        found.over_both.high,
        (found.over_seeds.low, found.over_seeds.high),
        math.nan if row["p"] is None else float(row["p"]),
        row["verdict"],
        None if row["note"] == OF_WEIGHTS else row["note"],
        row["seeds"],
        sampled=found.over_both is not found.over_seeds,
        checkpoints={checkpoint: there for checkpoint, there in checkpoints.items() if there},
        paired=found.paired,
    )


def reading_of_shares(shares: np.ndarray, count: int) -> Reading:
    """The reading of an accuracy that has one value for each seed, each from `count` examples."""
    over_seeds = stats.mean_interval(shares, resolution=1 / count)
    found = stats.combined(over_seeds, stats.share_interval(over_seeds.mean * count, count))
    return Reading(found.mean, max(found.low, 0.0), min(found.high, 1.0))
