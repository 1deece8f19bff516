"""What the report, the verdicts and the gate make of certificates, and of their absence."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from report_fixtures import make_run

from robustbench_lm.gate import check
from robustbench_lm.report import terminal
from robustbench_lm.report.caveats import caveats
from robustbench_lm.report.plots.budget import estimate_note
from robustbench_lm.report.view import RunView
from robustbench_lm.results.schema import TRIAL, rows


@pytest.mark.parametrize("sign", ["not-certified", "no-exact-step"])
def test_a_missing_proof_is_explained_and_casts_no_doubt(sign):
    plain = make_run(["plain", "wide"], extras=False)
    finding = {"sign": sign, "message": "It has a GELU.", "norm": None, "eps": None}
    warnings = [trial | finding for trial in rows(plain.results[TRIAL].drop_duplicates())]
    run = replace(plain, manifest=plain.manifest.model_copy(update={"warnings": warnings}))
    said = {found.topic: found.text for found in caveats(RunView(run))}
    assert said["Certificates"] == "plain and wide: It has a GELU."
    assert said["Audit"].startswith("No warning found")
    assert run.comparisons.equals(plain.comparisons) and "better" in set(run.comparisons["verdict"])
    result = check(plain, run)
    assert result.exit_code == 0 and any(f"new {sign} warning" in note for note in result.notes)


def test_the_terminal_shows_certified_accuracy():
    run = make_run(["plain"], seeds=[0], threats={"linf": [0.05]}, certified=True, extras=False)
    value = run.results.query("metric == 'certified_accuracy'")["value"].item()
    assert f"with {value:.1%} proved robust" in terminal.render(run)


def test_the_estimate_is_placed_against_both_bounds():
    cases = [(1, 0.5, 2), (1, 1.5, 2), (1, 9, math.inf), (1, 3, 2), (0, 0, 0), (math.nan, 1, 2)]
    examples = pd.DataFrame(cases, columns=["margin_lower", "margin_estimate", "margin_upper"])
    assert "25% of correct examples, between the bounds for 50%, and refuted by an attack for 25%" in (
        estimate_note(examples)
    )
    assert estimate_note(examples[4:]) == ""
