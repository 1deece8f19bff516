"""The model's true forward pass, with a backward pass that is more use to an attack.

It works on torch's function calls, so it reaches functional ReLUs and rounding anywhere in any module.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from robustbench_lm.models.parts import can_fold, folded_conv2d

_RELU = {F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_}
_ROUNDING = {getattr(home, name) for home in (torch, Tensor) for name in ("round", "floor", "ceil", "trunc")}
_SQUASHING = {
    getattr(home, name) for home in (torch, Tensor, F) for name in ("softmax", "log_softmax", "sigmoid")
}
_WEIGHTED = {F.linear, F.conv1d, F.conv2d, F.conv3d, torch.matmul, Tensor.matmul, Tensor.__matmul__}


class _RampedReLU(torch.autograd.Function):
    """ReLU whose derivative rises from 0 to 1 along a ramp, so that units about to switch are felt."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, smoothing: float) -> Tensor:
        width = z.norm().clamp_min(1e-30) * (2 * smoothing / z.numel() ** 0.5)
        ctx.save_for_backward((z / width).add_(0.5).clamp_(0, 1))
        return z.relu()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


class Surrogate(TorchFunctionMode):
    """A torch function mode that smooths ReLU's derivative, skips rounding's, and notes the last softmax.

    `smoothing` is the ramp's half-width as a share of the layer's root mean square. `bridge` is the input
    of a model that cuts the graph while preprocessing: it is reconnected at the first layer with weights.
    """

    def __init__(self, smoothing: float = 0.0, bridge: Tensor | None = None) -> None:
        super().__init__()
        self.smoothing, self.bridge = smoothing, bridge
        self.unsquashed: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        z = args[0]
        if func in _SQUASHING:
            self.unsquashed = z
        elif func in _WEIGHTED:
            args = (self._reconnected(z), *args[1:])
            if func is F.conv2d and (folded := _folded(*args, **kwargs)) is not None:
                return folded
        elif z.requires_grad and func in _ROUNDING:
            return func(*args, **kwargs).detach() + (z - z.detach())
        elif z.requires_grad and func in _RELU and self.smoothing:
            result = _RampedReLU.apply(z, self.smoothing)
            in_place = func in (torch.relu_, Tensor.relu_) or kwargs.get("inplace")
            return z.copy_(result) if in_place else result
        return func(*args, **kwargs)

    def _reconnected(self, z: Tensor) -> Tensor:
        """Treat the preprocessing that led to `z` as a rescaling of the input."""
        x = self.bridge
        if x is None or z.numel() != x.numel():
            return z
        self.bridge, x = None, x.to(z.device)
        slope = z.detach().std() / x.detach().std().clamp_min(1e-12)
        return z.detach() + slope * (x - x.detach()).reshape(z.shape)


def _folded(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """The same convolution with a faster gradient, where it has that form."""
    strides, paddings, dilations = (
        set(v) if isinstance(v, tuple | list) else {v} for v in (stride, padding, dilation)
    )
    if groups != 1 or dilations != {1} or len(strides) > 1 or len(paddings) > 1 or isinstance(padding, str):
        return None
    stride, padding = strides.pop(), paddings.pop()
    return folded_conv2d(x, weight, bias, stride, padding) if can_fold(x, weight, stride, padding) else None
