"""A run, indexed the way that a report asks about it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from robustbench_lm.errors import InputError, unknown
from robustbench_lm.results import schema
from robustbench_lm.results.compare import Sample, compare
from robustbench_lm.results.folder import Run, Samples
from robustbench_lm.results.readings import Comparison, Reading, comparison_of, reading_of
from robustbench_lm.results.schema import Row, ThreatMetadata
from robustbench_lm.results.summary import against_baseline, between_pairs
from robustbench_lm.results.trials import WORST_CASE, Measure, Seeds
from robustbench_lm.threat import NORMS

TEXTBOOK = ("fgsm", "pgd", "cw")


class Condition(NamedTuple):
    """What methods are compared within. Evaluated models share a condition, whose `model` is None."""

    dataset: str
    model: str | None
    noise_type: str | None
    label_noise: float | None
    train_size: int | None

    @property
    def noisy(self) -> bool:
        """Whether some of its training labels are wrong."""
        return self.has_regime and (bool(self.label_noise) or self.kind == "file")

    @property
    def has_regime(self) -> bool:
        """Whether its examples were relabelled or some left out, as they are for class imbalance."""
        return self.noise_type not in (None, "none")

    @property
    def kind(self) -> str:
        """The kind of regime, without its settings."""
        return (self.noise_type or "").partition(":")[0]


CLEAN = Measure("clean_accuracy")
BALANCED = Measure("balanced_accuracy")
SECONDS = Measure("train_seconds")


@dataclass(frozen=True)
class Scope:
    """One data set and model. `main` is the condition with clean labels and the most data."""

    main: Condition
    regimes: tuple[Condition, ...]

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return (self.main, *self.regimes)


def _measure(row: Row) -> Measure:
    return Measure(*schema.key(row, Measure._fields))


class RunView:
    """Readings, comparisons and per-example results by condition and method.

    It has the chosen `methods` only, under their display `names`. P-values stay corrected across all the methods
    of the run, so that leaving a rival out cannot create a verdict.
    """

    def __init__(
        self,
        run: Run,
        *,
        methods: Sequence[str] = (),
        names: Mapping[str, str] | None = None,
        deviation: bool = False,
        examples: bool = True,
    ) -> None:
        self.run, self.manifest, self.deviation, self.shows_examples = run, run.manifest, deviation, examples
        self.is_eval = run.manifest.kind == "eval"
        protocol = run.manifest.protocol
        #: The threats that are shown as a part of a mean.
        self.members = {member for members in protocol.means.values() for member in members}
        self._places = {
            name: at
            for at, name in enumerate(dict.fromkeys([*NORMS, *protocol.threats, *protocol.test_sets]))
        }
        self.directions = schema.DIRECTION | run.manifest.directions
        self.run_methods = list(dict.fromkeys([*run.manifest.methods, *run.results["method"].unique()]))
        #: The display name of each chosen method, and the reverse.
        self.shown = _display_names(self.run_methods, methods, names or {})
        self.original = {name: method for method, name in self.shown.items()}
        self.all_methods = list(self.original)
        self.baseline = self.shown.get(self.run_methods[0], self.all_methods[0])
        #: The methods that train or load a model of their own, each with its name.
        own = self.located(schema.rows(run.results[run.results["architecture"].notna()]))
        self.architectures: dict[str, str] = {method: row["architecture"] for _, method, row in own}
        self._trials = run.indexed()
        self._finished: dict[tuple[Condition, str], Seeds] = {}
        self._failed: dict[tuple[Condition, str], set[int]] = {}
        self._readings: dict[Condition, dict[Measure, dict[str, Reading]]] = defaultdict(dict)
        for group, seeds in self._trials.finished.items():
            for condition, method, _ in self.located([dict(zip(schema.GROUP, group, strict=True))]):
                self._finished[condition, method], self._failed[condition, method] = (
                    seeds,
                    self._trials.failed[group],
                )
                for measure in self._trials.measures(group):
                    sample = Sample(self._trials.having(group, measure), measure)
                    if not math.isnan(sample.over_seeds.mean):
                        reading = reading_of(sample, self._trials.signs(group, measure))
                        self._readings[condition].setdefault(measure, {})[method] = reading
        self.scopes = _scopes(dict.fromkeys(condition for condition, _ in self._finished))
        self._compared: dict[tuple[Condition, str, Measure, str], Comparison | None] = {}
        if deviation and not any(self.trials(*group) > 1 for group in self._finished):
            raise InputError("a standard deviation needs at least two seeds, and this run has one")

    def located(self, rows: Iterable[Row]) -> Iterator[tuple[Condition, str, Row]]:
        """Yield the rows of the chosen methods, each with its condition and its method's display name."""
        for row in rows:
            if row["method"] in self.shown:
                condition = Condition(*schema.key(row, Condition._fields))
                condition = (
                    Condition(condition.dataset, None, None, None, None) if self.is_eval else condition
                )
                yield condition, self.shown[row["method"]], row

    @property
    def subject(self) -> str:
        return "model" if self.is_eval else "method"

    def scope_of(self, condition: Condition) -> Scope:
        return next(scope for scope in self.scopes if scope.main[:2] == condition[:2])

    def trained_on(self, condition: Condition) -> int | None:
        """How many of the condition's examples are not held out for validation, where its config tells that."""
        config, size = self.manifest.config, condition.train_size
        split, full = config.get("validation"), self.manifest.datasets[condition.dataset].train_size
        if size and split is None and "validation" not in config and condition.label_noise:
            split = {"examples": round(0.2 * size)} if self.measures(condition, "selected_accuracy") else None
        if not (size and full and split) or (condition.has_regime and not condition.noisy):
            return size
        return (
            round(size * (1 - split["fraction"]))
            if split.get("fraction")
            else min(size, full - split["examples"])
        )

    def class_name(self, condition: Condition, number: int) -> str:
        classes = self.manifest.datasets[condition.dataset].classes
        name = classes[number] if 0 <= number < len(classes) else str(number)
        return f"class {name}" if name.isdecimal() else name

    def methods(self, condition: Condition) -> list[str]:
        """The methods that were tried in the condition, failed or not."""
        return [method for method in self.all_methods if (condition, method) in self._finished]

    def trials(self, condition: Condition, method: str) -> int:
        return len(self.finished(condition, method)) + self.failed(condition, method)

    def finished(self, condition: Condition, method: str) -> list[int]:
        return sorted(
            self._finished.get((condition, method), {}).keys() - self._failed.get((condition, method), set())
        )

    def failed(self, condition: Condition, method: str) -> int:
        return len(self._failed.get((condition, method), ()))

    def planned(self, method: str) -> int:
        """How many seeds the method should have."""
        return len(self.manifest.loaded.get(self.original[method], self.manifest.seeds))

    def lost(self, condition: Condition) -> list[str]:
        """The methods of which every seed failed."""
        return [method for method in self.methods(condition) if not self.finished(condition, method)]

    def count(self, condition: Condition, method: str, measure: Measure) -> int | None:
        """How many examples the metric was measured on."""
        trials = self._finished.get((condition, method), {}).values()
        return next((trial.count(measure) for trial in trials if measure in trial.rows), 0) or None

    def measures(self, condition: Condition, *metrics: str) -> list[Measure]:
        """The condition's measures of those metrics: by metric, then by threat and level."""
        found = sorted(self._readings[condition], key=lambda m: (self.place(m.threat), m.eps or 0.0))
        return [measure for metric in metrics for measure in found if measure.metric == metric]

    def place(self, threat: str | None) -> tuple[int, str]:
        """Sorts the norms first, and then the other threats and test sets as they were asked for."""
        return (self._places.get(threat.partition("/")[0], len(self._places)), threat) if threat else (-1, "")

    def threat(self, name: str | None) -> ThreatMetadata:
        return self.manifest.protocol.threat(name or "")

    def worst_cases(self, condition: Condition) -> list[Measure]:
        """At each threat and level, but for those that a mean stands for."""
        means = self.manifest.protocol.means
        found = [
            measure for measure in self.measures(condition, "robust_accuracy") if measure.attack == WORST_CASE
        ]
        covered = {(member, m.eps) for m in found for member in means.get(m.threat or "", ())}
        return [measure for measure in found if (measure.threat, measure.eps) not in covered]

    def readings(self, condition: Condition, measure: Measure) -> dict[str, Reading]:
        """The methods that have this metric."""
        found = self._readings[condition].get(measure, {})
        return {method: found[method] for method in self.all_methods if method in found}

    def comparison(
        self, condition: Condition, method: str, measure: Measure, other: str | None = None
    ) -> Comparison | None:
        """`method` minus `other`, by default the baseline."""
        key = (condition, method, measure, other or self.baseline)
        if key not in self._compared:
            self._compared[key] = None if self.is_eval else self._compare(*key)
        return self._compared[key]

    def examples(self, condition: Condition, method: str, threat: str | None) -> dict[int, pd.DataFrame]:
        """The per-example results by seed."""
        return self._examples.get((condition, method, threat), {})

    def history(self, condition: Condition, method: str) -> dict[int, pd.DataFrame]:
        """The training history of each seed that finished."""
        return self._history.get((condition, method), {})

    def samples(self, condition: Condition, method: str) -> Samples | None:
        """The arrays for pictures, of the first trial that has any."""
        for samples in self.run.samples:
            if any(found[:2] == (condition, method) for found in self.located([samples.trial])):
                return samples
        return None

    def _compare(self, condition: Condition, method: str, measure: Measure, other: str) -> Comparison | None:
        table = self._against_baseline if self.baseline in (method, other) else self._pairs
        if not {method, other} <= self.readings(condition, measure).keys():
            return None
        if not (row := table.get((condition, method, measure, other))):
            if not (row := table.get((condition, other, measure, method))):
                return None
            row = row | {
                "verdict": {"better": "worse", "worse": "better"}.get(row["verdict"], row["verdict"])
            }
        paired = self._trials.are_paired(self.original[method], self.original[other])
        found = compare(
            self._finished[condition, method], self._finished[condition, other], measure, paired=paired
        )
        names = schema.AT_CHECKPOINTS.get(measure.metric, {}) if condition.noisy else {}
        at = {
            c: self.comparison(condition, method, measure._replace(metric=m), other) for c, m in names.items()
        }
        return comparison_of(found, row, at)

    @cached_property
    def _against_baseline(self) -> dict[tuple[Any, ...], Row]:
        return self._by_pair(
            against_baseline(self._trials, self.original[self.baseline], self.manifest.directions)
        )

    @cached_property
    def _pairs(self) -> dict[tuple[Any, ...], Row]:
        """The rows of pairwise.csv for the metrics by which the answer ranks methods."""
        ranked = {
            CLEAN.metric,
            *schema.AT_CHECKPOINTS[CLEAN.metric].values(),
            BALANCED.metric,
            "median_margin",
        }
        trials = self._trials.only(lambda measure: measure.metric in ranked or measure.attack == WORST_CASE)
        return self._by_pair(between_pairs(trials, self.manifest.methods, self.manifest.directions))

    def _by_pair(self, comparisons: pd.DataFrame) -> dict[tuple[Any, ...], Row]:
        return {
            (condition, method, _measure(row), self.shown.get(row["baseline"])): row
            for condition, method, row in self.located(schema.rows(comparisons))
        }

    @cached_property
    def _examples(self) -> dict[tuple[Any, ...], dict[int, pd.DataFrame]]:
        return self._by_trial(self.run.examples, ["threat"])

    @cached_property
    def _history(self) -> dict[tuple[Any, ...], dict[int, pd.DataFrame]]:
        return self._by_trial(self.run.history, [])

    def _by_trial(
        self, frame: pd.DataFrame, extra: list[str]
    ) -> dict[tuple[Any, ...], dict[int, pd.DataFrame]]:
        found: dict[tuple[Any, ...], dict[int, pd.DataFrame]] = defaultdict(dict)
        columns = [*schema.TRIAL, *extra]
        for names, part in frame.groupby(columns, dropna=False, sort=False):
            trial: Row = {
                column: None if pd.isna(name) else name for column, name in zip(columns, names, strict=True)
            }
            for condition, method, row in self.located([trial]):
                if row["seed"] not in self._failed.get((condition, method), ()):
                    found[condition, method, *schema.key(row, extra)][row["seed"]] = part
        return dict(found)


def _display_names(known: Sequence[str], chosen: Sequence[str], names: Mapping[str, str]) -> dict[str, str]:
    chosen = [chosen] if isinstance(chosen, str) and chosen else chosen
    for method in (*chosen, *names):
        if method not in known:
            raise unknown("method", method, known)
    shown = {method: names.get(method, method) for method in chosen or known}
    for name, count in Counter(shown.values()).items():
        if count > 1 or not name.strip():
            raise InputError(f"each method needs a display name of its own, and {name!r} is not one")
    return shown


def _scopes(conditions: Iterable[Condition]) -> list[Scope]:
    grouped = defaultdict(list)
    for condition in conditions:
        grouped[condition.dataset, condition.model].append(condition)
    scopes = []
    for found in grouped.values():
        main = min(found, key=lambda condition: (condition.has_regime, -(condition.train_size or 0)))
        rest = sorted(
            (condition for condition in found if condition != main),
            key=lambda condition: (
                condition.has_regime and not condition.noisy,
                -(condition.train_size or 0),
                condition.noisy,
                condition.noise_type or "",
                condition.label_noise or 0,
            ),
        )
        scopes.append(Scope(main, tuple(rest)))
    return scopes
