"""Each norm's geometry, against torch's norms and SciPy's solver."""

import pickle

import numpy as np
import pytest
import torch
from scipy import optimize
from scipy.optimize import minimize

from robustbench_lm import InputError
from robustbench_lm.threat import L1, L2, LINF, Constraints, Threat, format_eps, parse_number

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
    best = norm.best_move(gradient.flatten(1).abs().double(), torch.full((20, 10), 9.0), torch.ones(20), 4)
    assert (best * gradient.flatten(1).abs()).sum(1).float().allclose(norm.dual.length(gradient))
    share = (step * gradient).sum((1, 2)) / norm.dual.length(gradient)
    assert share.min() > 0.7 if norm.is_sparse else share.allclose(torch.ones(20))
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


@pytest.mark.parametrize("seed", range(3))
def test_the_l1_projection_is_the_closest_point_of_the_ball_and_the_box(seed):
    torch.manual_seed(seed)
    x = torch.rand(1, 12).round(decimals=1)
    point = x + torch.randn_like(x)
    sign, wanted = (point - x).sign()[0], (point - x).abs()[0].double().numpy()
    room = [(0, most) for most in torch.where(sign > 0, 1 - x[0], x[0]).tolist()]
    ball = {"type": "ineq", "fun": lambda move: 1.5 - move.sum()}
    truth = minimize(
        lambda move: ((move - wanted) ** 2).sum(), 0 * wanted, bounds=room, constraints=ball, tol=1e-12
    )
    assert (sign * (Threat("l1", 1.5).project(point, x) - x))[0].tolist() == pytest.approx(truth.x, abs=2e-3)


@each_norm
@pytest.mark.parametrize("eps", [0.05, 0.15, 0.7, 2.3])
def test_any_point_is_confined_to_a_valid_row_that_then_stays(norm, eps):
    torch.manual_seed(0)
    valid = Constraints(
        (0,) * 7, (1,) * 7, fixed=(0,), integer=(1, 2), categorical=((3, 4, 5),), steps=(20, 7)
    )
    x = torch.rand(200, 7)
    x[:, 1:3] = (x[:, 1:3] * torch.tensor([20, 7])).round() / torch.tensor([20, 7])
    x[:, 3:6] = torch.eye(3)[torch.randint(3, (200,))]
    threat = Threat(norm, eps, constraints=valid)
    point = threat.confine(x + eps * torch.randn_like(x), x)
    steps = point[:, 1:3] * torch.tensor([20, 7])
    assert point[:, 0].equal(x[:, 0]) and 0 <= point.min() <= point.max() <= 1
    assert steps.allclose(steps.round(), atol=1e-5) and point[:, 3:6].sort().values.equal(
        x[:, 3:6].sort().values
    )
    assert 0.99 * min(eps, 1) < threat.distance(point, x).max() <= eps
    assert threat.confine(point, x).allclose(point, atol=1e-6)


@pytest.mark.parametrize(
    "text", ["8/255", "0.5/255", "0.25/255", "0.1", "0.03", "0.2", "0", "1e-06", "0.0314159"]
)
def test_a_budget_is_shown_as_it_was_typed(text):
    assert format_eps(parse_number(text)) == text
