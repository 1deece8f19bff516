"""Whether one run is whole: no failed or missing trial, and no metric absent or impossible."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from robustbench_lm import stats
from robustbench_lm.gate.metrics import CLEAN, Metric, promised
from robustbench_lm.gate.trials import ExampleResults, Group, Key, TrialResults, describe, key_of, value_of
from robustbench_lm.results import schema
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import Manifest


def faults(run: Run, trials: dict[Key, TrialResults], side: str) -> list[str]:
    """List what is missing or impossible in a run, as sentences. `side` is `baseline` or `run`."""
    failed = _failures(run)
    found = [f"{describe(*key)} failed: {reason}" for key, reason in failed.items()]
    if run.unfinished and side == "run":
        found.append(f"the results are out of date. {run.unfinished}")
    if not trials and not failed:
        found.append("there are no results")
    elif run.manifest.kind == "run":
        found += _missing_trials(run.manifest, [*trials, *failed])
    for key, metrics in _expected(run.manifest, trials).items():
        if key not in failed:
            found += [f"{describe(*key)} {fault}" for fault in _metric_faults(run, trials[key], metrics)]
    return [f"In the {side}, {fault.rstrip('.')}." for fault in dict.fromkeys(found)]


def collapsed(run: Run) -> list[str]:
    """Name the models that predict one class, or are near chance, although they had all the data and clean labels."""
    manifest, found = run.manifest, []
    flagged = {
        key_of(warning, manifest.kind) for warning in manifest.warnings if warning["sign"] == "collapsed"
    }
    for row in schema.rows(
        run.results[(run.results["metric"] == CLEAN.metric) & (run.results["status"] == "ok")]
    ):
        key, data = key_of(row, manifest.kind), manifest.datasets[row["dataset"]]
        main = not row["label_noise"] and row["train_size"] in (None, data.train_size)
        if main and (key in flagged or stats.near_chance(row["value"], len(data.classes))):
            found.append(
                f"{describe(*key)} has collapsed: its clean accuracy is {row['value']:.1%}, "
                f"and chance is {1 / len(data.classes):.1%}."
            )
    return found


def _failures(run: Run) -> dict[Key, str]:
    """The reason for each failed trial, whether results.csv or the manifest records it."""
    kind, unfinished = run.manifest.kind, run.results[run.results["status"] != "ok"]
    failed = {key_of(row, kind): f"its status is {row['status']}" for row in schema.rows(unfinished)}
    return failed | {key_of(row, kind): str(row.get("reason")) for row in run.manifest.failures}


def _missing_trials(manifest: Manifest, keys: list[Key]) -> Iterator[str]:
    """What the manifest plans and the tables lack, as after running one shard."""
    present, groups = set(keys), list(dict.fromkeys(group for group, _ in keys))
    for group in groups:
        yield from (f"{describe(group, s)} is missing" for s in manifest.seeds if (group, s) not in present)
    for column, planned in (("method", manifest.methods), ("dataset", list(manifest.datasets))):
        have = {group[schema.GROUP.index(column)] for group in groups}
        yield from (f"every trial of the {column} {name} is missing" for name in planned if name not in have)


def _expected(manifest: Manifest, trials: dict[Key, TrialResults]) -> dict[Key, list[Metric]]:
    """The metrics that each trial must have: all of the protocol's in an attacked cell, else clean accuracy."""
    attacked = {group for (group, _), trial in trials.items() if trial.rows.keys() - {CLEAN}}
    cells: dict[Group, set[Group]] = defaultdict(set)
    for group, _ in trials:
        cells[group[:2] + group[-1:]].add(group)
    attacked = attacked.union(*(groups for groups in cells.values() if not groups & attacked))
    return {key: promised(manifest.protocol) if key[0] in attacked else [CLEAN] for key in trials}


def _metric_faults(run: Run, trial: TrialResults, metrics: list[Metric]) -> Iterator[str]:
    for metric in metrics:
        if metric not in trial.rows:
            yield f"has no {metric}"
        elif len(trial.rows[metric]) > 1:
            yield f"has {len(trial.rows[metric])} rows for {metric}"
        elif not 0 <= trial.value(metric) <= (math.inf if metric.is_margin else 1):
            yield f"has {trial.value(metric):g} as its {metric}"
        elif trial.count(metric) < 1:
            yield f"has no examples behind its {metric}"
        elif run.manifest.kind == "eval":
            yield from _example_faults(run.manifest, trial, metric)


def _example_faults(manifest: Manifest, trial: TrialResults, metric: Metric) -> Iterator[str]:
    """Yield the faults of an eval's examples, which must be complete and give the value that it reports."""
    examples = trial.examples_for(metric)
    count = 0 if examples is None else len(examples.index)
    planned = sum(metadata.examples for metadata in manifest.datasets.values())
    if examples is None or count != planned:
        yield f"has results for {count:,} of its {planned:,} examples"
    elif not _well_formed(examples):
        yield "has repeated examples, or empty or negative cells, in examples.csv.gz"
    else:
        value = value_of(examples, metric)
        if not math.isclose(value, trial.value(metric), rel_tol=1e-5):
            reported, derived = map(metric.format_value, (trial.value(metric), value))
            yield f"has {reported} as its {metric} in results.csv, but {derived} in examples.csv.gz"


def _well_formed(examples: ExampleResults) -> bool:
    cells = np.stack([examples.index, examples.label, examples.prediction, examples.margin])
    return bool((cells >= 0).all() and (np.diff(examples.index) > 0).all())
