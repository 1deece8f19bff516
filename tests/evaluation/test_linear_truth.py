"""On a linear model the true margin is known, so attacks can be held to it."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog
from torch import nn

from robustbench_lm import evaluate, measure_margins


def true_margin(model, x, label, norm):
    """By a linear programme (linf, l1) or a root of the optimality condition (l2), box included."""
    weight, bias, x = (t.detach().double().numpy() for t in (model.weight, model.bias, x))
    best, size = np.inf, len(x)
    for target_class in set(range(len(weight))) - {label}:
        w = weight[label] - weight[target_class]
        margin = w @ x + bias[label] - bias[target_class]
        if margin + w @ ((w < 0) - x) > 0:  # not even the best corner of the box gets there
            continue
        if norm == "l2":
            t = brentq(
                lambda t, w=w, margin=margin: margin + w @ (np.clip(x - t * w, 0, 1) - x),
                0,
                1e9,
                xtol=1e-14,
                maxiter=500,
            )
            best = min(best, np.linalg.norm(np.clip(x - t * w, 0, 1) - x))
        elif norm == "l1":  # each coordinate's move up, and then down
            room = [(0, most) for most in (*(1 - x), *x)]
            best = min(best, linprog([1] * 2 * size, [[*w, *-w]], [-margin], bounds=room).fun)
        else:
            ball = np.hstack([np.vstack([np.eye(size), -np.eye(size)]), -np.ones((2 * size, 1))])
            box = [*zip(-x, 1 - x, strict=True), (0, None)]
            found = linprog(
                [0] * size + [1], np.vstack([ball, [*w, 0]]), [0] * 2 * size + [-margin], bounds=box
            )
            best = min(best, found.fun)
    return best


def problem(classes, norm, count=25):
    torch.manual_seed(classes)
    model = nn.Linear(30, classes)
    x = (3 * torch.rand(count, 30) - 1).clamp(0, 1)  # two thirds of the coordinates touch the box
    y = model(x).argmax(1)
    return (
        model,
        x,
        y,
        torch.tensor([true_margin(model, *pair, norm) for pair in zip(x, y.tolist(), strict=True)]),
    )


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_margins_and_robust_accuracy_are_exact(classes, norm):
    model, x, y, truth = problem(classes, norm)
    margins = measure_margins(model, x, y, norm=norm, certify=True)
    assert margins.upper.tolist() == pytest.approx(truth.tolist(), rel=1e-3)
    assert margins.lower.tolist() == pytest.approx(truth.tolist(), rel=1e-3, abs=1e-5)
    assert (margins.upper >= truth * (1 - 1e-5)).all()
    assert (model(margins.adversarial).argmax(1) != y).all()
    # Budgets halfway between neighbouring margins, where the answer is beyond doubt.
    ordered = truth.sort().values
    grid = [float(ordered[i] + ordered[i + 1]) / 2 for i in (8, 20)]
    assert torch.equal(evaluate(model, x, y, norm=norm, eps=grid).robust, truth > torch.tensor(grid)[:, None])


def test_a_thousand_classes():
    model, x, y, truth = problem(1000, "l2", count=4)
    margins = measure_margins(model, x, y)
    assert margins.upper.tolist() == pytest.approx(truth.tolist(), rel=1e-3)
    few_classes = problem(11, "l2", count=4)[:3]
    assert margins.backward_passes == measure_margins(*few_classes).backward_passes < 150 * len(x)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_the_estimate_is_the_gap_over_the_dual_norm(norm, dual):
    model, x, y, _ = problem(2, "l2")
    y[0] = 1 - y[0]
    expected = model(x).diff()[:, 0].abs() / model.weight.diff(dim=0).norm(dual)
    margins = measure_margins(model, x, y, norm=norm)
    assert margins.estimate.tolist() == pytest.approx([0, *expected[1:].tolist()], rel=1e-4)
    assert margins.upper[0] == 0


@pytest.mark.parametrize("after", [lambda z: z, lambda z: z[:, 0], torch.sigmoid])
def test_one_output_logit(around, after):
    model, x, y, truth = problem(2, "linf")
    single = around(model, after=lambda z: after(z.diff()))
    assert measure_margins(single, x, y, norm="linf").upper.tolist() == pytest.approx(
        truth.tolist(), rel=2e-3
    )


def test_other_bounds_scale_the_margin(around):
    model, x, y, truth = problem(3, "l2")
    shifted = around(model, before=lambda x: (x + 2) / 5)
    upper = measure_margins(shifted, 5 * x - 2, y, bounds=(-2, 3)).upper
    assert upper.tolist() == pytest.approx((5 * truth).tolist(), rel=1e-3)


def test_an_unbreakable_example_has_an_infinite_margin():
    model, x, _, _ = problem(2, "l2")
    model.bias.data[0] = 1000
    margins = measure_margins(model, x, torch.zeros(len(x)))
    assert margins.upper.isinf().all()
    assert torch.equal(margins.adversarial, x)
