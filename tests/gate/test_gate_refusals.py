"""The ways in which a check could pass by accident. Each exits 3 and names its cause."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from gate_runs import (
    broken,
    evaluation,
    margins,
    study,
    trial,
    with_data,
    with_manifest,
    with_protocol,
    with_warning,
    without,
)

from robustbench_lm import check
from robustbench_lm.gate import CheckResult
from robustbench_lm.results.comparability import Differences, differences
from robustbench_lm.results.schema import table

EVAL = evaluation(margins(200))
SEEDS = [0.8, 0.81, 0.79]
STUDY = study(SEEDS, methods=["hinge", "trades"], noisy=SEEDS)


def changed(run, name, column, value, row=0):
    frame = getattr(run, name).copy()
    frame.loc[row, column] = value
    return replace(run, **{name: frame})


def assert_refused(baseline, run, cause):
    result = check(baseline, run)
    assert (result.exit_code, bool(result)) == (3, False)
    assert cause in " ".join(result.problems + result.errors)


@pytest.mark.parametrize("run", [EVAL, STUDY], ids=["eval", "run"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda run: with_protocol(run, suite=["textbook"], suite_fingerprint="g"),
            "suite differs: standard against textbook",
        ),
        (lambda run: with_protocol(run, suite_fingerprint="g"), "differs in its attacks"),
        (lambda run: with_protocol(run, threats={"linf": [8 / 255]}), "linf eps differs: 0.03 against 8/255"),
        (lambda run: with_protocol(run, threats={"linf": [0.03 + 1e-9]}), "0.03 against 0.030000001"),
        (lambda run: with_protocol(run, threats={"linf": [0.03], "l2": [1]}), "no robust accuracy at l2 1"),
        (lambda run: with_protocol(run, margins=[]), "margins differ: linf against none"),
        (lambda run: with_protocol(run, bounds=(0.0, 255.0)), "bounds differ"),
        (lambda run: with_data(run, test="other", sample="other"), "test data of mnist differs"),
        (lambda run: with_data(run, examples=7, sample="other"), "examples against 7"),
        (lambda run: with_data(run, sample="other"), "not the same ones"),
    ],
)
def test_another_protocol(run, change, cause):
    found = differences(run.manifest, change(run).manifest)
    assert len(found.data + found.attacks + found.stronger) == 1
    assert_refused(run, change(run), cause)


def test_order_and_training_data_are_no_part_of_the_protocol():
    a = with_protocol(STUDY, threats={"linf": [0.1, 0.2]}, margins=["l2", "linf"])
    b = with_protocol(STUDY, threats={"linf": [0.2, 0.1], "l2": []}, margins=["linf", "l2"])
    assert differences(a.manifest, with_data(b, train="more").manifest) == Differences()


def test_other_data_under_another_name():
    assert_refused(EVAL, with_data(evaluation(margins(200), dataset="x"), test="other"), "test data")


def test_kinds_mixed():
    assert_refused(EVAL, STUDY, "run-bench eval")


@pytest.mark.parametrize(
    ("whole", "damaged", "cause"),
    [
        (EVAL, replace(EVAL, results=table("results")), "no results"),
        (EVAL, replace(EVAL, examples=table("examples")), "0 of its 200 examples"),
        (EVAL, replace(EVAL, examples=EVAL.examples[:150]), "150 of its 200 examples"),
        (EVAL, replace(EVAL, results=pd.concat([EVAL.results] * 2)), "2 rows for"),
        (EVAL, without(EVAL, lambda r: r["attack"] == "worst_case"), "no robust accuracy at linf 0.03"),
        (EVAL, without(EVAL, lambda r: r["metric"] == "median_margin"), "no median margin"),
        (EVAL, changed(EVAL, "results", "value", math.nan), "nan as its clean accuracy"),
        (EVAL, changed(EVAL, "results", "value", 0.5), "50.00% as its clean accuracy in results.csv"),
        (EVAL, changed(EVAL, "examples", "margin_upper", math.nan), "empty or negative cells"),
        (EVAL, changed(EVAL, "examples", "index", 10), "repeated examples"),
        (STUDY, replace(STUDY, results=table("results")), "no results"),
        (STUDY, changed(STUDY, "results", "value", math.inf), "inf as its clean accuracy"),
        (STUDY, changed(STUDY, "results", "n", 0), "no examples behind"),
        (STUDY, changed(STUDY, "results", "status", "failed"), "seed 0 failed"),
        (
            STUDY,
            with_manifest(STUDY, failures=[trial(seed=1) | {"reason": "diverged"}]),
            "1 failed: diverged",
        ),
        (STUDY, without(STUDY, lambda r: r["seed"] == 2), "seed 2 is missing"),
        (STUDY, without(STUDY, lambda r: r["method"] == "trades"), "method trades is missing"),
        (STUDY, without(STUDY, lambda r: r["metric"] != "clean_accuracy"), "no robust accuracy"),
        (STUDY, without(STUDY, lambda r: (r["seed"] == 1) & r["eps"].notna()), "1 has no robust accuracy"),
    ],
)
def test_a_damaged_run_on_either_side_or_both(whole, damaged, cause):
    assert_refused(whole, damaged, cause)
    assert_refused(damaged, whole, "In the baseline")
    assert_refused(damaged, damaged, cause)


@pytest.mark.parametrize(
    ("baseline", "run", "cause"),
    [
        (STUDY, study(SEEDS, methods=["hinge", "trades"]), "noise 0.5, 4,000 training examples), seed 0 is"),
        (STUDY, study(SEEDS, noisy=SEEDS), "trades"),
        (study(SEEDS), study(SEEDS[:2]), "seed 2 is missing"),
        (STUDY, changed(STUDY, "results", "n", 100), "from 100 examples, not 500"),
        (EVAL, changed(EVAL, "examples", "index", 1), "other examples"),
    ],
)
def test_a_whole_run_that_lacks_part_of_the_baseline(baseline, run, cause):
    assert_refused(baseline, run, cause)


def test_what_the_baseline_lacks_is_noted():
    result = check(study(SEEDS), study([*SEEDS, 0.1], methods=["hinge", "trades"]))
    assert result.verdict == "passed"
    assert [note.split()[0] for note in result.notes] == ["Seed", "trades"]


@pytest.mark.parametrize("run", [EVAL, STUDY], ids=["eval", "run"])
@pytest.mark.parametrize("sign", ["masked-gradients", "black-box-beats-white-box", "a-later-releases-sign"])
def test_a_new_warning(run, sign):
    assert_refused(run, with_warning(run, sign), f"new {sign} warning: The audit's sentence.")
    assert check(with_warning(run, sign), with_warning(run, sign, seed=1)).passed
    assert check(with_warning(run, sign), run).passed


@pytest.mark.parametrize(
    ("version", "signs", "code"),
    [
        (2, ["masked-gradients"], 0),
        (2, ["weak-suite"], 3),
        (1, ["weak-suite"], 0),
        (1, ["weak-suite", "zero-gradients"], 3),
    ],
)
def test_which_of_the_later_signs_stop_a_pass(version, signs, code):
    run = with_protocol(EVAL, evaluator_version=2)
    warnings = [warning for sign in signs for warning in with_warning(run, sign).manifest.warnings]
    other = with_manifest(run, warnings=warnings, models={})
    assert check(with_protocol(EVAL, evaluator_version=version), other).exit_code == code


def test_a_harmless_warning_is_noted():
    result = check(EVAL, with_warning(EVAL, "probability-output"))
    assert result.passed
    assert "probability-output" in result.notes[0]


@pytest.mark.parametrize("sign", ["collapsed", "masked-gradients", "unreliable-gradients"])
def test_no_warning_outranks_a_regression(sign):
    result = check(EVAL, with_warning(evaluation(broken(margins(200), 50)[0]), sign))
    assert result.exit_code == 1
    assert sign in str(result)
    assert "regression" in str(result)


def test_checking_nothing_is_not_a_pass():
    assert CheckResult().exit_code == 3
