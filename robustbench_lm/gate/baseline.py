"""The part of a run folder that the gate needs, small enough to commit."""

import math
from dataclasses import replace
from pathlib import Path

from robustbench_lm.errors import BenchError, InputError
from robustbench_lm.gate.result import shortened
from robustbench_lm.gate.soundness import collapsed, faults
from robustbench_lm.gate.trials import finished_trials
from robustbench_lm.results.files import MANIFEST, is_ours
from robustbench_lm.results.folder import check_destination, read_run, write_run

FILES = (MANIFEST, "results.csv", "examples.csv.gz")


def write_baseline(run: str | Path, destination: str | Path, *, force: bool = False) -> None:
    """Copy a run's manifest, results and per-example outcomes, replacing an older baseline.

    A run with a collapsed model, against which every other would pass, is refused unless `force` is given.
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
    # Digits do not compress, and these two columns hold most of those that the gate never reads.
    examples = source.examples.assign(margin_lower=math.nan, margin_estimate=math.nan)
    write_run(replace(source, examples=examples, samples=[]), destination, only=("results", "examples"))
