"""A user's program, written from the manual of 0d75add, keeps working. It uses public names only."""

import inspect
import json
import math
import re
import shutil
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from ruamel.yaml import YAML

import robustbench_lm as rb
from robustbench_lm import losses, registry
from robustbench_lm.evaluation import metrics  # noqa: F401  (it registers the built-in ones)
from robustbench_lm.gate import Finding, Metric, write_baseline
from robustbench_lm.threat import Threat

PROGRAM = Path(__file__).with_name("program")
NAMES = YAML(typ="safe").load(PROGRAM / "names.yaml")
#: These need their hooks called.
HOOKED = ("elr", "co-teaching", "cosface", "arcface")


@pytest.mark.parametrize("module", NAMES["python"])
def test_every_name_takes_its_released_arguments(module):
    for name, parameters in NAMES["python"][module].items():
        found = getattr(import_module(module), name)
        if parameters is None:
            continue
        released = inspect.signature(eval(f"lambda {parameters[1:-1]}: None", {"math": math})).parameters
        today = inspect.signature(found).parameters
        for position, (key, old) in enumerate(released.items()):
            assert today[key].kind in (old.kind, old.POSITIONAL_OR_KEYWORD), (name, key)
            assert old.kind == old.KEYWORD_ONLY or list(today).index(key) == position, (name, key)
            assert old.default in (old.empty, ..., today[key].default), (name, key)
        assert all(new.default is not new.empty for key, new in today.items() if key not in released), name


@pytest.mark.parametrize("command", NAMES["flags"])
def test_every_command_has_its_released_flags(run_bench, command):
    result = run_bench(*command.split(), "--help")
    assert result.exit_code == 0
    assert set(NAMES["flags"][command]) <= set(re.findall(r"^  (--[\w-]+)", result.output, re.MULTILINE))


@pytest.mark.parametrize("kind", NAMES["components"])
def test_every_component_is_listed_with_its_released_settings(run_bench, kind):
    blocks = re.split(r"^  (?=\S)", run_bench("list", kind).output, flags=re.MULTILINE)
    listed = {block.split()[0]: set(re.findall(r"\w+", block)) for block in blocks}
    for name, settings in NAMES["components"][kind].items():
        assert set(settings) <= listed[name], name


