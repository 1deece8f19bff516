"""Methods whose models were trained elsewhere, against `eval` of each file and against SciPy's tests."""

import json
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats as reference
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from robustbench_lm import check, stats
from robustbench_lm.errors import BenchError, InputError
from robustbench_lm.report import write_report
from robustbench_lm.report.merging import merge
from robustbench_lm.results.folder import read_run
from robustbench_lm.store import Store
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.study.loaded import loaded_job

NET = "from torch import nn\n\ndef build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"
EVALUATE = {"suite": "fgsm", "threats": {"linf": 0.05}, "margins": [], "examples": None}
ROBUST = "metric == 'robust_accuracy' and attack == 'worst_case' and threat == 'linf'"


@pytest.fixture(scope="module")
def weights(digits):
    """Linear models from a plain loop, which take 3 steps if weak and 60 if strong."""
    found = {}
    for name, steps, first in (("weak", 3, 0), ("strong", 60, 10)):
        for seed in range(3):
            torch.manual_seed(first + seed)
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            for _ in range(steps):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(digits.train.x), digits.train.y).backward()
                optimizer.step()
            found[f"{name}{seed}.pt"] = model.state_dict()
    return found


@pytest.fixture
def files(tmp_path, weights):
    (tmp_path / "net.py").write_text(NET)
    for name, state in weights.items():
        torch.save(state, tmp_path / name)


def loading(**methods):
    loaded = {name: {"model": "net.py:build", "weights": file} for name, file in methods.items()}
    return {"dataset": "digits", "methods": loaded, "evaluate": EVALUATE}


def assert_as_eval(run, method, seed, alone):
    columns = ["metric", "attack", "norm", "eps", "value", "n"]
    own = run.results.query("method == @method and seed == @seed")[columns]
    assert len(own.merge(alone.results[columns])) == len(alone.results) > 2
    examples = run.examples.query("method == @method and seed == @seed")
    assert examples["margin_upper"].tolist() == alone.examples["margin_upper"].tolist()


def robust(run, method):
    return run.examples.query("method == @method")["margin_upper"].to_numpy() > 0.05


