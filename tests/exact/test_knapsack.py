"""The shortest move with whole steps, options and continuous columns, against trying every combination."""

import itertools
import math

import numpy as np
import pytest
import torch

from robustbench_lm.exact.knapsack import Knapsack, shortest
from robustbench_lm.threat import get_norm


def by_search(problem, row, p):
    """The first two columns are continuous. The second brings what is left after a fine grid of the first."""
    slope, room, step = problem.slope[row].numpy(), problem.room[row].numpy(), problem.step.numpy()
    moves = [np.arange(0, r + 1e-9, s or r / 400 or 1) for r, s in zip(room, step, strict=True)]
    columns = [np.stack([move, move * s], 1) for move, s in zip(moves, slope, strict=True)]
    options = [np.stack([distance[row], fall[row]], 1) for distance, fall in problem.options]
    discrete = np.array(list(itertools.product(*columns[2:], *options)))
    left = (problem.need[row].item() - discrete[..., 1].sum(1)[:, None] - columns[0][:, 1]).clip(0) / slope[1]
    parts = np.broadcast_arrays(np.linalg.norm(discrete[..., 0], p, 1)[:, None], moves[0], left)
    return np.linalg.norm(parts, p, 0)[left <= room[1]].min(initial=math.inf)


@pytest.mark.parametrize("name", ["linf", "l2", "l1"])
@pytest.mark.parametrize("continuous", [0, 0.3])
def test_against_every_combination(name, continuous):
    torch.manual_seed(0)
    norm, rows, step = get_norm(name), 24, torch.tensor([0, 0, 0.5, 0.21, 0.013]).double()

    def random(*shape):
        return torch.rand(rows, *shape).double()

    room = torch.where(
        step > 0, (random(5) * torch.tensor([0, 0, 4, 5, 50])).round() * step, continuous * random(5)
    )
    option = random(3) * torch.tensor([0, 1, 1]), (random(3) - 0.3) * torch.tensor([0, 1, 1])
    problem = Knapsack(1.2 * random(), random(5), room, step, [option])
    lower, move, length = shortest(problem, norm, random() + math.inf, None, math.inf)
    truth = np.array([by_search(problem, row, norm.p) for row in range(rows)])
    assert (lower.numpy() <= truth + 1e-9).all() and length.equal(problem.length(move, norm))
    assert lower.numpy() == pytest.approx(length.numpy(), rel=1e-6)
    assert length.numpy() == pytest.approx(truth, abs=1e-9 + continuous / 300)
