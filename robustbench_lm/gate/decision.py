"""From paired trials to a verdict on each metric, with its reason."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import special

from robustbench_lm import stats
from robustbench_lm.gate.metrics import CLEAN, Limits, Metric
from robustbench_lm.gate.result import Finding, MetricVerdict
from robustbench_lm.results.compare import Difference, compare
from robustbench_lm.results.trials import Group, Seeds, describe
from robustbench_lm.warning_codes import doubts_worst_case

#: The level of the whole check. Seeds leave one point of the 5% to the collapse rule's false alarms.
LEVEL = {"examples": 0.05, "seeds": 0.04}
#: Equally good models disagree far more under attack than on clean inputs, so robust accuracy is the
#: noisiest metric as well as the main one. A method's robust accuracies together weigh at least this.
ROBUST_WEIGHT = 4
#: The level of all the classes' tests together. The check's other tests seldom use up their own.
CLASS_LEVEL = 0.02
#: Retraining moves a class more than the whole, so a class is allowed this much beyond the tolerance.
CLASS_ALLOWANCE = 0.05
_POWER = 0.8


@dataclass(frozen=True)
class Pair:
    """One group's trials in the baseline and in the run, on the same seeds and examples."""

    group: Group
    old: Seeds
    new: Seeds
    #: By label, each class's name and how many test examples it has.
    classes: Sequence[str] = ()
    class_sizes: np.ndarray = field(default_factory=lambda: np.ones(1))
    #: The run's trials with all of their examples, if only some are compared.
    whole: Seeds | None = None
    same_model: bool = False
    #: Whether the run reproduced every result of the baseline.
    repeated: bool = False
    #: Whether each side is one checkpoint that a study loaded.
    one_checkpoint: bool = False

    @property
    def by_seeds(self) -> bool:
        """Whether the test is over seeds, and not over examples."""
        return bool(self.group) and not self.one_checkpoint

    @property
    def has_unequal_classes(self) -> bool:
        return stats.are_unequal(self.class_sizes[self.class_sizes > 0])

    def drops(self, metrics: Sequence[Metric]) -> list["Drop"]:
        """The drop in each of the metrics that the baseline has."""
        trials = [*self.old.values(), *self.new.values()]
        # Both sides must take a balanced accuracy on the same examples.
        lacking = [
            m.measure for m in metrics if m.is_balanced and not all(m.measure in t.rows for t in trials)
        ]
        old, new, whole = (
            {seed: trial.with_derived(lacking) for seed, trial in side.items()}
            for side in (self.old, self.new, self.whole or self.new)
        )
        pair = replace(self, old=old, new=new, whole=whole)
        return [
            Drop(pair, m) for m in metrics if all(m.measure in t.rows for t in (*old.values(), *new.values()))
        ]

    def by_class(self) -> Iterator[tuple[str, "Pair"]]:
        """Yield each class's name, and the pair on its examples alone."""
        examples = [trial.examples_for(CLEAN.measure) for trial in (*self.old.values(), *self.new.values())]
        if (first := examples[0]) and all(e and np.array_equal(e.label, first.label) for e in examples):
            for label in np.unique(first.label).astype(int):
                # Six examples that all break are the fewest that a test can tell from chance.
                if len(rows := np.flatnonzero(first.label == label)) >= 6:
                    old, new = ({s: t.take(rows) for s, t in side.items()} for side in (self.old, self.new))
                    yield (
                        self.classes[label] if label < len(self.classes) else str(label),
                        Pair(self.group, old, new, one_checkpoint=self.one_checkpoint),
                    )


