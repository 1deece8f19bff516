"""Layers that the built-in architectures share."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.config.settings import KEYED_IF_SET

ActivationName = Literal["relu", "gelu", "silu"]
Activation = Annotated[ActivationName, KEYED_IF_SET]
ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU}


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


def is_thin(x: Tensor, weight: Tensor, stride: int) -> bool:
    """Whether `unfolded_conv2d` is the faster way to an ungrouped and undilated convolution and its gradient."""
    wanted = x.is_cpu and x.requires_grad and x.ndim == 4
    return wanted and x.shape[1] <= (3 if stride > 1 else 1) and weight.shape[1:].numel() <= 48


def unfolded_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """Compute a convolution as a matrix product with the gathered patches (im2col), in the layout of `weight`.

    CPU kernels work on eight or more channels at once, so the gradient at a one-channel image would otherwise
    cost as much as the whole rest of a small net.
    """
    x, filters, count = F.pad(x, [padding] * 4), weight.flatten(1), len(x)
    places = torch.arange(x.shape[1:].numel()).view(x.shape[1:])
    places = places.unfold(1, weight.shape[2], stride).unfold(2, weight.shape[3], stride)
    sides = places.shape[1:3]

    def patches(*order: int) -> Tensor:
        return x.flatten(1).gather(1, places.permute(order).flatten().expand(count, -1))

    if weight.stride(1) == 1:  # channels last
        output = F.linear(patches(1, 2, 0, 3, 4).view(count, *sides, filters.shape[1]), filters, bias)
        return output.movedim(3, 1)
    columns = patches(0, 3, 4, 1, 2).view(count, filters.shape[1], sides.numel())
    filters = filters.expand(count, -1, -1)
    output = filters.bmm(columns) if bias is None else bias[:, None].baddbmm(filters, columns)
    return output.unflatten(2, sides)


class Stem(nn.Conv2d):
    """A 4 x 4 convolution of stride 2 that unfolds its input when a gradient there is wanted."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__(channels, filters, 4, stride=2, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if is_thin(x, self.weight, 2):
            return unfolded_conv2d(x, self.weight, self.bias, 2, 1)
        return super().forward(x)


class Flatten(nn.Flatten):
    """Hands the gradient back in its input's layout. A CPU is several times slower on a mix of two layouts."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.requires_grad and not x.is_contiguous():
            x.register_hook(_channels_last)
        return super().forward(x)


def _channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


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
