"""What passes, what is a regression and what cannot be told."""

import math

import numpy as np
import pytest
from gate_runs import EPS, broken, evaluation, finding, index_of, margins, study

from robustbench_lm import InputError, check

BASE = margins()
OLD = evaluation(BASE)
SEEDS = [0.80, 0.81, 0.79]


def test_a_five_point_drop_is_a_regression_that_names_the_examples():
    worse, rows = broken(BASE, 50)
    result = check(OLD, evaluation(worse, name="other", dataset="renamed"))
    found = finding(result, "robust_accuracy")
    assert (result.exit_code, found.drop) == (1, 0.05)
    assert list(found.newly_broken) == list(index_of(rows))
    assert finding(result, "clean_accuracy").verdict == "passed"


def test_an_improvement_passes():
    assert check(OLD, evaluation(BASE * 1.5), strict=True).verdict == "passed"


def test_a_certain_drop_within_the_tolerance_passes():
    found = finding(check(OLD, evaluation(broken(BASE, 10)[0])), "robust_accuracy")
    assert found.p < 0.01
    assert found.verdict == "passed"


def test_examples_are_paired_by_index_and_not_by_row():
    shuffled = evaluation(BASE)
    shuffled.examples[:] = shuffled.examples.iloc[::-1].reset_index(drop=True)
    assert check(OLD, shuffled, strict=True).verdict == "passed"


def test_a_margin_equal_to_eps_is_broken():
    result = check(OLD, evaluation(np.minimum(BASE, EPS)))
    assert finding(result, "robust_accuracy").value == 0
    assert result.exit_code == 1


def test_too_few_examples_are_inconclusive_and_say_how_many_would_do():
    few = margins(40)
    runs = evaluation(few), evaluation(broken(few, 3)[0])
    found = finding(check(*runs), "robust_accuracy")
    assert (check(*runs).exit_code, check(*runs, strict=True).exit_code) == (4, 4)
    assert found.pairs_needed > 40
    assert f"about {found.pairs_needed} examples" in found.reason


def test_different_models_that_agree_on_a_few_examples_prove_nothing():
    verdicts = np.array([0, EPS, EPS, EPS, math.inf])
    assert check(evaluation(verdicts), evaluation(verdicts, name="other")).verdict == "inconclusive"


@pytest.mark.parametrize(
    "run",
    [
        OLD,
        evaluation(margins(3)),
        evaluation(np.zeros(20)),
        evaluation(np.full(20, math.inf)),
        study([0.8]),
        study([0.8], noisy=[0.7], margin=math.inf),
        study(SEEDS, methods=["hinge", "trades"], noisy=SEEDS),
    ],
)
def test_a_run_passes_against_itself(run):
    assert check(run, run, strict=True, tolerance=0).verdict == "passed"


def test_the_same_weights_under_another_name_pass():
    assert (
        check(
            evaluation(margins(20), weights="w"),
            evaluation(margins(20), name="copy", weights="w"),
            strict=True,
        ).verdict
        == "passed"
    )


@pytest.mark.parametrize("scale", [1, 1000])
def test_the_margins_tolerance_is_relative(scale):
    runs = evaluation(BASE * scale), evaluation(BASE * scale * 0.9)
    found = finding(check(*runs), "median_margin")
    assert (found.verdict, found.drop) == ("regression", pytest.approx(0.1))
    assert finding(check(*runs, tolerances={"median_margin": 0.15}), "median_margin").verdict == "passed"


def test_a_margin_that_the_attacks_no_longer_find_is_not_an_improvement():
    blind = evaluation(np.where(BASE > 0, math.inf, 0))
    assert check(OLD, blind).exit_code == 3
    assert "infinite" in check(OLD, blind).problems[0]
    assert finding(check(blind, OLD), "median_margin").verdict == "inconclusive"
    assert check(study(SEEDS), study(SEEDS, margin=[0.06, math.inf, 0.06])).exit_code == 3


def test_a_model_that_gets_everything_wrong_regresses_in_every_figure():
    assert [found.verdict for found in check(OLD, evaluation(BASE * 0)).findings] == ["regression"] * 3


def test_the_correction_spans_the_whole_check():
    worse = [0.77, 0.77, 0.745]
    one, many = ["hinge"], [f"method {number}" for number in range(10)]
    assert check(study(SEEDS, methods=one), study(worse, methods=one)).verdict == "regression"
    assert check(study(SEEDS, methods=many), study(worse, methods=many)).verdict == "inconclusive"


