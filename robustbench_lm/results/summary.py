"""From per-trial results to the summary over seeds and the comparisons between methods."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from robustbench_lm import stats
from robustbench_lm.results.schema import (
    AT_CHECKPOINTS,
    CELL,
    COLUMNS,
    DIRECTION,
    GROUP,
    METRIC,
    RECORDED,
    TRIAL,
    Row,
    is_share,
    key,
    rows,
)
from robustbench_lm.signs import TEXTBOOK_ONLY, UNPROVED


def affects(warning: Mapping[str, Any], metric: Mapping[str, Any]) -> bool:
    """Whether an audit finding casts doubt on a metric of the same trial.

    A finding on a model with two checkpoints names its `checkpoint`, and says whether that is the `evaluated` one.
    """
    named = [c for names in AT_CHECKPOINTS.values() for c, name in names.items() if name == metric["metric"]]
    if not (warning.get("checkpoint") in (None, *named) if named else warning.get("evaluated", True)):
        return False
    if warning["sign"] == "collapsed":
        return True
    attacked = metric["attack"] or metric["metric"] in ("robust_accuracy", "median_margin")
    if warning["sign"] in UNPROVED or not attacked:
        return False
    if warning["sign"] in TEXTBOOK_ONLY and metric["attack"] in (None, "worst_case"):
        return False
    same_eps = None in (warning["eps"], metric["eps"]) or warning["eps"] == metric["eps"]
    return (None in (warning["norm"], metric["norm"]) or warning["norm"] == metric["norm"]) and same_eps


class _ByMetric:
    """The results, indexed by group and metric."""

    def __init__(self, results: pd.DataFrame, warnings: Iterable[Row]) -> None:
        self.seeds: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        failed = set()
        for row in rows(results):
            finished = self.seeds[key(row, GROUP + METRIC)]
            if row["status"] == "ok":
                finished.append(row)
            else:
                failed.add(key(row, TRIAL))
        self.failed = Counter(trial[:-1] for trial in failed)
        self.warnings = defaultdict(list)
        for warning in warnings:
            self.warnings[key(warning, GROUP)].append(warning)

    def signs(self, row: Row) -> list[str]:
        return sorted({found["sign"] for found in self.warnings[key(row, GROUP)] if affects(found, row)})


def _resolution(seeds: list[Row]) -> float:
    return 1 / seeds[0]["n"] if seeds and seeds[0]["n"] and is_share(seeds[0]["metric"]) else 0.0


def value_range(metric: str) -> tuple[float, float]:
    """The values that a metric can take, to which its interval is cut. A user's own metric may be negative."""
    if is_share(metric):
        return 0.0, 1.0
    return 0.0 if metric in RECORDED - {"angular_margin"} else -math.inf, math.inf


def summarise(results: pd.DataFrame, warnings: Iterable[Row] = ()) -> pd.DataFrame:
    """Each metric's mean over the finished seeds, with its 95% interval and the count of failed seeds."""
    indexed, summary = _ByMetric(results, warnings), []
    for names, seeds in indexed.seeds.items():
        row = dict(zip(GROUP + METRIC, names, strict=True))
        estimate = stats.mean_interval([seed["value"] for seed in seeds], resolution=_resolution(seeds))
        least, most = value_range(row["metric"])
        low, high = max(estimate.low, least), min(estimate.high, most)
        row |= {"mean": estimate.mean, "low": low, "high": high, "seeds": len(seeds)}
        summary.append(
            row | {"failed": indexed.failed[key(row, GROUP)], "warnings": " ".join(indexed.signs(row))}
        )
    return pd.DataFrame(summary, columns=COLUMNS["summary"]).replace({"warnings": {"": None}})


def compare(
    results: pd.DataFrame,
    baseline: str,
    warnings: Iterable[Row] = (),
    directions: Mapping[str, int] | None = None,
) -> pd.DataFrame:
    """Each method against the baseline, paired by seed. `directions` adds to the metrics that get a verdict.

    `p` is corrected by Holm's method across the methods that share a metric. `low` and `high` are the
    plain 95% interval, so an interval can exclude zero while the verdict is inconclusive.
    """
    indexed = _ByMetric(results, warnings)
    return _verdicts(indexed, lambda row: [baseline] * (row["method"] != baseline), directions)


def compare_pairs(
    results: pd.DataFrame,
    methods: Sequence[str],
    warnings: Iterable[Row] = (),
    directions: Mapping[str, int] | None = None,
) -> pd.DataFrame:
    """As `compare`, with each method against every earlier one in its cell, and corrected across all pairs."""
    indexed = _ByMetric(results, warnings)
    tried = {names[: len(GROUP)] for names in indexed.seeds}
    methods = list(dict.fromkeys([*methods, *results["method"].unique()]))

    def earlier(row: Row) -> list[str]:
        cell = key(row, CELL)
        return [other for other in methods[: methods.index(row["method"])] if (*cell, other) in tried]

    return _verdicts(indexed, earlier, directions)


def _verdicts(
    indexed: _ByMetric, baselines: Callable[[Row], list[str]], directions: Mapping[str, int] | None
) -> pd.DataFrame:
    """Compare each group with its `baselines`. The comparisons of one cell and metric share one correction."""
    directions, families = {**DIRECTION, **(directions or {})}, defaultdict(list)
    for names, seeds in indexed.seeds.items():
        row = dict(zip(GROUP + METRIC, names, strict=True))
        for baseline in baselines(row) if row["metric"] in directions else ():
            others = indexed.seeds.get(key(row | {"method": baseline}, GROUP + METRIC), [])
            families[key(row, CELL + METRIC)].append(row | {"baseline": baseline} | _paired(seeds, others))
    comparisons = []
    for family in families.values():
        for row, p in zip(family, stats.holm([row["p"] for row in family]), strict=True):
            verdict = stats.verdict(directions[row["metric"]] * row["difference"], p)
            note = _doubt(indexed, row, verdict)
            comparisons.append(row | {"p": p, "verdict": "inconclusive" if note else verdict, "note": note})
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


def _paired(seeds: list[Row], others: list[Row]) -> Row:
    reference = {other["seed"]: other["value"] for other in others}
    differences = [seed["value"] - reference[seed["seed"]] for seed in seeds if seed["seed"] in reference]
    found = stats.mean_interval(differences, resolution=_resolution(seeds))
    return {
        "difference": found.mean,
        "low": found.low,
        "high": found.high,
        "p": found.p,
        "seeds": len(differences),
    }


def _doubt(indexed: _ByMetric, row: Row, verdict: stats.Verdict) -> str | None:
    """Say why no verdict can be given, if so. Warnings and lost seeds count against the winner only."""
    if row["seeds"] < 2:
        return "fewer than two paired seeds"
    if math.isnan(row["p"]):
        return "a margin is infinite" if row["metric"] in DIRECTION else "a value is not finite"
    if verdict == "inconclusive":
        return None
    winner = row if verdict == "better" else row | {"method": row["baseline"]}
    whose = "" if verdict == "better" else "the baseline's "
    if signs := indexed.signs(winner):
        return f"{verdict} is blocked by {whose}audit warning: {', '.join(signs)}"
    if indexed.failed[key(winner, GROUP)]:
        return f"{verdict} is blocked by {whose}failed seeds"
    return None
