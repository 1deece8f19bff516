"""Each figure's drop from the baseline to the run: paired by example for evals, by seed for runs."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from robustbench_lm.gate import drops
from robustbench_lm.gate.figures import Figure, promised
from robustbench_lm.gate.trials import Group, Key, Trial, describe, outcomes
from robustbench_lm.runfolder import Manifest

Unit = Literal["examples", "seeds"]
_Pairs = list[tuple[Trial, Trial]]


@dataclass(frozen=True)
class Measurement:
    """One figure on both sides. `certain` says why there is no drop to test, where that is so.

    `each_seed` holds the seeds' drops, and `sampling_error` bounds the error that the choice of examples
    adds to them.
    """

    subject: str
    figure: Figure
    baseline: float
    value: float
    drop: drops.Drop
    paired_by: Unit
    newly_broken: tuple[int, ...] = ()
    certain: str = ""
    each_seed: tuple[float, ...] = ()
    sampling_error: float = math.nan


def measure(
    baseline: Manifest, old: dict[Key, Trial], run: Manifest, new: dict[Key, Trial]
) -> list[Measurement]:
    """Every figure of the baseline. Both runs must be sound, and pair completely."""
    groups: dict[Group, _Pairs] = defaultdict(list)
    for key, trial in old.items():
        groups[key[0]].append((trial, new[key]))
    found = []
    for group, pairs in groups.items():
        repeated = _is_repeat(pairs, baseline, run)
        for figure in (figure for figure in promised(baseline.protocol) if figure in pairs[0][0].rows):
            one = _by_seed(group, pairs, figure) if group else _by_example(*pairs[0], figure)
            if repeated:
                same = drops.Drop(0.0, one.drop.count, 0.0, 0.0, 1.0)
                one = replace(one, drop=same, certain="the results are identical")
            elif figure.is_margin and one.baseline == 0:
                one = replace(one, certain="a median margin of 0 cannot fall")
            found.append(one)
    return found


def _by_example(old: Trial, new: Trial, figure: Figure) -> Measurement:
    before, after = (outcomes(e, figure) for e in (old.examples_for(figure), new.examples_for(figure)) if e)
    drop = (drops.median_drop if figure.is_margin else drops.share_drop)(before, after)
    broken = _newly_broken([(old, new)], figure)
    return Measurement("", figure, old.value(figure), new.value(figure), drop, "examples", broken)


def _by_seed(group: Group, pairs: _Pairs, figure: Figure) -> Measurement:
    before, after = np.array([[trial.value(figure) for trial in pair] for pair in pairs]).T
    count, old, new = pairs[0][0].count(figure), float(before.mean()), float(after.mean())
    each = drops.seed_drops(before, after, relative=figure.is_margin)
    # As if the two sides were unpaired, which overstates it. A variance of 1 suits margins whose standard
    # deviation is about half their median.
    variance = 1.0 if figure.is_margin else old * (1 - old) + new * (1 - new)
    drop, broken = drops.mean_drop(each, resolution=1 / count), _newly_broken(pairs, figure)
    measurement = Measurement(describe(group), figure, old, new, drop, "seeds", broken)
    return replace(measurement, each_seed=tuple(each), sampling_error=math.sqrt(variance / count))


def _newly_broken(pairs: _Pairs, figure: Figure) -> tuple[int, ...]:
    """The test-set indices that hold in most of the baseline's seeds and fail in most of the run's."""
    found = [e for pair in pairs for trial in pair if (e := trial.examples_for(figure))]
    if figure.is_margin or len(found) < 2 * len(pairs):
        return ()
    if not all(np.array_equal(e.index, found[0].index) for e in found):
        return ()
    before, after = (np.mean([outcomes(e, figure) for e in found[side::2]], axis=0) for side in (0, 1))
    return tuple(int(index) for index in found[0].index[(before > 0.5) & (after < 0.5)])


def _is_repeat(pairs: _Pairs, baseline: Manifest, run: Manifest) -> bool:
    """Whether the run reproduced the baseline exactly, which needs no statistics however few the pairs.

    Two different models can agree on a handful of verdicts, so agreement counts only with the same
    config, or with a measured margin: one that is not just the eps of the attack that found it.
    """
    if not all(_same_results(old, new) for old, new in pairs):
        return False
    steps = [0, math.inf, *(eps for budgets in run.protocol.threats.values() for eps in budgets)]
    margins = (examples.margin for trial, _ in pairs for examples in trial.examples.values())
    measured = (not np.isclose(found[:, None], steps, rtol=1e-3).any(axis=1).all() for found in margins)
    return baseline.config == run.config or any(measured)


def _same_results(old: Trial, new: Trial) -> bool:
    return all(old.value(figure) == new.value(figure) for figure in old.rows) and all(
        norm in new.examples
        and np.array_equal(examples.prediction, new.examples[norm].prediction)
        and np.array_equal(examples.margin, new.examples[norm].margin)
        for norm, examples in old.examples.items()
    )
