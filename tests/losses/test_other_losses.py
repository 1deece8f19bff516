"""The rival losses, against closed forms on linear models."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch import nn

from robustbench_lm import losses
from robustbench_lm.config import TrainSettings
from robustbench_lm.evaluation.measures import accuracy
from robustbench_lm.models import build_classifier
from robustbench_lm.registry import component, components
from robustbench_lm.seeds import seeded
from robustbench_lm.training import Trainer, step_count


@pytest.fixture
def binary():
    """A two-class linear model, inputs far from the box, each one's logit gap, and the gap's gradient."""
    torch.manual_seed(0)
    model, x, y = nn.Linear(6, 2), 0.4 + 0.2 * torch.rand(40, 6), torch.randint(2, (40,))
    model.bias.data = -model.weight.data.sum(1) / 2
    gap = (model(x)[:, 0] - model(x)[:, 1]) * (1 - 2 * y)
    return model, x, y, gap.detach(), (model.weight[0] - model.weight[1]).detach()


@pytest.mark.parametrize(("factory", "expected"), [(losses.hinge, 0.5 + 3), (losses.l2_svm, 0.25 + 9)])
def test_one_vs_rest_by_hand(factory, expected):
    assert factory()(nn.Identity(), torch.tensor([[0.5, 2.0, -1.5]]), torch.tensor([0])).item() == expected


def test_cross_lipschitz_is_the_double_sum():
    torch.manual_seed(0)
    net, x, y = (
        nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4)),
        torch.rand(5, 3),
        torch.arange(5) % 4,
    )
    for example, label, value in zip(x, y, losses.cross_lipschitz(weight=7)(net, x, y), strict=True):
        jacobian = torch.autograd.functional.jacobian(net, example)
        pairs = sum((a - b).square().sum() for a, b in itertools.product(jacobian, jacobian))
        assert value.item() == pytest.approx(
            (F.cross_entropy(net(example), label) + 7 / 16 * pairs).item(), rel=1e-5
        )


@pytest.mark.parametrize("projections", [1, 3])
def test_projections_estimate_the_same_value_and_gradient(projections):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4))
    x, y = torch.rand(1, 3).expand(20_000, 3), torch.zeros(20_000, dtype=torch.int64)
    full, sampled = (
        losses.cross_lipschitz(weight=500, projections=p)(net, x, y) for p in (None, projections)
    )
    assert sampled.std() > 0.1 * full.mean()
    assert sampled.mean().item() == pytest.approx(full.mean().item(), rel=0.02)
    exact, estimate = (torch.autograd.grad(values.mean(), net[0].weight)[0] for values in (full, sampled))
    assert (estimate - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(("norm", "dual", "tolerance"), [("linf", 1, 1e-5), ("l2", 2, 5e-3)])
def test_adversarial_reaches_the_linear_worst_case(binary, norm, dual, tolerance):
    model, x, y, gap, slope = binary
    expected = F.softplus(0.1 * slope.norm(dual) - gap)
    assert torch.allclose(
        losses.adversarial(norm=norm, eps=0.1, steps=30)(model, x, y), expected, atol=tolerance
    )
    assert torch.allclose(losses.adversarial(norm=norm)(model, x, y, progress=0), F.softplus(-gap), atol=1e-6)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", torch.inf)])
def test_box_margin_of_a_linear_model_far_from_the_box(binary, norm, dual):
    model, x, y, gap, slope = binary
    found = losses.box_margin(norm=norm, eps=0.1, k=1.5)(model, x, y)
    assert found.allclose(F.softplus(0.15 * slope.norm(dual) - gap), atol=1e-5)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l1", 0.9)])
def test_box_margin_at_the_box_is_the_worst_case_that_a_linear_program_finds(binary, norm, eps):
    model, x, y, _, slope = binary
    x = (12 * x - 5.5).clamp(0, 1)
    signs = 1 - 2 * y
    gaps = ((model(x)[:, 0] - model(x)[:, 1]) * signs).detach()
    found = losses.box_margin(norm=norm, eps=eps, k=1)(model, x, y)
    for point, sign, gap, value in zip(x, signs, gaps, found, strict=True):
        room = torch.cat([1 - point, point]).clamp_max(eps)  # upwards and downwards
        budget = {"A_ub": [[1] * 12], "b_ub": [eps]} if norm == "l1" else {}
        best = linprog(
            (torch.cat([slope, -slope]) * sign).tolist(), bounds=[(0, r) for r in room.tolist()], **budget
        )
        assert value.item() == pytest.approx(F.softplus(-gap - best.fun).item(), abs=1e-5)


def test_box_margin_takes_the_worst_of_several_norms(binary):
    model, x, y, gap, slope = binary
    for l2 in (0.05, 0.35):
        found = losses.box_margin(eps=0.1, k=1, other_norms={"l2": l2})(model, x, y)
        assert found.allclose(F.softplus(max(0.1 * slope.norm(1), l2 * slope.norm()) - gap), atol=1e-5)


def test_box_margin_with_noise_guards_the_ball_around_the_moved_input(binary):
    model, x, y, _, _ = binary
    seen = []
    with model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
        found = losses.box_margin(eps=0.1, noise=1.5)(model, x, y)
    assert 0.14 < (seen[0] - x).abs().max() <= 0.15 + 1e-6
    assert found.allclose(losses.box_margin(eps=0.1)(model, seen[0], y), atol=1e-5)


def test_box_margin_differentiates_the_gradient_too():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 4)).double()
    x, y = 0.2 + 0.6 * torch.rand(5, 3, dtype=torch.float64), torch.arange(5) % 4

    def by_hand(example, label):
        def margin(point):
            return net(point)[label] - net(point)[torch.arange(4) != label].logsumexp(0)

        return F.softplus(0.12 * torch.func.grad(margin)(example).abs().sum() - margin(example))

    totals = losses.box_margin()(net, x, y).sum(), sum(map(by_hand, x, y))
    found, expected = (torch.autograd.grad(total, net[0].weight)[0] for total in totals)
    assert found.allclose(expected)


def test_n_fgsm_without_noise_gives_each_norm_its_share_of_the_batch(binary):
    model, x, y, gap, slope = binary
    falls = torch.stack([0.1 * slope.norm(1), 0.3 * slope.norm()]).repeat_interleave(20)
    found = losses.n_fgsm(eps=0.1, noise=0, other_norms={"l2": 0.3})(model, x, y)
    assert found.allclose(F.softplus(falls - gap), atol=1e-5)
    assert losses.n_fgsm(other_norms={"l2": 0.3, "l1": 1})(model, x[:1], y[:1]).shape == (1,)


def test_n_fgsm_is_not_brought_back_into_the_ball(binary):
    model, x, y, _, slope = binary
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    losses.n_fgsm(eps=0.1)(model, x, y)
    start, end = seen
    assert 0.19 < (start - x).abs().max() <= 0.2 + 1e-6 and (end - x).abs().max() > 0.28
    assert (end - start).allclose(-0.1 * slope.sign() * (1 - 2 * y)[:, None], atol=1e-6)


def test_trades_reaches_an_end_of_the_linear_range(binary):
    """The divergence has a local maximum at each end of the gap's range, and the random start picks one."""
    model, x, y, gap, slope = binary

    def value(shift):
        p, q = (torch.distributions.Bernoulli(logits=logits) for logits in (gap, gap + shift))
        return F.softplus(-gap) + 6 * torch.distributions.kl_divergence(p, q)

    ends = torch.stack([value(sign * 0.2 * slope.norm(1)) for sign in (-1, 1)])
    assert ((losses.trades(eps=0.2, beta=6)(model, x, y) - ends).abs().amin(0) < 1e-5).all()


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_mma_adds_the_loss_at_the_boundary_only_within_d_max(binary, norm, dual):
    model, x, y, gap, slope = binary
    distance = gap / slope.norm(dual)
    d_max = distance[distance > 0].mean().item()
    # On the boundary the cross-entropy is log 2; a misclassified example stays where it is.
    boundary = F.softplus(-gap.clamp_max(0)) * (distance < d_max)
    values = losses.mma(norm=norm, d_max=d_max, clean_weight=0.25)(model, x, y)
    assert torch.allclose(values, 0.25 * F.softplus(-gap) + 0.75 * boundary, atol=1e-5)


@pytest.mark.parametrize("name", ["adversarial", "trades", "mma"])
def test_inner_attacks_leave_batch_norm_and_gradients_alone(name):
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    component("loss", name).factory()(net, torch.rand(8, 3), torch.arange(8) % 2)
    assert net[1].training
    assert net[1].num_batches_tracked <= 2
    assert all(parameter.grad is None for parameter in net.parameters())


#: These attack at every step, so they have to learn in a third of the steps.
MANY_PASSES = ("adversarial", "trades", "mart", "mma", "awp")


@pytest.mark.parametrize("name", [name for name, found in components("loss").items() if found.built_in])
def test_every_loss_trains_an_mlp_on_digits_with_its_defaults(digits, name):
    with seeded(0, "test"):
        model = build_classifier(component("model", "mlp").resolve({}), (1, 8, 8), 10)
    model.fit_normalisation(digits.train.x)
    settings = TrainSettings()
    trainer = Trainer(model, component("loss", name).factory(), digits.train, settings, seed=0)
    steps = step_count(settings, len(digits.train), subset=False)
    trainer.run(steps // 3 if name in MANY_PASSES else steps, accuracy=lambda _: 0)
    assert accuracy(model, digits.test, 512) >= 0.9
