"""`run-bench run`, as a user meets it."""

import json
import subprocess
import sys
import traceback
from pathlib import Path

import pandas as pd
import pytest
import torch

from robustbench_lm import register
from robustbench_lm.models.checkpoint import load_checkpoint
from robustbench_lm.results.folder import read_run
from robustbench_lm.study.dry_run import dry_run


def remaining(config):
    return {stage: total - cached for stage, (cached, total) in dry_run(config).stages.items()}


def test_a_run_writes_a_consistent_folder_and_repeats_from_the_store(run_bench, tiny, saved, digits):
    tiny |= {"regimes": {"label_noise": 0.5, "train_size": 50}}
    tiny["evaluate"] = {"threats": {"linf": ["8/255", 0.1], "l2": 0.5}, "examples": 20, "cells": "clean"}
    tiny["evaluate"]["suite"] = [
        saved({"attacks": {"fgsm": None, "pgd": {"steps": 3}, "cw": {"steps": 4}}}, "short.yaml"),
        "fast",
    ]
    assert "12 remaining" in run_bench(saved(tiny), "--dry-run").output
    assert not Path("reports").exists()
    result = run_bench("study.yaml", "--workers", 1)
    assert result.exit_code == 0, result.output
    assert "Report: reports/tiny/report.html" in result.output

    folder = Path("reports/tiny")
    results, examples = pd.read_csv(folder / "results.csv"), pd.read_csv(folder / "examples.csv.gz")
    assert ",".join(results).startswith(
        "dataset,model,method,label_noise,train_size,seed,metric,attack,norm,eps,value,n,status"
    )
    assert set(zip(results.label_noise, results.train_size, strict=True)) == {(0, 1438), (0.5, 1438), (0, 50)}
    assert results.query("metric == 'realised_noise'").value.tolist() == [0.5] * 4
    assert set(results.query("metric == 'train_steps'").value) == {40}
    robust = results.query("metric == 'robust_accuracy'")
    assert set(robust.attack) == {"fgsm", "pgd", "cw", "transfer", "worst_case"}
    groups = robust.groupby(["method", "seed", "norm", "eps"])
    assert len(groups) == 2 * 2 * 3
    for (method, seed, norm, eps), rows in groups:
        own = examples[(examples.method == method) & (examples.seed == seed) & (examples.norm == norm)]
        assert (
            rows.value.min()
            == rows.value[rows.attack == "worst_case"].item()
            == (own.margin_upper > eps).mean()
        )
    assert ((examples.margin_upper == 0) == (examples.label != examples.prediction)).all()
    assert examples.label.tolist() == digits.test.y[examples["index"].tolist()].tolist()

    model = load_checkpoint(folder / "checkpoints" / "digits_mlp_angular_clean_n1438_seed1.safetensors")
    clean = results.query("metric == 'clean_accuracy' and method == 'angular' and seed == 1").value.iloc[0]
    assert (model(digits.test.x).argmax(1) == digits.test.y).double().mean() == pytest.approx(clean)
    assert not model.net.head[1].bias.any()  # L-Softmax's head

    def written():
        return {path: path.read_bytes() for path in folder.glob("*.csv*")}

    before, records = (
        written(),
        {path: path.stat().st_ino for path in Path("reports/.store").glob("*/*")},
    )
    assert run_bench("run", "study.yaml").exit_code == 0
    assert written() == before
    assert records and {path: path.stat().st_ino for path in records} == records
    assert remaining(json.loads((folder / "run.json").read_text())["config"]) == {
        "training": 0,
        "evaluation": 0,
    }


def test_keys_follow_content_not_names(study, tiny):
    study(tiny)
    renamed = {"a": {"loss": "l-softmax", "m": 2.0, "lambda_min": 5}, "b": "cross-entropy"}
    assert remaining(tiny | {"name": "other", "methods": renamed}) == {"training": 0, "evaluation": 0}
    assert remaining(tiny | {"evaluate": tiny["evaluate"] | {"suite": "pgd"}}) == {
        "training": 0,
        "evaluation": 4,
    }
    assert remaining(tiny | {"seeds": [0, 1, 2]}) == {"training": 2, "evaluation": 2}
    assert remaining(tiny | {"train": {"steps": 41, "lr": 0.02}}) == {"training": 5, "evaluation": 4}


def test_methods_share_their_start_batches_and_labels(study, tiny):
    seen = {"first": [], "second": []}

    @register.loss("spy")
    def spy(*, name: str):
        def loss(model, x, y, *, progress):
            if len(x) > 2:  # not the preflight
                torch.rand(
                    len(name)
                )  # a method that draws numbers of its own must not shift the others' draws
                seen[name].append((x.sum().item(), y.tolist(), progress or model(x).sum().item()))
            return torch.nn.functional.cross_entropy(model(x), y, reduction="none") * len(name)

        return loss

    regimes = {"label_noise": 0.3, "train_size": 0.1, "cross": True}
    result = study(
        tiny | {"methods": {name: {"loss": "spy", "name": name} for name in seen}, "regimes": regimes}
    )
    assert seen["first"] == seen["second"]
    assert len(seen["first"]) >= 4 * 2 * 40
    assert (0.3, 144) in set(zip(result.results.label_noise, result.results.train_size, strict=True))


