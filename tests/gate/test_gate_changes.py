"""The gate over time: one class falls, the test set grows, a baseline is renewed, certificates are checked."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gate_runs import EPS, evaluation, margins, with_data

from robustbench_lm import InputError, check
from robustbench_lm.gate.baseline import write_baseline
from robustbench_lm.gate.result import to_junit
from robustbench_lm.results.folder import write_run
from robustbench_lm.results.schema import table

MARGINS = margins(1000)


def named(margin, rows=None):
    """An eval of those `rows` of a test set whose examples have names, and ten classes."""
    rows = np.arange(len(margin)) if rows is None else np.asarray(rows)
    run, label = evaluation(margin[rows]), rows % 10
    examples = run.examples.assign(
        index=np.arange(len(rows)),
        label=label,
        prediction=np.where(margin[rows] > 0, label, label + 1),
        name=[f"photos/{row}.png" for row in rows],
        content=[f"c{row}" for row in rows],
    )
    run = replace(run, examples=table("examples", examples))
    return with_data(
        run, test=str(hash(rows.tobytes())), sample=str(hash(rows.tobytes())), classes=list("abcdefghij")
    )


def test_a_class_that_fell_is_named_and_fails_only_when_asked():
    weaker = MARGINS.copy()
    weaker[np.flatnonzero((np.arange(1000) % 10 == 3) & (MARGINS > EPS))[:19]] = 0.99 * EPS
    old, new = named(MARGINS), named(weaker)
    result = check(old, new, tolerances={"median_margin": 0.2})
    assert result.passed and "Robust accuracy at linf 0.03 of class d" in result.notes[0]
    failed = check(old, new, tolerances={"median_margin": 0.2}, per_class=True)
    (fallen,) = (finding for finding in failed.findings if finding.verdict == "regression")
    assert (failed.exit_code, fallen.drop, fallen.pairs) == (1, pytest.approx(0.19), 100)
    assert fallen.p == pytest.approx(20 * 2**-19)  # of ten classes and two accuracies
    assert f"photos/{fallen.newly_broken[0]}.png" in str(failed) and "photos/" in to_junit(failed)


def test_examples_are_paired_by_content():
    old, rows = named(MARGINS, range(990)), np.random.default_rng(0).permutation(np.arange(5, 1000))
    result = check(old, named(MARGINS, rows), strict=True)
    assert result and {finding.pairs for finding in result.findings} == {985}
    assert "10 of the run's 995 are new, and 5 of the baseline's 990 gone" in result.notes[0]

    weaker = np.where((np.arange(1000) < 100) & (MARGINS > EPS), 0.99 * EPS, MARGINS)
    robust = check(old, named(weaker, rows)).findings[1]
    lost = [row for row in rows if row < 100 and MARGINS[row] > EPS]
    assert robust.verdict == "regression" and list(rows[list(robust.newly_broken)]) == lost
    assert robust.newly_broken_names == tuple(f"photos/{row}.png" for row in lost)


def test_a_floor_holds_for_all_of_the_runs_examples():
    margin = np.concatenate([np.ones(600), np.full(400, EPS / 2)])
    assert check(named(margin, range(600)), named(margin), floors={"robust_accuracy": 0.7}).exit_code == 1


def test_too_small_an_overlap_is_not_comparable():
    result = check(named(MARGINS, range(600)), named(MARGINS, range(300, 1000)))
    assert result.exit_code == 3 and "Only 300 examples are on both sides" in str(result)


def test_an_inconclusive_check_gives_a_tolerance_that_passes():
    other = MARGINS * np.random.default_rng(0).lognormal(0, 0.3, 1000)
    margin = check(evaluation(MARGINS), evaluation(other)).findings[2]
    assert margin.verdict == "inconclusive"
    metric, _, tolerance = margin.reason.rpartition("--tolerance ")[2].partition("=")
    again = check(evaluation(MARGINS), evaluation(other), tolerances={metric: float(tolerance)})
    assert again.findings[2].verdict == "passed" and float(tolerance) < 0.15


def certified(share, *, by_example=True):
    run, lower = evaluation(MARGINS), share * MARGINS
    row = run.results.iloc[[1]].assign(metric="certified_accuracy", attack=None, value=np.mean(lower > EPS))
    results = table("results", [*run.results.to_dict("records"), *row.to_dict("records")])
    return replace(
        run, results=results, examples=run.examples.assign(margin_lower=lower if by_example else math.nan)
    )


@pytest.mark.parametrize("by_example", [True, False])
def test_certified_accuracy_is_gated_when_asked(by_example):
    old, new = certified(0.9, by_example=by_example), certified(0.5)
    assert check(old, new).verdict == "passed"
    assert check(old, new, certified=True).exit_code == 1
    assert check(old, new, tolerances={"certified_accuracy": 0.9}).verdict == "passed"
    assert check(old, evaluation(MARGINS), certified=True).exit_code == 3
    with pytest.raises(InputError, match="no certified accuracy"):
        check(evaluation(MARGINS), new, certified=True)


def test_renewing_a_baseline_says_what_is_accepted(run_bench):
    write_run(evaluation(np.linspace(0.01, 0.1, 10)), Path("old"))
    write_run(evaluation(np.linspace(0.01, 0.1, 10) / 2), Path("new"))
    assert write_baseline("old", "kept") == []
    output = run_bench("baseline", "new", "kept").output
    assert "clean accuracy: 100.00% -> 100.00%" in output and ", -50.00%" in output
