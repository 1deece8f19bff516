"""The inputs that a proof covers: a ball around each example, cut by the input box."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from robustbench_lm.bounds.forms import Form
from robustbench_lm.threat import Bounds, Norm, per_example


@dataclass(frozen=True)
class Region:
    """A ball around each example, cut by the box. `x` [N, ...] and `radius` [N] are float64."""

    x: Tensor
    radius: Tensor
    norm: Norm
    bounds: Bounds

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, x=self.x[rows], radius=self.radius[rows])

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and the largest value of each input. An example that rounding put outside is included."""
        radius, (low, high) = per_example(self.radius, self.x), self.bounds
        return (self.x - radius).clamp_min(low).minimum(self.x), (self.x + radius).clamp_max(high).maximum(
            self.x
        )

    def least_in_ball(self, form: Form, iterations: int) -> Tensor:
        """Bound each row from below over the l2 region, as [S, N, R]. More `iterations` make it exact.

        For any t > 0, the least of a.d + (|d|^2 - r^2) / 2t over the box is such a bound (weak duality), and
        each coordinate reaches it by moving t |a| downhill or up to the box. The best t makes |d| = r. As |d|^2
        is concave and piecewise linear in t^2, Newton's method rises to it.
        """
        low, high = self.box
        room = torch.where(form.weights > 0, form.seen(self.x - low), form.seen(high - self.x)).flatten(3)
        slope, budget = form.weights.abs().flatten(3), self.radius[:, None].square()
        with torch.no_grad():
            rate, limit = slope.square().mul_(room.sign()), room.square()
            square = budget / rate.sum(3).clamp_min(1e-100)
            for _ in range(iterations):
                used = torch.minimum(rate * square[..., None], limit)
                short, free = (budget - used.sum(3)).clamp_min(0), rate.where(used < limit, 0).sum(3)
                square = square + short / free.clamp_min(1e-100)
                if ((short <= 1e-9 * budget) | (free == 0)).all():
                    break
            t = square.sqrt().clamp_min(1e-100)
            move = torch.minimum(slope * t[..., None], room)
            penalty = (move.square().sum(3) - budget) / (2 * t)
        return form.dot(self.x) - (slope * move).sum(3) + penalty
