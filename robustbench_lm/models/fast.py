"""A net for small colour images that trains in a few epochs, after airbench (Jordan 2024)."""

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from robustbench_lm.models.classifier import Builder, Shape, image_shape
from robustbench_lm.models.parts import ACTIVATIONS, ActivationName, Whitening, staged
from robustbench_lm.registry import register

#: Max-pooled features are large and positive, and would make the head's first steps overshoot.
_FEATURE_SCALE = 1 / 9


class IdentityConv(nn.Conv2d):
    """A 3 x 3 convolution whose first filters start by passing its input channels on."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.dirac_(self.weight[: self.in_channels])


class GlobalMaxPool(nn.Module):
    """Each channel's largest value, scaled. torch's adaptive pool has no deterministic gradient on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, x.shape[2:]) * _FEATURE_SCALE


def _norm(channels: int) -> nn.BatchNorm2d:
    """Batch norm with a frozen scale, and running statistics that keep up with a short training."""
    norm = nn.BatchNorm2d(channels, momentum=0.4)
    norm.weight.requires_grad_(False)
    return norm


@register.model("cnn-fast")
def cnn_fast(*, width: PositiveInt = 64, activation: ActivationName = "gelu") -> Builder:
    """Frozen whitening, then three pooled blocks of two convolutions with batch norm: block1 to block3.

    The last two blocks have `width` channels, and the first a quarter of that, or 24 at least.
    """

    def block(inputs: int, outputs: int) -> nn.Module:
        first = IdentityConv(inputs, outputs), nn.MaxPool2d(2), _norm(outputs), ACTIVATIONS[activation]()
        return nn.Sequential(
            *first, IdentityConv(outputs, outputs), _norm(outputs), ACTIVATIONS[activation]()
        )

    def build(shape: Shape, classes: int) -> nn.Module:
        whitening, narrow = Whitening(image_shape(shape, least=9)[0]), max(24, width // 4)
        stages = {
            "whitening": nn.Sequential(whitening, ACTIVATIONS[activation]()),
            "block1": block(len(whitening.weight), narrow),
            "block2": block(narrow, width),
            "block3": block(width, width),
            "pool": GlobalMaxPool(),
        }
        return staged(stages, width, classes)

    return build
