"""A run's tables, regrouped into the trials that the gate pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm import tables
from robustbench_lm.gate.figures import METRICS, Figure
from robustbench_lm.runfolder import Run

#: The values of `tables.GROUP`. It is empty for an eval, whose names differ between checkpoints.
Group = tuple[Any, ...]
Key = tuple[Group, int | None]


@dataclass(frozen=True)
class Examples:
    """One norm's results [N], ordered by `index` in the test set."""

    index: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    margin: np.ndarray


@dataclass(frozen=True)
class Trial:
    """`rows` lists each figure's rows of results.csv: exactly one, unless the folder is damaged."""

    rows: dict[Figure, list[tables.Row]] = field(default_factory=dict)
    examples: dict[str, Examples] = field(default_factory=dict)

    def value(self, figure: Figure) -> float:
        value = self.rows[figure][0]["value"]
        return math.nan if value is None else float(value)

    def count(self, figure: Figure) -> int:
        return int(self.rows[figure][0]["n"] or 0)

    def examples_for(self, figure: Figure) -> Examples | None:
        if figure.norm is None:  # every norm repeats the same predictions
            return self.examples[min(self.examples)] if self.examples else None
        return self.examples.get(figure.norm)


def outcomes(examples: Examples, figure: Figure) -> np.ndarray:
    """Per example [N]: the margin, or whether it counts towards the accuracy."""
    if figure.is_margin:
        return examples.margin
    correct = examples.prediction == examples.label
    return correct if figure.eps is None else correct & (examples.margin > figure.eps)


def key_of(row: Mapping[str, Any], kind: str) -> Key:
    return ((), None) if kind == "eval" else (tables.key(row, tables.GROUP), row.get("seed"))


def describe(group: Group, seed: int | None = None) -> str:
    """Such as `hinge (mnist, mlp, symmetric noise 0.5, 100 training examples), seed 2`."""
    if not group:
        return "the model"
    dataset, model, noise_type, label_noise, train_size, method = group
    parts = [str(dataset), str(model)]
    if label_noise or noise_type not in (None, "none"):
        parts.append(f"{noise_type or 'label'} noise {label_noise or 0:g}")
    if train_size:
        parts.append(f"{train_size:,} training examples")
    return f"{method} ({', '.join(parts)})" + ("" if seed is None else f", seed {seed}")


def finished_trials(run: Run) -> dict[Key, Trial]:
    """The trials that have results, with the figures that the gate checks."""
    kind, results = run.manifest.kind, run.results
    trials: dict[Key, Trial] = {}
    checked = results["metric"].isin(METRICS) & results["layer"].isna() & (results["status"] == "ok")
    for row in tables.rows(results[checked]):
        trial = trials.setdefault(key_of(row, kind), Trial())
        if row["attack"] == "worst_case" or (row["attack"] is None and row["metric"] != "robust_accuracy"):
            trial.rows.setdefault(Figure(row["metric"], row["norm"], row["eps"]), []).append(row)
    ordered = run.examples.sort_values("index", kind="stable", ignore_index=True)
    columns = [_numbers(ordered[name]) for name in ("index", "label", "prediction", "margin_upper")]
    numbers = ordered.groupby([*tables.TRIAL, "norm"], dropna=False, sort=False).ngroup().to_numpy()
    order = np.argsort(numbers, kind="stable")
    starts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    for row, part in zip(tables.rows(ordered.iloc[order[starts]]), np.split(order, starts)[1:], strict=True):
        if owner := trials.get(key_of(row, kind)):
            owner.examples[row["norm"] or ""] = Examples(*(column[part] for column in columns))
    return trials


def _numbers(column: pd.Series) -> np.ndarray:
    return column.to_numpy(dtype=float, na_value=math.nan)
