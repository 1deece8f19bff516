"""The exact step against answers that are known by other means."""

import pytest
import torch
from bounds_nets import build, inputs, linear
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.bounds import Effort, Prover, Region, trace
from robustbench_lm.bounds.exact import Decision, decide
from robustbench_lm.threat import LINF


def decided(net, x, eps, seconds=60.0):
    prover = Prover(trace(net, x[0]), x[0])
    region, y = Region(x.double(), torch.tensor([eps]).double(), LINF, (0, 1)), prover.graph(x).argmax(1)
    bounded = bool(prover.margins(region, y, Effort.ALL_SLOPES).amin() > 0)
    return decide(prover.enclose(region), y, prover.target_classes(y)[0], seconds), bounded


def plane(seed, scale=1.0):
    """Two inputs, so that a grid can find the true margin. `scale` changes the weights and not the function."""
    torch.manual_seed(seed)
    first, second, head = nn.Linear(2, 16), nn.Linear(16, 16), nn.Linear(16, 3)
    net = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), head).requires_grad_(False)
    first.weight.normal_(0, 3)
    first.bias.copy_(-(first.weight * torch.rand(16, 2)).sum(1))
    head.bias.sub_(net(torch.rand(200, 2)).mean(0))
    for values in (first.weight, first.bias):
        values.mul_(scale)
    second.weight.div_(scale)
    return net


@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
def test_the_solver_agrees_with_a_grid_on_both_sides_of_the_margin(scale):
    grid, beyond_the_bounds = torch.cartesian_prod(*[torch.linspace(0, 1, 501)] * 2), 0
    for seed in range(3):
        net = plane(seed, scale)
        logits = net(grid).topk(2)
        centre = int((logits.values[:, 0] - logits.values[:, 1]).argmax())
        x, label = grid[centre][None], logits.indices[centre, 0]
        margin = (grid[logits.indices[:, 0] != label] - x).abs().amax(1).min().item()
        inside, bounded = decided(net, x, margin - 0.006)
        outside, _ = decided(net, x, margin + 0.004)
        assert inside.safe and not outside.safe
        assert net(outside.point.float()).argmax() != label
        assert (outside.point - x).abs().max() <= margin + 0.004 + 1e-6
        beyond_the_bounds += not bounded
    assert beyond_the_bounds


def test_a_counterexample_that_attacks_miss_goes_through_the_referee():
    """The logit is 1, but for a notch at x = 0.583 that is 0.0004 wide, and has no slope around it."""
    hidden = linear([[1.0]] * 3, [-0.5828, -0.583, -0.5832])
    net, x = (
        nn.Sequential(hidden, nn.ReLU(), linear([[-1e4, 2e4, -1e4]], [1.0])),
        torch.tensor([[0.5], [0.2]]),
    )
    options = {"eps": 0.1, "suite": "fgsm"}
    before = evaluate(net, x, [1, 1], certify=True, **options)
    assert (before.certified.tolist(), before.robust.tolist()) == ([[False, True]], [[True, True]])
    after = evaluate(net, x, [1, 1], exact_seconds=60, **options)
    assert after.certified.tolist() == after.robust.tolist() == [[False, True]]
    assert after.adversarial[0].item() == pytest.approx(0.583, abs=2e-4)


def test_running_out_of_time_decides_nothing():
    assert decided(build("dense"), inputs(1), 0.05, seconds=1e-9)[0] == Decision(safe=False, point=None)


@pytest.mark.parametrize("name", ["max pool", "residual", "branches", "one logit"])
def test_the_bracket_closes_on_other_layers(name):
    net, x = build(name), inputs(4)
    y = trace(net, x[0])(x).argmax(1)
    found = evaluate(net, x, y, eps=[0.01, 0.04], suite="fgsm", exact_seconds=60)
    assert found.certified.equal(found.robust) and found.certified.any()


def test_a_softplus_net_keeps_its_bounds_and_is_told_that_the_step_was_left_out():
    net, x = build("softplus"), inputs(3)
    found = evaluate(net, x, net(x).argmax(1), eps=1e-4, suite="fgsm", exact_seconds=1)
    assert found.certified.all()
    assert [w.sign for w in found.warnings] == ["no-exact-step"]
