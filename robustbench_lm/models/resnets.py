"""Residual nets for small images: a 3 x 3 stem and no early pooling."""

from typing import Annotated

from pydantic import AfterValidator, PositiveInt
from torch import Tensor, nn

from robustbench_lm.models.classifier import Builder, Shape, image_shape
from robustbench_lm.models.parts import ACTIVATIONS, Activation, ActivationName, staged
from robustbench_lm.registry import register


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


def _activated(channels: int, activation: ActivationName) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), ACTIVATIONS[activation]())


class BasicBlock(nn.Module):
    """He et al. 2016: the activation follows the sum."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: ActivationName = "relu") -> None:
        super().__init__()
        first, second = _conv(inputs, outputs, stride=stride), _conv(outputs, outputs)
        self.branch = nn.Sequential(first, _activated(outputs, activation), second, nn.BatchNorm2d(outputs))
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
        self.activation = ACTIVATIONS[activation]()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.branch(x) + self.shortcut(x))


class PreActivationBlock(nn.Module):
    """The activations come before the convolutions, as in wide ResNets (Zagoruyko and Komodakis 2016)."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: ActivationName = "relu") -> None:
        super().__init__()
        self.activation = _activated(inputs, activation)
        first, second = _conv(inputs, outputs, stride=stride), _conv(outputs, outputs)
        self.branch = nn.Sequential(first, _activated(outputs, activation), second)
        self.shortcut = _conv(inputs, outputs, 1, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        active = self.activation(x)
        return self.branch(active) + (x if self.shortcut is None else self.shortcut(active))


def _stages(
    block: type[BasicBlock | PreActivationBlock], widths: list[int], blocks: int, activation: ActivationName
) -> dict[str, nn.Module]:
    """Build the residual stages. `widths` starts with the stem's, and each stage after the first halves the image."""
    return {
        f"stage{i}": nn.Sequential(
            block(widths[i - 1], widths[i], 1 if i == 1 else 2, activation),
            *(block(widths[i], widths[i], 1, activation) for _ in range(blocks - 1)),
        )
        for i in range(1, len(widths))
    }


@register.model("resnet18")
def resnet18(*, activation: Activation = "relu") -> Builder:
    """ResNet-18 as it is used on CIFAR: stem, stage1 to stage4."""

    def build(shape: Shape, classes: int) -> nn.Module:
        stem = nn.Sequential(_conv(image_shape(shape, least=8)[0], 64), _activated(64, activation))
        stages = _stages(BasicBlock, [64, 64, 128, 256, 512], 2, activation)
        return staged({"stem": stem, **stages, "pool": nn.AdaptiveAvgPool2d(1)}, 512, classes)

    return build


@register.model("preact-resnet18")
def preact_resnet18(*, activation: ActivationName = "relu") -> Builder:
    """The pre-activation ResNet-18 that is usual in adversarial training: stem, stage1 to stage4, pool."""

    def build(shape: Shape, classes: int) -> nn.Module:
        stem = _conv(image_shape(shape, least=8)[0], 64)
        stages = _stages(PreActivationBlock, [64, 64, 128, 256, 512], 2, activation)
        pool = nn.Sequential(_activated(512, activation), nn.AdaptiveAvgPool2d(1))
        return staged({"stem": stem, **stages, "pool": pool}, 512, classes)

    return build


def _wide_depth(depth: int) -> int:
    if depth < 10 or depth % 6 != 4:
        raise ValueError(f"should be 6n + 4, such as 16, 28 or 58, not {depth}")
    return depth


@register.model("wide-resnet")
def wide_resnet(
    *,
    depth: Annotated[int, AfterValidator(_wide_depth)] = 28,
    widen: PositiveInt = 10,
    activation: Activation = "relu",
) -> Builder:
    """A wide ResNet: stem, stage1 to stage3, pool."""

    def build(shape: Shape, classes: int) -> nn.Module:
        stem, features = _conv(image_shape(shape, least=4)[0], 16), 64 * widen
        stages = _stages(
            PreActivationBlock, [16, 16 * widen, 32 * widen, features], (depth - 4) // 6, activation
        )
        pool = nn.Sequential(_activated(features, activation), nn.AdaptiveAvgPool2d(1))
        return staged({"stem": stem, **stages, "pool": pool}, features, classes)

    return build