def test_seeds_are_paired_so_a_steady_drop_shows_through_their_spread():
    old = np.array([0.6, 0.9, 0.7, 0.8])
    result = check(study(old), study(old - 0.04))
    found = finding(result, "robust_accuracy")
    assert (result.exit_code, found.drop, found.paired_by, found.pairs) == (1, 0.04, "seeds", 4)


def test_a_drop_equal_to_the_tolerance_is_not_beyond_it():
    assert check(study([0.95] * 5), study([0.93] * 5)).verdict == "inconclusive"


def test_a_cell_without_attacks_is_checked_on_clean_accuracy():
    result = check(study(SEEDS, noisy=[0.9, 0.91, 0.9]), study(SEEDS, noisy=[0.85, 0.86, 0.85]))
    assert [found.name for found in result.findings if found.verdict == "regression"] == [
        "clean accuracy of hinge (mnist, mlp, symmetric noise 0.5, 4,000 training examples)"
    ]


@pytest.mark.parametrize("after", [[0.5], [0.6, 0.4], [0.7, 0.5, 0.3], [0.82, 0.35, 0.3]])
def test_a_thirty_point_collapse_fails_however_few_the_seeds(after):
    found = finding(check(study([0.8] * len(after)), study(after)), "robust_accuracy")
    assert not found.p < 0.05
    assert found.verdict == "regression"


def test_a_halved_margin_fails_with_one_seed():
    assert check(study([0.8]), study([0.8], margin=0.03)).exit_code == 1


def test_a_large_drop_is_no_collapse_if_seeds_or_examples_are_that_noisy():
    assert check(study([0.8, 0.5, 0.8]), study([0.4, 0.8, 0.4])).verdict == "inconclusive"
    assert check(study([0.8], count=20), study([0.6], count=20)).verdict == "inconclusive"


@pytest.mark.parametrize("after", [0.75, 0.8, 0.85])
def test_one_seed_cannot_clear_another_recipe(after):
    result = check(study([0.8]), study([after], recipe="new"), strict=True)
    assert result.exit_code == 4
    assert "at least 3 seeds" in str(result)


def test_a_run_names_the_examples_that_broke_in_most_seeds():
    found = finding(check(study([0.8] * 3), study([0.7, 0.76, 0.8])), "robust_accuracy")
    assert list(found.newly_broken) == list(index_of(range(380, 400)))


def test_the_most_specific_limit_wins():
    runs = OLD, evaluation(broken(BASE, 50)[0])
    assert check(*runs, tolerances={"robust_accuracy": 0.01, "robust_accuracy:linf:3/100": 0.1}).passed
    assert not check(*runs, tolerance=0.1, tolerances={"robust_accuracy:Linf": 0.01}).passed


def test_a_floor_holds_whatever_the_baseline_has():
    robust = (BASE > EPS).mean()
    assert check(OLD, OLD, floors={"robust_accuracy": robust}).passed
    result = check(OLD, OLD, floors={"robust_accuracy": robust + 0.001})
    assert result.exit_code == 1
    assert "below the floor" in str(result)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"tolerance": 2}, "Did you mean 0.02"),
        ({"tolerance": math.nan}, "finite"),
        ({"tolerance": -0.1}, "at least 0"),
        ({"tolerance": "0.02"}, "finite number"),
        ({"floors": {"clean_accuracy": 95}}, "Did you mean 0.95"),
        ({"floors": {"clean_accuracy": math.nan}}, "finite"),
        ({"floors": {"robust_acuracy": 0.5}}, "Did you mean 'robust_accuracy'"),
        ({"floors": {"robust_accuracy:linf:8/255": 0.5}}, "applies to nothing"),
        ({"tolerances": {"median_margin:l2": 0.5}}, "applies to nothing"),
    ],
)
def test_a_limit_that_would_guard_nothing_is_refused(limits, message):
    with pytest.raises(InputError, match=message):
        check(OLD, OLD, **limits)


def test_both_ways_of_asserting_fail_readably():
    result = check(OLD, evaluation(broken(BASE, 50)[0]))
    assert not result
    assert "robust accuracy at linf 0.03" in repr(result)
    with pytest.raises(AssertionError, match=r"(?s)Regression in 1 of 3.*-5\.00 points.*50 test examples"):
        result.assert_passed()
