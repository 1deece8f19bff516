"""Check a run against a baseline: refuse what cannot be compared, measure the drops in the rest, and decide."""

import math
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from robustbench_lm.errors import InputError
from robustbench_lm.gate.classes import fallen_classes
from robustbench_lm.gate.decision import decide
from robustbench_lm.gate.metrics import CLEAN, Limits, Metric, promised
from robustbench_lm.gate.overlap import records_content, shared
from robustbench_lm.gate.pairing import measure, same_models
from robustbench_lm.gate.result import CheckResult, Finding
from robustbench_lm.gate.soundness import collapsed, faults
from robustbench_lm.gate.trials import Group, Key, TrialResults, describe, finished_trials, key_of
from robustbench_lm.results.comparability import Differences, differences
from robustbench_lm.results.folder import Run, read_run
from robustbench_lm.results.schema import Manifest
from robustbench_lm.signs import SINCE_FIRST_RELEASE, TEXTBOOK_ONLY, UNPROVED


def check(
    baseline: str | Path | Run,
    run: str | Path | Run,
    *,
    tolerance: float = 0.02,
    tolerances: Mapping[str, float] | None = None,
    floors: Mapping[str, float] | None = None,
    strict: bool = False,
    per_class: bool = False,
    certified: bool = False,
) -> CheckResult:
    """Whether `run` is worse than `baseline` in clean accuracy, robust accuracy or median margin.

    Both are folders written by `run-bench eval`, or both by `run-bench run`. In a test, write
    `check(baseline, run).assert_passed()`.

    `tolerance` is the drop that is accepted: 0.02 is 2 points of accuracy, and 2% of a median margin.
    `tolerances` overrides it, and `floors` sets least values, by `METRIC[:NORM[:EPS]]`, such as
    `{"robust_accuracy:linf:8/255": 0.4}`. With `strict`, an inconclusive check does not pass. A class that
    fell clearly is noted, and with `per_class` is a regression. Certified accuracy is checked with `certified`, or
    if a limit names it.

    Raises InputError for an unreadable folder or a bad limit. Runs that cannot be compared give a result
    that has not passed.
    """
    limits = Limits.parse(tolerance, tolerances or {}, floors or {})
    old, new = (side if isinstance(side, Run) else read_run(side) for side in (baseline, run))
    by_content = records_content(old) and records_content(new) and _samples(old) != _samples(new)
    found = _differences(old.manifest, new.manifest, by_content=by_content)
    if found.data:
        return CheckResult(problems=(*found.data, *found.attacks), strict=strict)
    certified |= limits.name_certified
    if certified and not (old.results["metric"] == "certified_accuracy").any():
        raise InputError("the baseline has no certified accuracy to check: make it with --certify")
    metrics = promised(old.manifest.protocol, certified=certified)
    limits.check_all_apply(metrics)
    metrics = [CLEAN] if found.attacks else metrics

    before, whole = finished_trials(old, certified=certified), finished_trials(new, certified=certified)
    problems, after, overlap = faults(old, before, "baseline") + faults(new, whole, "run"), whole, list[str]()
    if by_content and not problems:
        before, after, overlap, problems = shared(before, whole)
    if problems := problems or _unpaired(before, after, metrics):
        return CheckResult(problems=(*found.attacks, *problems), strict=strict)

    unchanged = (
        same_models(old.manifest, before, new.manifest, after) if found.stronger or by_content else set()
    )
    measured = measure(old.manifest, before, new.manifest, after, metrics, unchanged)
    if by_content and new.manifest.kind == "eval":
        measured = [replace(one, whole=whole[(), None].value(one.metric)) for one in measured]
    findings, fallen = (
        decide(measured, limits),
        fallen_classes(new.manifest, before, after, metrics, limits, unchanged),
    )
    findings += tuple(fallen) if per_class else ()
    overlap += [f"{_sentence(one)} --per-class makes that a regression." for one in fallen if not per_class]
    doubts, remarks = new_warnings(old.manifest, new.manifest, unchanged)
    doubts += [
        f"In the run, the {finding.name} is infinite: the attacks failed where they worked on the baseline."
        for finding in findings
        if finding.value == math.inf and finding.baseline < math.inf
    ]
    problems, notes = found.attacks, overlap + remarks + _unchecked(before, after)
    regressed = {finding.figure for finding in findings if finding.verdict == "regression"}
    if regressed:  # which stands: doubts can only flatter the run, and no attack has a part in clean accuracy
        problems, notes = [], problems + doubts + notes
    else:
        problems = problems + doubts
    if found.stronger and not found.attacks:
        notes = [_stronger_note(old, new, found.stronger, dropped=bool(regressed - {CLEAN})), *notes]
    notes += [
        f"In the baseline, {sentence} Almost anything passes against it." for sentence in collapsed(old)
    ]
    if _is_one_folder(baseline, old, run, new):
        notes.insert(
            0, "The baseline and the run are one folder, so the check says nothing about any change."
        )
        findings = tuple(
            replace(f, verdict="inconclusive", reason="it was compared with itself")
            if strict and f.verdict == "passed"
            else f
            for f in findings
        )
    return CheckResult(findings, tuple(problems), tuple(notes), strict)


def _samples(run: Run) -> list[str]:
    return [data.sample for data in run.manifest.datasets.values()]


