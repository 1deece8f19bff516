"""Exit 0 means that the evidence rules out a large drop."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from gate_runs import (
    EPS,
    evaluation,
    finding,
    margins,
    study,
    with_data,
    with_manifest,
    with_protocol,
    with_warning,
)

from robustbench_lm import BenchError, InputError, check
from robustbench_lm.gate import write_baseline
from robustbench_lm.gate.result import to_junit, to_markdown
from robustbench_lm.results.folder import write_run

RELEASED = Path(__file__).parents[1] / "formats/1-0d75add"


def verdicts(count, *, broken=0, wrong=0, **options):
    """An eval without margins, in which the first examples are broken or wrong."""
    margin = np.full(count, np.inf)
    margin[:broken], margin[:wrong] = EPS, 0
    return with_protocol(evaluation(margin, **options), margins=[])


@pytest.mark.parametrize(
    ("count", "broken", "code"),
    [(10, 4, 4), (60, 5, 1), (60, 4, 4), (10, 0, 4), (60, 0, 0), (100, 3, 0), (300, 87, 1)],
)
def test_room_for_a_large_drop_fails(count, broken, code):
    result = check(verdicts(count), verdicts(count, broken=broken))
    assert (result.exit_code, "<failure" in to_junit(result)) == (code, bool(code))
    assert (finding(result, "robust_accuracy").high < 0.1) == (code == 0)


def test_no_check_exits_0_with_room_for_a_large_drop():
    random, codes = np.random.default_rng(0), set()
    for count in random.integers(5, 300, 40):
        old = margins(count, seed=count)
        new = old * random.lognormal(-random.uniform(0, 0.3), random.uniform(0, 0.5), count)
        result = check(evaluation(old), evaluation(new))
        room = any(not found.high < found.metric.large_drop for found in result.findings)
        fell = any(found.verdict == "regression" for found in result.findings)
        assert result.exit_code == (1 if fell else 4 if room else 0)
        codes.add(result.exit_code)
    assert codes == {0, 1, 4}


def test_a_tolerance_above_the_large_drop_is_the_users_choice():
    assert check(verdicts(20), verdicts(20), tolerance=0.3).verdict == "passed"


def test_identical_results_on_few_examples_pass_only_for_the_same_model():
    few = margins(8)
    assert check(evaluation(few), evaluation(few)).exit_code == 4
    assert check(evaluation(few, weights="w"), evaluation(few, weights="w"), strict=True).exit_code == 0


def test_one_seed_of_another_recipe_is_no_evidence():
    assert check(study([0.8]), study([0.79], recipe="new")).exit_code == 4


@pytest.mark.parametrize(("formats", "code"), [((2, 2), 0), ((1, 2), 1), ((1, 1), 1)])
def test_only_a_sound_fingerprint_excuses_a_drop(formats, code):
    """The run measures one more eps, which makes its evaluation stronger."""
    old, new = verdicts(300, weights="w"), verdicts(300, broken=300, weights="w")
    extra = new.results.iloc[[2]].assign(eps=2 * EPS)
    new = replace(new, results=pd.concat([new.results, extra]))
    new = with_protocol(new, threats={"linf": [EPS, 2 * EPS]})
    old, new = (with_manifest(side, format=number) for side, number in zip((old, new), formats, strict=True))
    assert check(old, new, strict=True).exit_code == code


def fraud(missed=0, broken=0, rare=10):
    return verdicts(1000, wrong=missed, broken=broken, label=(np.arange(1000) < rare).astype(int))


@pytest.mark.parametrize(
    ("change", "metric"), [({"missed": 6}, "balanced_accuracy"), ({"broken": 6}, "balanced_robust_accuracy")]
)
def test_a_rare_class_that_fell_does_not_pass(change, metric):
    result = check(fraud(), fraud(**change))
    found = finding(result, metric)
    assert result.exit_code == 1 and result.fails(found)
    assert (found.baseline, found.value) == pytest.approx((1, 0.7))
    assert finding(result, "robust_accuracy").verdict == "passed"


def test_unequal_classes_pass_with_enough_of_each():
    assert check(fraud(rare=50), fraud(rare=50, missed=1)).exit_code == 0


def test_a_class_that_the_sample_lacks_cannot_be_cleared():
    old, new = (with_data(fraud(rare=0), class_sizes=[9900, 100]) for _ in range(2))
    assert check(old, new).exit_code == 4


def test_a_study_is_gated_on_balanced_accuracy_too():
    def recipe(recall):
        run = with_data(study([0.8] * 3), class_sizes=[490, 10])
        rows = run.results.query("metric == 'clean_accuracy'").assign(
            metric="balanced_accuracy", value=(1 + recall) / 2
        )
        return replace(run, results=pd.concat([run.results, rows]))

    assert finding(check(recipe(1.0), recipe(0.4)), "balanced_accuracy").verdict == "regression"


def test_equal_classes_are_checked_for_balance_only_on_request():
    old, new = verdicts(200), verdicts(200, wrong=2)
    assert len(check(old, new).findings) == 2
    assert check(old, new, floors={"balanced_accuracy": 0.995}).exit_code == 1
    assert check(old, new, floors={"balanced_accuracy": 0.98}).exit_code == 0


def test_a_doubted_figure_meets_no_floor_and_every_format_says_so():
    old, new = (with_warning(verdicts(200), "black-box") for _ in range(2))
    plain, floored = check(old, new), check(old, new, floors={"robust_accuracy": 0.9})
    assert (plain.exit_code, floored.exit_code) == (0, 4)
    assert check(old, new, floors={"clean_accuracy": 0.9}).exit_code == 0
    for result in (plain, floored):
        assert "in doubt" in result.headline and finding(result, "robust_accuracy").doubts == ("black-box",)
        assert all(
            "in doubt: black-box" in text for text in (str(result), to_junit(result), to_markdown(result))
        )


def test_a_doubt_on_the_very_same_model_meets_no_floor_either():
    old, new = verdicts(200, weights="w"), with_warning(verdicts(200, weights="w"), "not-converged")
    new = with_protocol(new, evaluator_version=3, suite_fingerprint="newer", attacks=[])
    old = with_protocol(old, evaluator_version=2, attacks=[])
    assert (check(old, new).exit_code, check(old, new, floors={"robust_accuracy": 0.9}).exit_code) == (0, 4)


def baseline_of(run, tmp_path, **options):
    write_run(run, tmp_path / "run")
    return write_baseline(tmp_path / "run", tmp_path / "base", **options)


def test_a_run_that_could_never_show_a_drop_is_no_baseline(tmp_path):
    with pytest.raises(
        BenchError, match=r"(?s)clean accuracy cannot fall.*robust accuracy at linf 0.03 cannot fall"
    ):
        baseline_of(verdicts(2), tmp_path)
    baseline_of(verdicts(2), tmp_path, force=True)
    assert check(tmp_path / "base", verdicts(2)).exit_code == 4


def test_a_baseline_says_which_metrics_cannot_fall(tmp_path, caplog):
    baseline_of(verdicts(200, broken=198), tmp_path)
    assert ["robust accuracy at linf 0.03 cannot fall" in message for message in caplog.messages] == [True]


def test_collapse_is_judged_by_balanced_accuracy(tmp_path):
    def detector(found):
        run = verdicts(2000, wrong=42 - found, label=(np.arange(2000) < 42).astype(int))
        examples = run.examples.assign(prediction=run.examples["prediction"] % 2)
        return with_data(replace(run, examples=examples), classes=["normal", "rare"])

    baseline_of(detector(38), tmp_path)
    with pytest.raises(BenchError, match=r"balanced accuracy is 51\.2%"):
        baseline_of(detector(1), tmp_path)


def test_a_baseline_is_not_replaced_by_that_of_other_work(tmp_path):
    baseline_of(study([0.8] * 3), tmp_path)
    with pytest.raises(InputError, match="the study synthetic"):
        baseline_of(verdicts(200), tmp_path)
    assert baseline_of(verdicts(200), tmp_path, force=True)


def test_an_image_baseline_of_format_1_still_gates(run_bench, without_report):
    codes = []
    for name in ("cross-entropy_clean", "cross-entropy_symmetric"):
        (model,) = RELEASED.glob(f"run/checkpoints/*{name}*")
        options = ["--data=digits", "--eps=0.05", "--examples=200", "--margins", "--suite=fast", "--out=new"]
        assert run_bench("eval", model, *options).exit_code == 0
        codes.append(run_bench("check", RELEASED / "image-baseline", "new", "--strict").exit_code)
    assert codes == [0, 1]


def test_a_studys_baseline_of_format_1_still_gates(tmp_path):
    run = shutil.copytree(RELEASED / "run", tmp_path / "run")
    assert check(RELEASED / "run-baseline", run, strict=True).exit_code == 0
    assert check(RELEASED / "run-baseline", run, floors={"robust_accuracy": 0.65}).exit_code == 1
