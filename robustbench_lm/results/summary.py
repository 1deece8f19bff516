"""From per-trial results to the summary over seeds and the comparisons between methods."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from robustbench_lm import stats
from robustbench_lm.results.compare import Difference, Sample, compare
from robustbench_lm.results.schema import (
    AT_CHECKPOINTS,
    COLUMNS,
    DIRECTION,
    GROUP,
    METRIC,
    RECORDED,
    Row,
    is_share,
    key,
)
from robustbench_lm.results.trials import Group, Measure, Trials

_CLEAN = Measure("clean_accuracy")
#: The one note that does not withhold a verdict.
OF_WEIGHTS = "one checkpoint: the verdict is about these weights, not the method"


def value_range(sample: Sample) -> tuple[float, float]:
    """The values that a metric can take, to which its interval is cut. A user's own may take any."""
    metric = sample.measure.metric
    if is_share(metric) and not ((sample.values < 0) | (sample.values > 1)).any():
        return 0.0, 1.0
    return 0.0 if metric in RECORDED - {"angular_margin"} else -math.inf, math.inf


def summarise(trials: Trials) -> pd.DataFrame:
    """Each metric's mean over the finished seeds, with its 95% interval and the count of failed seeds."""
    summary = []
    for group in trials.finished:
        for measure in trials.measures(group) or [_CLEAN]:
            sample = Sample(trials.having(group, measure), measure)
            found, (least, most) = sample.over_seeds, value_range(sample)
            row = {"mean": found.mean, "low": max(found.low, least), "high": min(found.high, most)}
            row |= {"seeds": len(sample.trials), "failed": len(trials.failed[group])}
            summary.append(
                _names(group, measure) | row | {"warnings": " ".join(trials.signs(group, measure))}
            )
    return pd.DataFrame(summary, columns=COLUMNS["summary"]).replace({"warnings": {"": None}})


def against_baseline(
    trials: Trials, baseline: str, directions: Mapping[str, int] | None = None
) -> pd.DataFrame:
    """Each method against the baseline. `directions` adds to the metrics that get a verdict.

    `p` is corrected by Holm's method across the methods that share a metric. `low` and `high` are the
    plain 95% interval, so an interval can exclude zero while the verdict is inconclusive.
    """
    return _verdicts(trials, lambda group: [] if group[-1] == baseline else [baseline], directions)


def between_pairs(
    trials: Trials, methods: Sequence[str], directions: Mapping[str, int] | None = None
) -> pd.DataFrame:
    """As `against_baseline`, against every earlier method in the condition, and corrected across all pairs."""
    methods = list(dict.fromkeys([*methods, *(group[-1] for group in trials.finished)]))

    def earlier(group: Group) -> list[str]:
        return [
            other for other in methods[: methods.index(group[-1])] if (*group[:-1], other) in trials.finished
        ]

    return _verdicts(trials, earlier, directions)


def _names(group: Group, measure: Measure) -> Row:
    return dict(zip(GROUP + METRIC, (*group, *measure), strict=True))


def _verdicts(
    trials: Trials, baselines: Callable[[Group], list[str]], directions: Mapping[str, int] | None
) -> pd.DataFrame:
    """Compare each group with its `baselines`. The comparisons of one condition and metric share one correction."""
    directions, families = {**DIRECTION, **(directions or {})}, defaultdict(list)
    for group, seeds in trials.finished.items():
        for measure in (found for found in trials.measures(group) or [_CLEAN] if found.metric in directions):
            for other in ((*group[:-1], baseline) for baseline in baselines(group)):
                paired = trials.are_paired(group[-1], other[-1])
                difference = compare(seeds, trials.finished.get(other, {}), measure, paired=paired)
                families[group[:-1], measure].append((group, other, difference))
    comparisons = []
    for (_, measure), family in families.items():
        corrected = stats.holm([difference.tested.p for _, _, difference in family])
        for (group, other, difference), p in zip(family, corrected, strict=True):
            found, count = difference.tested, difference.seeds
            verdict = stats.verdict(directions[measure.metric] * found.mean, p)
            note = _untestable(measure, difference, p) or _blocked(trials, measure, verdict, group, other)
            row = {
                "baseline": other[-1],
                "difference": found.mean,
                "low": found.low,
                "high": found.high,
                "p": p,
            }
            row |= {"verdict": "inconclusive" if note else verdict, "seeds": count, "note": note}
            row |= {"note": OF_WEIGHTS} if difference.of_weights and not note else {}
            comparisons.append(_names(group, measure) | row)
    return pd.DataFrame(_at_both_checkpoints(comparisons), columns=COLUMNS["comparisons"])


def _at_both_checkpoints(comparisons: list[Row]) -> list[Row]:
    """Under label noise, withhold a verdict that holds at only one of the last and the selected checkpoint."""
    identity = [*GROUP, *METRIC, "baseline"]
    verdicts = {key(row, identity): row["verdict"] for row in comparisons}
    for row in (row for row in comparisons if row["label_noise"]):
        for checkpoint, metric in AT_CHECKPOINTS.get(row["metric"], {}).items():
            there = verdicts.get(key(row | {"metric": metric}, identity), row["verdict"])
            if row["verdict"] not in (there, "inconclusive"):
                note = f"{row['verdict']} does not hold at the {checkpoint} checkpoint"
                row |= {"verdict": "inconclusive", "note": note}
    return comparisons


def _untestable(measure: Measure, difference: Difference, p: float) -> str | None:
    if difference.seeds < 2 and not difference.of_weights:
        return "fewer than two paired seeds" if difference.paired else "one side has no result"
    if math.isnan(p) and difference.by_examples and math.isfinite(difference.tested.mean):
        return "one checkpoint each, and no test over examples"
    if math.isnan(p):
        return "a margin is infinite" if measure.metric in DIRECTION else "a value is not finite"
    return None


def _blocked(
    trials: Trials, measure: Measure, verdict: stats.Verdict, group: Group, baseline: Group
) -> str | None:
    """Say what blocks the verdict, if anything. Warnings and lost seeds count against the winner only."""
    if verdict == "inconclusive":
        return None
    winner, whose = (group, "") if verdict == "better" else (baseline, "the baseline's ")
    if signs := trials.signs(winner, measure):
        return f"{verdict} is blocked by {whose}audit warning: {', '.join(signs)}"
    return f"{verdict} is blocked by {whose}failed seeds" if trials.failed[winner] else None
