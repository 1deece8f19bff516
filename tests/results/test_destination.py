"""A command replaces only its own earlier result, and leaves none behind that could pass for a new one."""

import shutil
from pathlib import Path

import pytest

from robustbench_lm import InputError, read_run, run

FORMATS = Path(__file__).parents[1] / "formats"
MODEL = next(FORMATS.glob("1/run/checkpoints/*cross-entropy*"))
STUDY = """{name}
dataset: digits
model: {{name: mlp, width: 8}}
train: {{steps: 40, lr: 0.03}}
methods: [cross-entropy]
seeds: 0
evaluate: {{suite: fgsm, threats: {{linf: 0.05}}, margins: [], examples: 40, measures: [], transfer: false}}
"""
EVAL = ["--data=digits", "--eps=0.05", "--suite=fgsm", "--examples=40"]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def bench(run_bench, without_report):
    for folder in ("exp1", "exp2"):
        Path(folder).mkdir()
        Path(folder, "study.yaml").write_text(STUDY.format(name=""))
        shutil.copy(MODEL, f"{folder}/net.safetensors")
    return lambda *words: run_bench(*words, *(["--workers=1"] if str(words[0]).endswith(".yaml") else []))


def test_a_studys_folder_takes_only_that_study(bench):
    assert bench("exp1/study.yaml").exit_code == bench("eval", MODEL, *EVAL, "--out=other").exit_code == 0
    before = contents("reports/study"), contents("other")
    for words in (
        ["exp2/study.yaml"],
        ["eval", MODEL, *EVAL, "--out=reports/study"],
        ["report", "other", "--out=reports/study"],
        ["exp1/study.yaml", "--out=other"],
        ["baseline", "other", "reports/study"],
    ):
        result = bench(*words)
        assert (result.exit_code, "holds" in result.output) == (2, True), result.output
    assert (contents("reports/study"), contents("other")) == before
    assert bench("./exp1/../exp1/study.yaml", "--set=train.lr=0.02").exit_code == 0
    assert sorted(path.name for path in Path("reports").iterdir()) == [".store", "study"]


def test_an_eval_of_other_work_is_kept_beside_the_new_one(bench):
    for folder, examples in (("exp1", 30), ("exp1", 31), ("exp2", 32)):
        assert bench("eval", f"{folder}/net.safetensors", *EVAL, f"--examples={examples}").exit_code == 0
    assert [len(read_run(path).examples) for path in sorted(Path("reports").glob("eval*"))] == [32, 31]
    for model, norm in (("exp1", "linf"), ("exp2", "linf"), ("exp2", "l2")):
        assert bench("eval", f"{model}/net.safetensors", *EVAL, "--norm", norm, "--out=new").exit_code == 0
    assert [read_run(path).examples["norm"][0] for path in sorted(Path().glob("new*"))] == ["l2", "linf"]


def test_a_folder_of_format_1_is_kept_when_its_study_runs_again(bench):
    shutil.copytree(FORMATS / "1-0d75add/run", "reports/study")
    assert bench("exp1/study.yaml").exit_code == 0
    assert read_run("reports/study-1").results.equals(read_run(FORMATS / "1-0d75add/run").results)
    assert len(list(Path("reports/study-1/checkpoints").glob("*.safetensors"))) == 4


@pytest.mark.parametrize("released", [False, True])
def test_edits_outlive_the_next_report(run_bench, released):
    shutil.copytree(FORMATS / "1-0d75add/table-run", "run")
    if not released:
        assert run_bench("report", "run").exit_code == 0
    for kept in Path("run").glob("kept-*"):
        kept.unlink()
    names = ["leaderboard.tex", "summary.md"] + ([] if released else ["report.html"])
    for name in names:
        Path("run", name).write_text(Path("run", name).read_text() + "% mine")
    for _ in range(2):
        assert run_bench("report", "run").exit_code == 0
    assert {p.name: p.read_text()[-6:] for p in Path("run").glob("kept-*")} == {
        f"kept-1-{n}": "% mine" for n in names
    }


def test_an_edited_table_outlives_the_next_run(bench):
    bench("exp1/study.yaml", "--out=run")
    with Path("run/summary.csv").open("a") as file:
        file.write("mine")
    assert bench("exp1/study.yaml", "--out=run").exit_code == 0
    assert [path.name for path in Path("run").glob("kept-*")] == ["kept-1-summary.csv"]


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (["--out=new"], ["eval", "exp1/net.safetensors", "--exampels", 5, *EVAL, "--out", "new"]),
        (["--out=new"], ["eval", "exp1/net.safetensors", *EVAL, "--ot", "new"]),
        (["--out=new"], ["eval", "exp1/net.safetensors", *EVAL, "--output", "new"]),
        (["--out=new"], ["evl", "exp1/net.safetensors", *EVAL, "--out=new"]),
        (["--out=new"], ["eval", *EVAL, "--out=new"]),
        ([], ["eval", "--exampels", 5, "exp1/net.safetensors", *EVAL]),
        ([], ["eval", "exp1/net.safetensors", *EVAL, "--eps=8"]),
        ([], ["eval", "model.py:build", "--weights", "absent/net.pt", *EVAL]),
    ],
)
def test_yesterdays_eval_does_not_pass_after_an_early_failure(bench, out, words):
    folder = "new" if out else "reports/eval-net"
    assert bench("eval", "exp1/net.safetensors", *EVAL, *out).exit_code == 0
    assert bench("baseline", folder, "base").exit_code == 0
    assert (
        bench(*words, "--dry-run").exit_code == 2
        and bench("check", "base", folder, "--strict").exit_code == 0
    )
    assert bench(*words).exit_code == 2 and bench("check", "base", folder, "--strict").exit_code == 3


def test_a_failure_marks_no_folder_that_was_only_read(bench):
    assert bench("eval", "exp1/net.safetensors", *EVAL).exit_code == 0
    assert bench("eval", "absent.onnx", "--surrogate", "exp1/net.safetensors", *EVAL).exit_code == 2
    assert bench("reprot", "other", "--out", "reports/eval-net").exit_code == 2
    assert not read_run("reports/eval-net").unfinished


@pytest.mark.parametrize(
    ("typo", "cause"),
    [("trian: {}", "'trian'"), ("train: [", "broken YAML"), ("regimes: {label_nois: 0.2}", "'label_nois'")],
)
@pytest.mark.parametrize("from_python", [False, True])
def test_yesterdays_study_does_not_pass_after_a_typo(bench, typo, cause, from_python):
    Path("exp1/study.yaml").write_text(STUDY.format(name="name: mine"))
    assert [bench(f"{folder}/study.yaml").exit_code for folder in ("exp1", "exp2")] == [0, 0]
    assert bench("baseline", "reports/mine", "base").exit_code == 0
    Path("exp1/study.yaml").write_text(STUDY.format(name="name: mine") + typo)
    if from_python:
        with pytest.raises(InputError, match=cause):
            run("exp1/study.yaml", workers=1)
    else:
        refused = bench("exp1/study.yaml")
        assert (refused.exit_code, cause in refused.output) == (2, True)
    assert bench("check", "base", "reports/mine", "--strict").exit_code == 3
    assert not read_run("reports/study").unfinished