def test_seeds_of_files_get_the_figures_of_eval_and_welchs_test(files, study, assess):
    run = study(loading(weak="weak{seed}.pt", strong="strong{seed}.pt"))
    values = {}
    for method in ("weak", "strong"):
        for seed in range(3):
            alone = assess("net.py:build", "digits", weights=Path(f"{method}{seed}.pt"), eps=(0.05,))
            assert_as_eval(run, method, seed, alone)
            values.setdefault(method, []).append(alone.results.query(ROBUST)["value"].item())
    assert min(np.std(found, ddof=1) for found in values.values()) > 1 / 360
    expected = reference.ttest_ind(values["strong"], values["weak"], equal_var=False)
    (found,) = read_run(run.folder).comparisons.query(ROBUST).itertuples()
    assert (found.p, found.low, found.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    assert (found.verdict, found.seeds) == ("better", 3) and pd.isna(found.note)
    assert not list(Path("reports/.store").glob("trainings/*"))


def test_one_checkpoint_each_gets_mcnemars_test(files, study, with_report):
    run = study(loading(first="strong0.pt", second="weak1.pt"))
    first, second = robust(run, "first"), robust(run, "second")
    expected = reference.binomtest(int((first & ~second).sum()), int((first != second).sum()))
    (found,) = run.comparisons.query(ROBUST).itertuples()
    assert found.p == pytest.approx(expected.pvalue, rel=1e-9, abs=0)
    assert (found.verdict, found.seeds, found.difference) == (
        "worse",
        1,
        pytest.approx(second.mean() - first.mean()),
    )
    assert "about these weights, not the method" in found.note
    assert "about these weights and not the method" in (run.folder / "report.html").read_text()
    assert pd.read_csv(run.folder / "comparisons.csv").query(ROBUST)["verdict"].tolist() == ["worse"]


def test_loaded_and_trained_methods_share_a_study(files, study, tiny):
    loaded = loading(theirs="strong{seed}.pt", shipped="weak0.pt")["methods"]
    methods = {"cross-entropy": {"model": "mlp"}, **loaded, "plain": "cross-entropy"}
    evaluate = EVALUATE | {"examples": 50, "gaussian_noise": 0.1}
    config = tiny | {"methods": methods, "evaluate": evaluate, "regimes": {"train_size": 100}}
    run = study(config)
    clean = run.summary.query("metric == 'clean_accuracy'")
    assert list(zip(clean["method"], clean["seeds"], strict=True)) == [
        *[("cross-entropy", 2), ("theirs", 2), ("shipped", 1), ("plain", 2)],
        *[("cross-entropy", 2), ("plain", 2)],
    ]
    measured = run.results.groupby("method")["metric"].agg(set)
    assert measured["theirs"] >= {"balanced_accuracy", "gaussian_accuracy", "angular_margin"}
    values = run.results.query(f"{ROBUST} and train_size > 100").groupby("method")["value"].agg(list)
    found = run.pairwise.query(f"{ROBUST} and method == 'plain' and baseline == 'shipped'")
    assert found["difference"].item() == pytest.approx(np.mean(values["plain"]) - values["shipped"][0])
    assert "these weights" in found["note"].item()
    write_report(run, run.folder)
    assert "their test is Welch" in (run.folder / "report.html").read_text()
    assert check(run, study(run.manifest.config, out="again")).passed
    assert dry_run(config).stages["evaluation"] == (11, 11)


def test_a_changed_file_is_measured_again_and_fails_the_gate_by_examples(files, study, weights):
    config = loading(shipped="strong0.pt")
    before = study(config, out="before")
    assert dry_run(config).evaluations == []
    torch.save(weights["weak0.pt"], "strong0.pt")
    (planned,) = dry_run(config).evaluations
    after = study(config, out="after")
    assert robust(after, "shipped").tolist() == robust(study(loading(shipped="weak0.pt")), "shipped").tolist()
    assert {(f.verdict, f.paired_by) for f in check(before, after).findings} == {("regression", "examples")}
    torch.save(weights["weak1.pt"], "strong0.pt")
    with pytest.raises(BenchError, match="changed during the run"):
        loaded_job(planned, Store.open("other"), torch.device("cpu"))


def test_merged_studies_stay_unpaired(files, study):
    parts = [study(loading(**{name: f"{name}0.pt"}), out=name) for name in ("weak", "strong")]
    assert merge(parts, command="test").comparisons.query(ROBUST)["verdict"].tolist() == ["better"]


def test_options_and_paths_follow_the_config(files, study, assess, saved, digits, weights, monkeypatch):
    """The file has only test examples, and one model has its outputs in reverse order."""
    np.savez("test.npz", x=digits.test.x.numpy(), y=digits.test.y.numpy())
    state = weights["strong0.pt"]
    torch.save({"ema": {name: value.flip(0) for name, value in state.items()}, "net": state}, "both00.pt")
    options = {"weights_key": "ema", "classes": list(range(9, -1, -1)), "mean": 0.1, "std": [0.9]}
    config = loading(plain="strong0.pt", reversed="both{seed:02d}.pt") | {"dataset": "test.npz", "seeds": 0}
    config["methods"]["plain"] |= {"mean": 0.1, "std": 0.9}
    config["methods"]["reversed"] |= options
    file = Path(saved(config)).resolve()
    alone = assess(
        "net.py:build", "test.npz", weights=Path("strong0.pt"), mean=(0.1,), std=(0.9,), eps=(0.05,)
    )
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    run = study(file)
    assert_as_eval(run, "plain", 0, alone)
    for _, examples in run.examples.groupby("method"):
        assert examples["label"].tolist() == digits.test.y.tolist()
        assert examples["prediction"].tolist() == alone.examples["prediction"].tolist()
    balanced = balanced_accuracy_score(digits.test.y, alone.examples["prediction"].astype(int))
    assert run.results.query("metric == 'balanced_accuracy'")["value"].tolist() == pytest.approx(
        [balanced] * 2
    )
    assert str(file.parent) not in json.dumps(run.manifest.model_dump(mode="json"))


def test_estimators_stand_beside_a_trained_network_on_a_table_if_it_has_a_test_file(study, assess):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"age": random.integers(18, 80, 200), "pay": random.normal(5e4, 1e4, 200).round(2)})
    rows["label"] = np.where(
        rows["age"] / 20 + rows["pay"] / 1e4 + random.normal(0, 0.5, 200) > 7.5, "yes", "no"
    )
    x, y = rows[["age", "pay"]], rows["label"]
    joblib.dump(LogisticRegression().fit(x, y), "linear.joblib")
    joblib.dump(DecisionTreeClassifier(max_depth=2).fit(x, y), "tree.joblib")
    rows[:150].to_csv("train.csv", index=False)
    rows[150:].to_csv("test.csv", index=False)
    methods = {"cross-entropy": {}, "linear": {"model": "linear.joblib", "threshold": 0.7}}
    methods["tree"] = {"model": "tree.joblib"}
    config = {"methods": methods, "seeds": 0, "train": {"steps": 30, "lr": 0.01}, "evaluate": EVALUATE}
    with pytest.raises(InputError, match=r"methods.linear.*a fifth of train.csv.*may have been trained"):
        study(config | {"dataset": {"path": "train.csv"}})
    run = study(config | {"dataset": {"path": "train.csv", "test": "test.csv"}})
    assert run.manifest.failures == []
    for name, options in (("linear", {"threshold": 0.7}), ("tree", {})):
        alone = assess(f"{name}.joblib", "test.csv", train_data=Path("train.csv"), eps=(0.05,), **options)
        assert_as_eval(run, name, 0, alone)


