"""Which differences between two evaluations stop the gate, and baselines that outlive a release."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from robustbench_lm import check, registry
from robustbench_lm.attacks import suite as suites
from robustbench_lm.config import files
from robustbench_lm.evaluation import Protocol
from robustbench_lm.migration.keys import entry_as_stored
from robustbench_lm.results.schema import ProtocolMetadata

FORMATS = Path(__file__).parents[1] / "formats"
# Logits this large leave FGSM and PGD with no gradient, so a better attack shows as a drop.
MODEL = """
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        return 1e4 * super().forward(x)

def build():
    return Net(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
"""


@pytest.fixture
def evaluate(run_bench, net, without_report):
    Path("model.py").write_text(MODEL)
    save_file(net.state_dict(), "a.safetensors")
    save_file({name: w * (1 + 1e-3) for name, w in net.state_dict().items()}, "b.safetensors")

    def evaluate(out, *options, weights="a", eps="0.05"):
        common = ["--weights", f"{weights}.safetensors", "--data", "digits", "--eps", eps]
        result = run_bench("eval", "model.py:build", *common, "--out", out, *options)
        assert result.exit_code == 0, result.output
        return out

    return evaluate


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Turn this release into a later one, with a new version of a suite, an attack or the evaluator."""

    def release(suite=None, attack=None, evaluator=False, version=100):
        if suite:
            folder = shutil.copytree(files.shipped("attacks")[suite].parent, tmp_path / "later/attacks")
            content = files.read_yaml(folder / f"{suite}.yaml")
            content["attacks"]["new-race"] = {"attack": "race", "role": "cascade"}
            content["version"] = version or content["version"]
            (folder / f"{suite}.yaml").write_text(json.dumps(content))
            monkeypatch.setattr(files, "_PACKAGE", folder)
        if attack:
            later = replace(registry.component("attack", attack), version=str(version))
            monkeypatch.setitem(registry._components["attack"], attack, later)
        if evaluator:
            monkeypatch.setattr("robustbench_lm.study.one_model.Protocol", partial(Protocol, version=version))

    return release


def as_first_release(folder):
    """Remove what release 0.1.0 did not have or did not record."""
    manifest = json.loads(Path(folder, "run.json").read_text())
    for entry in manifest["protocol"]["attacks"]:
        entry["spec"]["settings"].pop("jitter", None)
        entry |= entry_as_stored(entry)
    first = ProtocolMetadata(**manifest["protocol"] | {"evaluator_version": 1})
    manifest["protocol"]["suite_fingerprint"] = first.fingerprint(None)
    manifest["protocol"] = dict(list(manifest["protocol"].items())[:5])
    manifest["format"] = 1
    del manifest["models"], manifest["datasets"]["digits"]["batch_size"]
    Path(folder, "run.json").write_text(json.dumps(manifest))


def test_a_first_release_baseline_outlives_a_stronger_default_walk(evaluate, monkeypatch):
    options = "--suite", "textbook", "--margins", "--examples", 50
    with monkeypatch.context() as patch:
        patch.setitem(suites._DEFAULT_MARGIN, "jitter", 0)
        as_first_release(evaluate("old", *options))
    result = check("old", evaluate("new", *options), strict=True)
    assert result.verdict == "passed" and len(result.findings) == 3, result


def test_spellings_of_one_protocol_are_the_same(evaluate):
    Path("a.yaml").write_text("attacks: {race: {role: cascade, target_classes: 3}}")
    Path("b.yaml").write_text("attacks: {race: {role: cascade, target_classes: 3, reach: 2}}")
    evaluate("old", "--suite", "a.yaml")
    for options in (["./a.yaml"], ["b.yaml"], ["a.yaml", "--batch-size", 256]):
        result = check("old", evaluate("new", "--suite", *options), strict=True)
        assert (result.verdict, result.notes) == ("passed", ())
    assert "256 against 64" in str(check("old", evaluate("new", "--suite", "a.yaml", "--batch-size", 64)))
    Path("a.yaml").write_text("attacks: {race: {role: cascade, target_classes: 2}}")
    result = check("old", evaluate("new", "--suite", "a.yaml"))
    assert (result.exit_code, "their versions: race" in str(result)) == (3, True)


@pytest.mark.parametrize("attack", ["cw", "boundary-walk", "patch-search"])
def test_an_attack_that_never_ran_makes_no_difference(evaluate, release, attack):
    Path("a.yaml").write_text("attacks: {cw: {}, race: {role: cascade}, patch-search: {role: escalation}}")
    evaluate("old", "--suite", "a.yaml")
    release(attack=attack)
    evaluate("new", "--suite", "a.yaml")
    for result in (check("old", "new"), check("new", "old")):
        assert (result.verdict, result.notes) == ("passed", ())


def test_clean_accuracy_is_compared_whatever_the_attacks(evaluate, net):
    torch.manual_seed(0)
    save_file({name: w + 0.3 * torch.randn_like(w) for name, w in net.state_dict().items()}, "b.safetensors")
    evaluate("old", "--suite", "fgsm")
    same, worse = (check("old", evaluate("new", "--suite", "pgd", weights=weights)) for weights in "ab")
    assert (same.exit_code, worse.exit_code) == (3, 1)
    assert [finding.name for finding in worse.findings] == ["clean accuracy"]
    assert "suite differs: fgsm against pgd" in str(worse)


def test_a_run_may_measure_more_than_its_baseline_but_not_less(evaluate):
    evaluate("less"), evaluate("more", "--margins", eps="0.05,0.1")
    result = check("less", "more", strict=True)
    assert result and "no robust accuracy at linf 0.1, so it is not checked" in str(result)
    assert check("more", "less").exit_code == 3


@pytest.mark.parametrize("first_release", [False, True])
def test_a_baseline_outlives_a_stronger_suite(evaluate, release, first_release):
    evaluate("old", "--suite", "textbook")
    if first_release:
        as_first_release("old")
    release(suite="textbook")
    same = check("old", evaluate("new", "--suite", "textbook"), strict=True)
    assert same.verdict == "passed" and same.findings[1].drop > 0.05

    changed = check("old", evaluate("other", "--suite", "textbook", weights="b"))
    assert changed.worst_first()[0].verdict == "regression" and changed.exit_code == 1
    assert "has become stronger too" in str(changed) and "run-bench baseline other old" in str(changed)

    backwards = check("new", "old")
    assert backwards.exit_code == 3 and "The run is the older: it has version 1 of the suite" in str(
        backwards
    )


def test_an_edited_suite_with_the_same_version_is_not_comparable(evaluate, release):
    evaluate("old", "--suite", "textbook")
    release(suite="textbook", version=None)
    assert check("old", evaluate("new", "--suite", "textbook")).exit_code == 3


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("measures", [[], ["features"]])
def test_a_studys_baseline_outlives_a_stronger_suite(study, tiny, release, first_release, measures):
    tiny["evaluate"] |= {"suite": "textbook", "measures": measures}
    study(tiny, out="old")
    if first_release:
        as_first_release("old")
    release(suite="textbook")
    result = check("old", study(tiny, out="new"), strict=True, tolerance=0)
    assert result, result
    other = check("old", study(tiny, out="new", overrides=["train.lr=0.02001"]))
    assert "the model is the same" not in str(other)


OPTIONS = {
    "shipped": "--suite textbook --suite standard",
    "own": "--suite standard --suite ./suite.yaml --plugin plugins.py --batch-size 64",
}


@pytest.mark.parametrize(
    ("name", "later"),
    [
        ("shipped", {}),
        ("shipped", {"suite": "standard", "evaluator": True}),
        ("own", {}),
        ("own", {"attack": "race"}),
    ],
    ids=str,
)
def test_the_baselines_of_the_first_release_still_gate(run_bench, without_report, release, name, later):
    options = OPTIONS[name]
    for file in ("plugins.py", "suite.yaml"):
        shutil.copy(FORMATS / "1-baselines" / file, file)
    (model,) = FORMATS.glob("1/run/checkpoints/*cross-entropy*")
    command = ["eval", model, "--data=digits", "--eps=0.05", "--examples=100", "--margins", "--out=new"]
    release(**later)
    assert run_bench(*command, *options.split()).exit_code == 0
    result = check(FORMATS / "1-baselines" / name, "new")
    assert result and len(result.findings) == 3, result
    assert "stronger" in str(result) or not later
    if name == "own":
        Path("suite.yaml").write_text(
            Path("suite.yaml").read_text().replace("pgd: {steps: 2", "pgd: {steps: 1")
        )
        assert run_bench(*command, *options.split()).exit_code == 0
        assert check(FORMATS / "1-baselines" / name, "new").exit_code == 3