def _sentence(finding: Finding) -> str:
    return f"{str(finding)[0].upper()}{str(finding)[1:]}."


def _is_one_folder(baseline: object, old: Run, run: object, new: Run) -> bool:
    """Whether both sides are one folder. Two `Run` objects may be what it held at two different times."""
    if (isinstance(baseline, Run) and isinstance(run, Run)) or not (old.folder and new.folder):
        return False
    return old.folder.resolve() == new.folder.resolve() and old.results.equals(new.results)


def _stronger_note(baseline: Run, run: Run, reasons: list[str], *, dropped: bool) -> str:
    renew = shlex.join(
        ["run-bench", "baseline", str(run.folder or "RUN"), str(baseline.folder or "BASELINE")]
    )
    lead = (
        "The evaluation has become stronger too, so some of the drop may not be the model's."
        if dropped
        else "The evaluation has become stronger since the baseline was made."
    )
    return f"{lead} {' '.join(reasons)} To accept this run and renew the baseline: {renew}"


def _differences(baseline: Manifest, run: Manifest, *, by_content: bool) -> Differences:
    if baseline.kind != run.kind:
        return Differences(
            [f"The baseline was written by run-bench {baseline.kind} and the run by run-bench {run.kind}."]
        )
    if run.kind == "eval":
        # The name is only a file's stem: the fingerprints say whether the data is the same.
        renamed = dict(zip(baseline.datasets, run.datasets.values(), strict=False))
        run = run.model_copy(update={"datasets": renamed})
    found = differences(baseline, run, by_content=by_content)
    found.data.extend(
        f"The run has no data set {name}." for name in baseline.datasets if name not in run.datasets
    )
    return found


def _unpaired(
    baseline: dict[Key, TrialResults], run: dict[Key, TrialResults], metrics: list[Metric]
) -> list[str]:
    """A sentence for each trial or metric of the baseline that has no counterpart in the run."""
    found = []
    for key, old in baseline.items():
        if key in run:
            found += [
                f"In the run, {describe(*key)} {fault}."
                for fault in _unpaired_metrics(old, run[key], metrics)
            ]
        else:
            found.append(f"In the run, {describe(*key)} is missing.")
    return list(dict.fromkeys(found))


def _unpaired_metrics(old: TrialResults, new: TrialResults, metrics: list[Metric]) -> Iterator[str]:
    for metric in (metric for metric in metrics if metric in old.rows):
        if metric not in new.rows:
            yield f"has no {metric}"
        elif old.count(metric) != new.count(metric):
            yield f"has its {metric} from {new.count(metric):,} examples, not {old.count(metric):,}"
    for norm in old.examples.keys() & new.examples.keys() if metrics != [CLEAN] else ():
        a, b = old.examples[norm], new.examples[norm]
        if not (np.array_equal(a.index, b.index) and np.array_equal(a.label, b.label)):
            yield "has other examples or labels than in the baseline"


def _unchecked(baseline: dict[Key, TrialResults], run: dict[Key, TrialResults]) -> list[str]:
    """Notes on what goes unchecked because the baseline lacks it."""
    groups, notes = {group for group, _ in baseline}, []
    for (group, seed), trial in run.items():
        if group not in groups:
            notes.append(f"{describe(group)} is not in the baseline, so it is not checked.")
        elif (group, seed) not in baseline:
            notes.append(f"Seed {seed} is not in the baseline, so it is not checked.")
        elif baseline[group, seed].rows.keys() == {CLEAN} != trial.rows.keys():
            notes.append(f"The baseline did not attack {describe(group)}, so only clean accuracy is checked.")
        else:
            extra = (metric for metric in trial.rows if metric not in baseline[group, seed].rows)
            notes += [f"The baseline has no {metric}, so it is not checked." for metric in extra]
    return list(dict.fromkeys(notes))


def new_warnings(
    baseline: Manifest, run: Manifest, unchanged: Collection[Group] = ()
) -> tuple[list[str], list[str]]:
    """Describe the warnings that no seed of the baseline has in the same cell, method and norm.

    Returns those that put the worst case in doubt, as any unknown sign does, and then the others.
    """
    # The first evaluator had no other sign for a worst case that masked gradients had fooled.
    harmless = UNPROVED | (TEXTBOOK_ONLY if run.protocol.evaluator_version > 1 else {"probability-output"})
    seen = {(key_of(old, baseline.kind)[0], old["sign"], old.get("norm")) for old in baseline.warnings}
    new: dict[tuple[Group, str, str | None], str] = {}
    for warning in run.warnings:
        (group, seed), sign = key_of(warning, run.kind), warning["sign"]
        if (found := (group, sign, warning.get("norm"))) not in seen:
            new.setdefault(
                found, f"In the run, {describe(group, seed)} has a new {sign} warning: {warning['message']}"
            )
    # A baseline of the first evaluator lacks the later signs whatever its model. They count where it would have
    # raised one of its own.
    masked = {group for group, sign, _ in new if sign in ("masked-gradients", "zero-gradients")}
    doubts, remarks = list[str](), list[str]()
    for (group, sign, _), sentence in new.items():
        unknown = (
            baseline.protocol.evaluator_version == 1 and sign in SINCE_FIRST_RELEASE and group not in masked
        )
        (remarks if sign in harmless or unknown or group in unchanged else doubts).append(sentence)
    return doubts, remarks
