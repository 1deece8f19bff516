"""No point of a region does worse than its bound, on random nets and on nets whose answer is known."""

import math

import numpy as np
import pytest
import torch
from bounds_nets import NETS, build, inputs, linear
from scipy.optimize import minimize
from torch import nn

from robustbench_lm.bounds import Effort, Prover, Region, trace
from robustbench_lm.bounds.forms import Form
from robustbench_lm.bounds.lipschitz import CrossLipschitz
from robustbench_lm.bounds.propagation import enclose
from robustbench_lm.bounds.radius import largest_radius
from robustbench_lm.threat import get_norm, per_example

BOX = (0.0, 1.0)


def around(x, radius, norm="linf", bounds=BOX):
    return Region(
        x.double(),
        torch.as_tensor(radius, dtype=torch.float64).expand(len(x)).clone(),
        get_norm(norm),
        bounds,
    )


def prepared(name, seed, count=4):
    net, x = build(name, seed), inputs(count, seed)
    graph = trace(net, x[0].to(next(net.parameters()).dtype))
    return Prover(graph, x[0]), x, graph(x).argmax(1)


def worst_points(prover, region, y, steps=25):
    """Plain PGD on each target class: the points [N * targets, ...] and their logit margins [N, targets]."""
    target_classes = prover.target_classes(y)
    x, radius, y = (v.repeat_interleave(target_classes.shape[1], 0) for v in (region.x, region.radius, y))
    radius, points, least = per_example(radius, x), x.clone(), torch.full((len(x),), math.inf)
    for step in range(steps):
        logits = prover.graph(points.requires_grad_())
        margin = (logits.gather(1, y[:, None]) - logits.gather(1, target_classes.view(-1, 1)))[:, 0]
        least, (slope,) = least.minimum(margin.detach()), torch.autograd.grad(margin.sum(), points)
        if region.norm == "linf":
            move = (points.detach() - radius * 0.85**step * slope.sign() - x).clamp(-radius, radius)
        else:
            unit = slope / per_example(get_norm("l2").length(slope) + 1e-30, x)
            move = (points.detach() - radius * 0.9**step * unit).clamp(*BOX) - x
            move = move * (radius / per_example(get_norm("l2").length(move) + 1e-30, x)).clamp_max(1)
        points = (x + move).clamp(*BOX)
    return points, least.view_as(target_classes)


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("name", NETS)
def test_no_point_inside_a_proved_radius_changes_the_prediction(name, norm):
    prover, x, y = prepared(name, seed=1)
    radius = largest_radius(prover, around(x, 0.0, norm), y).clamp_max(10)
    assert (radius > 0).all()
    points, margins = worst_points(prover, around(x, radius, norm), y)
    assert (margins > 0).all()
    net = build(name, 1)
    out = net(points.to(next(net.parameters()).dtype)).reshape(len(points), -1)
    predicted = out.argmax(1) if out.shape[1] > 1 else (out[:, 0] > (0.5 if name == "sigmoid" else 0)).long()
    assert predicted.view(len(x), -1).eq(y[:, None]).all()


@pytest.mark.parametrize(("norm", "radii"), [("linf", [0.003, 0.03, 0.08, 0.3]), ("l2", [0.02, 0.2, 0.5, 2])])
@pytest.mark.parametrize("name", NETS)
def test_every_effort_bounds_every_gap_and_every_interval_holds(name, norm, radii):
    prover, x, y = prepared(name, seed=2)
    region = around(x, radii, norm)
    points, reached = worst_points(prover, region, y)
    bounds = [prover.margins(region, y, effort, settle=False) for effort in Effort]
    assert all((bound <= reached).all() for bound in bounds)
    assert (bounds[-1] >= bounds[1]).all()
    assert (reached[0] - bounds[-1][0]).max() < 0.02  # and it is tight where the net is nearly linear
    known = prover.enclose(region)
    for place, values in prover.graph.values(points).items():
        values = values.unflatten(0, (len(x), -1))
        assert (known.low[place][:, None] <= values + 1e-12).all()
        assert (values <= known.high[place][:, None] + 1e-12).all()


@pytest.mark.parametrize("name", ["convolutions", "odd convolutions", "residual"])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_rows_on_patches_equal_rows_on_whole_layers(name, norm):
    prover, x, _ = prepared(name, seed=3, count=2)
    known = prover.enclose(around(x, 0.1, norm))
    for node in prover.graph.activations.values():
        form = Form.of_units(torch.arange(math.prod(node.shape)).expand(2, -1), node.shape)
        torch.testing.assert_close(
            known.least(node.source, form), known.least(node.source, Form(form.dense()))
        )


