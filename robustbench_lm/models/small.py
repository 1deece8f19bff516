"""Models that train in seconds on a CPU."""

import math

from pydantic import PositiveInt
from torch import nn

from robustbench_lm.models.classifier import Builder, Shape, image_shape
from robustbench_lm.models.parts import ACTIVATIONS, Activation, Flatten, Stem, dense, staged
from robustbench_lm.registry import register


@register.model("linear")
def linear() -> Builder:
    """Logistic regression."""

    def build(shape: Shape, classes: int) -> nn.Module:
        return staged({}, math.prod(shape), classes)

    return build


@register.model("mlp")
def mlp(*, width: PositiveInt = 256, depth: PositiveInt = 2, activation: Activation = "relu") -> Builder:
    """`depth` hidden layers: dense1, dense2, ..."""

    def build(shape: Shape, classes: int) -> nn.Module:
        sizes = [math.prod(shape), *[width] * (depth - 1)]
        stages = {f"dense{i}": dense(size, width, activation) for i, size in enumerate(sizes, 1)}
        return staged(stages, width, classes)

    return build


@register.model("cnn-small")
def cnn_small(
    *, width: PositiveInt = 16, features: PositiveInt = 100, activation: Activation = "relu"
) -> Builder:
    """Two 4 x 4 convolutions of stride 2 and a dense layer: conv1, conv2, dense."""

    def build(shape: Shape, classes: int) -> nn.Module:
        channels, rows, columns = image_shape(shape, least=4)
        flat = 2 * width * (rows // 4) * (columns // 4)
        stages: dict[str, nn.Module] = {
            "conv1": nn.Sequential(Stem(channels, width), ACTIVATIONS[activation]()),
            "conv2": nn.Sequential(
                nn.Conv2d(width, 2 * width, 4, stride=2, padding=1), ACTIVATIONS[activation]()
            ),
            "dense": nn.Sequential(Flatten(), nn.Linear(flat, features), ACTIVATIONS[activation]()),
        }
        return staged(stages, features, classes)

    return build