@pytest.mark.parametrize(("lr", "reason"), [(1e30, "diverged"), (50, "collapsed")])
def test_a_failed_trial_is_shown_and_the_others_finish(run_bench, tiny, saved, lr, reason):
    tiny["methods"]["wild"] = {
        "loss": "l2-svm",
        "train": {"lr": lr, "optimizer": "sgd" if lr > 100 else "adam"},
    }
    tiny["model"]["depth"] = 3
    result = run_bench(saved(tiny), "--workers", 1)
    assert result.exit_code == 3
    assert reason in result.output
    assert reason in Path("reports/tiny/report.html").read_text()
    run = read_run("reports/tiny")
    clean = run.summary.query("metric == 'clean_accuracy'").set_index("method")
    assert clean.failed.to_dict() == {"plain": 0, "angular": 0, "wild": 2}
    assert clean["mean"].isna().tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("methods: [hinge]\ntrain: {epocs: 3}", ["train", "'epocs'", "Did you mean 'epochs'"]),
        ("method: [hinge]", ["Did you mean 'methods'"]),
        ("methods: {a: {loss: lsoftmax}}", ["methods.a", "Did you mean 'l-softmax'"]),
        ("methods: {a: {loss: large-margin, gama: 1}}", ["methods.a", "Did you mean 'gamma'"]),
        ("methods: {a: {loss: large-margin, layers: [conv3]}}", ["methods.a", "unknown layer 'conv3'"]),
        ("methods: {a: {loss: l-softmax, m: 0.5}}", ["methods.a: m", "greater than or equal to 1"]),
        ("methods: {a: {loss: l-softmax, sweep: {mm: [2]}}}", ["Did you mean 'm'"]),
        ("methods: [hinge]\nregimes: {label_noise: [1.5]}", ["regimes.label_noise", "1.5", "equal to 1"]),
        ("methods: [hinge]\nregimes: {train_size: [5]}", ["train_size", "too few"]),
        ("methods: [hinge]\ntrain: {optimizer: Adma}", ["train.optimizer", "Did you mean 'adam'"]),
        ("methods: [hinge]\ntrain: {epochs: true}", ["epochs", "expected a number"]),
        ("methods: [hinge]\nevaluate: {threats: {linf: [8]}}", ["evaluate.threats.linf", "8/255"]),
        ("methods: [hinge]\nmodel: cnn_small", ["model", "Did you mean 'cnn-small'"]),
        ("methods: [hinge]\nseeds: [1, 1]", ["seeds", "twice"]),
        ("methods: [hinge]\nplugins: [absent.py]", ["plugins", "absent.py: no such file"]),
        ("methods: [hinge\nseeds: [0]", ["broken YAML at line 3"]),
        ("methods: [hinge]\ndataset: mnist", ["line 3", "duplicate key"]),
        ("", ["methods", "required"]),
    ],
)
def test_a_bad_config_exits_2_before_any_training(run_bench, text, words):
    Path("bad.yaml").write_text(f"dataset: digits\n{text}\n")
    result = run_bench("bad.yaml", "--workers", 1)
    assert result.exit_code == 2, result.output
    for word in ["bad.yaml", *words]:
        assert word in result.output
    assert not list(Path().glob("reports/**/*.safetensors"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.yaml"], "absent.yaml: no such file"),
        (["quik"], "Did you mean 'quick'"),
        (["chek", "a", "b"], "Did you mean 'check'"),
        (["smoke", "--set", "train.epochs"], "expected KEY=VALUE"),
    ],
)
def test_bad_usage_exits_2(run_bench, args, message):
    result = run_bench(*args)
    assert (result.exit_code, message in result.output) == (2, True)


def test_numbers_as_people_write_them(study, tiny):
    run = study(tiny, overrides=["train.lr=1e-2", "evaluate.threats.linf=[8/255]", "methods.angular.m=5/2"])
    config = run.manifest.config
    assert (config["train"]["lr"], config["methods"]["angular"]["m"]) == (0.01, 2.5)
    assert set(read_run(run.folder).results.eps.dropna()) == {8 / 255}


def test_files_that_no_run_wrote_are_not_overwritten(run_bench):
    Path("results.csv").write_text("mine")
    assert run_bench("smoke", "--out", ".").exit_code == 2
    assert Path("results.csv").read_text() == "mine"


def test_list_shows_components_with_their_settings(run_bench):
    output = run_bench("list").output
    for text in (
        "l-softmax",
        "m=2.0",
        "wide-resnet",
        "depth=28",
        "boundary-walk",
        "thorough",
        "quick",
        "cifar100",
    ):
        assert text in output


def test_help_imports_nothing_heavy():
    code = "import sys, robustbench_lm.cli; print({'torch', 'numpy', 'pydantic', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_loss_is_first_called_four_files_from_the_command(
    run_bench, tiny, saved, without_report, monkeypatch
):
    stacks, cross_entropy = [], torch.nn.functional.cross_entropy

    def traced(*args, **options):
        stacks.append([frame.filename for frame in traceback.extract_stack(limit=30)])
        return cross_entropy(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", traced)
    assert run_bench(saved(tiny | {"methods": ["cross-entropy"], "seeds": 0}), "--workers=1").exit_code == 0
    ours = list(
        dict.fromkeys(name.split("robustbench_lm/")[1] for name in stacks[0] if "robustbench_lm/" in name)
    )
    assert ours[-5:] == [
        "cli/run.py",
        "study/run.py",
        "study/preflight.py",
        "training/loop.py",
        "losses/basic.py",
    ]
