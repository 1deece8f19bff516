"""Linear functions of one layer's values, many at once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """For each of [N, R] rows, a patch of `size` in images of `shape` (channels, height, width)."""

    top: Tensor
    left: Tensor
    size: tuple[int, int]
    shape: Shape

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        rows, columns = (torch.arange(side, device=self.top.device) for side in self.size)
        return self.top[..., None, None, None] + rows[:, None], self.left[..., None, None, None] + columns

    @property
    def inside(self) -> Tensor:
        """bool [N, R, 1, *size]: false on a convolution's padding."""
        rows, columns = self._places
        return (rows >= 0) & (rows < self.shape[1]) & (columns >= 0) & (columns < self.shape[2])

    @cached_property
    def index(self) -> Tensor:
        """[N, R, channels, *size]: places in the flattened image. Padding points at the nearest edge."""
        (channels, height, width), (rows, columns) = self.shape, self._places
        planes = torch.arange(channels, device=rows.device)[:, None, None] * (height * width)
        return planes + (rows.clamp(0, height - 1) * width + columns.clamp(0, width - 1))


@dataclass(frozen=True)
class Form:
    """Linear functions of a layer. `weights` is [S, N, R, *shape]: S signs of R rows for each of N examples.

    A unit of a convolution depends on a small patch of the layers below. With a `window`, `weights` holds
    that patch alone, and is zero on padding.
    """

    weights: Tensor
    window: Window | None = None

    @classmethod
    def of_units(cls, units: Tensor, shape: Shape, signs: tuple[float, ...] = (1.0, -1.0)) -> Form:
        """The rows that read the flat places `units` [N, R] of a layer, once with each sign."""
        window = None
        if len(shape) == 3:
            place = units % (shape[1] * shape[2])
            window = Window(place // shape[2], place % shape[2], (1, 1), shape)
            units, shape = units // (shape[1] * shape[2]), (shape[0], 1, 1)
        ones = F.one_hot(units, torch.Size(shape).numel()).double()
        return cls(torch.stack([sign * ones for sign in signs]).unflatten(3, shape), window)

    def seen(self, values: Tensor) -> Tensor:
        """Arrange the layer's `values` [N or 1, *shape] to broadcast against `weights`."""
        if self.window is None:
            return values[:, None]
        index = self.window.index
        return values.flatten(1).expand(len(index), -1).gather(1, index.flatten(1)).view_as(index)

    def dot(self, values: Tensor, weights: Tensor | None = None) -> Tensor:
        """Evaluate the rows at `values` [N or 1, *shape], with other `weights` if given. Returns [S, N, R]."""
        weights = self.weights if weights is None else weights
        if self.window is None:
            return (weights.flatten(3) @ values.flatten(1)[:, :, None])[..., 0]
        return (weights * self.seen(values)).flatten(3).sum(3)

    def dense(self) -> Tensor:
        """The weights over the whole layer."""
        if self.window is None:
            return self.weights
        flat, shape = self.weights.flatten(3), self.window.shape
        whole = flat.new_zeros(*flat.shape[:3], torch.Size(shape).numel())
        return whole.scatter_add(3, self.window.index.flatten(2).expand_as(flat), flat).unflatten(3, shape)

    def __add__(self, other: Form) -> Form:
        if self.window is other.window:
            return Form(self.weights + other.weights, self.window)
        return Form(self.dense() + other.dense())
