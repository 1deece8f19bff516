"""An attack with a square patch: short runs of PGD at many positions, and longer ones at the best of them."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.attacks.descent import keep_best
from robustbench_lm.attacks.geometry import logit_margin, top_wrong_classes
from robustbench_lm.attacks.target import Target
from robustbench_lm.threat import TINY


class _Stage(NamedTuple):
    """So many of each example's best runs go on for so many steps, each at so many positions around its own."""

    runs: int
    steps: int
    smoothing: float = 0.0
    #: Whether a run keeps to its target class, and not to the best wrong one.
    targeted: bool = False
    positions: int = 1


class _Runs(NamedTuple):
    """Each run's example, position and target class [R], its patch [R, V], and its least margin so far [R]."""

    example: Tensor
    position: Tensor
    target: Tensor
    values: Tensor
    margin: Tensor

    def take(self, rows: Tensor) -> "_Runs":
        return _Runs(*(column[rows] for column in self))


_TARGET_CLASSES = 9
_FIRST = (
    _Stage(96, 1, 1.5, True),
    _Stage(20, 4, 1.0, True),
    _Stage(4, 4, 0.5, True, 5),
    _Stage(3, 16, 0.5, True),
)
_AGAIN = _Stage(640, 1, 0.2), _Stage(48, 3, 0.2), _Stage(6, 10, 0.2)
_WITHOUT = _Stage(256, 1), _Stage(32, 10), _Stage(4, 20, positions=5), _Stage(2, 300)
#: An example is searched again if less than this share of its margin is left.
_NEAR = 0.1
#: The most values that the patches of one group of examples hold.
_MOST_VALUES = 2**22
#: The deviation of the noise on the log of each position's promise, which spreads the runs over the image.
_SPREAD = 0.5


