"""The adapters, against the known faults of Foolbox and torchattacks."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm import InputError, evaluate, measure_margins
from robustbench_lm.attacks import Target, load_suite
from robustbench_lm.config import read_yaml, shipped
from robustbench_lm.threat import Threat


def write_suite(folder, text):
    (folder / "suite.yaml").write_text(f"attacks: {text}")
    return folder / "suite.yaml"


def test_fgsm_is_the_textbook_formula(net, sample):
    x, y = sample[0].clone().requires_grad_(), sample[1]
    (gradient,) = torch.autograd.grad(F.cross_entropy(net(x), y), x)
    expected = net((x + 0.1 * gradient.sign()).clamp(0, 1)).argmax(1) == y
    assert torch.equal(evaluate(net, *sample, eps=0.1, suite="fgsm").robust[0], expected)


def test_cws_black_image_is_no_margin(net, sample, tmp_path):
    """With a tiny c it finds nothing, and Foolbox then returns zeros, which most models misclassify."""
    hopeless = write_suite(tmp_path, "{cw: {steps: 1, searches: 1, initial_c: 1e-9}}")
    result = evaluate(net, *sample, norm="l2", eps=100, suite=hopeless)
    assert torch.equal(result.robust[0], result.correct)


@pytest.mark.parametrize("name", ["cw", "ddn", "deepfool"])
def test_our_margins_are_no_larger_than_a_librarys(net, sample, around, tmp_path, name):
    negative = around(net, after=lambda z: z - 100)  # torchattacks' CW fails on such logits
    peer = measure_margins(
        negative, *sample, suite=write_suite(tmp_path, f"{{{name}: {{role: margin}}}}")
    ).upper
    ours = measure_margins(negative, *sample).upper
    assert ours.median() <= peer.median() < 1.5 * ours.median()


@pytest.mark.parametrize(
    ("name", "norm", "eps"),
    [
        ("foolbox:LinfBasicIterativeAttack", "linf", 0.1),
        ("foolbox:L2DeepFoolAttack", "l2", 0.5),
        ("torchattacks:PGD", "linf", 0.1),  # its own step, 2/255, would not get this far in 10 steps
        ("torchattacks:PGDL2", "l2", 0.5),
        ("torchattacks:APGD", "l2", 0.5),
    ],
)
def test_any_library_attack_by_name(net, sample, name, norm, eps):
    result = evaluate(net, *sample, norm=norm, eps=[0, eps], suite=name)
    truth = evaluate(net, *sample, norm=norm, eps=eps).robust_accuracy[0]
    assert result.robust_accuracy[0] == result.clean_accuracy
    assert truth <= result.robust_accuracy[1] <= truth + 0.15


def test_the_autoattack_suite_has_the_standard_budgets():
    parts = {entry.name: entry.spec.settings for entry in load_suite("autoattack").select("l2", "cascade")}
    assert [parts[name]["steps"] for name in ("apgd-ce", "apgd-t", "fab-t")] == [100] * 3
    assert (parts["fab-t"]["multi_targeted"], parts["square"]["n_queries"]) == (True, 5000)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("classes", [2, 3, 12])
def test_autoattacks_parts_on_vectors_few_classes_and_other_bounds(tmp_path, classes, norm):
    torch.manual_seed(0)
    model, x = nn.Linear(7, classes, bias=False), 4 * torch.rand(12, 7) - 2
    y = model(x).argmax(1)
    parts = read_yaml(shipped("attacks")["autoattack"])["attacks"]
    for part in parts.values():
        del part["counts_as"]
        part |= {"role": "compare", **({"n_queries": 300} if "n_queries" in part else {"steps": 20})}
    suite = write_suite(tmp_path, str(parts))
    eps = measure_margins(model, x, y, norm=norm, bounds=(-2, 2)).upper.sort().values[7:9].mean().item()
    result = evaluate(model, x, y, norm=norm, eps=eps, suite=suite, bounds=(-2, 2))
    assert result.robust.sum() == 4
    assert not any(robust.all() for robust in result.by_attack.values())


def test_without_the_extra_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(InputError, match=r'pip install "\.\[torchattacks\]"'):
        load_suite("torchattacks:NIFGSM")  # one that no other test loads, since lookups are cached


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{a: {attack: 'foolbox:L2PGDD'}}", "Did you mean 'L2PGD'"),
        ("{a: {attack: 'torchattacks:PGD', step: 3}}", "attacks.a: unknown key 'step'. Did you mean 'steps'"),
        ("{pgd: {role: margin}}", "only a minimum-norm attack"),
    ],
)
def test_mistakes_in_a_suite_are_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_suite(write_suite(tmp_path, text))


def test_foolbox_imports_without_git():
    code = "from robustbench_lm.attacks import load_suite; load_suite('foolbox:FGSM')"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    assert subprocess.run([sys.executable, "-c", code], env=environment | {"PATH": ""}).returncode == 0


@pytest.mark.parametrize(
    ("suite", "bounds"),
    [("textbook", (0, 255)), ("ddn", (0, 255)), ("ddn", (-2.12, 2.64)), ("deepfool", (0.1, 7.9))],
)
def test_foolbox_is_as_strong_in_any_units(net, sample, around, suite, bounds):
    (x, y), low, span = (part[:50] for part in sample), bounds[0], bounds[1] - bounds[0]
    unit = evaluate(net, x, y, norm="l2", eps=0.5, suite=suite)
    model = around(net, before=lambda x: (x - low) / span)
    other = evaluate(model, x * span + low, y, norm="l2", eps=0.5 * span, suite=suite, bounds=bounds)
    assert (
        other.robust_accuracy == pytest.approx(unit.robust_accuracy, abs=0.021)
        and unit.robust_accuracy[0] < 0.7
    )


@pytest.mark.parametrize("name", ["PIFGSM", "FFGSM"])
def test_torchattacks_step_and_budget_follow_eps(name):
    pytest.importorskip("torchattacks")
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 2)), torch.full((4, 3, 8, 8), 0.5)
    attack = load_suite(f"torchattacks:{name}").entries[0].spec.build()
    points = attack(Target(model, x, 4), x, model(x).argmax(1), threat=Threat("linf", 0.3))
    assert 0.25 < (points - x).abs().mean() <= (points - x).abs().max() <= 0.3001
