"""A run's tables, indexed by trial. The summary, the report and the gate all read a run through this."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from robustbench_lm import stats
from robustbench_lm.results import schema
from robustbench_lm.results.schema import Row, metric_and_checkpoint
from robustbench_lm.warning_codes import REMARKS, TEXTBOOK_ONLY

WORST_CASE = "worst_case"
#: The values of `schema.GROUP`, which one method's seeds share in one condition.
Group = tuple[Any, ...]
#: Each balanced accuracy, with the accuracy whose examples it weighs by class.
BALANCED = {"balanced_accuracy": "clean_accuracy", "balanced_robust_accuracy": "robust_accuracy"}


class Measure(NamedTuple):
    """One metric that is measured on each trial: the values of `schema.METRIC`."""

    metric: str
    attack: str | None = None
    threat: str | None = None
    eps: float | None = None
    layer: str | None = None

    @property
    def base(self) -> str:
        """The metric, whichever checkpoint it is of."""
        return metric_and_checkpoint(self.metric)[0]


@dataclass(frozen=True)
class ExampleResults:
    """One threat's results [N], ordered by `index` in the test set. A column that the run lacks is None."""

    index: np.ndarray
    label: np.ndarray
    prediction: np.ndarray
    margin: np.ndarray
    proved: np.ndarray | None = None
    name: np.ndarray | None = None
    content: np.ndarray | None = None
    last_prediction: np.ndarray | None = None
    last_margin: np.ndarray | None = None
    selected_prediction: np.ndarray | None = None
    selected_margin: np.ndarray | None = None

    def at(self, checkpoint: str | None) -> "ExampleResults | None":
        """The results at that checkpoint, if they were kept. None stands for the evaluated one."""
        if checkpoint is None:
            return self
        prediction, margin = (getattr(self, f"{checkpoint}_{name}") for name in ("prediction", "margin"))
        return None if margin is None else ExampleResults(self.index, self.label, prediction, margin)

    def take(self, rows: np.ndarray) -> "ExampleResults":
        columns: list[Any] = [None if column is None else column[rows] for column in vars(self).values()]
        return ExampleResults(*columns)

    def identities(self) -> list[tuple[Any, ...]]:
        """Each example's content and label, and which of several copies it is."""
        seen, found = Counter[tuple[Any, ...]](), list[tuple[Any, ...]]()
        for identity in () if self.content is None else zip(self.content, self.label, strict=True):
            found.append((*identity, seen[identity]))
            seen[identity] += 1
        return found


@dataclass(frozen=True)
class TrialResults:
    """One trial's results. `rows` lists each measure's rows of results.csv: one, unless the folder is damaged."""

    rows: dict[Measure, list[Row]] = field(default_factory=dict)
    examples: dict[str, ExampleResults] = field(default_factory=dict)
    warnings: list[Row] = field(default_factory=list)
    #: The threats that are means, with their members.
    means: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def value(self, measure: Measure) -> float:
        value = self.rows[measure][0]["value"]
        return math.nan if value is None else float(value)

    def count(self, measure: Measure) -> int:
        """How many examples it was measured on, or 0 if it is not measured on examples."""
        return int(self.rows[measure][0]["n"] or 0)

    def examples_for(self, measure: Measure) -> ExampleResults | None:
        if measure.metric == schema.TEST_SET:
            return None
        threat = measure.threat
        if threat is None or threat in self.means:  # every threat repeats the same predictions
            threat = min(self.examples, default="")
        found = self.examples.get(threat)
        return found and found.at(metric_and_checkpoint(measure.metric)[1])

    def outcomes(self, measure: Measure) -> np.ndarray | None:
        """Per attacked example [N], the margin or how much it counts towards the accuracy, if that was kept."""
        if members := self.means.get(measure.threat or ""):
            each: list[Any] = [self.outcomes(measure._replace(threat=member)) for member in members]
            return None if any(one is None for one in each) else np.mean(each, axis=0)
        metric = BALANCED.get(measure.base, measure.base)
        if not (found := self.examples_for(measure)) or measure.attack not in (None, WORST_CASE):
            return None
        if metric == "median_margin":
            return found.margin
        if metric == "certified_accuracy":
            return None if found.proved is None else found.proved > measure.eps
        correct = found.prediction == found.label
        if metric == "robust_accuracy":
            return correct & (found.margin > measure.eps)
        return correct if metric == "clean_accuracy" else None

    def weights(self, measure: Measure) -> np.ndarray:
        """The part [N] that each attacked example has in an accuracy."""
        label = found.label if (found := self.examples_for(measure)) else np.zeros(0)
        return stats.class_weights(label if measure.base in BALANCED else np.zeros(len(label)))

    def derived(self, measure: Measure) -> float | None:
        """The value that the attacked examples give, if they give one."""
        if (each := self.outcomes(measure)) is None:
            return None
        if measure.metric == "median_margin":
            return stats.quantile(each, 0.5)
        return (
            round(float(self.weights(measure) @ each), 12) if measure.base in BALANCED else float(each.mean())
        )

    def with_derived(self, measures: Iterable[Measure]) -> "TrialResults":
        """These results, with each of `measures` worked out from the attacked examples where they give it."""
        rows = dict(self.rows)
        for measure in measures:
            if (value := self.derived(measure)) is not None:
                rows[measure] = [{"value": value, "n": len(self.weights(measure))}]
        return replace(self, rows=rows)

    def take(self, rows: np.ndarray) -> "TrialResults":
        """The results of those attacked examples alone."""
        examples = {name: found.take(rows) for name, found in self.examples.items()}
        return replace(self, rows={}, examples=examples).with_derived(self.rows)

    def signs(self, measure: Measure) -> set[str]:
        """The audit's warning codes that bear on the measure."""
        measure = measure._replace(metric=BALANCED.get(measure.metric, measure.metric))
        parts = [measure._replace(threat=member) for member in self.means.get(measure.threat or "", ())]
        return {w["sign"] for w in self.warnings for one in (measure, *parts) if affects(w, one._asdict())}


