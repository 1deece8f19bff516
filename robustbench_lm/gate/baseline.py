"""The part of a run folder that the gate needs: small enough to commit, and without names of examples or files."""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from robustbench_lm.errors import BenchError, InputError
from robustbench_lm.gate.checking import checked_drops
from robustbench_lm.gate.decision import Pair, decide
from robustbench_lm.gate.metrics import Limits, Metric, promised
from robustbench_lm.gate.result import Finding, shortened
from robustbench_lm.gate.soundness import Side
from robustbench_lm.migration.pairs import comparable
from robustbench_lm.report.escaping import one_line
from robustbench_lm.results.comparability import differences
from robustbench_lm.results.destination import check_destination
from robustbench_lm.results.files import MANIFEST
from robustbench_lm.results.folder import Run, read_manifest, read_run, write_baseline_files
from robustbench_lm.results.schema import BY_CHECKPOINT, Subject, table
from robustbench_lm.results.trials import Group, TrialResults, describe

_log = logging.getLogger(__name__)


def write_baseline(run: str | Path, destination: str | Path, *, force: bool = False) -> list[str]:
    """Copy a run's protocol, results and per-example outcomes, replacing an older baseline.

    Unless `force` is given, it refuses a run against which no model could be a regression: one that has collapsed,
    or has too few examples. Returns what is accepted, if there was a baseline before: a line for each metric, with
    both of its values.
    """
    source, destination = Side(read_run(run), "run"), Path(destination)
    if destination.resolve() == Path(run).resolve():
        raise InputError(f"{destination} is the run itself; give the baseline a folder of its own")
    check_destination(destination, Subject(kind="baseline"))
    if found := source.faults():
        raise BenchError(
            "\n  ".join(
                [f"no run could pass against {run} as a baseline:", *shortened(found + source.errors())]
            )
        )
    falls = _against(source, worst=True)
    fixed = [_cannot_fall(finding) for finding in falls if finding.verdict != "regression"]
    found = source.collapsed() or (fixed if len(fixed) == len(falls) else [])
    if found and not force:
        advice = "It could hardly show a drop. To make it the baseline all the same, add --force."
        raise BenchError("\n  ".join([f"{run} cannot be a baseline:", *shortened(found), advice]))
    if (destination / MANIFEST).exists() and not force and _title(destination) != _title(Path(run)):
        raise InputError(
            f"{destination} is the baseline of {_title(destination)}. Give another folder, or add --force."
        )
    too_few = [
        f"No other model can pass in {finding.name}: even with the same results, {finding.reason}."
        for finding in _against(source, worst=False)
        if finding.needs_evidence
    ]
    for sentence in shortened(fixed + too_few):
        _log.warning("Warning: %s", one_line(sentence))
    accepted = []
    with suppress(InputError):  # there is none, or it is damaged
        accepted = list(_changes(Side(read_run(destination), "baseline"), source))
    write_baseline_files(_public(source.run), destination)
    return accepted


def _title(folder: Path) -> str:
    manifest = read_manifest(folder)
    return f"the study {manifest.name}" if manifest.kind == "run" else "an eval"


def _against(side: Side, *, worst: bool) -> tuple[Finding, ...]:
    """Check another model against the run: one that gets everything wrong, or one with the very same results."""
    pairs, limits = [], Limits.parse(0.02, {}, {})
    for group, seeds in side.groups.items():
        other = {seed: _all_wrong(trial) for seed, trial in seeds.items()} if worst else seeds
        one = side.is_one_checkpoint(group)
        pairs.append(Pair(group, seeds, other, class_sizes=side.class_sizes(group), one_checkpoint=one))
    return decide(checked_drops(pairs, promised(side.run.manifest.protocol, balanced=True), limits), limits)


def _all_wrong(trial: TrialResults) -> TrialResults:
    return TrialResults(
        {measure: [rows[0] | {"value": 0.0}] for measure, rows in trial.rows.items()},
        {
            n: replace(e, prediction=e.label + 1, margin=np.zeros(len(e.label)))
            for n, e in trial.examples.items()
        },
        means=trial.means,
    )


def _cannot_fall(finding: Finding) -> str:
    value, pairs = finding.metric.format_value(finding.baseline), f"{finding.pairs:,} {finding.paired_by}"
    return (
        f"The {finding.name} cannot fall: from {value} on {pairs}, even a drop to 0 would be no regression."
    )


def _public(run: Run) -> Run:
    """The run without what the gate never reads, which includes all that names examples, values or files."""
    datasets = {
        name: data.model_copy(update={"table": data.table and data.table.public()})
        for name, data in run.manifest.datasets.items()
    }
    manifest = run.manifest.model_copy(
        update={"command": "", "notes": [], "subject": None, "datasets": datasets}
    )
    # Digits do not compress, so the estimates go too.
    unread = [
        "name",
        "groups",
        "format_1_content",
        "margin_estimate",
        "adversarial_prediction",
        *BY_CHECKPOINT,
    ]
    examples = run.examples.drop(columns=unread)
    if manifest.kind == "run":
        return Run(manifest, run.results, table("examples", examples))
    names = {"dataset": "data", "model": "model", "method": "model"}
    anonymous = {
        "name": "model",
        "methods": ["model"],
        "config": {"model_fingerprint": manifest.config.get("model_fingerprint")},
        "datasets": dict(zip(["data"], manifest.datasets.values(), strict=False)),
        "models": dict(zip(["model"], manifest.models.values(), strict=False)),
        "warnings": [warning | names for warning in manifest.warnings],
    }
    return Run(
        manifest.model_copy(update=anonymous),
        run.results.assign(**names),
        table("examples", examples.assign(**names)),
    )


def _changes(old: Side, new: Side) -> Iterator[str]:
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
        yield one_line(f"{metric} of {describe(group)}: {values}" if group else f"{metric}: {values}")
    a, b = (run.manifest for run in comparable(old.run, new.run))
    found = differences(a, b, ("old baseline", "new baseline"), one_data_set=b.kind == "eval")
    yield from map(one_line, (*found.data, *found.attacks, *found.stronger))


def _values(side: Side) -> dict[tuple[Group, Metric], float]:
    """Each metric's mean over the seeds."""
    return {
        (group, metric): fmean(trial.value(metric.measure) for trial in seeds.values())
        for group, seeds in side.groups.items()
        for metric in promised(side.run.manifest.protocol, certified=True)
        if all(metric.measure in trial.rows for trial in seeds.values())
    }
