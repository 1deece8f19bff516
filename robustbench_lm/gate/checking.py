"""Check a run against a baseline: refuse what cannot be compared, pair the rest, and decide."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from robustbench_lm import stats
from robustbench_lm.errors import InputError
from robustbench_lm.gate.decision import Drop, Pair, decide, fallen_classes
from robustbench_lm.gate.metrics import CLEAN, Limits, Metric, promised
from robustbench_lm.gate.result import CheckResult, Finding
from robustbench_lm.gate.soundness import Side
from robustbench_lm.migration.pairs import comparable
from robustbench_lm.report.wording import counted
from robustbench_lm.results.comparability import Differences, are_one_model, differences, look_alike
from robustbench_lm.results.folder import Run, read_run
from robustbench_lm.results.trials import Group, TrialResults, describe
from robustbench_lm.threat import NORMS
from robustbench_lm.warning_codes import REMARKS, TEXTBOOK_ONLY, doubts_worst_case

_ROUNDING = 2e-5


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
    `tolerances` overrides it, and `floors` sets least values, by `METRIC[:THREAT[:LEVEL]]`, such as
    `{"robust_accuracy:linf:8/255": 0.4}`. An inconclusive check passes only if it rules out a drop of 10 points
    (25% of a margin), and with `strict` never. A class that fell clearly is noted, and with `per_class` is a
    regression. Balanced accuracy is checked where classes are unequal, and certified accuracy with `certified`;
    so is either if a limit names it.

    Raises InputError for an unreadable folder or a bad limit. Runs that cannot be compared give a result
    that has not passed.
    """
    limits = Limits.parse(tolerance, tolerances or {}, floors or {})
    old, new = comparable(*(side if isinstance(side, Run) else read_run(side) for side in (baseline, run)))
    sides = _Sides(Side(old, "baseline"), Side(new, "run"))
    found = sides.differences
    if problems := [*found.data, *sides.old.faults(), *sides.new.faults()]:
        errors = (*sides.old.errors(), *sides.new.errors())
        return CheckResult(problems=(*problems, *found.attacks), strict=strict, errors=errors)
    certified |= limits.name_certified
    if certified and not (old.results["metric"] == "certified_accuracy").any():
        raise InputError("the baseline has no certified accuracy to check: make it with --certify")
    metrics = promised(old.manifest.protocol, certified=certified, balanced=True)
    limits.check_all_apply(metrics)
    metrics = [metric for metric in metrics if not (found.attacks and metric.is_attacked)]
    pairs = sides.pairs(metrics)
    if sides.problems:
        return CheckResult(problems=tuple(dict.fromkeys([*found.attacks, *sides.problems])), strict=strict)

    findings, notes = decide(checked_drops(pairs, metrics, limits), limits), sides.notes
    if per_class:
        findings += tuple(fallen_classes(pairs, metrics, limits))
    else:
        notes += [
            f"{_sentence(one)} --per-class makes that a regression."
            for one in fallen_classes(pairs, metrics, limits)
        ]
    doubts, remarks = sides.warnings(pairs)
    if not all(_same_predictions(pair.old[seed], pair.new[seed]) for pair in pairs for seed in pair.old):
        doubts += found.misread
    doubts += [
        f"In the run, the {finding.name} is infinite: the attacks failed where they worked on the baseline."
        for finding in findings
        if finding.value == math.inf and finding.baseline < math.inf
    ]
    problems, notes = found.attacks + doubts, notes + remarks + sides.unchecked(certified=certified)
    regressed = {finding.metric for finding in findings if finding.verdict == "regression"}
    if regressed:  # which stands: doubts can only flatter the run, and no attack has a part in clean accuracy
        problems, notes = [], problems + notes
    if found.stronger and not found.attacks:
        notes.insert(
            0,
            _stronger_note(old, new, found.stronger, dropped=any(metric.is_attacked for metric in regressed)),
        )
    notes += [
        f"In the baseline, {found} Almost anything passes against it." for found in sides.old.collapsed()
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
    return CheckResult(findings, tuple(problems), tuple(dict.fromkeys(notes)), strict)


def checked_drops(pairs: Sequence[Pair], metrics: Sequence[Metric], limits: Limits) -> list[Drop]:
    """The drops that get a verdict. Balanced accuracies do where classes are unequal, or a limit names one."""
    plain = [metric for metric in metrics if not metric.is_balanced]
    return [
        drop
        for pair in pairs
        for drop in pair.drops(metrics if pair.has_unequal_classes or limits.name_balanced else plain)
    ]


class _Sides:
    """The baseline and the run. Pairing them adds to `problems`, which stop the check, and to `notes`."""

    def __init__(self, old: Side, new: Side) -> None:
        self.old, self.new = old, new
        self.problems: list[str] = []
        self.notes: list[str] = []
        a, b = self.manifests = old.run.manifest, new.run.manifest
        samples = [[data.sample for data in side.datasets.values()] for side in (a, b)]
        #: Whether the test sets differ, and their examples can be recognised all the same.
        self.by_content = samples[0] != samples[1] and all(
            len(side.run.examples) and side.run.examples["content"].notna().all() for side in (old, new)
        )
        self.differences = differences(a, b, by_content=self.by_content, one_data_set=b.kind == "eval")
        if a.kind != b.kind:
            self.differences = Differences(
                [f"The baseline was written by run-bench {a.kind} and the run by run-bench {b.kind}."]
            )
        elif b.kind == "run":
            self.differences.data += [
                f"The run has no data set {name}." for name in a.datasets if name not in b.datasets
            ]

    @property
    def evaluated_anew(self) -> bool:
        """Whether the run's evaluation could find more than the baseline's on the very same model."""
        return bool(
            self.differences.stronger or self.by_content or any(m.protocol.extended for m in self.manifests)
        )

    def pairs(self, metrics: Sequence[Metric]) -> list[Pair]:
        found = []
        for group, seeds in self.old.groups.items():
            old, new, whole = {}, {}, self.new.groups.get(group, {})
            for seed, trial in seeds.items():
                if seed not in whole:
                    self.problems.append(f"In the run, {describe(group, seed)} is missing.")
                    continue
                old[seed], new[seed] = (
                    self._shared(group, trial, whole[seed]) if self.by_content else (trial, whole[seed])
                )
                faults = _unpaired(old[seed], new[seed], metrics, by_content=self.by_content)
                self.problems += [f"In the run, {describe(group, seed)} {fault}." for fault in faults]
            if not self.problems:
                pair = Pair(group, old, new, self.new.data(group).classes, self.new.class_sizes(group))
                repeated = self._repeated(pair, metrics)
                # Under one evaluation, results that differ outweigh fingerprints that agree.
                same = (repeated or self.evaluated_anew) and self._same_model(pair)
                one = self.old.is_one_checkpoint(group) or self.new.is_one_checkpoint(group)
                pair = replace(pair, same_model=same, repeated=repeated, one_checkpoint=one)
                found.append(replace(pair, whole=whole) if self.by_content and not group else pair)
        return found

    def _shared(
        self, group: Group, old: TrialResults, new: TrialResults
    ) -> tuple[TrialResults, TrialResults]:
        """Cut two trials down to the examples that both have, with the same label."""
        a, b = old.examples_for(CLEAN.measure), new.examples_for(CLEAN.measure)
        if not (a and b):
            self.problems.append(
                f"The test data differs, and {describe(group)} has no results by example to compare."
            )
            return old, old
        places = {identity: row for row, identity in enumerate(a.identities())}
        rows = np.array([(places[one], row) for row, one in enumerate(b.identities()) if one in places])
        count, before, after = len(rows), len(a.index), len(b.index)
        change = f"{after - count:,} of the run's {after:,} are new, "
        change += f"and {before - count:,} of the baseline's {before:,} gone"
        if 2 * count <= before:
            self.problems.append(
                f"Only {counted(count, 'example')} are on both sides, and it takes over half of the baseline's: "
                f"{change}. If the test set still holds them, give `eval` the option --like BASELINE."
            )
            return old, old
        labels, sizes = a.label.astype(int), self.old.class_sizes(group)
        if stats.are_unequal(sizes[sizes > 0]):
            for label, had in enumerate(np.bincount(labels)):
                if had and 2 * (kept := np.count_nonzero(labels[rows[:, 0]] == label)) <= had:
                    self.problems.append(
                        f"Only {kept:,} of the baseline's {counted(had, 'example')} with the label {label} are in "
                        "the run, and where classes are unequal it takes over half of each."
                    )
        if count < max(before, after):
            self.notes.append(f"The {counted(count, 'example')} that both sides have are compared: {change}.")
        return old.take(rows[:, 0]), new.take(rows[:, 1])

    def _same_model(self, pair: Pair) -> bool:
        method = pair.group[-1] if pair.group else ""
        return are_one_model(*self.manifests, method, upgraded=self.differences.upgraded) and all(
            _same_predictions(trial, pair.new[seed]) for seed, trial in pair.old.items()
        )

    def _repeated(self, pair: Pair, metrics: Sequence[Metric]) -> bool:
        """Whether the run reproduced the baseline.

        Two different models can agree on their verdicts, so agreement counts only if the models look alike, or with
        a measured margin: one that is not just the eps of the attack that found it.
        """
        if not all(_same_results(trial, pair.new[seed], metrics) for seed, trial in pair.old.items()):
            return False
        steps = [
            0,
            math.inf,
            *(eps for budgets in self.manifests[1].protocol.threats.values() for eps in budgets),
        ]
        margins = (
            e.margin for trial in pair.old.values() for name, e in trial.examples.items() if name in NORMS
        )
        measured = (not np.isclose(found[:, None], steps, rtol=1e-3).any(axis=1).all() for found in margins)
        return look_alike(*self.manifests) or self._same_model(pair) or any(measured)

    def warnings(self, pairs: Sequence[Pair]) -> tuple[list[str], list[str]]:
        """Describe the audit's warnings: first the doubts that are new in the run and stop a pass, then the rest.

        A code that we do not know counts as a doubt.
        """
        before, now = (side.gaps for side in self.manifests)
        harmless = REMARKS | ({"probability-output"} if now.trusts_gradients else TEXTBOOK_ONLY)
        doubts, remarks = list[str](), list[str]()
        for pair in pairs:
            old, new = (_warnings(side, pair.group) for side in (self.old, self.new))
            masked = any(sign in ("masked-gradients", "zero-gradients") for sign, _ in new.keys() - old)
            for (sign, norm), (who, message) in new.items():
                if (sign, norm) not in old:
                    # A code that the baseline's audit lacked counts where that would have raised one of its own.
                    unknown = sign in before.warnings_not_sought and not masked
                    stops = not (sign in harmless or unknown or (pair.same_model and self.evaluated_anew))
                    (doubts if stops else remarks).append(
                        f"In the run, {who} has a new {sign} warning: {message}"
                    )
                elif doubts_worst_case(sign):
                    remarks.append(
                        f"On both sides, {who} has the warning {sign}, so a drop may be hidden: {message}"
                    )
            remarks += [
                f"In the baseline, {who} has the warning {sign}, so its figures may be too high."
                for (sign, norm), (who, _) in old.items()
                if (sign, norm) not in new and doubts_worst_case(sign) and sign != "collapsed"
            ]
        return doubts, remarks

    def unchecked(self, *, certified: bool) -> list[str]:
        """Notes on what goes unchecked because the baseline lacks it."""
        notes, metrics = [], promised(self.manifests[1].protocol, certified=certified)
        for group, seeds in self.new.groups.items():
            if not (known := self.old.groups.get(group)):
                notes.append(f"{describe(group)} is not in the baseline, so it is not checked.")
                continue
            notes += [
                f"Seed {seed} is not in the baseline, so it is not checked."
                for seed in seeds
                if seed not in known
            ]
            old, new = (next(iter(side.values())).rows for side in (known, seeds))
            extra = [metric for metric in metrics if metric.measure in new and metric.measure not in old]
            if extra and extra == [metric for metric in metrics if metric.is_attacked]:
                notes.append(
                    f"The baseline did not attack {describe(group)}, so only clean accuracy is checked."
                )
            else:
                notes += [f"The baseline has no {metric}, so it is not checked." for metric in extra]
        return notes


def _warnings(side: Side, group: Group) -> dict[tuple[str, str | None], tuple[str, str]]:
    """By code and threat, the first trial with such a warning on the evaluated checkpoint, and the audit's message."""
    found: dict[tuple[str, str | None], tuple[str, str]] = {}
    for seed, trial in side.groups[group].items():
        for warning in (warning for warning in trial.warnings if warning.get("evaluated", True)):
            found.setdefault(
                (warning["sign"], warning["threat"]), (describe(group, seed), warning["message"])
            )
    return found


def _unpaired(
    old: TrialResults, new: TrialResults, metrics: Sequence[Metric], *, by_content: bool
) -> Iterator[str]:
    """Yield what the run's trial lacks of the baseline's."""
    for metric in (metric for metric in metrics if metric.measure in old.rows and not metric.is_balanced):
        if (measure := metric.measure) not in new.rows:
            yield f"has no {metric}"
        elif old.count(measure) != new.count(measure):
            yield f"has its {metric} from {new.count(measure):,} examples, not {old.count(measure):,}"
        elif metric.is_attacked and not by_content:
            a, b = old.examples_for(measure), new.examples_for(measure)
            if a and b and not (np.array_equal(a.index, b.index) and np.array_equal(a.label, b.label)):
                yield "has other examples or labels than in the baseline"


def _same_predictions(old: TrialResults, new: TrialResults) -> bool:
    a, b = old.examples_for(CLEAN.measure), new.examples_for(CLEAN.measure)
    same_accuracy = old.value(CLEAN.measure) == new.value(CLEAN.measure)
    return same_accuracy and (not (a and b) or np.array_equal(a.prediction, b.prediction))


def _same_results(old: TrialResults, new: TrialResults, metrics: Sequence[Metric]) -> bool:
    """Whether they differ by no more than another processor's rounding would make them."""
    measures = (metric.measure for metric in metrics if metric.measure in old.rows.keys() & new.rows)
    return (
        _same_predictions(old, new)
        and all(
            math.isclose(old.value(measure), new.value(measure), rel_tol=_ROUNDING) for measure in measures
        )
        and all(
            n in new.examples
            and e.margin.shape == new.examples[n].margin.shape
            and np.allclose(e.margin, new.examples[n].margin, _ROUNDING, 0)
            for n, e in old.examples.items()
        )
    )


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
