"""Whether one run can take part in a check: no failed or missing trial, no impossible value, no collapsed model."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from robustbench_lm import stats
from robustbench_lm.gate.metrics import BALANCED_CLEAN, CLEAN, Metric, promised
from robustbench_lm.results import schema
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import DatasetMetadata
from robustbench_lm.results.trials import ExampleResults, Group, Seeds, TrialResults, Trials, describe


@dataclass(frozen=True)
class Side:
    """The `baseline` or the `run` of a check."""

    run: Run
    name: str

    @cached_property
    def groups(self) -> dict[Group, Seeds]:
        """The finished trials. An eval's one trial has the group () and the seed None, as its names may differ."""
        finished = {group: seeds for group, seeds in self._trials.finished.items() if seeds}
        if self.run.manifest.kind == "run":
            return finished
        return (
            {(): {None: next(iter(seeds.values()))}} if (seeds := next(iter(finished.values()), None)) else {}
        )

    def data(self, group: Group) -> DatasetMetadata:
        datasets = self.run.manifest.datasets
        return datasets[group[0]] if group else next(iter(datasets.values()))

    def class_sizes(self, group: Group) -> np.ndarray:
        """How many test examples each class has, by label. Where that is not recorded, the attacked ones count."""
        if sizes := self.data(group).class_sizes:
            return np.array(sizes)
        examples = (trial.examples_for(CLEAN.measure) for trial in self.groups[group].values())
        return next((np.bincount(found.label.astype(int)) for found in examples if found), np.ones(1, int))

    def is_one_checkpoint(self, group: Group) -> bool:
        """Whether the group is a single model that a study loaded."""
        return bool(group) and len(self.groups[group]) == 1 and group[-1] in self.run.manifest.loaded

    def faults(self) -> list[str]:
        """List what is missing or impossible, as sentences."""
        failed, found = self._failures, list[str]()
        found += [f"{describe(*key)} failed" for key in failed]
        if self.run.unfinished and self.name == "run":
            found.append(
                "the results are out of date: the last command that was to replace them did not finish"
            )
        if not self.groups and not failed:
            found.append("there are no results")
        elif self.run.manifest.kind == "run":
            found += self._missing_trials()
        elif (count := sum(map(len, self._trials.finished.values()))) > 1:
            found.append(f"there are results of {count} models, and a check takes one")
        for group, metrics in self._expected().items():
            for seed, trial in self.groups[group].items():
                faults = () if (group, seed) in failed else self._metric_faults(trial, metrics)
                found += [f"{describe(group, seed)} {fault}" for fault in faults]
        return [f"In the {self.name}, {fault}." for fault in dict.fromkeys(found)]

    def errors(self) -> list[str]:
        """The messages of the trials and of the command that failed."""
        found = [f"{describe(*key)} failed: {reason}" for key, reason in self._failures.items()]
        return [*found, self.run.unfinished] if self.run.unfinished and self.name == "run" else found

    def collapsed(self) -> list[str]:
        """Name the models that predict one class or are near chance, although they had all data and clean labels."""
        found = []
        for group, seeds in self.groups.items():
            data, condition = self.data(group), dict(zip(schema.GROUP, group, strict=False))
            if condition.get("label_noise") or condition.get("train_size") not in (None, data.train_size):
                continue
            for seed, trial in seeds.items():
                trial = (
                    trial
                    if BALANCED_CLEAN.measure in trial.rows
                    else trial.with_derived([BALANCED_CLEAN.measure])
                )
                metric = BALANCED_CLEAN if BALANCED_CLEAN.measure in trial.rows else CLEAN
                value, examples = trial.value(metric.measure), trial.examples_for(CLEAN.measure)
                constant = examples and len(set(examples.prediction)) == 1 < len(set(examples.label))
                if constant or stats.near_chance(value, len(data.classes)):
                    found.append(
                        f"{describe(group, seed)} has collapsed: its {metric} is {value:.1%}, "
                        f"and chance is {1 / len(data.classes):.1%}."
                    )
        return found

    @cached_property
    def _trials(self) -> Trials:
        return self.run.indexed()

    @cached_property
    def _failures(self) -> dict[tuple[Group, int | None], str]:
        """The reason for each failed trial, whether results.csv or the manifest records it."""
        found = {
            (g, seed): "no reason is recorded" for g, seeds in self._trials.failed.items() for seed in seeds
        }
        for row in self.run.manifest.failures:
            found[schema.key(row, schema.GROUP), row.get("seed")] = str(row.get("reason"))
        return {((), None): min(found.values())} if found and self.run.manifest.kind == "eval" else found

    def _missing_trials(self) -> Iterator[str]:
        """What the manifest plans and the tables lack, as after running one shard."""
        manifest, groups = self.run.manifest, self._trials.finished
        for group, seeds in groups.items():
            expected = manifest.loaded.get(group[-1], manifest.seeds)
            missing = (seed for seed in expected if seed not in seeds and (group, seed) not in self._failures)
            yield from (f"{describe(group, seed)} is missing" for seed in missing)
        for column, planned in (("method", manifest.methods), ("dataset", list(manifest.datasets))):
            have = {group[schema.GROUP.index(column)] for group in groups}
            yield from (
                f"every trial of the {column} {name} is missing" for name in planned if name not in have
            )

    def _expected(self) -> dict[Group, list[Metric]]:
        """The metrics that each group must have: all of the protocol's if it was attacked, else clean accuracy.

        Each method was attacked in at least one condition.
        """
        metrics, methods = promised(self.run.manifest.protocol), defaultdict[Group, set[Group]](set)
        attacked = {
            group
            for group, seeds in self.groups.items()
            if any(
                metric.measure in trial.rows
                for trial in seeds.values()
                for metric in metrics
                if metric.is_attacked
            )
        }
        for group in self.groups:
            methods[group[:2] + group[-1:]].add(group)
        attacked = attacked.union(*(groups for groups in methods.values() if not groups & attacked))
        return {
            group: metrics if group in attacked else [m for m in metrics if not m.is_attacked]
            for group in self.groups
        }

    def _metric_faults(self, trial: TrialResults, metrics: list[Metric]) -> Iterator[str]:
        for metric in metrics:
            if (measure := metric.measure) not in trial.rows:
                yield f"has no {metric}"
            elif len(trial.rows[measure]) > 1:
                yield f"has {len(trial.rows[measure])} rows for {metric}"
            elif not 0 <= trial.value(measure) <= (math.inf if metric.is_margin else 1):
                yield f"has {trial.value(measure):g} as its {metric}"
            elif trial.count(measure) < 1:
                yield f"has no examples behind its {metric}"
            elif self.run.manifest.kind == "eval":
                yield from _example_faults(trial, metric, self.data(()).examples)


def _example_faults(trial: TrialResults, metric: Metric, planned: int) -> Iterator[str]:
    """Yield the faults of an eval's examples, which must be complete and give the value that it reports."""
    examples, reported = trial.examples_for(metric.measure), trial.value(metric.measure)
    if examples is None or len(examples.index) != planned:
        yield f"has results for {len(examples.index) if examples else 0:,} of its {planned:,} examples"
    elif not _well_formed(examples):
        yield "has repeated examples, or empty or negative cells, in examples.csv.gz"
    elif not math.isclose(derived := trial.derived(metric.measure) or 0.0, reported, rel_tol=1e-5):
        first, second = map(metric.format_value, (reported, derived))
        yield f"has {first} as its {metric} in results.csv, but {second} in examples.csv.gz"


def _well_formed(examples: ExampleResults) -> bool:
    cells = np.stack([examples.index, examples.label, examples.prediction, examples.margin])
    return bool((cells >= 0).all() and (np.diff(examples.index) > 0).all())