def test_each_step_proves_what_the_one_before_cannot():
    """The margin is relu(z) + relu(-z) + c, with z = x - 0.5 on [-0.1, 0.3] and a least value of c."""

    def least_gap(hidden, head, bias, effort):
        net = nn.Sequential(linear(*hidden), nn.ReLU(), linear([head], [bias]))
        x = torch.tensor([[0.6]])
        return Prover(trace(net, x[0]), x[0]).margins(around(x, 0.2), torch.tensor([1]), effort).item()

    twins = ([[1.0], [1.0]], [0.0, 0.0])  # x - x + 0.1, where intervals lose the link
    assert least_gap(twins, [1.0, -1.0], 0.1, Effort.INTERVALS) == pytest.approx(-0.3, abs=1e-5)
    assert least_gap(twins, [1.0, -1.0], 0.1, Effort.LINEAR) == pytest.approx(0.1, abs=1e-5)
    kinked = ([[1.0], [1.0]], [-0.5, 0.0])  # relu(x - 0.5) - x / 2 + 0.26, which is least at the kink: 0.01
    assert least_gap(kinked, [1.0, -0.5], 0.26, Effort.LINEAR) == pytest.approx(-0.04, abs=1e-5)
    assert 0 < least_gap(kinked, [1.0, -0.5], 0.26, Effort.OUTPUT_SLOPES) <= 0.01


def test_the_least_over_an_l2_ball_in_the_box_is_a_solvers():
    torch.manual_seed(0)
    x, rows = (1.4 * torch.rand(1, 7).double() - 0.2).clamp(0, 1), torch.randn(1, 1, 5, 7).double()
    for radius in (0.05, 0.7, 5.0):
        found = around(x, radius, "l2").least_in_ball(Form(rows), 30).flatten()
        for row, bound in zip(rows[0, 0].numpy(), found, strict=True):
            ball = {"type": "ineq", "fun": lambda p, r=radius: r**2 - np.sum((p - x[0].numpy()) ** 2)}
            best = minimize(row.dot, x[0].numpy(), bounds=[BOX] * 7, constraints=ball, tol=1e-10).fun
            assert bound == pytest.approx(best, abs=1e-5)


@pytest.mark.parametrize(("norm", "dual", "radius"), [("linf", 1, 0.02), ("l2", 2, 0.15)])
def test_cross_lipschitz_lies_between_the_truth_and_the_global_constant(norm, dual, radius):
    net, (prover, x, y) = build("softplus", 4), prepared("softplus", seed=4)
    region = around(x, radius, norm)
    known = enclose(prover.graph, region)
    bound = CrossLipschitz(known[:1]).margins(known, known.margin_rows(y, prover.target_classes(y)))
    assert (bound <= worst_points(prover, region, y)[1]).all()
    head, logits = net[3 + 1].weight, net(x)
    constant = (head[y][:, None] - head[prover.target_classes(y)]).abs() @ net[1].weight.norm(p=dual, dim=1)
    assert (
        bound > logits.gather(1, y[:, None]) - logits.gather(1, prover.target_classes(y)) - radius * constant
    ).all()


def test_a_gap_that_float32_rounds_away_is_not_certified():
    """In exact arithmetic the logit is x - 0.2, which is positive all over. In float32, x + 1e8 is 1e8."""
    net = nn.Sequential(linear([[1.0]], [1e8]), nn.ReLU(), linear([[1.0]], [-1e8]), linear([[1.0]], [-0.2]))
    x = torch.tensor([[0.9]])
    graph = trace(net, x[0])
    assert graph(x)[0, 1] > 0 > net(x)
    assert Prover(graph, x[0]).margins(around(x, 0.01), torch.tensor([1]), Effort.ALL_SLOPES) < 0


def test_logits_that_a_softmax_would_tie_are_not_certified():
    net = nn.Sequential(linear([[0.0], [0.0]], [0.0, 1e-9]), nn.Softmax(1))
    x = torch.tensor([[0.5]])
    assert net(x).argmax() == 0
    assert Prover(trace(net, x[0]), x[0]).margins(around(x, 0.1), torch.tensor([1]), Effort.LINEAR) < 0
