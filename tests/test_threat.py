"""Each norm's geometry, against torch's norms and SciPy's solver."""

import pickle

import numpy as np
import pytest
import torch
from scipy import optimize

from robustbench_lm import InputError
from robustbench_lm.threat import L1, L2, LINF, Threat

each_norm = pytest.mark.parametrize("norm", [L1, L2, LINF])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@each_norm
def test_the_steepest_step_attains_the_dual_norm(norm):
    gradient = torch.randn(20, 2, 5)
    step = norm.steepest(gradient)
    assert norm.length(gradient).allclose(gradient.flatten(1).norm(p=norm.p, dim=1))
    assert norm.length(step).allclose(torch.ones(20))
    assert (step * gradient).sum((1, 2)).allclose(norm.dual.length(gradient))
    assert not norm.steepest(0 * gradient).any()


@each_norm
@pytest.mark.parametrize("eps", [0, 0.3, 2])
def test_projected_and_random_points_are_allowed_and_stay_put(norm, eps):
    threat, x = Threat(norm, eps, (-1, 2)), 3 * torch.rand(50, 2, 4).round(decimals=1) - 1
    for point in (threat.project(x + 2 * torch.randn_like(x), x), threat.random_point(x)):
        assert (norm.length(point - x) <= eps + 1e-5).all() and -1 <= point.min() <= point.max() <= 2
        assert threat.project(point, x).allclose(point, atol=1e-5)
        assert norm.length(point - x).max() >= 0.9 * eps


def test_the_l1_projection_is_the_closest_allowed_point():
    x = torch.rand(5, 6, dtype=torch.float64)
    points = x + torch.randn_like(x)
    projected = Threat("l1", 0.9).project(points, x).numpy()
    for clean, point, found in zip(x.numpy(), points.numpy(), projected, strict=True):
        sign = np.sign(point - clean)
        best = optimize.minimize(
            lambda move, wanted: np.square(move - wanted).sum(),
            np.zeros(6),
            args=(abs(point - clean),),
            bounds=optimize.Bounds(0, np.where(sign > 0, 1 - clean, clean)),
            constraints=optimize.LinearConstraint(np.ones(6), ub=0.9),
            tol=1e-12,
        )
        assert found == pytest.approx(clean + sign * best.x, abs=1e-5)


def test_a_threat_knows_its_norm_however_it_is_spelt():
    x = torch.zeros(1, 2)
    assert Threat("Linf", 0.25).project(x + 1, x).tolist() == [[0.25, 0.25]]
    assert Threat("l1", 0.5).project(x + 1, x).tolist() == [[0.25, 0.25]]
    sent = pickle.loads(pickle.dumps(Threat("L2", 1)))
    assert (sent, sent.norm, repr(sent.norm), sent.norm.dual) == (Threat(L2, 1), "l2", "'l2'", L2)
    with pytest.raises(InputError, match="unknown norm 'l0'"):
        Threat("l0", 1)
