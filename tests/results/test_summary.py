"""Means over seeds, and verdicts against the baseline."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from robustbench_lm import stats
from robustbench_lm.results import summary
from robustbench_lm.results.schema import table
from robustbench_lm.results.trials import Trials

CONDITION = {"dataset": "d", "model": "m", "noise_type": "none", "label_noise": 0.0, "train_size": 100}
ROBUST = {"metric": "robust_accuracy", "attack": "worst_case", "norm": "linf", "eps": 0.1}


def results(values, figure=ROBUST, n=1000, cell=CONDITION):
    """`values` maps each method to one value per seed; None is a failed seed."""
    failed = {"metric": "clean_accuracy", "status": "failed"}
    return [
        cell
        | {"method": method, "seed": seed}
        | (failed if v is None else figure | {"value": v, "n": n, "status": "ok"})
        for method, seeds in values.items()
        for seed, v in enumerate(seeds)
    ]


def trials(rows, warnings=()):
    return Trials.of(table("results", rows), warnings)


def compare(values, warnings=(), **options):
    return summary.against_baseline(trials(results(values, **options), warnings), "base").set_index("method")


@pytest.mark.parametrize(("seeds", "documented"), [(3, 3.26), (5, 1.68), (10, 1.00)])
def test_the_documented_smallest_differences_are_found_four_times_in_five(seeds, documented):
    critical = scipy.stats.t.ppf(0.975, seeds - 1)
    below, above = scipy.stats.nct.sf(critical, seeds - 1, np.add(documented, [-0.005, 0.005]) * seeds**0.5)
    assert below <= 0.8 <= above
    draws = np.random.default_rng(0).normal(documented, 1, (2000, seeds))
    assert np.mean([stats.mean_interval(draw).p < 0.05 for draw in draws]) == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(
    ("seeds", "examples", "rivals"), [(3, 50, 1), (3, 1000, 1), (5, 1000, 3), (10, 200, 1)]
)
def test_a_method_against_itself_gets_a_verdict_at_most_one_time_in_twenty(seeds, examples, rivals):
    random, rows, studies = np.random.default_rng(seeds), [], 1500
    for study in range(studies):
        luck = random.normal(0.9, 0.01, seeds)  # what a seed's subset and initialisation do to every method
        values = {
            name: random.binomial(examples, luck) / examples for name in ["base", *map(str, range(rivals))]
        }
        rows += results(values, n=examples, cell=CONDITION | {"dataset": str(study)})
    found = summary.against_baseline(trials(rows), "base")
    alarms = (found["verdict"] != "inconclusive").groupby(found["dataset"]).any().mean()
    assert alarms <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / studies)


def test_verdicts_are_paired_and_follow_the_metrics_direction():
    values = {
        "base": [0.2, 0.5, 0.8],
        "up": [0.3, 0.61, 0.9],
        "down": [0.1, 0.41, 0.7],
        "same": [0.21, 0.49, 0.8],
    }
    assert compare(values)["verdict"].to_dict() == {"up": "better", "down": "worse", "same": "inconclusive"}
    assert compare(values, figure={"metric": "memorised_noise"})["verdict"]["up"] == "worse"
    assert compare(values)["difference"]["up"] == pytest.approx(0.31 / 3)


def test_one_seed_gives_no_verdict():
    row = compare({"base": [0.1], "other": [0.9]}).loc["other"]
    assert row["verdict"] == "inconclusive"
    assert pd.isna(row["low"])


def test_three_seeds_that_tie_by_luck_prove_nothing():
    assert compare({"base": [0.5] * 3, "other": [0.51] * 3}, n=100)["verdict"]["other"] == "inconclusive"


@pytest.mark.parametrize(
    ("norm", "eps", "verdict"),
    [("linf", 0.1, "inconclusive"), (None, None, "inconclusive"), ("l2", 0.1, "better")],
)
def test_a_warning_blocks_better_on_the_figure_that_it_affects(norm, eps, verdict):
    warning = CONDITION | {
        "method": "other",
        "seed": 1,
        "sign": "unreliable-gradients",
        "norm": norm,
        "eps": eps,
    }
    values = {"base": [0.2, 0.21, 0.2], "other": [0.8, 0.8, 0.8]}
    assert compare(values, [warning])["verdict"]["other"] == verdict
    assert compare(values, [warning | {"sign": "masked-gradients"}])["verdict"]["other"] == "better"
    assert compare(values, [warning], figure={"metric": "clean_accuracy"})["verdict"]["other"] == "better"


def test_a_failed_seed_is_counted_not_averaged_and_blocks_better():
    values = {"base": [0.2, 0.21, 0.2, 0.2], "other": [0.8, None, 0.8, 0.8]}
    found = summary.summarise(trials(results(values))).dropna(subset="mean").set_index("method")
    assert found.loc["other", ["mean", "seeds", "failed"]].tolist() == pytest.approx([0.8, 3, 1])
    assert compare(values).dropna(subset="difference")["verdict"]["other"] == "inconclusive"


def test_every_pair_is_compared_once_under_one_correction():
    values = {"a": [0.5, 0.52, 0.49, 0.5], "b": [0.6, 0.65, 0.58, 0.62], "c": [0.7, 0.72, 0.71, 0.69]}
    found = summary.between_pairs(trials(results(values)), [*values, "not in this cell"])
    pairs = list(zip(found.method, found.baseline, strict=True))
    assert pairs == [("b", "a"), ("c", "a"), ("c", "b")] and set(found.verdict) == {"better"}
    plain = sorted(scipy.stats.ttest_rel(values[first], values[second]).pvalue for first, second in pairs)
    assert sorted(found.p) == pytest.approx(np.maximum.accumulate(np.multiply(plain, [3, 2, 1])))


@pytest.mark.parametrize(
    ("metric", "cut"),
    [("median_margin", True), ("train_seconds", True), ("angular_margin", False), ("own", False)],
)
def test_an_interval_stays_within_what_the_metric_can_be(metric, cut):
    rows = [{"method": "a", "seed": seed, "metric": metric, "value": seed, "status": "ok"} for seed in (0, 1)]
    (low,) = summary.summarise(trials(rows))["low"]
    assert low == (0 if cut else pytest.approx(0.5 - 12.706 / 2, abs=1e-3))
