"""Each sign is raised by a set-up that has that fault."""

import pytest
import torch
import torch.nn.functional as F

from robustbench_lm import evaluate
from robustbench_lm.attacks import load_suite
from robustbench_lm.data import Split
from robustbench_lm.evaluation import Protocol, Transfer, measure_model


def signs(result):
    return {warning.sign for warning in result.warnings}


@pytest.fixture
def with_suite(net, sample, tmp_path):
    def attack(text):
        (tmp_path / "suite.yaml").write_text(f"attacks: {text}")
        return evaluate(net, *sample, eps=0.1, suite=tmp_path / "suite.yaml")

    return attack


def test_one_step_beats_many(with_suite):
    assert "one-step-beats-many" in signs(with_suite("{fgsm: , pgd: {step_size: 1e-4}}"))


def test_not_converged(with_suite):
    weak = "{pgd: {steps: 1, step_size: 0.2}, longer: {attack: race, role: recheck, share: 0.1}}"
    assert "not-converged" in signs(with_suite(weak))


def test_escalation_runs_only_when_gradients_are_distrusted(with_suite, net, sample):
    rest = "patch-search: {role: cascade, share: 0.2}, last: {attack: race, role: escalation}}"
    truth = evaluate(net, *sample, eps=0.1).robust_accuracy
    assert with_suite("{pgd: {step_size: 1e-4}, " + rest).robust_accuracy == pytest.approx(truth, abs=0.005)
    strong = "{race: {role: cascade}, "
    assert (
        with_suite(strong + rest).forward_passes
        == with_suite(strong + rest.split(", last")[0] + "}").forward_passes
    )


def test_unlimited_budget(net, sample, around):
    dead = around(net, after=lambda z: z.detach())
    assert "unlimited-budget" in signs(evaluate(dead, *sample, eps=0.1, suite="fgsm"))


def test_collapsed(net, sample, around):
    one_class = around(net, after=lambda z: z + 1000 * F.one_hot(torch.tensor(3), 10))
    assert "collapsed" in signs(evaluate(one_class, *sample, eps=0.1, suite="fgsm"))
    shuffled = evaluate(around(net, after=lambda z: z.roll(1, 1)), *sample, eps=0.1, suite="fgsm")
    assert "order of the model's outputs" in shuffled.warnings[0].message


@pytest.mark.parametrize(
    ("rare", "found", "collapsed"),
    [(42, 38, False), (42, 10, False), (42, 1, True), (10, 0, True), (1, 0, False)],
)
def test_a_detector_of_rare_cases_is_judged_by_balanced_accuracy(rare, found, collapsed):
    rows = torch.arange(2000)
    result = evaluate(
        torch.nn.Identity(),
        F.one_hot((rows < found).long(), 2).float(),
        (rows < rare).long(),
        eps=0,
        suite="fgsm",
    )
    assert ("collapsed" in signs(result)) == collapsed


def test_transferred_examples_expose_a_model_with_false_gradients(net, sample, around):
    protocol = Protocol(load_suite("pgd"), {"linf": (0.1,)})
    found = measure_model(
        around(net, after=lambda z: 2 * z.detach() - z), Split(*sample), protocol, transfer=Transfer(net)
    )
    assert "black-box-beats-white-box" in signs(found)
    assert (found.alone["transfer", "linf"] > 0.1).sum() < 0.8 * (found.alone["pgd", "linf"] > 0.1).sum()
