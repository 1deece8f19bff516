"""Layers that the built-in architectures share."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.config.settings import ADDED

ActivationName = Literal["relu", "gelu"]
#: The setting `activation`, as the released models have gained it.
Activation = Annotated[ActivationName, ADDED]
ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "gelu": nn.GELU}


def dense(inputs: int, outputs: int, activation: ActivationName) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs), ACTIVATIONS[activation]())


def staged(stages: Mapping[str, nn.Module], features: int, classes: int) -> nn.Sequential:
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


class Whitening(nn.Module):
    """A frozen 2 x 2 convolution that decorrelates the training images' patches, and also gives the negatives."""

    weight: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        filters = torch.eye(4 * channels).view(-1, channels, 2, 2)
        self.register_buffer("weight", torch.cat([filters, -filters]))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight)

    def fit(self, x: Tensor) -> None:
        """Take the filters from the patches of these standardised images."""
        patches = F.unfold(x, 2)
        moments = (patches @ patches.mT).double().mean(0) / patches.shape[2]
        variances, directions = torch.linalg.eigh(moments.cpu())
        # An eigenvector's sign is the library's choice, and would make the start differ between machines.
        directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
        filters = (directions / (variances + 5e-4).sqrt()).T
        self.weight.copy_(torch.cat([filters, -filters]).view(self.weight.shape))
