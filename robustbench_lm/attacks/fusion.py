"""Rewrite a model's graph so that its gradient at the input is cheaper, and its ReLUs can be smoothed."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from robustbench_lm.attacks.bpda import ramped_relu
from robustbench_lm.attacks.tracing import Trace, aten
from robustbench_lm.models.operations import BATCH_NORMS, by_name

_CONVOLUTIONS = (aten.convolution.default, aten._convolution.default)
_DENSE = (aten.addmm.default, aten.mm.default)
_SQUASHES = (aten._softmax.default, aten._log_softmax.default, aten.sigmoid.default)
#: A CPU's kernels work on eight or more channels at once, so they waste most of their work on so few.
_THIN = 4


def fuse(trace: Trace, dtype: torch.dtype, *, squashed: bool) -> int:
    """Fold batch norm, put channels last, and compute in `dtype` between the first layer and the last.

    If `squashed`, the final softmax or sigmoid is removed. Returns the multiplications for one example.
    """
    if squashed and (last := trace.output.all_input_nodes[0]).target in _SQUASHES:
        last.replace_all_uses_with(last.all_input_nodes[0])
    layers = [node for node in trace.graph.nodes if node.target in (*_CONVOLUTIONS, *_DENSE)]
    products = 0
    for node in layers:
        rewrite = _convolution if node.target in _CONVOLUTIONS else _dense
        with trace.graph.inserting_before(node):
            products += rewrite(trace, node, torch.float32 if node in (layers[0], layers[-1]) else dtype)
    for node in trace.graph.nodes:
        if node.target is aten.relu.default:
            _replace(trace, node, ramped_relu, node.args[0], trace.smoothing)
        elif affine := _as_affine(trace, node):
            (out,) = (user for user in node.users if user.args[1] == 0)
            scale, shift = (value.view(-1, *[1] * (len(out.meta["shape"]) - 2)) for value in affine)
            with trace.graph.inserting_before(out):
                _replace(trace, out, _scale_and_shift, node.args[0], scale, shift)
    return products


def _replace(trace: Trace, node: fx.Node, func: Callable[..., Tensor], *args: Any) -> None:
    node.target, node.kwargs = func, {}
    node.args = tuple(trace.constant(arg) if isinstance(arg, Tensor) else arg for arg in args)


def _arguments(trace: Trace, node: fx.Node, *constants: str) -> dict[str, Any] | None:
    """The node's arguments by name, with those `constants` as tensors. None if one depends on the input."""
    named = by_name(node.target, node.args, node.kwargs)
    values = {name: trace.value_of(named[name]) for name in constants if named.get(name) is not None}
    return None if any(value is None for value in values.values()) else named | values


def _as_affine(trace: Trace, node: fx.Node) -> tuple[Tensor, Tensor] | None:
    """Each channel's factor and offset, if the node is a batch norm with fixed statistics."""
    if getattr(getattr(node.target, "overloadpacket", None), "__name__", "") not in BATCH_NORMS:
        return None
    a = _arguments(trace, node, "weight", "bias", "running_mean", "running_var")
    if not a or a.get("training") or a.get("running_var") is None:
        return None
    scale = (a["running_var"] + a["eps" if "eps" in a else "epsilon"]).rsqrt()
    scale = scale if a["weight"] is None else scale * a["weight"]
    return scale, (0 if a["bias"] is None else a["bias"]) - scale * a["running_mean"]


def _convolution(trace: Trace, node: fx.Node, dtype: torch.dtype) -> int:
    a = _arguments(trace, node, "weight", "bias")
    if not a or a["transposed"] or a["weight"].ndim != 4:
        return 0
    weight, bias, (reader, *others) = a["weight"], a["bias"], [*node.users] or [node]
    if not others and (affine := _as_affine(trace, reader)):
        scale, shift = affine
        weight, bias = weight * scale.view(-1, 1, 1, 1), shift if bias is None else shift + scale * bias
        next(iter(reader.users)).replace_all_uses_with(node)
    # A GPU's tensor cores want channels last, and its float32 kernels do not.
    layout = torch.channels_last if weight.is_cpu or dtype != torch.float32 else torch.contiguous_format
    weight, bias = weight.to(dtype).clone(memory_format=layout), None if bias is None else bias.to(dtype)
    stride, padding, dilation = ((a[name][0], a[name][-1]) for name in ("stride", "padding", "dilation"))
    plain = (
        a["groups"] == 1
        and dilation == (1, 1)
        and all(p[0] == p[1] for p in (stride, padding, weight.shape[2:]))
    )
    if weight.is_cpu and plain and weight.shape[1] <= _THIN:
        filters = _subpixel_filters(weight, stride[0])
        _replace(trace, node, _thin_conv2d, a["input"], weight, bias, filters, stride[0], padding[0])
    else:
        _replace(trace, node, _conv2d, a["input"], weight, bias, stride, padding, dilation, a["groups"])
    return int(weight.numel() * node.meta["shape"][2:].numel())


def _dense(trace: Trace, node: fx.Node, dtype: torch.dtype) -> int:
    biased = node.target is aten.addmm.default
    a = _arguments(trace, node, "mat2", *["self"] * biased)
    if not a or (a.get("alpha", 1), a.get("beta", 1)) != (1, 1):
        return 0
    x, weight = a["mat1" if biased else "self"], a["mat2"]
    shape = x.args[0].meta.get("shape", ()) if x.target is torch.reshape else ()
    if weight.is_cpu and len(shape) == 4 and math.prod(shape[1:]) == len(weight):
        # With its weights in that order too, flattening a map whose channels are last copies nothing.
        x = trace.graph.call_function(_flatten_channels_last, (x.args[0],))
        weight = weight.unflatten(0, shape[1:]).permute(1, 2, 0, 3).flatten(0, 2)
    _replace(trace, node, _linear, x, weight.T.to(dtype), a["self"].to(dtype) if biased else None)
    return int(weight.numel())


def _subpixel_filters(weight: Tensor, stride: int) -> Tensor:
    """The filters that give a convolution's gradient at a square of input pixels, with a channel for each pixel."""
    size, side = weight.shape[2], max(2, stride)
    before = (size - 1) // stride
    taps = torch.arange(side)[:, None] + stride * (before - torch.arange(before + side // stride))
    taps = taps.where((taps >= 0) & (taps < size), size)
    filters = F.pad(weight, (0, 1, 0, 1))[:, :, taps[:, None, :, None], taps[None, :, None, :]]
    return filters.permute(1, 2, 3, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)


class _ThinConvolution(torch.autograd.Function):
    """A convolution of few input channels, whose gradient is a sub-pixel convolution (Shi et al. 2016)."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, filters: Tensor, stride: int, padding: int
    ) -> Tensor:
        ctx.settings = filters, weight.shape[2], stride, padding, x.shape[2:]
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        filters, size, stride, padding, (rows, columns) = ctx.settings
        side = max(2, stride)
        spare = side if stride < side and not padding else 0  # so that the squares cover an odd side
        squares = F.conv2d(gradient, filters, None, side // stride, (size - 1) // stride + spare)
        whole, start = F.pixel_shuffle(squares.contiguous(), side), padding + spare
        edges = -start, start + columns - whole.shape[3], -start, start + rows - whole.shape[2]
        return F.pad(whole, edges), None, None, None, None, None


def _thin_conv2d(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return _ThinConvolution.apply(x.to(weight.dtype), weight, *settings)


def _conv2d(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return F.conv2d(x.to(weight.dtype), weight, *settings)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.to(weight.dtype), weight, bias)


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return (x * scale.to(x.dtype)).add_(shift.to(x.dtype))


def _flatten_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1)
