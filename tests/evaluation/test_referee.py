"""Attacks' claims are checked, and the caller gets everything back as it was."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from robustbench_lm import EvaluationError, InputError, evaluate, measure_margins, register
from robustbench_lm.attacks import Target, load_suite
from robustbench_lm.attacks.descent import descend
from robustbench_lm.attacks.schedule import Schedule
from robustbench_lm.data import Split
from robustbench_lm.evaluation import Protocol, measure_model
from robustbench_lm.threat import Threat, get_norm


def claiming(points):
    """The name of an attack that returns `points(x)`, whatever the model."""
    register.attack("liar")(lambda: lambda model, x, y, *, threat: points(x))
    return "liar"


@pytest.mark.parametrize("points", [torch.zeros_like, lambda x: 1 - x, lambda x: x + 100, lambda x: x])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_claim_outside_the_budget_breaks_nothing(net, sample, norm, points):
    result = evaluate(net, *sample, norm=norm, eps=1e-4, suite=claiming(points))
    assert torch.equal(result.robust[0], result.correct)


def test_nan_points_are_no_successes(net, sample):
    with pytest.raises(EvaluationError, match="NaN"):
        evaluate(net, *sample, eps=0.1, suite=claiming(lambda x: x * torch.nan))
    mixed = evaluate(net, *sample, eps=0.1, suite=["liar", "fgsm"])
    assert torch.equal(mixed.by_attack["liar"][0], mixed.correct)
    assert "invalid-points" in [warning.sign for warning in mixed.warnings]


@pytest.mark.parametrize(("norm", "grid"), [("linf", [0.1, 0, "2/255", 0.05]), ("l2", [0.5, 0, 0.1, 0.25])])
def test_every_broken_example_has_an_adversarial_example_that_holds_on_its_own(net, sample, norm, grid):
    x, y = sample
    result = evaluate(net, x, y, norm=norm, eps=grid, suite=["textbook", "standard"])
    distance = get_norm(norm).length(result.adversarial.double() - x.double())
    wrong = torch.cat([net(point[None]).argmax(1) for point in result.adversarial]) != y
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert torch.equal(result.adversarial[~wrong], x[~wrong])
    assert torch.equal(result.robust[1], result.correct)  # eps 0 is clean accuracy
    for position, eps in enumerate(result.eps):
        assert torch.equal(~result.robust[position], wrong & (distance <= eps))
    assert {"fgsm", "pgd"} <= set(result.by_attack)
    for alone in result.by_attack.values():
        assert not (result.robust & ~alone).any()


def test_a_point_on_the_boundary_is_no_adversarial_example():
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0], [1.0]]), "bias": torch.tensor([0.5, 0.0])})
    x, y = torch.tensor([[0.75]]), torch.tensor([1])
    tie = claiming(lambda x: x - 0.25)  # at which argmax says class 0
    assert evaluate(model, x, y, eps=0.25001, suite=tie).robust.all()
    assert 0.499 < evaluate(model, x, y, eps=0.3, suite=tie).adversarial < 0.4999


def test_adversarial_examples_of_one_norm_feed_the_other(net, sample):
    found = measure_model(
        net, Split(*sample), Protocol(load_suite("fgsm"), {"linf": (0.01,)}, margins=("l2",))
    )
    assert (
        found.distance["linf"] <= get_norm("linf").length(found.adversarial["l2"].double() - sample[0])
    ).all()
    assert found.distance["linf"].isfinite().all()


@pytest.mark.parametrize("suite", ["standard", "textbook", "torchattacks:APGD"])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_model_and_random_state_come_back_untouched(sample, suite, context):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 10), nn.BatchNorm1d(10)
    )
    model[1].eval().requires_grad_(False)
    model[3].weight.grad = torch.ones(10, 64)
    x, y = sample[0][:40].clone(), copy.deepcopy(model).eval()(sample[0][:40]).argmax(1).int()

    def state():
        return (
            [tensor.tolist() for tensor in (*model.state_dict().values(), x, torch.get_rng_state())],
            [module.training for module in model.modules()],
            [(p.requires_grad, p.grad is None or p.grad.sum().item()) for p in model.parameters()],
            (random.getstate(), np.random.get_state()[1].tolist(), torch.backends.cudnn.allow_tf32),
        )

    before = state()
    with context():
        result = evaluate(model, x, y, eps=0.1, suite=suite)
    assert state() == before
    assert result.correct.all()
    assert result.robust_accuracy[0] < 0.5


def test_the_seed_fixes_the_result(net, sample):
    first, again, other = (evaluate(net, *sample, eps=0.1, seed=seed).adversarial for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_no_batch_exceeds_the_batch_size(net, sample, around):
    sizes = []
    model = around(net, before=lambda x: sizes.append(len(x)) or x)
    evaluate(model, sample[0][:14], sample[1][:14], eps=0.1, batch_size=6)
    measure_margins(model, sample[0][:14], sample[1][:14], batch_size=6)
    assert max(sizes) == 6


def test_work_is_linear_in_the_examples_and_shared_across_a_grid(net, sample):
    x, y = sample[0][:80], sample[1][:80]
    once, tenfold = (evaluate(net, x.repeat(n, 1, 1, 1), y.repeat(n), eps=0.1) for n in (1, 10))
    assert tenfold.forward_passes < 11 * once.forward_passes
    grid = [0.02, 0.04, 0.06, 0.08]
    apart = sum(evaluate(net, x, y, eps=eps).forward_passes for eps in grid)
    assert evaluate(net, x, y, eps=grid).forward_passes < 0.8 * apart


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": lambda x: 4.7 * x - 2.1}, r"from -2.1 to 2.6.*bounds=.*normalisation"),
        ({"x": lambda x: x * 255}, "Divide pixels by 255"),
        ({"x": lambda x: x.index_fill(0, torch.tensor([3]), torch.nan)}, "example 3 holds NaN"),
        ({"x": lambda x: x[:, :, :4]}, r"fails on inputs of shape \(1, 4, 8\)"),
        ({"x": lambda x: x[:5]}, "5 inputs and 200 labels"),
        ({"y": lambda y: y + 1}, "label 10.*only 10 classes"),
        ({"y": lambda y: y + 0.5}, "labels are 0, 1, 2"),
        ({"eps": lambda _: 8}, "Did you mean 8/255"),
        ({"eps": lambda _: -0.1}, "at least 0"),
        ({"norm": lambda _: "inf"}, "Did you mean 'linf'"),
        ({"suite": lambda _: "standrd"}, "Did you mean 'standard'"),
        ({"suite": lambda _: "cw"}, "no attack for the linf norm"),
    ],
)
def test_bad_input_is_refused_with_its_mend(net, sample, change, message):
    given = {"x": sample[0], "y": sample[1], "eps": 0.1, "norm": "linf", "suite": "standard"}
    with pytest.raises(InputError, match=message):
        evaluate(net, **given | {name: alter(given[name]) for name, alter in change.items()})


def test_arrays_doubles_and_rounding_dust_are_accepted(net, sample):
    x, y = sample
    expected = evaluate(net, x, y, eps=0.05).robust_accuracy
    dusty = evaluate(copy.deepcopy(net).double(), x.double().numpy() - 3e-8, y.tolist(), eps=np.array([0.05]))
    assert dusty.robust_accuracy == pytest.approx(expected, abs=0.005)


def test_nan_logits_are_an_error_even_away_from_the_clean_inputs(net, sample, around):
    on_grid = around(net, before=lambda x: x.where(x * 16 % 1 == 0, torch.nan))
    with pytest.raises(EvaluationError, match="NaN"):
        evaluate(on_grid, *sample, eps=0.1)


def test_batches_stay_full_as_examples_drop_out(net, sample, around):
    sizes = []
    x, y = sample
    target = Target(around(net, before=lambda x: sizes.append(len(x)) or x), x[:8], batch_size=16)
    sizes.clear()
    *_, broken = descend(target, x, y, (y + 1) % 10, Threat("linf", 0.2), Schedule(5, smoothing=0.5))
    assert 0.3 < broken.float().mean() < 1
    assert sum(size < 16 for size in sizes) <= 6  # at most one short batch for each of the six passes


def test_preprocessing_that_autograd_rejects_is_bridged(net, sample, around):
    result = evaluate(around(net, before=lambda x: x.exp().log_()), *sample, eps=0.1)
    assert result.robust_accuracy == pytest.approx(evaluate(net, *sample, eps=0.1).robust_accuracy, abs=0.005)


def test_a_modules_own_train_method_is_honoured(net, sample):
    class Jittery(nn.Module):
        noise = 0.1

        def train(self, mode=True):
            self.noise = 0.1 * mode
            return super().train(mode)

        def forward(self, x):
            return net(x + self.noise * torch.randn_like(x))

    model = Jittery()
    assert evaluate(model, *sample, eps=0, suite="fgsm").clean_accuracy > 0.9
    assert model.noise == 0.1


def test_an_exported_program_is_attacked_like_its_module(net, sample):
    batch = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(net, (sample[0][:4],), dynamic_shapes=batch).module()
    expected = evaluate(net, *sample, eps=0.1).robust_accuracy
    assert evaluate(exported, *sample, eps=0.1).robust_accuracy == pytest.approx(expected, abs=0.01)