#: One group's trials, by seed.
Seeds = dict[Any, TrialResults]


def affects(warning: Mapping[str, Any], metric: Mapping[str, Any]) -> bool:
    """Whether an audit finding casts doubt on a metric of the same trial.

    A finding on a model with two checkpoints names its `checkpoint`, and says whether that is the `evaluated` one.
    """
    _, named = metric_and_checkpoint(metric["metric"])
    if not (warning.get("checkpoint") in (None, named) if named else warning.get("evaluated", True)):
        return False
    if warning["sign"] == "collapsed":
        return True
    attacked = metric["attack"] or metric["metric"] in ("robust_accuracy", "median_margin")
    if warning["sign"] in REMARKS or not attacked:
        return False
    if warning["sign"] in TEXTBOOK_ONLY and metric["attack"] in (None, WORST_CASE):
        return False
    same_eps = None in (warning["eps"], metric["eps"]) or warning["eps"] == metric["eps"]
    return (
        None in (warning["threat"], metric["threat"]) or warning["threat"] == metric["threat"]
    ) and same_eps


@dataclass(frozen=True)
class Trials:
    """Every group's finished trials, and the seeds that failed, in the order of results.csv."""

    finished: dict[Group, Seeds]
    failed: dict[Group, set[Any]]
    #: The methods whose models were trained elsewhere.
    loaded: Collection[str] = ()

    @classmethod
    def of(
        cls,
        results: pd.DataFrame,
        warnings: Iterable[Row] = (),
        examples: pd.DataFrame | None = None,
        loaded: Collection[str] = (),
        means: Mapping[str, Sequence[str]] = {},
    ) -> "Trials":
        found = cls({}, defaultdict(set), loaded)
        for row in schema.rows(results):
            seeds = found.finished.setdefault(group := schema.key(row, schema.GROUP), {})
            if row["status"] == "ok":
                trial = seeds.get(row["seed"]) or seeds.setdefault(row["seed"], TrialResults(means=means))
                trial.rows.setdefault(Measure(*schema.key(row, schema.METRIC)), []).append(row)
            else:
                found.failed[group].add(row["seed"])
        for warning in warnings:
            if owner := found._owner(warning):
                owner.warnings.append(schema.with_threat(warning))
        if examples is not None:
            found._add_examples(examples.sort_values("index", kind="stable", ignore_index=True))
        return found

    def are_paired(self, *methods: str) -> bool:
        """Whether a seed gave these methods the same initial weights and batches, as it does if a study trains them."""
        return not any(method in self.loaded for method in methods)

    def having(self, group: Group, measure: Measure) -> Seeds:
        """The group's trials that have the measure."""
        return {seed: trial for seed, trial in self.finished.get(group, {}).items() if measure in trial.rows}

    def measures(self, group: Group) -> list[Measure]:
        return list(dict.fromkeys(m for trial in self.finished[group].values() for m in trial.rows))

    def signs(self, group: Group, measure: Measure) -> list[str]:
        """The audit's warning codes that bear on the measure in any seed."""
        return sorted({sign for trial in self.finished[group].values() for sign in trial.signs(measure)})

    def only(self, wanted: Callable[[Measure], bool]) -> "Trials":
        """The trials with those measures alone."""

        def cut(trial: TrialResults) -> TrialResults:
            return replace(trial, rows={m: rows for m, rows in trial.rows.items() if wanted(m)})

        return replace(
            self, finished={g: {s: cut(t) for s, t in seeds.items()} for g, seeds in self.finished.items()}
        )

    def _owner(self, row: Mapping[str, Any]) -> TrialResults | None:
        return self.finished.get(schema.key(row, schema.GROUP), {}).get(row.get("seed"))

    def _add_examples(self, ordered: pd.DataFrame) -> None:
        names = ("index", "label", "prediction", "margin_upper", "margin_lower", "name", "content")
        columns = [
            ordered[name].to_numpy(object if name in schema.TEXT_COLUMNS else float, na_value=math.nan)
            for name in (*names, *schema.BY_CHECKPOINT)
        ]
        trials = ordered.groupby([*schema.TRIAL, "threat"], dropna=False, sort=False).ngroup().to_numpy()
        order = np.argsort(trials, kind="stable")
        starts = np.flatnonzero(np.diff(trials[order], prepend=-1))
        for row, part in zip(
            schema.rows(ordered.iloc[order[starts]]), np.split(order, starts)[1:], strict=True
        ):
            if owner := self._owner(row):
                found: list[Any] = [column[part] for column in columns[:4]]
                found += [None if pd.isna(column[part]).all() else column[part] for column in columns[4:]]
                owner.examples[row["threat"] or ""] = ExampleResults(*found)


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
