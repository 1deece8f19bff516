"""Pair two runs whose test sets differ, by the examples that both have."""

from collections import Counter

import numpy as np

from robustbench_lm.gate.metrics import CLEAN
from robustbench_lm.gate.trials import ExampleResults, Key, TrialResults, describe
from robustbench_lm.report.wording import counted
from robustbench_lm.results.folder import Run

Trials = dict[Key, TrialResults]


def records_content(run: Run) -> bool:
    """Whether the run's examples can be recognised in another test set. Those of release 0.1.0 cannot."""
    return bool(len(run.examples) and run.examples["content"].notna().all())


def shared(old: Trials, new: Trials) -> tuple[Trials, Trials, list[str], list[str]]:
    """Cut each pair of trials down to the examples that both have, with the same label.

    Returns both sides, then sentences on what is new or gone, and on what is too little to compare.
    """
    old, new, notes, problems = dict(old), dict(new), [], []
    for key in old.keys() & new.keys():
        a, b = old[key].examples_for(CLEAN), new[key].examples_for(CLEAN)
        if not (a and b):
            problems.append(
                f"The test data differs, and {describe(key[0])} has no results by example to compare."
            )
            continue
        places = {identity: row for row, identity in enumerate(_identities(a))}
        pairs = [(places[identity], row) for row, identity in enumerate(_identities(b)) if identity in places]
        count, before, after = len(pairs), len(a.index), len(b.index)
        change = f"{after - count:,} of the run's {after:,} are new, "
        change += f"and {before - count:,} of the baseline's {before:,} gone"
        if 2 * count <= before:
            problems.append(
                f"Only {counted(count, 'example')} are on both sides, and it takes over half of the baseline's: "
                f"{change}. If the test set still holds them, give `eval` the option --like BASELINE."
            )
            continue
        notes.append(f"The {counted(count, 'example')} that both sides have are compared: {change}.")
        rows = np.array(pairs).T
        old[key], new[key] = old[key].take(rows[0]), new[key].take(rows[1])
        for examples in old[key].examples.values():
            examples.index[:] = b.index[
                rows[1]
            ]  # so that examples are named by their place in today's test set
    return old, new, sorted(set(notes)), sorted(set(problems))


def _identities(examples: ExampleResults) -> list[tuple[object, ...]]:
    """Each example's content and label, and which of several copies it is."""
    seen, found = Counter[tuple[object, ...]](), list[tuple[object, ...]]()
    for identity in zip(() if examples.content is None else examples.content, examples.label, strict=False):
        found.append((*identity, seen[identity]))
        seen[identity] += 1
    return found
