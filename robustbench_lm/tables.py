"""From per-trial results to the summary over seeds and the comparisons with the baseline."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from robustbench_lm import stats

Row = dict[str, Any]

#: What methods are compared within, what one method's seeds share, and what identifies one trial.
CELL = ["dataset", "model", "noise_type", "label_noise", "train_size"]
GROUP = [*CELL, "method"]
TRIAL = [*GROUP, "seed"]
#: What identifies one figure of a trial. A part that does not apply is empty.
FIGURE = ["metric", "attack", "norm", "eps", "layer"]

_WHO = ["dataset", "model", "method", "label_noise", "train_size"]
_WHAT = ["metric", "attack", "norm", "eps"]
_WHERE = ["noise_type", "layer"]
COLUMNS = {
    "results": [*_WHO, "seed", *_WHAT, "value", "n", "status", *_WHERE],
    "summary": [*_WHO, *_WHAT, "mean", "low", "high", "seeds", "failed", "warnings", *_WHERE],
    "comparisons": [
        *(*_WHO, *_WHAT, "baseline", "difference", "low", "high", "p", "verdict", "seeds", "note", *_WHERE)
    ],
    "examples": [
        *(*_WHO, "seed", "norm", "index", "label", "prediction"),
        *("margin_lower", "margin_estimate", "margin_upper", "noise_type"),
    ],
    "history": [*_WHO, "seed", "step", "loss", "train_accuracy", "validation_score", "noise_type"],
    "tuning": [*_WHO, "settings", "score", "trainings", "chosen", "noise_type"],
}

#: The metrics that get a verdict, with +1 where more is better.
DIRECTION = {
    "clean_accuracy": 1,
    "last_accuracy": 1,
    "selected_accuracy": 1,
    "robust_accuracy": 1,
    "certified_accuracy": 1,
    "gaussian_accuracy": 1,
    "median_margin": 1,
    "memorised_noise": -1,
    "angular_margin": 1,
    "intra_class_angle": -1,
    "inter_class_angle": 1,
    "verification_accuracy": 1,
    "verification_auc": 1,
}

#: Signs that say why a proof is missing. They cast no doubt on any figure.
UNPROVED = frozenset({"not-certified", "no-exact-step"})


def is_share(metric: str) -> bool:
    """Whether the metric is a fraction between 0 and 1."""
    return metric.endswith(("_accuracy", "_auc", "_noise"))


def rows(frame: pd.DataFrame) -> list[Row]:
    """The frame's rows with None for every empty cell, so that they can be compared and used as keys."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def key(row: Mapping[str, Any], columns: Iterable[str]) -> tuple[Any, ...]:
    return tuple(row.get(column) for column in columns)


def affects(warning: Mapping[str, Any], figure: Mapping[str, Any]) -> bool:
    """Whether an audit finding casts doubt on a figure of the same trial."""
    if warning["sign"] == "collapsed":
        return True
    if warning["sign"] in UNPROVED or figure["metric"] not in ("robust_accuracy", "median_margin"):
        return False
    if warning["sign"] == "probability-output":  # our own attacks see through the softmax
        return figure["attack"] not in (None, "worst_case")
    same_eps = None in (warning["eps"], figure["eps"]) or warning["eps"] == figure["eps"]
    return warning["norm"] in (None, figure["norm"]) and same_eps


class _Study:
    """The results, indexed by group and figure."""

    def __init__(self, results: pd.DataFrame, warnings: Iterable[Row]) -> None:
        self.seeds: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        failed = set()
        for row in rows(results):
            finished = self.seeds[key(row, GROUP + FIGURE)]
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


def summarise(results: pd.DataFrame, warnings: Iterable[Row] = ()) -> pd.DataFrame:
    """Each figure's mean over the finished seeds, with its 95% interval and the count of failed seeds."""
    study, summary = _Study(results, warnings), []
    for names, seeds in study.seeds.items():
        row = dict(zip(GROUP + FIGURE, names, strict=True))
        estimate = stats.mean_interval([seed["value"] for seed in seeds], resolution=_resolution(seeds))
        low, high = estimate.low, estimate.high
        if is_share(row["metric"]):
            low, high = max(low, 0.0), min(high, 1.0)
        row |= {"mean": estimate.mean, "low": low, "high": high, "seeds": len(seeds)}
        summary.append(
            row | {"failed": study.failed[key(row, GROUP)], "warnings": " ".join(study.signs(row))}
        )
    return pd.DataFrame(summary, columns=COLUMNS["summary"]).replace({"warnings": {"": None}})


def compare(results: pd.DataFrame, baseline: str, warnings: Iterable[Row] = ()) -> pd.DataFrame:
    """Each method against the baseline, paired by seed.

    `p` is corrected by Holm's method across the methods that share a figure. `low` and `high` are the
    plain 95% interval, so an interval can exclude zero while the verdict is inconclusive.
    """
    study = _Study(results, warnings)
    families = defaultdict(list)
    for names, seeds in study.seeds.items():
        row = dict(zip(GROUP + FIGURE, names, strict=True))
        if row["method"] == baseline or row["metric"] not in DIRECTION:
            continue
        others = study.seeds.get(key(row | {"method": baseline}, GROUP + FIGURE), [])
        reference = {other["seed"]: other["value"] for other in others}
        differences = [seed["value"] - reference[seed["seed"]] for seed in seeds if seed["seed"] in reference]
        estimate = stats.mean_interval(differences, resolution=_resolution(seeds))
        row |= {"baseline": baseline, "seeds": len(differences), "p": estimate.p}
        row |= {"difference": estimate.mean, "low": estimate.low, "high": estimate.high}
        families[key(row, CELL + FIGURE)].append(row)
    comparisons = []
    for family in families.values():
        for row, p in zip(family, stats.holm([row["p"] for row in family]), strict=True):
            verdict = stats.verdict(DIRECTION[row["metric"]] * row["difference"], p)
            note = _doubt(study, row, verdict)
            comparisons.append(row | {"p": p, "verdict": "inconclusive" if note else verdict, "note": note})
    return pd.DataFrame(comparisons, columns=COLUMNS["comparisons"])


def _doubt(study: _Study, row: Row, verdict: stats.Verdict) -> str | None:
    """Why no verdict can be given. Warnings and lost seeds flatter a method, so they count against a winner."""
    if row["seeds"] < 2:
        return "fewer than two paired seeds"
    if math.isnan(row["p"]):
        return "a margin is infinite"
    if verdict == "inconclusive":
        return None
    winner = row if verdict == "better" else row | {"method": row["baseline"]}
    whose = "" if verdict == "better" else "the baseline's "
    if signs := study.signs(winner):
        return f"{verdict} is blocked by {whose}audit warning: {', '.join(signs)}"
    if study.failed[key(winner, GROUP)]:
        return f"{verdict} is blocked by {whose}failed seeds"
    return None
