"""BPDA (Athalye et al. 2018): the model's true forward pass, with a backward pass that is more use to an attack.

It works on torch's function calls, so it reaches functional ReLUs and rounding anywhere in any module.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_lm.models.operations import OperationMode
from robustbench_lm.models.parts import is_thin, unfolded_conv2d

_RELU = {F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_ROUNDING = {getattr(home, name) for home in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc")}
_SQUASHING = {
    getattr(home, name) for home in (torch, Tensor, F) for name in ("softmax", "log_softmax", "sigmoid")
}
_WEIGHTED = {F.linear, F.conv1d, F.conv2d, F.conv3d, torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm}
_TO_NUMPY = {Tensor.numpy, Tensor.__array__}
#: A smoothing that builds the same graph as any other, and leaves ReLU's derivative as it is.
SHARP = -1.0


def _ramp(z: Tensor, smoothing: float) -> Tensor:
    if smoothing == SHARP:
        return (z > 0).to(z)
    steepness = 3 * z.numel() ** 0.5 / smoothing
    dense = z.is_contiguous() or z.is_contiguous(memory_format=torch.channels_last)
    if (
        dense and z.is_cpu and z.dtype == torch.float32
    ):  # where a dot product is several times as fast as `norm`
        flat = z.as_strided((z.numel(),), (1,))
        return F.hardsigmoid(z * (steepness / max(flat.dot(flat).item() ** 0.5, 1e-20)), inplace=True)
    return F.hardsigmoid(z * (steepness / z.norm().clamp_min(1e-20)), inplace=True)


class ScriptedRamps(OperationMode):
    """The same derivative for ReLUs in TorchScript, which calls no Python function. It must span both passes."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing, self.ramps = smoothing, dict[int, Tensor]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func is aten.threshold_backward.default and args[1].data_ptr() in self.ramps:
            return args[0] * self.ramps[args[1].data_ptr()]
        ramp = _ramp(args[0], self.smoothing) if func in (aten.relu.default, aten.relu_.default) else None
        result = func(*args, **(kwargs or {}))
        if ramp is not None:  # autograd keeps the result, so its address stays its own
            self.ramps[result.data_ptr()] = ramp
        return result


class _RampedReLU(torch.autograd.Function):
    """ReLU whose derivative rises from 0 to 1 along a ramp, so that units about to switch are felt."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, smoothing: float) -> Tensor:
        ctx.save_for_backward(_ramp(z, smoothing))
        return z.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * gradient, None


def ramped_relu(z: Tensor, smoothing: float | None) -> Tensor:
    return _RampedReLU.apply(z, smoothing) if smoothing and z.requires_grad else z.relu()


class BPDAMode(TorchFunctionMode):
    """A torch function mode that smooths ReLU's derivative, skips rounding's, and notes the last softmax.

    `smoothing` is the ramp's half-width as a share of the layer's root mean square; None leaves ReLUs and
    convolutions alone. `bridge` is the input of a model that was given a detached copy of it: it is reconnected at
    each first layer with weights, so that the preprocessing counts as a rescaling.
    """

    def __init__(self, smoothing: float | None = 0.0, bridge: Tensor | None = None) -> None:
        super().__init__()
        self.smoothing, self.bridge = smoothing, bridge
        self.unsquashed: Tensor | None = None

    def is_squashed(self, out: Tensor) -> bool:
        """Whether the outputs [N, K] are the noted softmax or sigmoid, or its logarithm."""
        if self.unsquashed is None or self.unsquashed.numel() != out.numel() or not out.is_floating_point():
            return False
        z = self.unsquashed.reshape(out.shape).to(out)
        forms = [z.sigmoid(), z.softmax(1)] if z.shape[1] > 1 else [z.sigmoid()]
        return any(form.allclose(seen, atol=1e-5) for form in forms for seen in (out, out.exp()))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        if self.bridge is None:
            return self._call(func, args[0], args, kwargs)
        with torch.enable_grad():  # which the model may have switched off
            z = self._reconnected(args[0], self.bridge) if func in _WEIGHTED else args[0]
            return self._call(func, z, (z, *args[1:]), kwargs)

    def _call(self, func: Any, z: Tensor, args: Any, kwargs: Any) -> Any:
        if func in _SQUASHING:
            self.unsquashed = z
        elif (
            func is F.conv2d
            and self.smoothing is not None
            and (unfolded := _unfolded(*args, **kwargs)) is not None
        ):
            return unfolded
        elif z.requires_grad and func in _ROUNDING:
            return func(*args, **kwargs).detach() + (z - z.detach())
        elif z.requires_grad and func in _RELU and self.smoothing:
            result = ramped_relu(z, self.smoothing)
            in_place = func in (torch.relu_, Tensor.relu_) or kwargs.get("inplace")
            return z.copy_(result) if in_place else result
        elif func in _TO_NUMPY:
            args = (z.detach(), *args[1:])
        return func(*args, **kwargs)

    @staticmethod
    def _reconnected(z: Tensor, x: Tensor) -> Tensor:
        """If `z` has no gradient and is shaped like `x`, give it that of its best linear fit to `x`."""
        if (
            z.ndim == x.ndim == 4
            and z.shape[:2] == x.shape[:2]
            and z.shape != x.shape
            and not z.requires_grad
        ):
            x = F.interpolate(x, z.shape[2:], mode="bilinear")
        if z.requires_grad or z.numel() != x.numel():
            return z
        x, axes = x.to(z), [axis for axis in range(x.ndim) if axis != 1 or x.ndim < 4]
        centred = (x - x.mean(axes, keepdim=True)).detach()
        slope = (centred * z.reshape(x.shape)).sum(axes, keepdim=True) / centred.square().sum(
            axes, keepdim=True
        )
        return z + (slope.nan_to_num(1, 1, 1) * (x - x.detach())).reshape(z.shape)


def _unfolded(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """The same convolution with a faster gradient, where it has that form.

    `model_fingerprint` holds that gradient's bits, by which the gate knows the models of stored baselines.
    """
    strides, paddings, dilations = (
        set(v) if isinstance(v, tuple | list) else {v} for v in (stride, padding, dilation)
    )
    if groups != 1 or dilations != {1} or len(strides) > 1 or len(paddings) > 1 or isinstance(padding, str):
        return None
    stride, padding = strides.pop(), paddings.pop()
    return unfolded_conv2d(x, weight, bias, stride, padding) if is_thin(x, weight, stride) else None
