"""Annealed multi-targeted PGD: its noise, its restarts, and what it costs."""

import pytest
import torch
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.attacks import Target
from robustbench_lm.attacks.descent import TargetedRuns, descend
from robustbench_lm.attacks.multi_targeted import annealed_pgd
from robustbench_lm.attacks.restarts import Restarts, apportion, crossover
from robustbench_lm.attacks.schedule import Schedule
from robustbench_lm.threat import Threat

THREAT = Threat("linf", 0.25)


class Wells(nn.Module):
    """A logit margin with a deep and a shallow minimum for each value, at the two ends of its range around 0.5.

    PGD ends in the one on whose side it starts. The margin is `floor` where all are deep, and each shallow one
    adds 1.
    """

    def __init__(self, floor):
        super().__init__()
        self.floor = floor

    def forward(self, x):
        move = (x.flatten(1) - 0.5) / THREAT.eps
        margin = self.floor + (2 - move.square() - move / 2 - 0.5).sum(1)
        return torch.stack([margin, torch.zeros_like(margin)], 1)


def wells(floor, examples, size):
    torch.manual_seed(0)
    x = torch.full((examples, size), 0.5)
    return Target(Wells(floor), x[:2], 256), x, torch.zeros(examples, dtype=torch.long)


def test_noise_leaves_shallow_minima():
    model, x, y = wells(floor=1, examples=50, size=40)
    plain, noisy = (descend(model, x, y, y + 1, THREAT, Schedule(80, 0, noise))[1] - 1 for noise in (0, 1.2))
    assert noisy.mean() < plain.mean() / 2


def test_restarts_break_what_the_rounds_leave():
    model, x, y = wells(floor=-0.5, examples=4, size=40)
    points = (annealed_pgd(patience=patience)(model, x, y, threat=THREAT) for patience in (0, 3))
    assert [int((model(found).argmax(1) != y).sum()) for found in points] == [0, 4]


def test_restarts_stop_early_where_every_run_ends_alike():
    torch.manual_seed(0)
    x = torch.rand(5, 6)
    model = Target(nn.Linear(6, 3), x, 256)
    pairs = TargetedRuns(model, x, model(x).argmax(1), Threat("linf", 1e-3), 2)
    pairs.run(torch.arange(10), Schedule(3, 0))
    before = model.passes.backward
    Restarts(pairs, 8, 8, 80).run(patience=20, most=20, reach=2)
    assert model.passes.backward - before == 8 * 80


def test_runs_are_inversely_proportional_to_the_cost():
    cost = torch.tensor([0.1, 0.2, 0.4])
    assert apportion(cost, torch.zeros(3), 14).bincount().tolist() == [8, 4, 2]
    assert apportion(cost, torch.tensor([8.0, 0, 0]), 6).bincount().tolist() == [0, 4, 2]


def test_crossover_takes_whole_regions_of_an_image():
    torch.manual_seed(0)
    child = crossover(torch.ones(50, 3, 32, 32), torch.zeros(50, 3, 32, 32))
    assert child.mean() == pytest.approx(0.5, abs=0.05)
    assert child[:, 0].equal(child[:, 2])
    assert child.diff().abs().mean() < 0.1


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
def test_fast_breaks_what_standard_does_with_half_the_passes(net, sample, norm, eps):
    x, y = (values[:100] for values in sample)
    fast, standard = (evaluate(net, x, y, norm=norm, eps=eps, suite=suite) for suite in ("fast", "standard"))
    assert fast.robust.equal(standard.robust)
    assert fast.backward_passes < standard.backward_passes / 2
    assert (fast.by_attack, fast.warnings) == ({}, [])


def test_a_large_input_is_not_padded_to_a_full_chunk():
    def backward_passes(side):
        torch.manual_seed(0)
        x = torch.rand(1, 3, side, side)
        model = Target(nn.Sequential(nn.Flatten(), nn.Linear(3 * side**2, 10)), x, 16)
        annealed_pgd()(model, x, model(x).argmax(1), threat=Threat("linf", 1e-6))
        return model.passes.backward

    assert backward_passes(112) < backward_passes(8) / 4
