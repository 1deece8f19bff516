"""Certification as users ask for it."""

import math

import pytest
import torch
from bounds_nets import Apply, build, dense, inputs, linear
from click.testing import CliRunner
from torch import nn

from robustbench_lm import evaluate, measure_margins
from robustbench_lm.bounds import Prover
from robustbench_lm.cli import main
from robustbench_lm.errors import EvaluationError, InputError
from robustbench_lm.evaluation.context import with_smaller_batches
from robustbench_lm.results.folder import read_run


def lower(net, x, y, norm, **options):
    return measure_margins(net, torch.tensor(x), y, norm=norm, certify=True, **options).lower.tolist()


@pytest.mark.parametrize(("norm", "margin"), [("linf", 0.5), ("l2", math.sqrt(0.5))])
def test_a_linear_model_gets_its_exact_margin(norm, margin):
    net = linear([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]])
    (found,) = lower(net, [[2.0, 1.0]], [0], norm, bounds=(-5, 5))
    assert margin * (1 - 1e-5) < found <= margin


@pytest.mark.parametrize(("norm", "margin"), [("linf", 0.5), ("l2", math.hypot(0.1, 0.5))])
def test_the_box_counts(norm, margin):
    """The sum must fall by 0.6, and the first input can give only 0.1 of that."""
    (found,) = lower(linear([[1.0, 1.0]], [-0.4]), [[0.1, 0.9]], [1], norm)
    assert margin * (1 - 1e-5) < found <= margin


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_bracket_of_a_random_linear_model_is_closed(norm):
    net, x = build("linear"), inputs(16)
    found = measure_margins(net, x, net(x).argmax(1), norm=norm, certify=True)
    assert (found.lower <= found.upper).all()
    torch.testing.assert_close(found.lower, found.upper, rtol=2e-3, atol=1e-4)


def test_mistakes_and_ties_have_no_radius_and_a_class_that_cannot_change_has_an_infinite_one():
    assert lower(linear([[1.0], [-1.0]], [0.0, 1.0]), [[0.5], [0.9]], [0, 1], "linf") == [0, 0]
    assert lower(linear([[1.0]], [0.5]), [[0.3]], [1], "l2") == [math.inf]


def test_a_budget_that_just_reaches_the_boundary_is_not_certified():
    found = evaluate(
        linear([[1.0]], [-0.25]), torch.tensor([[0.5]]), [1], eps=[0.25, 0, 0.2499], certify=True
    )
    assert found.certified_accuracy == [0, 1, 1]


def test_nothing_is_proved_unless_asked():
    net, x = build("dense"), inputs(3)
    assert evaluate(net, x, net(x).argmax(1), eps=0.01, suite="fgsm").certified_accuracy is None
    assert measure_margins(net, x, net(x).argmax(1)).lower.tolist() == [0, 0, 0]


def test_attacks_skip_what_is_proved_and_the_model_is_handed_back_as_it_was():
    net, x = build("convolutions").requires_grad_(), inputs(24)
    y = net(x).argmax(1)
    plain, proved = (evaluate(net.train(), x, y, eps=0.004, certify=certify) for certify in (False, True))
    assert proved.robust.equal(plain.robust) and proved.certified.equal(plain.robust)
    assert proved.backward_passes < plain.backward_passes
    assert net.training and all(p.requires_grad and p.grad is None for p in net.parameters())


def test_an_unsupported_layer_is_named_and_gives_no_number():
    net, x = dense(nn.Tanh), inputs(4)
    y = net(x).argmax(1)
    found = evaluate(net, x, y, eps=0.01, suite="fgsm", certify=True)
    assert found.certified is None and len(found.robust_accuracy) == 1
    assert [(w.sign, "layer 2 (Tanh)" in w.message) for w in found.warnings] == [("not-certified", True)]
    assert measure_margins(net, x, y, certify=True).lower.isnan().all()


def test_a_model_that_leaves_its_trace_in_a_later_block_loses_every_certificate():
    net = nn.Sequential(dense(), Apply(lambda z: 2 * z if len(z) == 5 else z))
    x = inputs(52)  # blocks of 26 in batches of 7, which leaves batches of 5
    found = evaluate(net, x, net(x).argmax(1), eps=1e-4, suite="fgsm", certify=True, batch_size=7)
    assert found.certified is None
    assert any("does not give the model's outputs" in w.message for w in found.warnings)


def test_a_proof_that_an_adversarial_example_refutes_is_an_error(monkeypatch):
    monkeypatch.setattr(Prover, "margins", lambda _self, _region, y, *_, **__: torch.ones(len(y), 1))
    net, x = build("dense"), inputs(8)
    with pytest.raises(EvaluationError, match="bounds cross"):
        evaluate(net, x, net(x).argmax(1), eps=0.5, suite="fgsm", certify=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(
            ({"exact_seconds": bad}, "time limit in seconds above 0")
            for bad in (0, math.nan, math.inf, "9", True)
        ),
        ({"exact_seconds": 1, "norm": "l2"}, "linf budgets only"),
    ],
)
def test_bad_settings_of_the_exact_step_are_refused(options, words):
    with pytest.raises(InputError, match=words):
        evaluate(dense(), inputs(2), [0, 1], eps=0.1, **options)


def test_batches_shrink_until_they_fit():
    def work(size, room=3):
        if size > room:
            raise torch.OutOfMemoryError
        return size

    assert with_smaller_batches(work, 16) == 2
    with pytest.raises(torch.OutOfMemoryError):
        with_smaller_batches(lambda size: work(size, room=0), 16)


def test_a_run_folder_holds_the_bracket(tmp_path):
    config = tmp_path / "study.yaml"
    config.write_text(
        "dataset: digits\nmodel: {name: mlp, width: 16}\ntrain: {epochs: 5, lr: 0.01}\nseeds: [0]\n"
        "methods: {plain: {loss: cross-entropy}}\n"
        "evaluate: {threats: {linf: [0.02, 0.08]}, margins: [linf], examples: 30, certify: true}\n"
    )
    words = ["run", str(config), "--out", str(tmp_path / "out"), "--store", str(tmp_path / "store")]
    result = CliRunner().invoke(main, [*words, "--workers", "1"])
    assert result.exit_code == 0, result.output
    run = read_run(tmp_path / "out")
    examples, certified = run.examples, run.results.query("metric == 'certified_accuracy'")
    assert (examples["margin_lower"] <= examples["margin_upper"]).all()
    assert certified["value"].tolist() == [(examples["margin_lower"] > eps).mean() for eps in (0.02, 0.08)]
    assert certified["value"].max() > 0.5
