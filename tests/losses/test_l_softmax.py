import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_metric_learning.losses import LargeMarginSoftmaxLoss
from torch import nn

from robustbench_lm.losses import l_softmax, l_softmax_logits, psi


def head(weight):
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, dtype=weight.dtype)
    layer.weight.data = weight.clone()
    return layer


@pytest.mark.parametrize(
    ("m", "expected"),
    [(2, [1, 0.5, -0.5, -1, -1.5, -3]), (3, [1, 0, -1, -2, -3, -5]), (4, [1, -0.5, -1.5, -3, -4.5, -7])],
)
def test_psi_worked_values(m, expected):
    angles = torch.tensor([0, 30, 60, 90, 120, 180], dtype=torch.float64).deg2rad()
    assert psi(angles.cos(), m).tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("m", "lam", "logit", "value"),
    [
        (1, 0, 3, 1.313262),
        (1, 5, 3, 1.313262),
        (2, 0, -1.4, 5.404506),
        (2, 5, 2.266667, 1.896043),
        (3, 0, -4.68, 8.680170),
        (3, 5, 1.72, 2.377385),
        (4, 0, -5.784, 9.784056),
        (4, 5, 1.536, 2.545667),
    ],
)
def test_worked_values(m, lam, logit, value):
    h, y = torch.tensor([[3.0, 4.0]]), torch.tensor([0])
    assert l_softmax_logits(h, torch.eye(2), y, m=m, lam=lam)[0].tolist() == pytest.approx(
        [logit, 4], abs=1e-5
    )
    assert l_softmax(m=m, lambda_min=lam)(head(torch.eye(2)), h, y).item() == pytest.approx(value, abs=1e-5)


@pytest.mark.parametrize("m", [2, 3, 4, 6])
def test_agrees_with_pytorch_metric_learning(m):
    torch.manual_seed(m)
    peer = LargeMarginSoftmaxLoss(num_classes=7, embedding_size=5, margin=m)
    h, y = torch.randn(200, 5), torch.randint(7, (200,))
    ours = l_softmax(m=m, lambda_min=0)(head(peer.W.detach().T), h, y).mean()
    assert ours.item() == pytest.approx(peer(h, y).item(), rel=1e-4)


@pytest.mark.parametrize("m", [1, 1.5, 2, 3.7, 4, 8])
def test_gradcheck(m):
    torch.manual_seed(0)
    h, weight = (torch.randn(n, 4, dtype=torch.float64, requires_grad=True) for n in (6, 3))
    y = torch.randint(3, (6,))
    assert torch.autograd.gradcheck(lambda h, w: l_softmax_logits(h, w, y, m=m, lam=0.5), (h, weight))


@pytest.mark.parametrize("m", [1, 2, 2.5, 4])
def test_finite_at_zero_features_and_extreme_cosines(m):
    h = torch.tensor([[0.0, 0.0], [2.0, 0.0], [-2.0, 0.0]], requires_grad=True)
    model = head(torch.eye(2))
    values = l_softmax(m=m, lambda_min=0)(model, h, torch.zeros(3, dtype=torch.long))
    values.sum().backward()
    for tensor in (values, h.grad, model.weight.grad):
        assert tensor.isfinite().all()
    assert h.grad.abs().max() < 100


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.floats(1, 8))
def test_psi_falls_continuously_and_matches_its_definition_for_real_m(m):
    theta = torch.linspace(0.001, math.pi - 0.001, 2000, dtype=torch.float64)
    values = psi(theta.cos(), m)
    slow = [(-1) ** (k := int(m * t / math.pi)) * math.cos(m * t) - 2 * k for t in theta.tolist()]
    assert values.tolist() == pytest.approx(slow, abs=1e-6)
    assert (values.diff() <= 1e-9).all()
    assert values.diff().abs().max() < 1.01 * m * math.pi / 2000


def test_annealing_follows_the_fraction_of_training():
    h, y, model = torch.tensor([[3.0, 4.0]]), torch.tensor([0]), head(torch.eye(2))
    loss = l_softmax(m=4, lambda_start=99, lambda_min=0, anneal=0.5)
    for progress, lam in [(0, 99), (0.25, 9), (0.5, 0), (1, 0)]:
        expected = F.cross_entropy(l_softmax_logits(h, torch.eye(2), y, m=4, lam=lam), y)
        assert loss(model, h, y, progress=progress).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_bias_is_used_but_not_trained():
    model, h, y = nn.Linear(2, 3), torch.rand(4, 2), torch.tensor([0, 1, 2, 0])
    values = l_softmax(m=1)(model, h, y)
    values.sum().backward()
    assert torch.allclose(values, F.cross_entropy(model(h), y, reduction="none"))
    assert model.bias.grad is None
