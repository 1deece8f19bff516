"""From torch's elementary operations to nodes.

A rule gets the tracker and the operation's arguments by their names in its schema, before it runs, and returns
the node of its result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.bounds.aliases import AliasTracker
from robustbench_lm.bounds.graph import Affine, ReLU, Softplus, UnsupportedError
from robustbench_lm.bounds.maps import Convolution, Diagonal, LinearMap, Matrices, Pair, Reshape, Select
from robustbench_lm.models.operations import BATCH_NORMS

Arguments = dict[str, Any]


def _constant(tracker: AliasTracker, value: Tensor) -> Tensor:
    if tracker.follows(value):
        raise UnsupportedError("has weights that depend on the input")
    if not value.isfinite().all():
        raise UnsupportedError("has weights that are not finite")
    return value.detach().to(torch.float64, copy=True, memory_format=torch.contiguous_format)


def _mapped(
    tracker: AliasTracker, source: int, apply: LinearMap, like: Tensor, bias: Any, summands: int
) -> int:
    """A node of one map, whose shape is found by trying it."""
    shape = tuple(apply(like.new_zeros(1, *tracker.nodes[source].shape, dtype=torch.float64)).shape[1:])
    bias = None if bias is None else tracker.shared(bias, shape)
    return tracker.add(Affine(shape, ((source, apply),), bias, summands))


def _pair(values: list[int]) -> Pair:
    return values[0], values[-1]


def _combination(tracker: AliasTracker, *parts: tuple[Any, Any]) -> int:
    """The sum of each (value, constant factor), with broadcasting."""
    whole = torch.broadcast_shapes(*(getattr(item, "shape", ()) for part in parts for item in part))
    if not whole or whole[0] != tracker.examples:
        raise UnsupportedError("does not keep the examples along the first axis")
    shape, bias = tuple(whole[1:]) or (1,), None
    terms: list[tuple[int, LinearMap]] = []

    def spread(constant: Any) -> Tensor:
        return tracker.shared(constant, tuple(whole[1:])).view(1, *shape)

    for value, factor in parts:
        if not tracker.follows(value):
            bias = spread(value) * spread(factor)
        else:
            scale = spread(factor)
            terms.append(
                (tracker.read(value.expand(whole)), Reshape(shape) if (scale == 1).all() else Diagonal(scale))
            )
    return tracker.add(Affine(shape, tuple(terms), bias, summands=1))


def _multiply(tracker: AliasTracker, a: Arguments) -> int:
    value, factor = (a["self"], a["other"]) if tracker.follows(a["self"]) else (a["other"], a["self"])
    if tracker.follows(factor):
        raise UnsupportedError("multiplies two values that depend on the input")
    return _combination(tracker, (value, factor))


def _divide(tracker: AliasTracker, a: Arguments) -> int:
    if tracker.follows(a["other"]) or a.get("rounding_mode"):
        raise UnsupportedError("is not a plain division by a constant")
    return _combination(tracker, (a["self"], 1 / torch.as_tensor(a["other"], dtype=torch.float64)))


def _dense(tracker: AliasTracker, a: Arguments) -> int:
    x, bias = (
        (a["mat1"], a.get("beta", 1) * _constant(tracker, a["self"])) if "mat1" in a else (a["self"], None)
    )
    matrix = a.get("alpha", 1) * _constant(tracker, a["mat2"] if "mat2" in a else a["vec"][:, None])
    # A dense layer on [N, T, features] arrives as one on [N * T, features].
    if len(x) > tracker.examples and len(x) % tracker.examples == 0:
        x = x.unflatten(0, (tracker.examples, -1))
    return _mapped(tracker, tracker.read(x), Matrices({-1: matrix}), matrix, bias, len(matrix) + 1)


def _convolution(tracker: AliasTracker, a: Arguments) -> int:
    x, weight = a["input"], _constant(tracker, a["weight"])
    if a["transposed"] or weight.ndim > 4:
        raise UnsupportedError("is a transposed or three-dimensional convolution")
    stride, padding, dilation = _pair(a["stride"]), _pair(a["padding"]), _pair(a["dilation"])
    if weight.ndim == 3:
        x, weight = x[:, :, None], weight[:, :, None]
        stride, padding, dilation = (1, stride[1]), (0, padding[1]), (1, dilation[1])
    bias = None if a["bias"] is None else _constant(tracker, a["bias"])[:, None, None]
    apply = Convolution(weight, stride, padding, dilation, a["groups"])
    return _mapped(tracker, tracker.read(x), apply, weight, bias, weight[0].numel() + 1)


def _batch_norm(tracker: AliasTracker, a: Arguments) -> int:
    if a.get("training") or a.get("running_mean") is None:
        raise UnsupportedError("normalises by statistics of its input")
    source = tracker.read(a["input"])
    shape = tracker.nodes[source].shape

    def per_channel(name: str, default: float = 0.0) -> Tensor:
        values = default if a[name] is None else _constant(tracker, a[name]).view(-1, *[1] * (len(shape) - 1))
        return tracker.shared(values, shape)

    factor = (
        per_channel("weight", 1.0)
        / (per_channel("running_var") + a["eps" if "eps" in a else "epsilon"]).sqrt()
    )
    shift, bias = factor * per_channel("running_mean"), per_channel("bias")
    terms = ((source, Diagonal(factor)),)
    return tracker.add(Affine(shape, terms, bias - shift, summands=4, bulk=bias.abs() + shift.abs()))


def _relu(tracker: AliasTracker, a: Arguments) -> int:
    source = tracker.read(a["self"])
    return tracker.add(ReLU(tracker.nodes[source].shape, source))


def _clamp(tracker: AliasTracker, a: Arguments) -> int:
    if isinstance(a["min"], Tensor) or a["min"] != 0 or a.get("max") is not None:
        raise UnsupportedError("is a clamp other than ReLU")
    return _relu(tracker, a)


def _softplus(tracker: AliasTracker, a: Arguments) -> int:
    if a["beta"] <= 0 or a["threshold"] < 0:
        raise UnsupportedError("is a softplus with a negative beta or threshold")
    source = tracker.read(a["self"])
    return tracker.add(Softplus(tracker.nodes[source].shape, source, a["beta"], a["threshold"]))


def _averaged(tracker: AliasTracker, x: Tensor, along: dict[int, Tensor]) -> int:
    summands = math.prod(int(matrix.count_nonzero(0).max()) for matrix in along.values())
    return _mapped(tracker, tracker.read(x), Matrices(along), x, None, summands + 1)


def _basis(x: Tensor, axis: int) -> Tensor:
    return torch.eye(x.shape[axis], dtype=torch.float64, device=x.device)[None]


def _average_pool(tracker: AliasTracker, a: Arguments) -> int:
    if a["divisor_override"]:
        raise UnsupportedError("overrides its divisor")
    x, settings = a["self"], map(_pair, (a["kernel_size"], a["stride"] or a["kernel_size"], a["padding"]))
    along = {
        axis: F.avg_pool1d(_basis(x, axis), size, stride, padding, a["ceil_mode"], a["count_include_pad"])[0]
        for axis, size, stride, padding in zip((-2, -1), *settings, strict=True)
    }
    return _averaged(tracker, x, along)


def _adaptive_average_pool(tracker: AliasTracker, a: Arguments) -> int:
    x, sizes = a["self"], zip((-2, -1), a["output_size"], strict=True)
    return _averaged(tracker, x, {axis: F.adaptive_avg_pool1d(_basis(x, axis), n)[0] for axis, n in sizes})


def _reduce(tracker: AliasTracker, a: Arguments, *, mean: bool) -> int:
    x = a["self"]
    axes = [axis % x.ndim - x.ndim for axis in a.get("dim") or range(x.ndim)]
    if -x.ndim in axes:
        raise UnsupportedError("mixes the examples of a batch")
    weights = {axis: _basis(x, axis)[0].sum(1, keepdim=True) for axis in axes}
    return _averaged(tracker, x, {axis: w / len(w) if mean else w for axis, w in weights.items()})


def _max_pool(tracker: AliasTracker, a: Arguments) -> int:
    x, settings = a["self"], (a["kernel_size"], a["stride"] or a["kernel_size"], a["padding"], a["dilation"])
    size, stride, padding, dilation = map(_pair, settings)
    counts = F.max_pool2d(x, size, stride, padding, dilation, a["ceil_mode"]).shape[-2:]
    members = []
    for side, count, k, step, edge, gap in zip(
        x.shape[-2:], counts, size, stride, padding, dilation, strict=True
    ):
        places = torch.arange(k)[:, None] * gap + torch.arange(count) * step - edge
        # A place on the padding repeats a real one of its window, which leaves the maximum as it is.
        real = (places >= 0) & (places < side)
        members.append(places.where(real, places.where(real, -1).amax(0)))
    return _largest(tracker, x, members[0], members[1])


def _adaptive_max_pool(tracker: AliasTracker, a: Arguments) -> int:
    members = []
    for side, count in zip(a["self"].shape[-2:], a["output_size"], strict=True):
        start, stop = torch.arange(count) * side // count, -(-torch.arange(1, count + 1) * side // count)
        members.append(torch.minimum(start + torch.arange(int((stop - start).max()))[:, None], stop - 1))
    return _largest(tracker, a["self"], members[0], members[1])


def _largest(tracker: AliasTracker, x: Tensor, rows: Tensor, columns: Tensor) -> int:
    """The maximum over windows with these [members, windows] places, in rounds of b + relu(a - b)."""
    node = tracker.read(x)
    grid = torch.arange(x[0].numel(), device=x.device).view(x.shape[1:])
    index = torch.stack([grid[..., row, :][..., column] for row in rows for column in columns])
    while True:
        half = -(-len(index) // 2)  # the halves of an odd count share one member
        shape = (half, *index.shape[1:])
        first, second = (
            tracker.add(Affine(shape, ((node, Select(i)),))) for i in (index[:half], index[-half:])
        )
        minus = Diagonal(-x.new_ones(1, *shape, dtype=torch.float64))
        excess = tracker.add(
            ReLU(shape, tracker.add(Affine(shape, ((first, Reshape(shape)), (second, minus)))))
        )
        terms = ((second, Reshape(shape)), (excess, Reshape(shape)))
        node = tracker.add(Affine(shape, terms, maximum_of=(first, second)))
        if half == 1:
            return tracker.reshaped(node, shape[1:])
        index = torch.arange(math.prod(shape), device=x.device).view(shape)


RULES: dict[str, Callable[[AliasTracker, Arguments], int]] = {
    "add": lambda tracker, a: _combination(tracker, (a["self"], 1), (a["other"], a["alpha"])),
    "sub": lambda tracker, a: _combination(tracker, (a["self"], 1), (a["other"], -a["alpha"])),
    "rsub": lambda tracker, a: _combination(tracker, (a["self"], -a["alpha"]), (a["other"], 1)),
    "neg": lambda tracker, a: _combination(tracker, (a["self"], -1)),
    "mul": _multiply,
    "div": _divide,
    **dict.fromkeys(("addmm", "mm", "mv"), _dense),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
    "relu": _relu,
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "softplus": _softplus,
    "avg_pool2d": _average_pool,
    "_adaptive_avg_pool2d": _adaptive_average_pool,
    "mean": partial(_reduce, mean=True),
    "sum": partial(_reduce, mean=False),
    "max_pool2d_with_indices": _max_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
}
