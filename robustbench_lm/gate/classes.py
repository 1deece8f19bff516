"""Find the classes whose accuracy fell clearly, which an average over all classes can hide."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robustbench_lm import stats
from robustbench_lm.gate.decision import as_finding
from robustbench_lm.gate.metrics import CLEAN, Limits, Metric
from robustbench_lm.gate.pairing import Pairs, by_group, paired
from robustbench_lm.gate.result import Finding, chance
from robustbench_lm.gate.trials import Group, Key, TrialResults
from robustbench_lm.results.schema import Manifest

#: The level of all the classes' tests together. The check's other tests seldom use up their own.
LEVEL = 0.02
#: Retraining moves a class more than the whole, so a class is allowed this much beyond the tolerance.
ALLOWANCE = 0.05


def fallen_classes(
    run: Manifest,
    old: dict[Key, TrialResults],
    new: dict[Key, TrialResults],
    metrics: Sequence[Metric],
    limits: Limits,
    unchanged: set[Group],
) -> list[Finding]:
    """A regression for each class and accuracy whose drop is large, and supported after Holm's correction."""
    measured = []
    for group, pairs in by_group(old, new).items():
        names = run.datasets[group[0] if group else next(iter(run.datasets))].classes
        for label, of_class in _by_class(pairs) if group not in unchanged else ():
            for metric in (m for m in metrics if not m.is_margin and all(m in t.rows for t in of_class[0])):
                found, name = paired(group, of_class, metric), names[label] if label < len(names) else label
                measured.append(
                    replace(found, subject=" in ".join(filter(None, [f"class {name}", found.subject])))
                )
    findings = []
    for found, p in zip(measured, stats.holm([found.drop.p for found in measured]), strict=True):
        allowed = limits.tolerance(found.metric) + ALLOWANCE
        if p < LEVEL and found.drop.estimate > allowed:
            reason = f"this class fell by over {found.metric.format_change(allowed)} ({chance(p)})"
            findings.append(as_finding(found, "regression", reason, p, allowed))
    return findings


def _by_class(pairs: Pairs) -> list[tuple[int, Pairs]]:
    examples = [trial.examples_for(CLEAN) for pair in pairs for trial in pair]
    first = examples[0]
    if not first or not all(found and np.array_equal(found.label, first.label) for found in examples):
        return []
    rows = {int(label): np.flatnonzero(first.label == label) for label in np.unique(first.label)}
    # Six examples that all break are the fewest that a test can tell from chance.
    return [(label, [(a.take(r), b.take(r)) for a, b in pairs]) for label, r in rows.items() if len(r) >= 6]
