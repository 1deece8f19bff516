"""A network as a list of nodes, each of which reads earlier ones. Node 0 is the input, and the last the logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.bounds.forms import Shape
from robustbench_lm.bounds.maps import Diagonal, LinearMap, Reshape

#: Two float32 roundings, relative to the size of a value; and the least normal float32, for underflow.
ULP = 2.0**-23
UNDERFLOW = 2.0**-126


class UnsupportedError(Exception):
    """Nothing can be proved about this model. The message is a clause that says why."""


@dataclass(frozen=True)
class Input:
    shape: Shape


@dataclass(frozen=True)
class Affine:
    """The sum of a map of each source node, plus `bias` [1, *shape].

    The model adds up `summands` products for each value, or 0 if it only moves values about. `bulk` is the
    size of the constants among them, where that exceeds the bias. A node that is the larger of two others
    names them in `maximum_of`, since that bounds it better than its sum does.
    """

    shape: Shape
    terms: tuple[tuple[int, LinearMap], ...]
    bias: Tensor | None = None
    summands: int = 0
    bulk: Tensor | None = None
    maximum_of: tuple[int, int] | None = None

    def __call__(self, values: Mapping[int, Tensor]) -> Tensor:
        first, *rest = (apply(values[source]) for source, apply in self.terms)
        return sum(rest, first if self.bias is None else first + self.bias)

    @cached_property
    def absolute(self) -> "Affine":
        return Affine(self.shape, tuple((source, apply.absolute()) for source, apply in self.terms))

    def rounding(self, sizes: Mapping[int, Tensor]) -> Tensor:
        """How far the model's float32 value may be from the exact one, given the sources' largest sizes."""
        total, constants = self.absolute(sizes), self.bias if self.bulk is None else self.bulk
        total = total if constants is None else total + constants.abs()
        # A sum of n terms is off by n roundings at the very worst. In a long sum they largely cancel.
        roundings = min(self.summands, 4 * math.sqrt(self.summands)) + 4
        return roundings * ULP / 2 * total + self.summands * UNDERFLOW


@dataclass(frozen=True)
class Lines:
    """A line beneath an activation and one above it, for each unit [N, *shape] on its interval."""

    low_slope: Tensor
    low_intercept: Tensor | None
    high_slope: Tensor
    high_intercept: Tensor


@dataclass(frozen=True)
class ReLU:
    shape: Shape
    source: int

    def __call__(self, z: Tensor) -> Tensor:
        return z.relu()

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """Bound the ReLU by its chord above, and beneath by whichever of its two sides leaves the smaller area."""
        below, above = low.clamp_max(0), high.clamp_min(0)
        slope = above / (above - below).clamp_min(1e-300)
        return Lines((above > -below).double(), None, slope, -slope * below)


@dataclass(frozen=True)
class Softplus:
    shape: Shape
    source: int
    beta: float
    threshold: float

    def __call__(self, z: Tensor) -> Tensor:
        return -F.logsigmoid(-self.beta * z) / self.beta

    def slope(self, z: Tensor) -> Tensor:
        return (self.beta * z).sigmoid()

    def lines(self, low: Tensor, high: Tensor) -> Lines:
        """Bound the softplus, which is convex, by its chord above and its tangent at the middle beneath."""
        middle, start, end = (low + high) / 2, self(low), self(high)
        tangent, chord = self.slope(middle), ((end - start) / (high - low).clamp_min(1e-12)).clamp(0, 1)
        intercept = torch.maximum(start - chord * low, end - chord * high)
        return Lines(tangent, self(middle) - tangent * middle, chord, intercept)

    def rounding(self, high: Tensor) -> Tensor:
        """How far torch's softplus may be from the exact one. Beyond its threshold it is the identity."""
        return 4 * ULP * (high + 1 / self.beta) + math.exp(-self.threshold) / self.beta


Activation = ReLU | Softplus
Node = Input | Affine | Activation


@dataclass(frozen=True)
class Graph:
    """A traced network. `squash` names a final softmax, log-softmax or sigmoid, left off as it keeps the order."""

    nodes: tuple[Node, ...]
    squash: str | None = None

    @property
    def output(self) -> int:
        return len(self.nodes) - 1

    @property
    def classes(self) -> int:
        return self.nodes[-1].shape[0]

    @cached_property
    def activations(self) -> dict[int, Activation]:
        return {place: node for place, node in enumerate(self.nodes) if isinstance(node, Activation)}

    @cached_property
    def depth(self) -> list[int]:
        """For each node, the most activations on a path to it, itself included."""
        depth = [0]
        for node in self.nodes[1:]:
            depth.append(max(depth[source] for source in sources(node)) + isinstance(node, Activation))
        return depth

    @cached_property
    def pixelwise(self) -> frozenset[int]:
        """The input, and the nodes that only scale, shift or reshape it. Their intervals are exact in linf."""
        found = {0}
        for place, node in enumerate(self.nodes):
            if isinstance(node, Affine) and len(node.terms) == 1:
                source, apply = node.terms[0]
                if source in found and isinstance(apply, Reshape | Diagonal):
                    found.add(place)
        return frozenset(found)

    def __call__(self, x: Tensor) -> Tensor:
        """The logits [N, K] in float64."""
        return self.values(x)[self.output]

    def values(self, x: Tensor) -> dict[int, Tensor]:
        values = {0: x.double()}
        for place, node in enumerate(self.nodes):
            if not isinstance(node, Input):
                values[place] = node(values) if isinstance(node, Affine) else node(values[node.source])
        return values


def sources(node: Node) -> tuple[int, ...]:
    if isinstance(node, Affine):
        return tuple(source for source, _ in node.terms)
    return () if isinstance(node, Input) else (node.source,)
