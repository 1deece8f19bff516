"""The check itself: refuse what cannot be compared, measure the rest, decide."""

import math
from collections.abc import Mapping
from pathlib import Path

from robustbench_lm.gate import comparability
from robustbench_lm.gate.audit import new_warnings
from robustbench_lm.gate.decision import decide
from robustbench_lm.gate.figures import promised
from robustbench_lm.gate.limits import Limits
from robustbench_lm.gate.pairing import measure
from robustbench_lm.gate.result import CheckResult
from robustbench_lm.gate.soundness import faults
from robustbench_lm.gate.trials import finished_trials
from robustbench_lm.runfolder import Run, read_run


def check(
    baseline: str | Path | Run,
    run: str | Path | Run,
    *,
    tolerance: float = 0.02,
    tolerances: Mapping[str, float] | None = None,
    floors: Mapping[str, float] | None = None,
    strict: bool = False,
) -> CheckResult:
    """Whether `run` is worse than `baseline` in clean accuracy, robust accuracy or median margin.

    Both are folders written by `run-bench eval`, or both by `run-bench run`. In a test, write
    `check(baseline, run).assert_passed()`.

    `tolerance` is the drop that is accepted: 0.02 is 2 points of accuracy, and 2% of a median margin.
    `tolerances` overrides it, and `floors` sets least values, by `METRIC[:NORM[:EPS]]`, such as
    `{"robust_accuracy:linf:8/255": 0.4}`. With `strict`, an inconclusive check does not pass.

    Raises InputError for an unreadable folder or a bad limit. Runs that cannot be compared give a result
    that has not passed.
    """
    limits = Limits.parse(tolerance, tolerances or {}, floors or {})
    old, new = (side if isinstance(side, Run) else read_run(side) for side in (baseline, run))
    if problems := comparability.protocol_mismatches(old.manifest, new.manifest):
        return CheckResult(problems=tuple(problems), strict=strict)
    limits.check_all_apply(promised(old.manifest.protocol))

    before, after = finished_trials(old), finished_trials(new)
    problems = faults(old, before, "baseline") + faults(new, after, "run")
    if problems := problems or comparability.unpaired(before, after):
        return CheckResult(problems=tuple(problems), strict=strict)

    findings = decide(measure(old.manifest, before, new.manifest, after), limits)
    warnings = new_warnings(old.manifest, new.manifest)
    doubts = warnings.flattering + [
        f"In the run, the {found.name} is infinite: the attacks failed where they worked on the baseline."
        for found in findings
        if found.value == math.inf and found.baseline < math.inf
    ]
    problems, notes = warnings.masking, warnings.harmless + comparability.unchecked(before, after)
    if any(found.verdict == "regression" for found in findings):
        notes = doubts + notes  # they can only flatter the run, so its regression stands
    else:
        problems = problems + doubts
    return CheckResult(findings, tuple(problems), tuple(notes), strict)
