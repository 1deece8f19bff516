"""The linear maps that layers are made of. Weights are float64, and values are [N, ...]."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.bounds.forms import Form, Shape, Window

Pair = tuple[int, int]
#: Up to this many entries, a patch goes through a convolution faster as one matrix product.
_SMALL_MATRIX = 2**16


class LinearMap(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def absolute(self) -> "LinearMap":
        """The map with the absolute value of every weight."""

    def pull(self, form: Form, source: Shape) -> Form:
        """The same rows, as functions of the map's input, which has the shape `source`."""


@dataclass(frozen=True)
class Reshape:
    shape: Shape

    def __call__(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.shape)

    def absolute(self) -> LinearMap:
        return self

    def pull(self, form: Form, source: Shape) -> Form:
        return form if source == self.shape else Form(form.dense().flatten(3).unflatten(3, source))


@dataclass(frozen=True)
class Diagonal:
    """Each value times its own `factor` [1, *shape]."""

    factor: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factor

    def absolute(self) -> LinearMap:
        return Diagonal(self.factor.abs())

    def pull(self, form: Form, source: Shape) -> Form:
        return Form(form.weights * form.seen(self.factor), form.window)


@dataclass(frozen=True)
class Select:
    """Each output copies the flat place `index` [*shape] of the input, or is zero where that is negative."""

    index: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.pad(x.flatten(1), (1, 0))[:, self.index + 1]

    def absolute(self) -> LinearMap:
        return self

    def pull(self, form: Form, source: Shape) -> Form:
        flat = form.dense().flatten(3)
        whole = flat.new_zeros(*flat.shape[:3], math.prod(source) + 1)
        whole = whole.scatter_add(3, (self.index.flatten() + 1).expand_as(flat), flat)
        return Form(whole[..., 1:].unflatten(3, source))


@dataclass(frozen=True)
class Matrices:
    """One matrix [inputs, outputs] along each of some axes, counted from the end: dense layers and averages."""

    along: dict[int, Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        for axis, matrix in self.along.items():
            x = (x.movedim(axis, -1) @ matrix).movedim(-1, axis)
        return x

    def absolute(self) -> LinearMap:
        return Matrices({axis: matrix.abs() for axis, matrix in self.along.items()})

    def pull(self, form: Form, source: Shape) -> Form:
        return Form(Matrices({axis: matrix.T for axis, matrix in self.along.items()})(form.dense()))


@dataclass(frozen=True)
class Convolution:
    weight: Tensor
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def __call__(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, None, self.stride, self.padding, self.dilation, self.groups)

    def absolute(self) -> LinearMap:
        return replace(self, weight=self.weight.abs())

    def pull(self, form: Form, source: Shape) -> Form:
        spread = self._transposed(form.weights.flatten(0, 2)).unflatten(0, form.weights.shape[:3])
        (height, width), (above, beside) = spread.shape[-2:], self.padding
        if form.window is None:
            edges = (-beside, source[2] + beside - width, -above, source[1] + above - height)
            return Form(F.pad(spread, edges))
        top, left = form.window.top * self.stride[0] - above, form.window.left * self.stride[1] - beside
        window = Window(top, left, (height, width), source)
        pulled = Form(spread * window.inside, window)
        return pulled if height * width < source[1] * source[2] else Form(pulled.dense())

    def _transposed(self, rows: Tensor) -> Tensor:
        """Over the padded input, of which the caller keeps the part that exists."""

        def spread(values: Tensor) -> Tensor:
            return F.conv_transpose2d(
                values, self.weight, None, self.stride, 0, 0, self.groups, self.dilation
            )

        inputs = rows[0].numel()
        if inputs < len(rows) and inputs * spread(rows[:1]).numel() <= _SMALL_MATRIX:
            basis = torch.eye(inputs, dtype=rows.dtype, device=rows.device).unflatten(1, rows.shape[1:])
            return torch.tensordot(rows.flatten(1), spread(basis), dims=1)
        return spread(rows)
