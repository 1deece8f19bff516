"""Whether two runs can be paired, and what the run has that its baseline does not."""

from collections.abc import Iterator

import numpy as np

from robustbench_lm.gate.trials import Key, Trial, describe
from robustbench_lm.protocol import differences
from robustbench_lm.runfolder import Manifest


def protocol_mismatches(baseline: Manifest, run: Manifest) -> list[str]:
    """A sentence for each difference, with the baseline's side first."""
    if baseline.kind != run.kind:
        return [f"The baseline was written by run-bench {baseline.kind} and the run by run-bench {run.kind}."]
    if run.kind == "eval":
        # The name is only a file's stem: the fingerprints say whether the data is the same.
        renamed = dict(zip(baseline.datasets, run.datasets.values(), strict=False))
        return differences(baseline, run.model_copy(update={"datasets": renamed}))
    absent = [f"The run has no data set {name}." for name in baseline.datasets if name not in run.datasets]
    return differences(baseline, run) + absent


def unpaired(baseline: dict[Key, Trial], run: dict[Key, Trial]) -> list[str]:
    """A sentence for each trial or figure of the baseline that has no counterpart in the run."""
    found = []
    for key, old in baseline.items():
        if key in run:
            found += [f"In the run, {describe(*key)} {fault}." for fault in _unpaired_figures(old, run[key])]
        else:
            found.append(f"In the run, {describe(*key)} is missing.")
    return list(dict.fromkeys(found))


def _unpaired_figures(old: Trial, new: Trial) -> Iterator[str]:
    for figure in old.rows:
        if figure not in new.rows:
            yield f"has no {figure}"
        elif old.count(figure) != new.count(figure):
            yield f"has its {figure} from {new.count(figure):,} examples, not {old.count(figure):,}"
    for norm in old.examples.keys() & new.examples.keys():
        a, b = old.examples[norm], new.examples[norm]
        if not (np.array_equal(a.index, b.index) and np.array_equal(a.label, b.label)):
            yield "has other examples or labels than in the baseline"


def unchecked(baseline: dict[Key, Trial], run: dict[Key, Trial]) -> list[str]:
    """Notes on what goes unchecked because the baseline lacks it."""
    groups, notes = {group for group, _ in baseline}, []
    for (group, seed), trial in run.items():
        if group not in groups:
            notes.append(f"{describe(group)} is not in the baseline, so it is not checked.")
        elif (group, seed) not in baseline:
            notes.append(f"Seed {seed} is not in the baseline, so it is not checked.")
        elif trial.rows.keys() - baseline[group, seed].rows.keys():
            notes.append(f"The baseline did not attack {describe(group)}, so only clean accuracy is checked.")
    return list(dict.fromkeys(notes))