def patch_attack(
    model: Target, x: Tensor, y: Tensor, side: int, features: Tensor, ends: tuple[Tensor, Tensor]
) -> Tensor:
    """One point for each example. `features` [C, H, W] numbers the values of an image, which lie within `ends`."""
    group = max(1, _MOST_VALUES // (_WITHOUT[0].runs * len(features) * side**2))
    parts = zip(*(values.split(group) for values in (x, y, *ends)), strict=True)
    return torch.cat([_Search(model, side, features, *part).run() for part in parts]).view_as(x)


class _Search:
    """Keeps each example's best point. Inputs are flat."""

    def __init__(
        self, model: Target, side: int, features: Tensor, x: Tensor, y: Tensor, low: Tensor, high: Tensor
    ) -> None:
        self.model, self.side, self.features, self.shape, self.y = model, side, features, x.shape[1:], y
        self.x, self.low, self.high = (values.flatten(1) for values in (x, low, high))
        self.rows, self.columns = (length - side + 1 for length in features.shape[1:])
        #: The features of the patch in the top left corner, and what is added to them at each position.
        self.window, self.corners = (
            features[:, :side, :side].flatten(),
            features[0, : self.rows, : self.columns].flatten(),
        )
        self.points, self.best = self.x.clone(), torch.full_like(y, math.inf, dtype=x.dtype)

    def run(self) -> Tensor:
        """Search the most promising positions, and then many more for the examples that came near to breaking."""
        logits, everyone = (
            self.model.logits(self.x.view(-1, *self.shape)),
            torch.arange(len(self.x), device=self.x.device),
        )
        if not self.model.has_gradients:
            self._follow(self._anywhere(everyone, _WITHOUT[0].runs), _WITHOUT)
            return self.points
        self._follow(self._promising(logits, _FIRST[0].runs), _FIRST)
        near = everyone[(self.best > -math.inf) & (self.best < _NEAR * logit_margin(logits, self.y))]
        for rows in near.split(math.ceil(len(self.x) * _FIRST[0].runs / _AGAIN[0].runs)) if len(near) else ():
            self._follow(self._anywhere(rows, _AGAIN[0].runs), _AGAIN)
        return self.points

    def _follow(self, runs: _Runs, stages: tuple[_Stage, ...]) -> None:
        for stage in stages:
            runs = self._around(self._best_of(runs, stage.runs), stage.positions)
            for rows in torch.arange(len(runs.example), device=self.x.device).split(self.model.batch_size):
                if len(rows := rows[self.best[runs.example[rows]] > -math.inf]):
                    runs.values[rows], runs.margin[rows] = self._improve(runs.take(rows), stage)

    def _anywhere(self, rows: Tensor, count: int) -> _Runs:
        score = torch.rand(len(rows), len(self.corners), device=rows.device)
        return self._starts(rows, score, torch.zeros_like(score, dtype=torch.long), count)

    def _promising(self, logits: Tensor, count: int) -> _Runs:
        """Where the margin can fall the most, to first order. That includes the worst position of a linear model."""
        model, x, y = self.model, self.x.view(-1, *self.shape), self.y
        score = torch.rand(len(x), len(self.corners), device=x.device) * TINY
        classes = top_wrong_classes(logits, y, _TARGET_CLASSES).T
        target = classes[0, :, None].expand_as(score)
        for towards in classes:
            noisy = self.x.lerp(self.low.lerp(self.high, torch.rand_like(self.x)), 0.5).view_as(x)
            slopes = (
                model.margin_gradient(at, y, towards, smoothing=width)[1]
                for at, width in ((x, 0.5), (noisy, 2.0))
            )
            fall = sum(map(self._falls, slopes)) / logit_margin(logits, y, towards).clamp_min(1e-6)[:, None]
            varied = fall * torch.randn_like(fall).mul_(_SPREAD).exp_()
            # Each class's own best position keeps its lead.
            varied.scatter_(1, fall.argmax(1, keepdim=True), fall.amax(1, keepdim=True) * 1e6)
            target, score = towards[:, None].where(varied > score, target), score.maximum(varied)
        return self._starts(torch.arange(len(x), device=x.device), score, target, count)

    def _starts(self, rows: Tensor, score: Tensor, target: Tensor, count: int) -> _Runs:
        """Random patches at those positions of each of `rows` that have the highest `score` [N, P]."""
        position = score.topk(min(count, len(self.corners))).indices
        example, features = rows.repeat_interleave(position.shape[1]), self._features(position.flatten())
        values = self.low[example[:, None], features].lerp(
            self.high[example[:, None], features], torch.rand(features.shape, device=rows.device)
        )
        margin = torch.full_like(values[:, 0], math.inf)
        return _Runs(example, position.flatten(), target.gather(1, position).flatten(), values, margin)

    def _falls(self, slope: Tensor) -> Tensor:
        """How far a linear function can fall [N, P] with the patch at each position."""
        slope = slope.flatten(1)
        each = ((self.x - self.high.where(slope < 0, self.low)) * slope)[:, self.features].sum(
            1, keepdim=True
        )
        return F.avg_pool2d(F.avg_pool2d(each, (self.side, 1), 1), (1, self.side), 1).flatten(1)

    def _features(self, position: Tensor) -> Tensor:
        return self.corners[position, None] + self.window

    def _best_of(self, runs: _Runs, count: int) -> _Runs:
        """The best runs of each unbroken example. They go by rank, which spares an easy example the later ones."""
        order = runs.margin.argsort(stable=True)
        order = order[runs.example[order].argsort(stable=True)]
        example = runs.example[order]
        rank = torch.arange(len(order), device=order.device) - torch.searchsorted(example, example)
        kept = (rank < count) & (self.best[example] > -math.inf)
        return runs.take(order[kept][rank[kept].argsort(stable=True)])

    def _around(self, runs: _Runs, count: int) -> _Runs:
        """Each run, and copies of it at random positions nearby. The pixels that they share keep their values."""
        if count == 1:
            return runs
        copies = runs.take(torch.arange(len(runs.example), device=self.x.device).repeat(count - 1))
        reach = math.ceil(self.side / 4)
        down, across = torch.randint(-reach, reach + 1, (2, len(copies.example)), device=self.x.device)
        row = (copies.position // self.columns + down).clamp(0, self.rows - 1)
        position = row * self.columns + (copies.position % self.columns + across).clamp(0, self.columns - 1)
        values = torch.empty_like(copies.values)
        for rows in torch.arange(len(position), device=self.x.device).split(self.model.batch_size):
            points = self.x[copies.example[rows]].scatter_(
                1, self._features(copies.position[rows]), copies.values[rows]
            )
            values[rows] = points.gather(1, self._features(position[rows]))
        copies = copies._replace(
            position=position, values=values, margin=torch.full_like(copies.margin, math.inf)
        )
        return _Runs(*map(torch.cat, zip(runs, copies, strict=True)))

    def _improve(self, runs: _Runs, stage: _Stage) -> tuple[Tensor, Tensor]:
        """Each run's best patch and margin, after so many steps of PGD or else of random search."""
        model, y, features = self.model, self.y[runs.example], self._features(runs.position)
        low, high = (end[runs.example[:, None], features] for end in (self.low, self.high))
        points, values, best, least = self.x[runs.example], runs.values, runs.values, runs.margin
        for step in range(stage.steps + 1):
            left, slope = 1 - step / stage.steps, None
            point = points.scatter_(1, features, values).view(-1, *self.shape)
            target = runs.target if stage.targeted else None
            if model.has_gradients and left:
                logits, slope = model.margin_gradient(point, y, target, smoothing=stage.smoothing * left)
            else:
                logits = model.logits(point)
            margin = (
                logit_margin(logits, y).nan_to_num(math.inf).masked_fill_(model.crossed(logits, y), -math.inf)
            )
            best, least = values.where((margin <= least)[:, None], best), least.minimum(margin)
            if slope is None:
                changed = torch.rand_like(values) < max(left**3 / min(stage.steps, 4), 1.5 / values.shape[1])
                values = high.where(torch.rand_like(values) < 0.5, low).where(changed, best)
            else:
                values = (
                    values - slope.flatten(1).gather(1, features).sign() * (high - low) * left**2
                ).clamp(low, high)
        keep_best(self.best, self.points, runs.example, least, points.scatter_(1, features, best))
        return best, least
