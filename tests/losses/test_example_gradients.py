"""The gradients that the margin losses are made of, against torch's own on equivalent models."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from robustbench_lm.losses.gradients import per_example_gradients
from robustbench_lm.seeds import seeded

X = torch.rand(5, 2, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def net(norm=nn.BatchNorm2d, **conv):
    with seeded(0, "test"):
        layers = nn.Conv2d(2, 4, 3, **conv), norm(4), nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(16, 1)).double()
        for weight in model[1].parameters():
            nn.init.uniform_(weight, 0.5, 2)
    return model


def gradient(model, *, corrected=True, differentiable=True, **rule):
    scores = model(x := X.clone().requires_grad_())
    if not corrected:
        return torch.autograd.grad(scores.sum(), x, create_graph=True)[0]
    with per_example_gradients(scores, differentiable=differentiable, **rule):
        return torch.autograd.grad(scores.sum(), x, create_graph=differentiable)[0]


def of_weights(value, model):
    found = torch.autograd.grad(value.square().sum(), list(model.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in found])


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize("affine", [False, True])
def test_batch_norm_gives_the_gradient_of_the_model_as_it_will_be_scored(differentiable, affine):
    model = net(lambda channels: nn.BatchNorm2d(channels, affine=affine))
    scored, features = copy.deepcopy(model).eval(), model[0](X).detach()
    scored[1].running_var, scored[1].running_mean = torch.var_mean(features, (0, 2, 3), correction=0)
    expected = gradient(scored, corrected=False)
    assert gradient(model, differentiable=differentiable).allclose(expected)
    mixed = gradient(model, differentiable=differentiable, batch_norm="mixed")
    assert mixed.allclose(gradient(model, corrected=False)) and not mixed.allclose(expected, rtol=0.1)


def test_its_derivative_is_that_of_finite_differences():
    model = net()
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    direction = torch.randn(weights.shape, dtype=weights.dtype, generator=torch.Generator().manual_seed(0))
    slope = of_weights(gradient(model), model) @ direction

    def at(step):
        nn.utils.vector_to_parameters(weights + step * direction, model.parameters())
        return gradient(model).square().sum().item()

    assert slope.item() == pytest.approx((at(1e-6) - at(-1e-6)) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"norm": nn.InstanceNorm2d},
        {"norm": lambda channels: nn.GroupNorm(2, channels)},
        {"norm": lambda channels: nn.BatchNorm2d(channels).eval()},
        {"norm": nn.Identity, "stride": 2, "padding": 1},
        {"norm": nn.Identity, "groups": 2, "dilation": 2, "padding": "same", "padding_mode": "reflect"},
    ],
)
def test_layers_that_keep_examples_apart_get_torchs_own_derivatives(settings):
    model = net(**settings)
    ours, plain = gradient(model), gradient(model, corrected=False)
    assert ours.allclose(plain) and of_weights(ours, model).allclose(of_weights(plain, model))


def test_a_checkpointed_model_gives_the_same():
    model = net()
    found, expected = gradient(lambda x: checkpoint(model, x, use_reentrant=False)), gradient(model)
    assert found.allclose(expected) and of_weights(found, model).allclose(of_weights(expected, model))


def test_the_later_backward_pass_is_left_as_it_is():
    model = net()
    scores = model(x := X.clone().requires_grad_())
    with per_example_gradients(scores, differentiable=False):
        torch.autograd.grad(scores.sum(), x, retain_graph=True)
    assert of_weights(scores, model).allclose(of_weights(model(X), model))
