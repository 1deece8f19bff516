"""The nets of the large-margin paper (Elsayed et al. 2018) and the L-Softmax paper (Liu et al. 2016)."""

from torch import nn

from robustbench_lm.models.classifier import Builder, Shape, image_shape
from robustbench_lm.models.parts import ACTIVATIONS, Activation, ActivationName, dense, staged
from robustbench_lm.registry import register


@register.model("large-margin-mnist")
def large_margin_mnist(*, batch_norm: bool = False, activation: Activation = "relu") -> Builder:
    """Two pooled 5 x 5 convolutions (32, 64) and a dense layer of 512: conv1, conv2, dense."""

    def pooled(inputs: int, outputs: int) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, 5, padding=2, bias=not batch_norm)
        return nn.Sequential(
            conv, ACTIVATIONS[activation](), nn.MaxPool2d(2), *[nn.BatchNorm2d(outputs)] * batch_norm
        )

    def build(shape: Shape, classes: int) -> nn.Module:
        channels, rows, columns = image_shape(shape, least=4)
        flat = 64 * (rows // 4) * (columns // 4)
        stages = {"conv1": pooled(channels, 32), "conv2": pooled(32, 64)}
        return staged(stages | {"dense": dense(flat, 512, activation)}, 512, classes)

    return build


@register.model("l-softmax-mnist")
def l_softmax_mnist(*, activation: Activation = "relu") -> Builder:
    """Three pooled stages of three 3 x 3 convolutions, with batch norm: stem, stage1 to stage3, dense."""
    return _l_softmax_net(3, activation)


@register.model("l-softmax-cifar")
def l_softmax_cifar(*, activation: Activation = "relu") -> Builder:
    """Three pooled stages of four 3 x 3 convolutions, with batch norm: stem, stage1 to stage3, dense."""
    return _l_softmax_net(4, activation)


def _l_softmax_net(convolutions: int, activation: ActivationName) -> Builder:
    def conv(inputs: int, outputs: int) -> nn.Module:
        layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs), ACTIVATIONS[activation]())

    def build(shape: Shape, classes: int) -> nn.Module:
        channels, rows, columns = image_shape(shape, least=8)
        stages = {"stem": conv(channels, 64)}
        for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256)], 1):
            rest = [conv(width, width) for _ in range(convolutions - 1)]
            stages[f"stage{number}"] = nn.Sequential(conv(inputs, width), *rest, nn.MaxPool2d(2))
        flat = 256 * (rows // 8) * (columns // 8)
        stages["dense"] = nn.Sequential(nn.Flatten(), nn.Linear(flat, 512, bias=False), nn.BatchNorm1d(512))
        return staged(stages, 512, classes)

    return build
