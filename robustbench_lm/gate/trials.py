"""A run's tables, regrouped into the trials that the gate pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm import stats
from robustbench_lm.gate.metrics import METRICS, Metric
from robustbench_lm.results import schema
from robustbench_lm.results.folder import Run

#: The values of `schema.GROUP`. It is empty for an eval, whose names differ between checkpoints.
Group = tuple[Any, ...]
Key = tuple[Group, int | None]
_GEOMETRY = ("intra_class_angle", "inter_class_angle", "layer_margin", "median_margin_estimate")


@dataclass(frozen=True)
class ExampleResults:
    """One norm's results [N], ordered by `index` in the test set. A column that the run lacks is None."""

    index: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    margin: np.ndarray
    proved: np.ndarray | None = None
    name: np.ndarray | None = None
    content: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "ExampleResults":
        columns: list[Any] = [None if column is None else column[rows] for column in vars(self).values()]
        return ExampleResults(*columns)


@dataclass(frozen=True)
class TrialResults:
    """One trial's results. `rows` lists each metric's rows of results.csv: one, unless the folder is damaged."""

    rows: dict[Metric, list[schema.Row]] = field(default_factory=dict)
    examples: dict[str, ExampleResults] = field(default_factory=dict)
    #: Angles and first-order margins. They follow from the weights alone, so they tell one model from another.
    geometry: dict[tuple[Any, ...], float] = field(default_factory=dict)

    def value(self, metric: Metric) -> float:
        value = self.rows[metric][0]["value"]
        return math.nan if value is None else float(value)

    def count(self, metric: Metric) -> int:
        return int(self.rows[metric][0]["n"] or 0)

    def examples_for(self, metric: Metric) -> ExampleResults | None:
        if metric.norm is None:  # every norm repeats the same predictions
            return self.examples[min(self.examples)] if self.examples else None
        return self.examples.get(metric.norm)

    def take(self, rows: np.ndarray) -> "TrialResults":
        """The results of those examples alone, with each metric that they can give worked out again."""
        taken = TrialResults(
            {}, {norm: found.take(rows) for norm, found in self.examples.items()}, self.geometry
        )
        for metric in self.rows:
            if (found := taken.examples_for(metric)) and not (metric.is_certified and found.proved is None):
                taken.rows[metric] = [{"value": value_of(found, metric), "n": len(found.index)}]
        return taken


def outcomes(examples: ExampleResults, metric: Metric) -> np.ndarray:
    """Per example [N]: the margin, or whether it counts towards the accuracy."""
    if metric.is_margin:
        return examples.margin
    if metric.is_certified and examples.proved is not None:
        return examples.proved > metric.eps
    correct = examples.prediction == examples.label
    return correct if metric.eps is None else correct & (examples.margin > metric.eps)


def value_of(examples: ExampleResults, metric: Metric) -> float:
    each = outcomes(examples, metric)
    return stats.quantile(each, 0.5) if metric.is_margin else float(each.mean())


def key_of(row: Mapping[str, Any], kind: str) -> Key:
    return ((), None) if kind == "eval" else (schema.key(row, schema.GROUP), row.get("seed"))


def describe(group: Group, seed: int | None = None) -> str:
    """Name a group, as in `hinge (mnist, mlp, symmetric noise 0.5, 100 training examples), seed 2`."""
    if not group:
        return "the model"
    dataset, model, noise_type, label_noise, train_size, method = group
    parts = [str(dataset), str(model)]
    if label_noise:
        parts.append(f"{noise_type or 'label'} noise {label_noise:g}")
    elif noise_type not in (None, "none"):
        parts.append(noise_type)
    if train_size:
        parts.append(f"{train_size:,} training examples")
    return f"{method} ({', '.join(parts)})" + ("" if seed is None else f", seed {seed}")


def finished_trials(run: Run, *, certified: bool = False) -> dict[Key, TrialResults]:
    """The trials that have results, with the metrics that the gate checks."""
    kind, results = run.manifest.kind, run.results
    trials: dict[Key, TrialResults] = {}
    checked = results["metric"].isin(METRICS) & results["layer"].isna() & (results["status"] == "ok")
    checked &= certified | (results["metric"] != "certified_accuracy")
    for row in schema.rows(results[checked]):
        trial = trials.setdefault(key_of(row, kind), TrialResults())
        if row["attack"] == "worst_case" or (row["attack"] is None and row["metric"] != "robust_accuracy"):
            trial.rows.setdefault(Metric(row["metric"], row["norm"], row["eps"]), []).append(row)
    for row in schema.rows(results[results["metric"].isin(_GEOMETRY) & (results["value"] > 0)]):
        if owner := trials.get(key_of(row, kind)):
            owner.geometry[schema.key(row, schema.METRIC)] = row["value"]
    ordered = run.examples.sort_values("index", kind="stable", ignore_index=True)
    columns = [_numbers(ordered[name]) for name in ("index", "label", "prediction", "margin_upper")]
    optional = [
        _numbers(ordered["margin_lower"]),
        *(ordered[name].to_numpy() for name in ("name", "content")),
    ]
    numbers = ordered.groupby([*schema.TRIAL, "norm"], dropna=False, sort=False).ngroup().to_numpy()
    order = np.argsort(numbers, kind="stable")
    starts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    for row, part in zip(schema.rows(ordered.iloc[order[starts]]), np.split(order, starts)[1:], strict=True):
        if owner := trials.get(key_of(row, kind)):
            found: list[Any] = [column[part] for column in columns]
            found += [None if pd.isna(column[part]).all() else column[part] for column in optional]
            owner.examples[row["norm"] or ""] = ExampleResults(*found)
    return trials


def _numbers(column: pd.Series) -> np.ndarray:
    return column.to_numpy(dtype=float, na_value=math.nan)
