"""`run-bench check` and `run-bench baseline`, and the files that they write."""

import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from gate_runs import broken, evaluation, index_of, margins, study, trial, with_manifest, with_protocol

from robustbench_lm import BenchError, InputError
from robustbench_lm.cli.check import baseline, check
from robustbench_lm.results.folder import Samples, write_run

BASE = margins()
WORSE, ROWS = broken(BASE, 50)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Writes each run to the folder named by its keyword, in the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(**runs):
        for name, run in runs.items():
            write_run(run, tmp_path / name)

    write(old=evaluation(BASE))
    return write


def run_check(*options, baseline="old"):
    arguments = [baseline, "new", "--junit", "out/j.xml", "--markdown", "out/m.md", *options]
    return CliRunner().invoke(check, arguments, catch_exceptions=False)


def reports(tmp_path):
    suite = ElementTree.parse(tmp_path / "out/j.xml").find("testsuite")
    counts = tuple(int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped"))
    return suite, counts, (tmp_path / "out/m.md").read_text()


@pytest.mark.parametrize(
    ("new", "options", "code", "counts", "words"),
    [
        (evaluation(BASE), ["--strict"], 0, (4, 0, 0, 0), "Passed"),
        (evaluation(WORSE), [], 1, (4, 1, 0, 0), "-5.00 points"),
        (evaluation(WORSE), ["--tolerance", "0.1"], 0, (4, 0, 0, 0), "Passed"),
        (evaluation(WORSE), ["--tolerance", "robust_accuracy=0.055"], 0, (4, 0, 0, 1), "would settle it"),
        (evaluation(WORSE), ["--tolerance", "0.055", "--strict"], 4, (4, 1, 0, 0), "Inconclusive"),
        (evaluation(BASE), ["--floor", "robust_accuracy:linf:0.03=0.9"], 1, (4, 1, 0, 0), "floor of 90.00%"),
        (
            with_protocol(evaluation(BASE), suite=["x"], suite_fingerprint="x"),
            [],
            3,
            (2, 0, 1, 0),
            "suite differs",
        ),
    ],
)
def test_the_exit_code_and_all_three_accounts_agree(folders, tmp_path, new, options, code, counts, words):
    folders(new=new)
    done = run_check(*options)
    _, found, markdown = reports(tmp_path)
    assert (done.exit_code, found) == (code, counts)
    assert words in done.output
    assert words in markdown


def test_junit_lists_every_example_that_broke(folders, tmp_path):
    folders(new=evaluation(WORSE))
    run_check()
    assert reports(tmp_path)[0].find("*/failure").text.endswith(", ".join(map(str, index_of(ROWS))))


@pytest.mark.parametrize(
    ("options", "folder", "words"),
    [
        ([], "absent", "not a run folder"),
        (["--tolerance", "two"], "old", "not a number"),
        (["--floor", "0.9"], "old", "needs a metric"),
    ],
)
def test_bad_input_replaces_a_green_report(folders, tmp_path, options, folder, words):
    folders(new=evaluation(BASE))
    assert run_check().exit_code == 0
    with pytest.raises(InputError, match=words):
        run_check(*options, baseline=folder)
    suite, _, markdown = reports(tmp_path)
    assert words in suite.find("*/error").text
    assert words in markdown


def test_a_crash_replaces_a_green_report(folders, tmp_path, monkeypatch):
    folders(new=evaluation(BASE))
    run_check()
    monkeypatch.setattr("robustbench_lm.gate.check", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_check()
    assert reports(tmp_path)[1] == (1, 0, 1, 0)


def test_names_stay_text(folders, tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", "a|b", "$x_1$", "bell\a"]
    folders(old=study([0.8] * 3, methods=names), new=study([0.5] * 3, methods=names))
    assert run_check().exit_code == 1
    suite, _, markdown = reports(tmp_path)
    assert all(any(name in case.get("name") for case in suite) for name in names[:4])
    assert not any(name in markdown for name in ("<script>", "a|b", "$x_1$", "\a"))
    assert {line.replace("\\|", "").count("|") for line in markdown.splitlines()} == {0, 6}


def test_a_large_study_fits_in_a_comment_with_its_regression_first(folders, tmp_path):
    new = study([0.8], methods=[f"method {number}" for number in range(120)], count=100)
    folders(old=new)
    new.results.loc[len(new.results) - 2, "value"] = 0.1
    folders(new=new)
    run_check()
    markdown = reports(tmp_path)[2]
    assert len(markdown) < 65_536
    assert "method 119" in markdown.split("|--:|\n")[1].splitlines()[0]


def test_a_baseline_is_small_and_gives_the_same_answers(folders, tmp_path):
    pictures = [Samples(trial(), {"features": np.ones((500, 2))})]
    folders(old=replace(evaluation(BASE), samples=pictures), new=evaluation(WORSE))
    for _ in range(2):  # the second replaces the first
        CliRunner().invoke(baseline, ["old", "kept"], catch_exceptions=False)
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "kept").iterdir()}
    assert sizes.keys() == {"run.json", "results.csv", "examples.csv.gz"}
    assert sum(sizes.values()) < 25_000
    assert run_check(baseline="kept").output == run_check().output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["old", "old/."], "the run itself"),
        (["old", "failed"], "a whole run"),
        (["failed", "kept"], "diverged"),
    ],
)
def test_baseline_destroys_no_run_and_keeps_no_failure(folders, tmp_path, arguments, words):
    folders(failed=with_manifest(study([0.8]), failures=[trial() | {"reason": "diverged"}]))
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(BenchError, match=words):
        CliRunner().invoke(baseline, arguments, catch_exceptions=False)
    assert sorted(tmp_path.rglob("*")) == before


def test_nothing_slow_is_imported(folders):
    script = """
import sys
from robustbench_lm.cli.check import check
assert not {"numpy", "pandas", "pydantic"} & sys.modules.keys()
check(["old", "old", "--junit", "j.xml", "--markdown", "m.md"], standalone_mode=False)
assert not {"torch", "scipy.stats", "matplotlib"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr, done.stdout[:6]) == (0, "", "Passed")
