"""A run, indexed the way that a report asks about it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from robustbench_lm import stats
from robustbench_lm.results import schema
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import Row
from robustbench_lm.threat import NORMS

WORST_CASE = "worst_case"
TEXTBOOK = ("fgsm", "pgd", "cw")
#: The textbook attacks that should come close to the worst case. One step of FGSM seldom does.
ITERATIVE = ("pgd", "cw")


class Cell(NamedTuple):
    """What methods are compared within. Evaluated models share a cell, whose `model` is None."""

    dataset: str
    model: str | None
    noise_type: str | None
    label_noise: float | None
    train_size: int | None

    @property
    def noisy(self) -> bool:
        """Whether some of its training labels are wrong."""
        return self.has_regime and (bool(self.label_noise) or str(self.noise_type).startswith("file:"))

    @property
    def has_regime(self) -> bool:
        """Whether its examples were relabelled or some left out, as they are for class imbalance."""
        return self.noise_type not in (None, "none")


class Measure(NamedTuple):
    """One metric that is measured on each trial."""

    metric: str
    attack: str | None = None
    norm: str | None = None
    eps: float | None = None
    layer: str | None = None


CLEAN = Measure("clean_accuracy")
BALANCED = Measure("balanced_accuracy")


@dataclass(frozen=True)
class Reading:
    """A method's mean and 95% interval on one measure, with the audit's signs against it."""

    mean: float
    low: float
    high: float
    seeds: int
    signs: tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    """A method minus the baseline. `note` says why there is no verdict."""

    difference: float
    low: float
    high: float
    p: float
    verdict: str
    note: str | None


@dataclass(frozen=True)
class Scope:
    """One data set and model. `main` is the cell with clean labels and the most data."""

    main: Cell
    regimes: tuple[Cell, ...]

    @property
    def cells(self) -> tuple[Cell, ...]:
        return (self.main, *self.regimes)


def _number(value: float | None) -> float:
    return math.nan if value is None else float(value)


def _measure(row: Row) -> Measure:
    return Measure(*schema.key(row, Measure._fields))


def _norm_then_eps(measure: Measure) -> tuple[int, float]:
    norms: tuple[str | None, ...] = NORMS
    return norms.index(measure.norm) if measure.norm in norms else len(norms), measure.eps or 0.0


class RunView:
    """Readings, comparisons and per-example results by cell and method."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.manifest = run.manifest
        self.is_eval = run.manifest.kind == "eval"
        self.baseline = run.manifest.methods[0]
        self.directions = schema.DIRECTION | run.manifest.directions
        #: The methods that train a model of their own, each with its name.
        self.architectures = dict(
            run.results[["method", "architecture"]].dropna().drop_duplicates().to_numpy()
        )
        self._seeds: dict[tuple[Cell, str], set[int]] = defaultdict(set)
        self._failed: dict[tuple[Cell, str], set[int]] = defaultdict(set)
        self._counts: dict[tuple[Cell, str, Measure], int] = {}
        for row in schema.rows(run.results):
            group = (self.cell(row), row["method"])
            self._seeds[group].add(row["seed"])
            if row["status"] != "ok":
                self._failed[group].add(row["seed"])
            elif row["n"]:
                self._counts[*group, _measure(row)] = row["n"]
        self.all_methods = list(dict.fromkeys([*run.manifest.methods, *(name for _, name in self._seeds)]))
        self._readings: dict[Cell, dict[Measure, dict[str, Reading]]] = defaultdict(dict)
        for row in schema.rows(run.summary):
            if row["mean"] is not None:
                found = self._readings[self.cell(row)].setdefault(_measure(row), {})
                found[row["method"]] = self._read(row)
        self.scopes = _scopes(dict.fromkeys(cell for cell, _ in self._seeds))

    def cell(self, row: Row) -> Cell:
        cell = Cell(*schema.key(row, Cell._fields))
        return Cell(cell.dataset, None, None, None, None) if self.is_eval else cell

    def methods(self, cell: Cell) -> list[str]:
        """The methods that were tried in the cell, failed or not, in the run's order."""
        return [method for method in self.all_methods if (cell, method) in self._seeds]

    def trials(self, cell: Cell, method: str) -> int:
        return len(self._seeds.get((cell, method), ()))

    def failed(self, cell: Cell, method: str) -> int:
        return len(self._failed.get((cell, method), ()))

    def lost(self, cell: Cell) -> list[str]:
        """The methods of which every seed failed."""
        return [m for m in self.methods(cell) if self.failed(cell, m) == self.trials(cell, m)]

    def count(self, cell: Cell, method: str, measure: Measure) -> int | None:
        """How many examples the metric was measured on."""
        return self._counts.get((cell, method, measure))

    def measures(self, cell: Cell, *metrics: str) -> list[Measure]:
        """The cell's measures of those metrics: by metric, then by norm and eps."""
        found = sorted(self._readings[cell], key=_norm_then_eps)
        return [measure for metric in metrics for measure in found if measure.metric == metric]

    def worst_cases(self, cell: Cell) -> list[Measure]:
        return [found for found in self.measures(cell, "robust_accuracy") if found.attack == WORST_CASE]

    def readings(self, cell: Cell, measure: Measure) -> dict[str, Reading]:
        """The methods that have this metric, in the run's order."""
        found = self._readings[cell].get(measure, {})
        return {method: found[method] for method in self.all_methods if method in found}

    def comparison(self, cell: Cell, method: str, measure: Measure) -> Comparison | None:
        return self._comparisons.get((cell, method, measure))

    def compares(self, cell: Cell) -> bool:
        """Whether any method in the cell can be paired with the baseline over seeds."""
        found = (self.comparison(cell, method, CLEAN) for method in self.methods(cell))
        return any(comparison and not math.isnan(comparison.p) for comparison in found)

    def examples(self, cell: Cell, method: str, norm: str | None) -> list[pd.DataFrame]:
        """The per-example results, one frame for each seed."""
        return self._examples.get((cell, method, norm), [])

    def history(self, cell: Cell, method: str) -> list[pd.DataFrame]:
        """The training history, one frame for each seed that finished."""
        return self._history.get((cell, method), [])

    def samples(self, cell: Cell, method: str) -> dict[str, np.ndarray]:
        """The arrays for pictures, of the first trial that has any."""
        found = (s for s in self.run.samples if (self.cell(s.trial), s.trial["method"]) == (cell, method))
        return next((samples.arrays for samples in found), {})

    def _read(self, row: Row) -> Reading:
        mean, low, high = row["mean"], _number(row["low"]), _number(row["high"])
        if self.is_eval:
            low, high = self._interval_over_examples(row)
        return Reading(mean, low, high, row["seeds"], tuple((row["warnings"] or "").split()))

    def _interval_over_examples(self, row: Row) -> tuple[float, float]:
        """The interval of an evaluated model's value, which is over test examples since it has no training seeds."""
        cell, measure = self.cell(row), _measure(row)
        count = self.count(cell, row["method"], measure)
        if count and measure.metric.endswith("_accuracy"):
            share = stats.share_interval(round(row["mean"] * count), count)
            return share.low, share.high
        if measure.metric == "median_margin" and (seeds := self.examples(cell, row["method"], measure.norm)):
            return stats.median_interval(seeds[0]["margin_upper"].to_numpy())
        return math.nan, math.nan

    @cached_property
    def _comparisons(self) -> dict[tuple[Cell, str, Measure], Comparison]:
        if self.is_eval:
            return {}
        return {
            (self.cell(row), row["method"], _measure(row)): Comparison(
                difference=_number(row["difference"]),
                low=_number(row["low"]),
                high=_number(row["high"]),
                p=_number(row["p"]),
                verdict=row["verdict"],
                note=row["note"],
            )
            for row in schema.rows(self.run.comparisons)
        }

    @cached_property
    def _examples(self) -> dict[tuple[Any, ...], list[pd.DataFrame]]:
        return self._by_trial(self.run.examples, ["norm"])

    @cached_property
    def _history(self) -> dict[tuple[Any, ...], list[pd.DataFrame]]:
        return self._by_trial(self.run.history, [])

    def _by_trial(self, frame: pd.DataFrame, extra: list[str]) -> dict[tuple[Any, ...], list[pd.DataFrame]]:
        found, columns = defaultdict(list), [*schema.TRIAL, *extra]
        for names, part in frame.groupby(columns, dropna=False, sort=False):
            row: Row = {
                column: None if pd.isna(name) else name for column, name in zip(columns, names, strict=True)
            }
            group = (self.cell(row), row["method"])
            if row["seed"] not in self._failed.get(group, ()):
                found[*group, *schema.key(row, extra)].append(part)
        return dict(found)


def _scopes(cells: Iterable[Cell]) -> list[Scope]:
    grouped = defaultdict(list)
    for cell in cells:
        grouped[cell.dataset, cell.model].append(cell)
    scopes = []
    for found in grouped.values():
        main = min(found, key=lambda cell: (cell.has_regime, -(cell.train_size or 0)))
        rest = sorted(
            (cell for cell in found if cell != main),
            key=lambda cell: (
                cell.has_regime and not cell.noisy,
                -(cell.train_size or 0),
                cell.noisy,
                cell.noise_type or "",
                cell.label_noise or 0,
            ),
        )
        scopes.append(Scope(main, tuple(rest)))
    return scopes