@pytest.fixture(scope="module")
def few_validations():
    """Each one is an attack, and twenty in a training would take most of this file's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robustbench_lm.training.loop.INTERVALS", 2)
        for kind in ("loss", "metric"):  # so that other tests get the built-ins back
            patch.setitem(registry._components, kind, registry.components(kind))
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory, few_validations):
    folder = shutil.copytree(PROGRAM, tmp_path_factory.mktemp("released") / "program")
    from sklearn.datasets import make_blobs

    labels = make_blobs(400, centers=3 * [(0, 0)], random_state=0)[1][:300]
    labels[:30] = (labels[:30] + 1) % 3
    pd.DataFrame({"crowd": labels}).to_csv(folder / "labels.csv", index=False)
    return rb.run(
        folder / "study.yaml",
        out=folder / "out",
        store=folder / "store",
        overrides=["train.steps=40"],
        device="cpu",
        workers=1,
        scheduler=None,
        save_every=60,
        progress=False,
    )


def test_the_run_folder_has_its_released_files_columns_and_metrics(run):
    folder = run.folder
    assert isinstance(run, rb.Run) and run.manifest.failures == []
    for name in ("report.html", "summary.md", "leaderboard.tex", "figures", "samples.safetensors"):
        assert (folder / name).exists()
    for name, columns in NAMES["columns"].items():
        for frame in (pd.read_csv(folder / name), getattr(rb.read_run(folder), name.split(".")[0])):
            assert len(frame) and f"{','.join(frame)},".startswith(f"{columns},")
    manifest = json.loads((folder / "run.json").read_text())
    assert {"format", "config", "datasets", "protocol", "versions", "device", "warnings", "failures"} <= set(
        manifest
    )
    assert {"clean_accuracy", "robust_accuracy", "median_margin", "median_margin_estimate"} <= set(
        run.results.metric
    )
    assert {"train_seconds", "realised_noise", "memorised_noise", "selected_accuracy"} <= set(
        run.results.metric
    )
    assert {"fgsm", "pgd", "own", "transfer", "worst_case"} <= set(run.results.attack)
    assert set(run.results.noise_type) == {"none", "symmetric", "asymmetric", "file:crowd", "leftmost"}
    assert set(run.results.method) == {"cross-entropy", "centres", "own weight=0.02", "angular"}
    assert set(run.results.query("metric == 'calibration_error'").value) == {7}
    assert rb.write_report(run, folder, methods=["angular"], names={}, deviation=False).name == "report.html"


def test_a_metric_with_the_name_of_a_later_share_keeps_its_own_range(run):
    first = run.results.query("metric == 'calibration_error'")
    (*_, row) = replace(run, results=pd.concat([first, first.assign(seed=1, value=8.0)])).summary.itertuples()
    assert (row.low, row.mean, row.high) == pytest.approx((7.5 - 6.353, 7.5, 7.5 + 6.353), abs=1e-3)


def test_the_gate_from_python(run, tmp_path):
    write_baseline(run.folder, tmp_path / "baseline")
    limits = {"tolerance": 0.01, "tolerances": {"median_margin:l2": 0.1}, "strict": True}
    passed = rb.check(tmp_path / "baseline", run, **limits)
    passed.assert_passed()
    assert (passed.verdict, passed.exit_code, passed.passed, passed.problems) == ("passed", 0, True, ())

    failed = rb.check(tmp_path / "baseline", run.folder, floors={"median_margin": 5})
    assert isinstance(failed, rb.CheckResult) and (failed.exit_code, bool(failed)) == (1, False)
    worst = failed.worst_first()[0]
    assert isinstance(worst, Finding) and worst.metric == Metric("median_margin", "l2")
    assert (worst.verdict, worst.drop, worst.value, worst.newly_broken) == (
        "regression",
        0,
        worst.baseline,
        (),
    )


def test_a_checkpoint_is_attacked_from_python(run):
    model = rb.load_checkpoint(next((run.folder / "checkpoints").glob("*own*.safetensors")))
    assert model.net[2].bias.equal(run.model("own weight=0.02", seed=0, label_noise=0).net[2].bias)
    assert not model.net[2].bias.equal(torch.zeros(3))
    x, y = torch.tensor([(0.3, 0.3), (0.7, 0.3), (0.5, 0.7)]), torch.arange(3)
    shared = {"suite": "standard", "seed": 1, "bounds": (0, 1), "batch_size": 2, "certify": False}
    e = rb.evaluate(model, x, y, norm="linf", eps=[0.01, "1/2"], exact_seconds=None, **shared)
    assert isinstance(e, rb.Evaluation) and (e.clean_accuracy, e.robust_accuracy) == (1, [1, 0])
    assert (e.norm, e.eps, e.certified, e.certified_accuracy) == ("linf", (0.01, 0.5), None, None)
    assert e.correct.all() and e.robust.shape == e.by_attack["pgd"].shape == (2, 3)
    assert (model(e.adversarial).argmax(1) != y).all() and e.forward_passes > e.backward_passes > 0
    m = rb.measure_margins(model, x, y, norm="l2", **shared)
    assert isinstance(m, rb.Margins) and (m.lower < m.upper).all() and (m.estimate > 0).all()
    assert (m.adversarial - x).norm(dim=1).allclose(m.upper)

    (warning, *_) = rb.evaluate(torch.nn.Sequential(model, torch.nn.Softmax(1)), x, y, eps=0.01).warnings
    assert warning == rb.AuditWarning("probability-output", warning.message, norm=None, eps=None)
    with pytest.raises(rb.InputError):
        rb.evaluate(model, x + 5, y, eps=0.1)
    assert issubclass(rb.InputError, rb.BenchError) and issubclass(rb.EvaluationError, rb.BenchError)


@pytest.mark.parametrize(
    "name", [name.replace("-", "_") for name in NAMES["components"]["losses"] if name not in HOOKED]
)
def test_a_loss_in_the_users_own_loop(name):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    values = getattr(losses, name)()(model, torch.rand(5, 4), torch.arange(5) % 3, progress=0.5)
    values.mean().backward()
    assert values.shape == (5,) and model[0].weight.grad.any()


def test_a_threat_projects():
    x = torch.full((1, 2), 0.5)
    assert Threat("linf", 0.25).project(x + 1, x).tolist() == [[0.75, 0.75]]
    assert Threat(norm="l2", eps=0.25, bounds=(0, 1)).project(torch.tensor([[0.5, 2]]), x).tolist() == [
        [0.5, 0.75]
    ]
