"""Each metric's drop from the baseline to the run: paired by example for evals, by seed for runs."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from robustbench_lm.gate import drops
from robustbench_lm.gate.metrics import CLEAN, Metric
from robustbench_lm.gate.trials import Group, Key, TrialResults, describe, outcomes
from robustbench_lm.results.schema import Manifest

Unit = Literal["examples", "seeds"]
_NOT_TRAINING = ("name", "description", "evaluate")
Pairs = list[tuple[TrialResults, TrialResults]]


@dataclass(frozen=True)
class PairedMetric:
    """One metric on both sides. `certain` says why there is no drop to test, where that is so.

    `each_seed` holds the seeds' drops, and `sampling_error` bounds the error that the choice of examples
    adds to them.
    """

    subject: str
    metric: Metric
    baseline: float
    value: float
    drop: drops.Drop
    paired_by: Unit
    newly_broken: tuple[int, ...] = ()
    names: tuple[str, ...] = ()  # of those, where examples have names
    certain: str = ""
    each_seed: tuple[float, ...] = ()
    sampling_error: float = math.nan
    #: The run's value on all of its examples, if only some of them are compared.
    whole: float | None = None


def measure(
    baseline: Manifest,
    old: dict[Key, TrialResults],
    run: Manifest,
    new: dict[Key, TrialResults],
    metrics: Sequence[Metric],
    unchanged: Collection[Group] = (),
) -> list[PairedMetric]:
    """Measure the drop in each of `metrics`. The runs must pair completely. `unchanged` is from `same_models`."""
    found = []
    for group, pairs in by_group(old, new).items():
        repeated = _is_repeat(pairs, baseline, run)
        for metric in (metric for metric in metrics if metric in pairs[0][0].rows):
            one = paired(group, pairs, metric)
            if repeated:
                same = drops.Drop(0.0, one.drop.count, 0.0, 0.0, 1.0)
                one = replace(one, drop=same, certain="the results are identical")
            elif group in unchanged:
                one = replace(one, certain="the model is the same, and only the evaluation has changed")
            elif metric.is_margin and one.baseline == 0:
                one = replace(one, certain="a median margin of 0 cannot fall")
            found.append(one)
    return found


def paired(group: Group, pairs: Pairs, metric: Metric) -> PairedMetric:
    found = _by_seed(group, pairs, metric) if group else _by_example(*pairs[0], metric)
    examples = pairs[0][1].examples_for(metric)
    if metric.is_margin or not examples or (metric.is_certified and not _has_proofs(pairs, metric)):
        return found
    rows = _newly_broken(pairs, metric)
    names = () if examples.name is None else tuple(map(str, examples.name[rows]))
    return replace(found, newly_broken=tuple(map(int, examples.index[rows])), names=names)


def _has_proofs(pairs: Pairs, metric: Metric) -> bool:
    """Whether each example's certificate is known. A baseline of release 0.1.0 kept only their share."""
    return all((e := trial.examples_for(metric)) and e.proved is not None for pair in pairs for trial in pair)


def by_group(old: dict[Key, TrialResults], new: dict[Key, TrialResults]) -> dict[Group, Pairs]:
    groups: dict[Group, Pairs] = defaultdict(list)
    for key, trial in old.items():
        groups[key[0]].append((trial, new[key]))
    return groups


def same_models(
    baseline: Manifest, old: dict[Key, TrialResults], run: Manifest, new: dict[Key, TrialResults]
) -> set[Group]:
    """Find the groups whose models are the very same in both runs, so that any drop is the evaluation's.

    That takes equal predictions, and equal fingerprints. Release 0.1.0 recorded none for the models of `run`,
    which are recognised by their recipe, or by real-valued measures that no attack has a part in.
    """

    def fingerprinted(group: Group, pairs: Pairs) -> bool:
        if not group and baseline.models:
            return list(baseline.models.values()) == list(run.models.values())
        if not group:
            # That release's fingerprint does not tell two functions of one file apart.
            first, second = (
                (side.config.get("model_fingerprint"), side.config["model"].partition(":")[2])
                for side in (baseline, run)
            )
            return first[0] is not None and first == second
        if baseline.models.get(group[-1], "") == run.models.get(group[-1]):
            return True
        shared = [
            (a.geometry[key], b.geometry[key]) for a, b in pairs for key in a.geometry.keys() & b.geometry
        ]
        recipes = [
            {k: v for k, v in side.config.items() if k not in _NOT_TRAINING} for side in (baseline, run)
        ]
        if shared:
            return all(math.isclose(a, b, rel_tol=1e-6) for a, b in shared)
        return not baseline.models and not run.config.get("plugins") and recipes[0] == recipes[1]

    return {
        group
        for group, pairs in by_group(old, new).items()
        if all(_same_predictions(*pair) for pair in pairs) and fingerprinted(group, pairs)
    }


def _same_predictions(old: TrialResults, new: TrialResults) -> bool:
    a, b = old.examples_for(CLEAN), new.examples_for(CLEAN)
    return old.value(CLEAN) == new.value(CLEAN) and not (a and b and (a.prediction != b.prediction).any())


def _by_example(old: TrialResults, new: TrialResults, metric: Metric) -> PairedMetric:
    before, after = (outcomes(e, metric) for e in (old.examples_for(metric), new.examples_for(metric)) if e)
    if metric.is_certified and not _has_proofs([(old, new)], metric):
        before, after = drops.independent(old.value(metric), new.value(metric), len(before))
    drop = (drops.median_drop if metric.is_margin else drops.share_drop)(before, after)
    return PairedMetric("", metric, old.value(metric), new.value(metric), drop, "examples")


def _by_seed(group: Group, pairs: Pairs, metric: Metric) -> PairedMetric:
    before, after = np.array([[trial.value(metric) for trial in pair] for pair in pairs]).T
    count, old, new = pairs[0][0].count(metric), float(before.mean()), float(after.mean())
    each = drops.seed_drops(before, after, relative=metric.is_margin)
    # As if the two sides were unpaired, which overstates it. A variance of 1 suits margins whose standard
    # deviation is about half their median.
    variance = 1.0 if metric.is_margin else old * (1 - old) + new * (1 - new)
    drop = drops.mean_drop(each, resolution=1 / count)
    measurement = PairedMetric(describe(group), metric, old, new, drop, "seeds")
    return replace(measurement, each_seed=tuple(each), sampling_error=math.sqrt(variance / count))


def _newly_broken(pairs: Pairs, metric: Metric) -> np.ndarray:
    """The positions of the examples that hold in most of the baseline's seeds and fail in most of the run's."""
    found = [e for pair in pairs for trial in pair if (e := trial.examples_for(metric))]
    if len(found) < 2 * len(pairs) or not all(np.array_equal(e.index, found[0].index) for e in found):
        return np.zeros(0, int)
    before, after = (np.mean([outcomes(e, metric) for e in found[side::2]], axis=0) for side in (0, 1))
    return np.flatnonzero((before > 0.5) & (after < 0.5))


def _is_repeat(pairs: Pairs, baseline: Manifest, run: Manifest) -> bool:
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


def _same_results(old: TrialResults, new: TrialResults) -> bool:
    return all(old.value(metric) == new.value(metric) for metric in old.rows if metric in new.rows) and all(
        norm in new.examples
        and np.array_equal(examples.prediction, new.examples[norm].prediction)
        and np.array_equal(examples.margin, new.examples[norm].margin)
        for norm, examples in old.examples.items()
    )
