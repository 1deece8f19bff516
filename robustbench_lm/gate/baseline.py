"""The part of a run folder that the gate needs, small enough to commit."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from robustbench_lm.errors import BenchError, InputError
from robustbench_lm.gate.metrics import Metric
from robustbench_lm.gate.result import shortened
from robustbench_lm.gate.soundness import collapsed, faults
from robustbench_lm.gate.trials import Group, describe, finished_trials
from robustbench_lm.report.escaping import one_line
from robustbench_lm.results.comparability import differences
from robustbench_lm.results.files import MANIFEST, is_ours
from robustbench_lm.results.folder import Run, check_destination, read_run, write_run

FILES = (MANIFEST, "results.csv", "examples.csv.gz")


def write_baseline(run: str | Path, destination: str | Path, *, force: bool = False) -> list[str]:
    """Copy a run's manifest, results and per-example outcomes, replacing an older baseline.

    A run with a collapsed model, against which every other would pass, is refused unless `force` is given.
    Returns what is accepted, if there was a baseline before: a line for each metric, with both of its values.
    """
    source, destination = read_run(run), Path(destination)
    if destination.resolve() == Path(run).resolve():
        raise InputError(f"{destination} is the run itself; give the baseline a folder of its own")
    check_destination(destination, for_baseline=True)
    if is_ours(destination / "summary.csv"):
        raise InputError(f"{destination} holds a whole run; give the baseline a folder of its own")
    if found := faults(source, finished_trials(source), "run"):
        raise BenchError("\n  ".join([f"no run could pass against {run} as a baseline:", *shortened(found)]))
    if not force and (found := collapsed(source)):
        advice = "Any model would pass against it. To make it the baseline all the same, add --force."
        raise BenchError("\n  ".join([f"{run} cannot be a baseline:", *shortened(found), advice]))
    accepted = []
    with suppress(InputError):  # there is none, or it is damaged
        accepted = list(_changes(read_run(destination), source))
    # Digits do not compress, and the gate never reads these.
    examples = source.examples.assign(margin_estimate=math.nan, adversarial_prediction=None)
    write_run(replace(source, examples=examples, samples=[]), destination, only=("results", "examples"))
    return accepted


def _changes(old: Run, new: Run) -> Iterator[str]:
    before, after = _values(old), _values(new)
    for group, metric in before | after:
        first, second = (side.get((group, metric)) for side in (before, after))
        values = " -> ".join(
            "none" if value is None else metric.format_value(value) for value in (first, second)
        )
        if first is not None and second is not None and (0 < first < math.inf or not metric.is_margin):
            values += (
                f", {metric.format_change((second - first) / (first if metric.is_margin else 1), sign='+')}"
            )
        yield one_line(f"{metric}{f' of {describe(group)}' * bool(group)}: {values}")
    found = differences(old.manifest, new.manifest, ("old baseline", "new baseline"))
    yield from map(one_line, (*found.data, *found.attacks, *found.stronger))


def _values(run: Run) -> dict[tuple[Group, Metric], float]:
    """Each metric's mean over the seeds."""
    found = defaultdict(list)
    for (group, _), trial in finished_trials(run, certified=True).items():
        for metric in trial.rows:
            found[group, metric].append(trial.value(metric))
    return {key: sum(values) / len(values) for key, values in found.items()}
