"""Whether one run is whole: no failed or missing trial, and no figure absent or impossible."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from robustbench_lm import stats, tables
from robustbench_lm.gate.figures import CLEAN, Figure, promised
from robustbench_lm.gate.trials import Examples, Group, Key, Trial, describe, key_of, outcomes
from robustbench_lm.runfolder import Manifest, Run


def faults(run: Run, trials: dict[Key, Trial], side: str) -> list[str]:
    """A sentence for each fault. `side` is `baseline` or `run`."""
    failed = _failures(run)
    found = [f"{describe(*key)} failed: {reason}" for key, reason in failed.items()]
    if not trials and not failed:
        found.append("there are no results")
    elif run.manifest.kind == "run":
        found += _missing_trials(run.manifest, [*trials, *failed])
    for key, figures in _expected(run.manifest, trials).items():
        if key not in failed:
            found += [f"{describe(*key)} {fault}" for fault in _figure_faults(run, trials[key], figures)]
    return [f"In the {side}, {fault.rstrip('.')}." for fault in dict.fromkeys(found)]


def _failures(run: Run) -> dict[Key, str]:
    """Either record of a failure is enough."""
    kind, unfinished = run.manifest.kind, run.results[run.results["status"] != "ok"]
    failed = {key_of(row, kind): f"its status is {row['status']}" for row in tables.rows(unfinished)}
    return failed | {key_of(row, kind): str(row.get("reason")) for row in run.manifest.failures}


def _missing_trials(manifest: Manifest, keys: list[Key]) -> Iterator[str]:
    """What the manifest plans and the tables lack, as after running one shard."""
    present, groups = set(keys), list(dict.fromkeys(group for group, _ in keys))
    for group in groups:
        yield from (f"{describe(group, s)} is missing" for s in manifest.seeds if (group, s) not in present)
    for column, planned in (("method", manifest.methods), ("dataset", list(manifest.datasets))):
        have = {group[tables.GROUP.index(column)] for group in groups}
        yield from (f"every trial of the {column} {name} is missing" for name in planned if name not in have)


def _expected(manifest: Manifest, trials: dict[Key, Trial]) -> dict[Key, list[Figure]]:
    """A cell has all of the protocol's figures or clean accuracy alone, and a method has one with all."""
    attacked = {group for (group, _), trial in trials.items() if trial.rows.keys() - {CLEAN}}
    cells: dict[Group, set[Group]] = defaultdict(set)
    for group, _ in trials:
        cells[group[:2] + group[-1:]].add(group)
    attacked = attacked.union(*(groups for groups in cells.values() if not groups & attacked))
    return {key: promised(manifest.protocol) if key[0] in attacked else [CLEAN] for key in trials}


def _figure_faults(run: Run, trial: Trial, figures: list[Figure]) -> Iterator[str]:
    for figure in figures:
        if figure not in trial.rows:
            yield f"has no {figure}"
        elif len(trial.rows[figure]) > 1:
            yield f"has {len(trial.rows[figure])} rows for {figure}"
        elif not 0 <= trial.value(figure) <= (math.inf if figure.is_margin else 1):
            yield f"has {trial.value(figure):g} as its {figure}"
        elif trial.count(figure) < 1:
            yield f"has no examples behind its {figure}"
        elif run.manifest.kind == "eval":
            yield from _example_faults(run.manifest, trial, figure)


def _example_faults(manifest: Manifest, trial: Trial, figure: Figure) -> Iterator[str]:
    """An eval is judged on its examples, so they must be complete and give the figure that it reports."""
    examples = trial.examples_for(figure)
    count = 0 if examples is None else len(examples.index)
    planned = sum(facts.examples for facts in manifest.datasets.values())
    if examples is None or count != planned:
        yield f"has results for {count:,} of its {planned:,} examples"
    elif not _well_formed(examples):
        yield "has repeated examples, or empty or negative cells, in examples.csv.gz"
    else:
        each = outcomes(examples, figure)
        value = stats.quantile(each, 0.5) if figure.is_margin else float(each.mean())
        if not math.isclose(value, trial.value(figure), rel_tol=1e-5):
            reported, derived = map(figure.format_value, (trial.value(figure), value))
            yield f"has {reported} as its {figure} in results.csv, but {derived} in examples.csv.gz"


def _well_formed(examples: Examples) -> bool:
    cells = np.stack([examples.index, examples.label, examples.prediction, examples.margin])
    return bool((cells >= 0).all() and (np.diff(examples.index) > 0).all())
