"""Layers that the built-in architectures share."""

from collections import OrderedDict

import torch.nn.functional as F
from torch import Tensor, nn


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs), nn.ReLU())


def staged(stages: dict[str, nn.Module], features: int, classes: int) -> nn.Sequential:
    """Named stages and a head.

    The head keeps torch's usual random bias. Under heavy label noise the large-margin loss kills every
    feature of a net whose head has none, or one that starts at zero.
    """
    return nn.Sequential(
        OrderedDict(**stages, head=nn.Sequential(nn.Flatten(), nn.Linear(features, classes)))
    )


def can_fold(x: Tensor, weight: Tensor, stride: int, padding: int) -> bool:
    """Whether folding is possible, and worth it, for an ungrouped and undilated convolution."""
    sizes = (*weight.shape[2:], *(side + 2 * padding for side in x.shape[2:]))
    wanted = x.is_cpu and x.requires_grad and x.ndim == 4 and x.shape[1] <= 3 and stride > 1
    return wanted and all(size % stride == 0 for size in sizes)


def folded_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Compute a strided convolution as one of stride 1, with each stride x stride block folded into channels.

    CPU kernels work on eight or more channels at once, so the gradient at a one-channel image would otherwise
    cost as much as the whole rest of a small net.
    """
    padded = F.pad(x, [padding] * 4)
    return F.conv2d(F.pixel_unshuffle(padded, stride), F.pixel_unshuffle(weight, stride), bias)


class Stem(nn.Conv2d):
    """A 4 x 4 convolution of stride 2 that folds its input when a gradient there is wanted."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(channels, filters, 4, stride=2, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if can_fold(x, self.weight, 2, 1):
            return folded_conv2d(x, self.weight, self.bias, 2, 1)
        return super().forward(x)
