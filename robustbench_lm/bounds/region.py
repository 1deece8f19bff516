"""The inputs that a proof covers: a ball around each example, cut by the input box."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from robustbench_lm.bounds.forms import Form
from robustbench_lm.threat import Bounds, Constraints, Norm, per_example


@dataclass(frozen=True)
class Region:
    """A ball around each example, cut by the box. `x` [N, ...] and `radius` [N] are float64.

    With `constraints` it holds every valid input within the radius, and the fractional ones between them.
    """

    x: Tensor
    radius: Tensor
    norm: Norm
    bounds: Bounds
    constraints: Constraints | None = None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(self, x=self.x[rows], radius=self.radius[rows])

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        """The least and the largest value of each input. An example that rounding put outside is included."""
        x, radius = self.x, per_example(self.radius, self.x)
        low, high = x - radius, x + radius
        if not self.constraints:
            low, high = low.clamp_min(self.bounds[0]), high.clamp_max(self.bounds[1])
        else:
            least, most = self.constraints.reach(x, self.norm, self.radius * (1 + 1e-8))
            # A whole step ends on a float32, which may lie just beyond its exact end.
            low = low.maximum(least.minimum(least.float()))
            high = high.minimum(most.maximum(most.float()))
        return low.minimum(x), high.maximum(x)

    def least_in_ball(self, form: Form, iterations: int) -> Tensor:
        """Bound each row from below over the region, as [S, N, R]. More `iterations` make it exact."""
        low, high = self.box
        room = torch.where(form.weights > 0, form.seen(self.x - low), form.seen(high - self.x)).flatten(3)
        fall = self.norm.most_fall(form.weights.abs().flatten(3), room, self.radius[:, None], iterations)
        return form.dot(self.x) - fall
