"""A network with its input normalisation, and what a model file says about its inputs and outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from robustbench_lm.data.class_map import Outputs
from robustbench_lm.data.content import SeenExamples
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.errors import InputError, user_code
from robustbench_lm.models.parts import Whitening
from robustbench_lm.registry import Spec
from robustbench_lm.threat.columns import Schema

Shape = tuple[int, ...]
Builder = Callable[[Shape, int], nn.Module]


class Classifier(nn.Module):
    """A network behind its normalisation. It takes inputs in [0, 1], so eps always means the same thing."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.standardised(x))

    def standardised(self, x: Tensor) -> Tensor:
        per_channel = (-1, *[1] * (x.ndim - 2))
        return (x - self.mean.view(per_channel)) / self.std.view(per_channel)

    def fit_normalisation(self, x: Tensor) -> None:
        """Standardise each channel, or each feature of a vector, by these training inputs, and fit any whitening."""
        std, mean = torch.std_mean(x.transpose(0, 1).flatten(1), dim=1)
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 1e-6, 1))
        for layer in self.net.modules():
            if isinstance(layer, Whitening):
                layer.fit(self.standardised(x))


def build_classifier(spec: Spec, input_shape: Shape, classes: int) -> Classifier:
    """A freshly initialised model, drawn from the global generator."""
    with user_code(f"model {spec.name}"):
        net = spec.build()(input_shape, classes)
    if not isinstance(net, nn.Module):
        raise InputError(f"model {spec.name}: expected a torch.nn.Module, not {type(net).__name__}")
    return Classifier(net, [0.0] * input_shape[0], [1.0] * input_shape[0])


def image_shape(shape: Shape, *, least: int) -> tuple[int, int, int]:
    if len(shape) != 3 or min(shape[1:]) < least:
        raise InputError(f"needs images of at least {least} x {least} pixels, not inputs of shape {shape}")
    return shape[0], shape[1], shape[2]


@dataclass(frozen=True)
class Origin:
    """The data that `run` trained a model on: the training split's fingerprint, and what is known of a user's file."""

    train: str
    schema: Schema | None = None
    label: str | None = None
    seen: SeenExamples | None = None


@dataclass(frozen=True)
class InputSpec:
    """What a model file says about its inputs and outputs. Whatever it does not state is empty."""

    outputs: Outputs = ()
    shape: tuple[int, ...] | None = None
    image_format: ImageFormat | None = None
    origin: Origin | None = None
