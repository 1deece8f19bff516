"""A strided convolution of a grey or colour image, arranged for a fast gradient at the input.

CPU kernels work on eight or more channels at once, so the gradient at a one-channel image costs as much
as the whole rest of a small net. Folding each stride x stride block of pixels into channels gives the
same convolution with stride 1 and four times the channels.
"""

import torch.nn.functional as F
from torch import Tensor, nn


def can_fold(x: Tensor, weight: Tensor, stride: int, padding: int) -> bool:
    """Whether folding is possible, and worth it, for an ungrouped and undilated convolution."""
    sizes = (*weight.shape[2:], *(side + 2 * padding for side in x.shape[2:]))
    wanted = x.is_cpu and x.requires_grad and x.ndim == 4 and x.shape[1] <= 3 and stride > 1
    return wanted and all(size % stride == 0 for size in sizes)


def folded_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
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
