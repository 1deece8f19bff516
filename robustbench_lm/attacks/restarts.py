"""Restarts with crossover, for the (example, target class) pairs that the stages left nearest to breaking."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.attacks.descent import TargetedRuns, keep_best
from robustbench_lm.attacks.schedule import Schedule

#: Restarts take these in turn, since no one choice suits every model.
_SCHEDULES = (
    Schedule(80, smoothing=0.45, noise=1.4),
    Schedule(80, smoothing=1.0, noise=1.0),
    Schedule(160, smoothing=0.2, noise=1.0),
    Schedule(80, smoothing=0.6, noise=0.6),
    Schedule(160, smoothing=0.3, noise=1.4),
    Schedule(80, smoothing=2.0, noise=1.2, narrowing=4),
    Schedule(80, smoothing=0.08, noise=0.6),
)
#: How many crossovers follow a restart, and the descent from each. It has little noise, to keep what it inherits.
_CROSSOVERS, _AFTER_CROSSOVER = 2, Schedule(35, smoothing=0.04, noise=0.15)
#: The length of the shortest restart above, in proportion to which a shorter one scales them all.
STEPS = 80
#: The most runs of a chunk, and the pairs that take part for each run. Each of those keeps a point in memory.
CHUNK, _PAIRS_PER_RUN = 48, 8
#: The side of the random grid whose interpolation divides an image into regions.
_GRID = 4


def apportion(cost: Tensor, runs: Tensor, count: int) -> Tensor:
    """Choose `count` runs among pairs that have had `runs` [P] already. Returns their indices, which may repeat.

    A pair's next run costs its `cost` [P] times its number, and the cheapest are chosen. So in the end a pair's
    runs are inversely proportional to its cost.
    """
    numbers = runs[:, None] + torch.arange(1, count + 1, device=runs.device)
    return (cost[:, None] * numbers).flatten().argsort(stable=True)[:count] // count


def crossover(first: Tensor, second: Tensor) -> Tensor:
    """Take a random half of each example's values from `first` [N, ...], and the rest from `second`.

    An image is divided into a few regions, since a convolutional net's local minima differ region by region.
    """
    if first.ndim != 4:
        return first.where(torch.randn_like(first) > 0, second)
    grid = torch.randn(len(first), 1, _GRID, _GRID, device=first.device)
    return first.where(F.interpolate(grid, first.shape[2:], mode="bilinear") > 0, second)


class Restarts:
    """Restarts the lowest-scoring of `pairs`, and keeps each pair's best point.

    A chunk has from `fewest` to `chunk` runs, by how many pairs are within reach, or as many as fill a wide batch.
    Most runs take `steps` steps.
    """

    def __init__(self, pairs: TargetedRuns, fewest: int, chunk: int, steps: int) -> None:
        self.pairs, self.fewest, self.chunk, self.steps = pairs, fewest, chunk, steps
        ranked = pairs.score.argsort(stable=True)
        self.entered = ranked[pairs.unbroken(ranked)][: _PAIRS_PER_RUN * chunk]
        self.points = pairs.x[pairs.example[self.entered]]
        self.best = torch.full_like(pairs.score[self.entered], math.inf)
        self.runs = torch.zeros_like(self.best)

    def run(self, *, patience: int, most: int, reach: float) -> None:
        """Run `patience` chunks, and two more for each that it took to reach the latest break, up to `most`.

        A pair stays in while its score is within `reach` times the largest change that a restart has lately made
        to any. So it soon stops on a model where every restart ends in the same place.
        """
        pairs, limit, allowed = self.pairs, math.inf, patience
        changes: list[float] = []
        while len(changes) < min(allowed, most):
            unbroken, score = pairs.unbroken(self.entered), pairs.score[self.entered]
            near = (unbroken & (score <= limit)).nonzero()[:, 0]
            if not len(near):
                return
            # Without the median, a pair that is all but broken and yet robust would take every run.
            count = max(self.fewest, min(self.chunk, len(near)) if changes else 0)
            cost = (score[near] + score[near].sort().values[: count // 2 + 1].median()) ** 2
            chosen = near[apportion(cost, self.runs[near], max(count, pairs.model.width))]
            reached = self._restart(chosen, _SCHEDULES[len(changes) % len(_SCHEDULES)])
            changes.append((reached - score[chosen]).abs().max().item())
            limit = reach * max(changes[-len(_SCHEDULES) :])
            if not unbroken.equal(pairs.unbroken(self.entered)):
                allowed = patience + 2 * len(changes)

    def _scaled(self, schedule: Schedule) -> Schedule:
        return replace(schedule, steps=math.ceil(schedule.steps * self.steps / STEPS))

    def _restart(self, chosen: Tensor, schedule: Schedule) -> Tensor:
        """Descend from random points, then from crossovers of the results with the best. Returns the first scores."""
        pairs = self.pairs
        score, points = pairs.run(self.entered[chosen], self._scaled(schedule))
        for _ in range(_CROSSOVERS):
            can_cross = self.best[chosen].isfinite() & pairs.unbroken(self.entered[chosen])
            if can_cross.any():
                self._cross(chosen[can_cross], points[can_cross])
        keep_best(self.best, self.points, chosen, score, points)
        self.runs.index_add_(0, chosen, torch.ones_like(score))
        return score

    def _cross(self, chosen: Tensor, points: Tensor) -> None:
        pairs, entered = self.pairs, self.entered[chosen]
        start = pairs.threat.project(crossover(points, self.points[chosen]), pairs.x[pairs.example[entered]])
        score, reached = pairs.run(entered, self._scaled(_AFTER_CROSSOVER), start)
        keep_best(self.best, self.points, chosen, score, reached)
