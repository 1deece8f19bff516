"""How sure a metric is, and a difference between two sets of trials: over the seeds, and over the test examples."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robustbench_lm import stats
from robustbench_lm.results.schema import is_share
from robustbench_lm.results.trials import BALANCED, Measure, Seeds

#: The metrics that count test examples.
_COUNTS = {
    f"{kind}_accuracy"
    for kind in ("clean", "robust", "certified", "gaussian", "union", "corrupted", "single_draw", "test_set")
}


@dataclass(frozen=True)
class Sample:
    """One method's trials that have the `measure`. `step` is the most that one example moves it, if not 1/n."""

    trials: Seeds
    measure: Measure
    step: float | None = None

    @cached_property
    def values(self) -> np.ndarray:
        return np.array([trial.value(self.measure) for trial in self.trials.values()])

    @cached_property
    def count(self) -> int:
        """How many examples each value was measured on."""
        return next((trial.count(self.measure) for trial in self.trials.values()), 0)

    @property
    def resolution(self) -> float:
        if self.step is not None:
            return self.step
        return 1 / self.count if self.count and is_share(self.measure.metric) else 0.0

    @cached_property
    def outcomes(self) -> np.ndarray | None:
        """[seeds, examples], if the results of all the examples behind the values were kept."""
        found = [trial.outcomes(self.measure) for trial in self.trials.values()]
        if not found or any(each is None or len(each) != self.count for each in found):
            return None
        return np.array(found, dtype=float)

    @cached_property
    def over_seeds(self) -> stats.Estimate:
        return stats.mean_interval(self.values, resolution=self.resolution)

    @cached_property
    def over_examples(self) -> stats.Estimate | None:
        """The interval over test examples of the mean over seeds. None for a metric that has none."""
        mean = self.over_seeds.mean
        if self.measure.base in _COUNTS and self.count:
            return stats.share_interval(mean * self.count, self.count)
        if self.measure.base in BALANCED and self.step:  # as if every class were as small as the rarest
            count = round(1 / self.step)
            return stats.share_interval(mean * count, count)
        if self.measure.metric != "median_margin" or not math.isfinite(mean) or self.outcomes is None:
            return None
        low, high = np.mean([stats.median_interval(row) for row in self.outcomes], axis=0)
        return None if math.isnan(low) else stats.Estimate(mean, float(low), float(high))


@dataclass(frozen=True)
class Difference:
    """`first` less `second`. If `paired`, they have the same seeds in the same order."""

    first: Sample
    second: Sample
    paired: bool = True

    @property
    def seeds(self) -> int:
        """How many the side with fewer has."""
        return min(len(self.first.trials), len(self.second.trials))

    @property
    def of_weights(self) -> bool:
        """Whether a side is a single checkpoint, so that a test is about those weights and not about a method."""
        return not self.paired and self.seeds == 1

    @property
    def by_examples(self) -> bool:
        """Whether both sides are, so that only the test examples can decide."""
        return self.of_weights and len(self.first.trials) == len(self.second.trials)

    @property
    def tested(self) -> stats.Estimate:
        """The test that gives the verdict."""
        return (self.by_examples and self.over_examples) or self.over_seeds

    @cached_property
    def each_seed(self) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # two infinite margins
            return self.first.values - self.second.values

    @cached_property
    def over_seeds(self) -> stats.Estimate:
        """The paired t-test, or Welch's."""
        if not self.paired:
            return stats.welch(self.first.values, self.second.values, resolution=self.first.resolution)
        return stats.mean_interval(self.each_seed, resolution=self.first.resolution)

    @cached_property
    def over_examples(self) -> stats.Estimate | None:
        """The interval over test examples of the mean over seeds.

        It pairs the examples if their results were kept. Otherwise it takes the two sides' errors as independent,
        which is too wide whenever they fail on the same examples.
        """
        if (paired := self._paired()) and not math.isnan(paired.low):
            return paired
        if not ((ours := self.first.over_examples) and (theirs := self.second.over_examples)):
            return None
        found = stats.combined(ours, stats.Estimate(-theirs.mean, -theirs.high, -theirs.low))
        mean, low, high = (value - theirs.mean for value in (found.mean, found.low, found.high))
        error = (high - low) / (2 * stats.Z)
        p = math.erfc(abs(mean) / error / math.sqrt(2)) if 0 < error < math.inf else math.nan
        return stats.Estimate(mean, low, high, p, error * math.sqrt(self.first.count))

    @cached_property
    def over_both(self) -> stats.Estimate:
        """The interval over seeds, widened by the choice of test examples. One paired seed gives none."""
        if self.by_examples:
            return self.tested
        if math.isnan(self.over_seeds.low) or not self.over_examples:
            return self.over_seeds
        return stats.combined(self.over_seeds, self.over_examples)

    def _paired(self) -> stats.Estimate | None:
        a, b, measure = self.first.outcomes, self.second.outcomes, self.first.measure
        if a is None or b is None or a.shape[1] != b.shape[1]:
            return None
        if measure.metric == "median_margin":
            return (
                stats.median_difference(a[0], b[0])
                if len(a) == len(b) == 1
                else stats.mean_median_difference(a, b)
            )
        weights = next(iter(self.first.trials.values())).weights(measure)
        return stats.share_difference(
            (a - b).mean(0) if self.paired else a.mean(0) - b.mean(0), weights, self.first.resolution
        )


def compare(
    first: Seeds, second: Seeds, measure: Measure, *, step: float | None = None, paired: bool = True
) -> Difference:
    """`first` less `second` in one measure, on the seeds in which both have it. Unless `paired`, on all that do."""
    a, b = ({seed: t for seed, t in side.items() if measure in t.rows} for side in (first, second))
    if paired:
        a, b = {seed: a[seed] for seed in a if seed in b}, {seed: b[seed] for seed in a if seed in b}
    return Difference(Sample(a, measure, step), Sample(b, measure, step), paired)
