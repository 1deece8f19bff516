"""The gate on models that others trained, from `run-bench eval` to the exit code."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from robustbench_lm import check
from robustbench_lm.cli import main

DATA = os.environ.get("ROBUSTBENCH_LM_TEST_DATA")
MODELS = Path(__file__).parents[2] / "benchmarks" / "published.py"

pytestmark = pytest.mark.skipif(not DATA, reason="ROBUSTBENCH_LM_TEST_DATA does not name the real data")


def run_bench(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the evals `pgd` and `plain`, and `kept`, the baseline made from the first."""
    folder = tmp_path_factory.mktemp("published")
    data = ["--data", "mnist", "--data-root", Path(DATA) / "mnist", "--examples", 200]
    threat = ["--norm", "linf", "--eps", 0.03, "--margins", "--store", folder / "store"]
    for name in ("pgd", "plain"):
        done = run_bench("eval", f"{MODELS}:mnist_mlp_{name}", *data, *threat, "--out", folder / name)
        assert done.exit_code == 0, done.output
    assert run_bench("baseline", folder / "pgd", folder / "kept").exit_code == 0
    return folder


@pytest.mark.parametrize(
    ("baseline", "run", "options", "code"),
    [
        ("pgd", "plain", [], 1),
        ("kept", "plain", [], 1),
        ("plain", "pgd", [], 0),
        ("plain", "plain", ["--strict"], 4),
        ("kept", "pgd", ["--strict"], 0),
        ("kept", "absent", [], 2),
    ],
)
def test_exit_codes(folder, baseline, run, options, code):
    done = run_bench("check", folder / baseline, folder / run, *options)
    assert done.exit_code == code, done.output


def test_dropping_adversarial_training_costs_robustness_but_not_clean_accuracy(folder):
    clean, robust, margin = check(folder / "pgd", folder / "plain").findings
    assert clean.verdict != "regression"
    assert (robust.verdict, margin.verdict) == ("regression", "regression")
    assert robust.low < 0.2037 - 0.0417 < robust.high  # the published errors under PGD