def test_our_own_checkpoint_is_tested_on_the_fifth_that_it_never_saw(study, train, digits):
    np.savez("seen.npz", x=digits.test.x.numpy(), y=digits.test.y.numpy())
    first, checkpoint = train("seen.npz", model="mlp")
    methods = {"cross-entropy": {}, "old": {"model": checkpoint}}
    config = {"dataset": {"path": "seen.npz"}, "model": "mlp", "methods": methods, "seeds": 0}
    run = study(config | {"train": {"steps": 5}, "evaluate": {"threats": {}, "margins": []}})
    (old,) = run.results.query("method == 'old' and metric == 'clean_accuracy'")[["value", "n"]].to_numpy()
    (own,) = first.results.query("metric == 'clean_accuracy'")[["value", "n"]].to_numpy()
    assert old.tolist() == own.tolist() and old[1] < len(digits.test) / 4


def test_a_checkpoint_that_was_trained_on_test_examples_is_refused(study, train, digits):
    x, y = digits.test.x.numpy(), digits.test.y.numpy()
    np.savez("seen.npz", x=x[:200], y=y[:200])
    np.savez("all.npz", x=x, y=y)
    _, checkpoint = train("seen.npz", model="mlp")
    methods = {"cross-entropy": {}, "old": {"model": checkpoint}}
    with pytest.raises(InputError, match=r"methods.old.*the model was trained on them"):
        study({"dataset": {"path": "seen.npz", "test": "all.npz"}, "model": "mlp", "methods": methods})


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"weights": "weak{seed}.pt"}, r"methods.theirs: .*weak7.pt: no such file"),
        ({"model": "absent.onnx"}, r"methods.theirs: .*absent.onnx: no such file"),
        ({"model": "wide.py:build"}, r"methods.theirs, seed 0: "),
        ({"mean": [1, 2]}, "`mean` has 2 values"),
        ({"classes": {str(n): n // 2 for n in range(10)}}, "an output of its own"),
        ({"wieghts": "weak0.pt"}, "wieghts.*weights"),
        ({"train": {"lr": 1}}, "train, sweep and tune do not apply"),
        ({"model": "mlp", "weights": "weak0.pt"}, "`weights` go with a `model` as `eval` takes it"),
    ],
)
def test_a_fault_stops_the_study_before_any_work(files, study, tiny, method, message):
    Path("wide.py").write_text(NET.replace("64", "784"))
    methods = {"plain": "cross-entropy", "theirs": {"model": "net.py:build"} | method}
    with pytest.raises(InputError, match=message):
        study(tiny | {"methods": methods, "seeds": [0, 7]})
    assert not list(Path("reports/.store").glob("*/*"))


def test_welchs_test_agrees_with_scipy():
    random = np.random.default_rng(0)
    for _ in range(20):
        a, b = (random.normal(0, random.uniform(0.1, 2), random.integers(2, 9)) for _ in range(2))
        for found, expected in (
            (stats.welch(a, b), reference.ttest_ind(a, b, equal_var=False)),
            (stats.welch(a, b[:1]), reference.ttest_1samp(a - b[0], 0)),
        ):
            assert (found.p, found.low, found.high) == pytest.approx(
                (expected.pvalue, *expected.confidence_interval())
            )


OUTPUTS = """import torch

class Logit(torch.nn.Module):
    def forward(self, x):
        return x.sum(1, keepdim=True) - 1.5

class Named(Logit):
    def forward(self, x):
        return {"logits": torch.cat([-super().forward(x), super().forward(x)], 1)}

def label(x):
    return (x.sum(1) > 1.5).astype(int)
"""


@pytest.mark.parametrize("threats", [{"linf": 0.05}, {}])
def test_any_kind_of_output_is_scored_on_the_whole_split(study, threats):
    random = np.random.default_rng(0)
    x = random.random((200, 3), np.float32)
    y = (x.sum(1) + random.normal(0, 0.3, 200) > 1.5).astype(int)
    np.savez("test.npz", x=x, y=y)
    Path("forms.py").write_text(OUTPUTS)
    methods = {name: {"model": f"forms.py:{name}"} for name in ("Logit", "Named", "label")}
    evaluate = EVALUATE | {"threats": threats, "examples": 10}
    values = study({"dataset": "test.npz", "methods": methods, "evaluate": evaluate}).results
    values = values.groupby("metric")["value"].agg(list)
    assert values["clean_accuracy"] == [np.mean((x.sum(1) > 1.5) == y)] * 3
    assert values["balanced_accuracy"] == pytest.approx([balanced_accuracy_score(y, x.sum(1) > 1.5)] * 3)