@dataclass(frozen=True)
class Drop:
    """How far one metric fell, paired by seed in a study and by example in an eval. A margin's drop is a share."""

    pair: Pair
    metric: Metric

    @cached_property
    def difference(self) -> Difference:
        return compare(self.pair.old, self.pair.new, self.metric.measure, step=self.step * self.unit)

    @cached_property
    def baseline(self) -> float:
        return self._mean(self.pair.old)

    @cached_property
    def value(self) -> float:
        return self._mean(self.pair.new)

    @cached_property
    def examples(self) -> int:
        return next(iter(self.pair.old.values())).count(self.metric.measure)

    @property
    def pairs(self) -> int:
        return len(self.pair.old) if self.pair.by_seeds else self.examples

    @property
    def unit(self) -> float:
        return self.baseline if self.metric.is_margin else 1.0

    @cached_property
    def step(self) -> float:
        """The least uncertainty that is assumed: one example, which for a balanced accuracy is of the rarest class."""
        if not self.metric.is_balanced:
            return 1 / self.examples
        sizes, found = (
            self.pair.class_sizes,
            next(iter(self.pair.old.values())).examples_for(self.metric.measure),
        )
        counts = sizes
        if found and len(found.label) == self.examples:  # the sample may lack a class altogether
            counts = np.bincount(found.label.astype(int), minlength=len(sizes))[: len(sizes)]
        return 1 / (np.count_nonzero(sizes) * (counts[sizes > 0].min() + 2))

    @cached_property
    def certain(self) -> str | None:
        """Why there is no drop to test, if that is so."""
        agreement = stats.share_difference(np.zeros(self.examples), 1 / self.examples, self.step)
        if self.pair.repeated and (self.pair.same_model or agreement.high < self.metric.large_drop):
            return "the results are identical"
        if self.pair.same_model:
            return "the model is the same, and only the evaluation has changed"
        return "a median margin of 0 cannot fall" if self.unit == 0 else None

    @cached_property
    def estimate(self) -> stats.Estimate:
        if self.pair.repeated and self.certain:
            return stats.Estimate(0.0, 0.0, 0.0, 1.0)
        if not 0 < self.unit < math.inf or self.value == math.inf:
            return stats.Estimate(math.nan)
        found = self.difference.over_seeds if self.pair.by_seeds else self.difference.over_examples
        found = (found or stats.Estimate(self.baseline - self.value)).divided_by(self.unit)
        return replace(
            found, mean=round(found.mean, 12)
        )  # or 0.95 - 0.93 would be beyond a tolerance of 0.02

    @property
    def p(self) -> float:
        """One-sided, against no drop."""
        return self.estimate.p / 2 if self.estimate.mean > 0 else 1 - self.estimate.p / 2

    def is_below(self, floor: float) -> bool:
        return round(self._mean(self.pair.whole or self.pair.new), 12) < floor

    def is_collapse(self, tolerance: float) -> bool:
        """Whether seeds fell too far to be left to the t-test, which can confirm next to nothing from 1 to 3.

        It assumes that luck with the seed makes no large drop. A seed that gained as much shows that to be wrong.
        """
        # As if the sides were unpaired. A variance of 1 suits margins whose deviation is about half their median.
        variance = 1.0 if self.metric.is_margin else sum(v * (1 - v) for v in (self.baseline, self.value))
        each, large = self.difference.each_seed / self.unit, self.metric.large_drop
        least = max(tolerance + large, 3 * math.sqrt(variance * self.step))
        return bool(self.pair.by_seeds and each.mean() > least and each.min() > -large)

    def finding(self, verdict: MetricVerdict, reason: str, p: float, tolerance: float) -> Finding:
        measure, rows = self.metric.measure, self._newly_broken()
        examples = next(iter(self.pair.new.values())).examples_for(measure)
        signs = {sign for trial in self.pair.new.values() for sign in trial.signs(measure)}
        return Finding(
            subject=describe(self.pair.group) if self.pair.group else "",
            metric=self.metric,
            verdict=verdict,
            reason=reason,
            baseline=self.baseline,
            value=self.value,
            drop=self.estimate.mean,
            low=self.estimate.low,
            high=self.estimate.high,
            p=float(p),
            tolerance=tolerance,
            floor=None,
            paired_by="seeds" if self.pair.by_seeds else "examples",
            pairs=self.pairs,
            pairs_needed=None,
            newly_broken=tuple(map(int, examples.index[rows])) if examples else (),
            newly_broken_names=tuple(map(str, examples.name[rows]))
            if examples and examples.name is not None
            else (),
            doubts=tuple(sorted(filter(doubts_worst_case, signs))),
        )

    def _mean(self, side: Seeds) -> float:
        return float(np.mean([trial.value(self.metric.measure) for trial in side.values()]))

    def _newly_broken(self) -> np.ndarray:
        """The positions of the examples that hold in most of the baseline's seeds and fail in most of the run's."""
        trials = [*self.pair.old.values(), *self.pair.new.values()]
        each = [found for trial in trials if (found := trial.outcomes(self.metric.measure)) is not None]
        if self.metric.is_margin or len(each) < len(trials) or len(set(map(len, each))) > 1:
            return np.zeros(0, int)
        before, after = np.array(each).reshape(2, len(each) // 2, -1).mean(1)
        return np.flatnonzero((before > 0.5) & (after < 0.5))


def decide(drops: Sequence[Drop], limits: Limits) -> tuple[Finding, ...]:
    """Give each metric its verdict. Holm's correction spans them all, for at most 5% false alarms.

    The intervals need no correction: the check passes only if every one of them does.
    """
    budgets = Counter(drop.pair.group for drop in drops if drop.metric.metric == "robust_accuracy")
    weights = [
        max(1, ROBUST_WEIGHT / budgets[drop.pair.group]) if drop.metric.metric == "robust_accuracy" else 1
        for drop in drops
    ]
    corrected = stats.holm([drop.p for drop in drops], weights)
    return tuple(
        _with_floor(_judged(drop, p, limits.tolerance(drop.metric), weight / sum(weights)), drop, limits)
        for drop, p, weight in zip(drops, corrected, weights, strict=True)
    )


def _judged(drop: Drop, p: float, tolerance: float, share_of_level: float) -> Finding:
    metric, found, level = drop.metric, drop.estimate, LEVEL["seeds" if drop.pair.by_seeds else "examples"]
    allowed, large = (
        f"the tolerance of {metric.format_change(tolerance)}",
        metric.format_change(metric.large_drop),
    )

    def finding(verdict: MetricVerdict, reason: str) -> Finding:
        return drop.finding(verdict, reason, p, tolerance)

    if drop.certain:
        return finding("passed", drop.certain)
    if math.isnan(found.mean):
        reason = "a median margin is infinite: the attacks broke too few examples to measure it"
        return replace(finding("inconclusive", reason), needs_evidence=True)
    if max(found.mean, found.high) <= tolerance and not math.isnan(found.high):
        return finding("passed", f"any drop is within {allowed}")
    if found.mean > tolerance and p < level:
        return finding(
            "regression", f"the drop is beyond {allowed} and statistically supported ({_chance(p)})"
        )
    if drop.is_collapse(tolerance):
        return finding(
            "regression", f"the drop is over {large} beyond {allowed}, too far to put down to the seeds"
        )

    needs_evidence = not max(found.high, found.mean) < metric.large_drop
    if needs_evidence:
        reason = f"a drop of {metric.format_change(max(metric.large_drop, tolerance))} cannot be ruled out"
    elif found.mean > tolerance:
        reason = f"the drop is beyond {allowed}, but could be chance"
    else:
        reason = f"a drop beyond {allowed} cannot be ruled out"
    needed, advice = _advice(drop, tolerance, level * share_of_level, needs_evidence=needs_evidence)
    return replace(
        finding("inconclusive", f"{reason}; {advice}"), pairs_needed=needed, needs_evidence=needs_evidence
    )


def _with_floor(finding: Finding, drop: Drop, limits: Limits) -> Finding:
    if (floor := limits.floor(drop.metric)) is None:
        return finding
    finding, least = replace(finding, floor=floor), f"the floor of {drop.metric.format_value(floor)}"
    if drop.is_below(floor):
        return replace(finding, verdict="regression", reason=f"it is below {least}", needs_evidence=False)
    if finding.doubts and finding.verdict != "regression":
        reason = f"a figure that is in doubt cannot meet {least}"
        return replace(finding, verdict="inconclusive", reason=reason, needs_evidence=True)
    return finding


def _advice(drop: Drop, tolerance: float, alpha: float, *, needs_evidence: bool) -> tuple[int | None, str]:
    """How many pairs would settle the metric, and a clause that says so and gives the other ways out."""
    found, unit = drop.estimate, "seeds" if drop.pair.by_seeds else "examples"
    if math.isnan(found.deviation):
        least = 3 if drop.pair.by_seeds else max(100, 4 * drop.pairs)
        return least, f"it takes at least {least:,} {unit} on both sides to tell"
    if found.mean > tolerance:
        needed = pairs_needed(drop, found.mean, alpha)
    else:
        needed = pairs_needed(drop, tolerance - found.mean, stats.ALPHA / 2)
    advice = f"it is so near the tolerance that no practical number of {unit} would tell"
    advice = f"about {needed:,} {unit} on both sides would settle it" if needed else advice
    if needs_evidence:
        enough = pairs_needed(drop, drop.metric.large_drop - found.mean, stats.ALPHA / 2)
        if enough and enough < (needed or math.inf):
            advice = f"about {enough:,} {unit} on both sides would rule that out"
    # The least tolerance that passes this drop, and nine in ten as uncertain with none true.
    passable = max(found.high, (found.high - found.low) / 2 * (1 + special.ndtri(0.9) / stats.Z))
    if passable < 0.99 and not needs_evidence:
        advice += f", and this sample can settle --tolerance {drop.metric.pattern}={math.ceil(100 * passable) / 100:g}"
    return needed, advice


def pairs_needed(drop: Drop, gap: float, level: float) -> int | None:
    """How many pairs would show a difference of `gap` four times in five, in a one-sided test at `level`.

    None if it would take over 1,000 seeds or 1,000,000 examples.
    """
    count, deviation = drop.pairs, drop.estimate.deviation
    while count < (1_000 if drop.pair.by_seeds else 1_000_000):
        count += 10 ** max(len(str(count)) - 2, 0)
        count -= count % 10 ** max(len(str(count)) - 2, 0)  # two significant digits are all this can claim
        if drop.pair.by_seeds:
            reach = special.stdtrit(count - 1, [1 - level, _POWER]).sum() * deviation
        else:  # with the loss and the gain that `share_difference` adds
            added = 2 * (drop.step * drop.pairs) ** 2 / count
            reach = special.ndtri([1 - level, _POWER]).sum() * math.sqrt(deviation**2 + added)
        if reach / math.sqrt(count) <= gap:
            return count
    return None


def fallen_classes(pairs: Sequence[Pair], metrics: Sequence[Metric], limits: Limits) -> list[Finding]:
    """A regression for each class and accuracy whose drop is large, and supported after Holm's correction."""
    accuracies = [metric for metric in metrics if not (metric.is_margin or metric.is_balanced)]
    drops = [
        (name, drop)
        for pair in pairs
        if not pair.same_model
        for name, of_class in pair.by_class()
        for drop in of_class.drops(accuracies)
    ]
    findings = []
    for (name, drop), p in zip(drops, stats.holm([drop.p for _, drop in drops]), strict=True):
        allowed = limits.tolerance(drop.metric) + CLASS_ALLOWANCE
        if p < CLASS_LEVEL and drop.estimate.mean > allowed:
            reason = f"this class fell by over {drop.metric.format_change(allowed)} ({_chance(p)})"
            found = drop.finding("regression", reason, p, allowed)
            findings.append(
                replace(found, subject=" in ".join(filter(None, [f"class {name}", found.subject])))
            )
    return findings


def _chance(p: float) -> str:
    return "p < 0.0001" if p < 1e-4 else f"p = {p:.2g}"
