"""The model that a user names for `eval`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

from robustbench_lm.data.files import image_format_for
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.scaling import Scale
from robustbench_lm.errors import InputError, located, unknown, user_code
from robustbench_lm.models.checkpoint import input_spec_from, open_checkpoint
from robustbench_lm.models.classifier import Classifier, InputSpec
from robustbench_lm.models.exported import load_exported
from robustbench_lm.models.timm_adapter import PREFIX, Resized, load_timm
from robustbench_lm.models.weights import load_weights, read_weights, under_key
from robustbench_lm.plugins import import_file
from robustbench_lm.seeds import seeded


@dataclass(frozen=True)
class UserModel:
    """A model that the user named. With `takes_scaled` it takes features in [0, 1], else a table's own values."""

    module: nn.Module
    input_spec: InputSpec
    takes_scaled: bool = False
    notes: tuple[str, ...] = ()

    @property
    def image_format(self) -> ImageFormat:
        """What the model tells about the images that it takes. A first convolution tells their channels."""
        first = next((weight for weight in self.module.parameters() if weight.ndim > 1), torch.empty(0))
        channels = first.shape[1] if first.ndim == 4 and first.shape[1] in (1, 3) else None
        return (
            self.input_spec.image_format or image_format_for(self.input_spec.shape) or ImageFormat(channels)
        )

    def resizes(self, shape: tuple[int, ...]) -> bool:
        """Whether images of that shape must first pass through the model's own resizing."""
        return self.image_format.fit is not None and len(shape) == 3 and shape != self.input_spec.shape

    def fitted(
        self, shape: tuple[int, ...], scale: Scale | None, mean: Sequence[float], std: Sequence[float]
    ) -> nn.Module:
        """The model behind all of its preprocessing, so that eps is in the units of the inputs as attacked."""
        model, fit = self.module, self.image_format.fit
        if (mean or std) and self.input_spec.origin:
            raise InputError(
                "a model that `run` trained does its own normalisation; leave out --mean and --std"
            )
        if (mean or std) and fit and isinstance(model, Classifier):
            mean, std, model = mean or model.mean.tolist(), std or model.std.tolist(), model.net
        model = normalised(model, mean, std, (self.input_spec.shape or shape)[0])
        if fit and self.input_spec.shape and self.resizes(shape):
            return Resized(model, fit, self.input_spec.shape[0])
        if self.input_spec.shape not in (None, shape):
            raise InputError(
                f"the model takes inputs of shape {self.input_spec.shape}, and the data has {shape}"
            )
        if scale and not self.takes_scaled:
            offsets = [-low / span for low, span in zip(scale.low, scale.span, strict=True)]
            return Classifier(model, offsets, [1 / span for span in scale.span])
        return model


def load_model(
    reference: str,
    weights: Path | None = None,
    *,
    weights_key: str | None = None,
    device: torch.device | None = None,
) -> UserModel:
    """`file.py:function`, `package.module:function`, `timm:NAME`, a .pt2 export, or a checkpoint of `run`."""
    suffix = Path(reference).suffix.lower()
    if weights_key and not weights:
        raise InputError("--weights-key goes with --weights")
    if suffix in (".safetensors", ".pt2"):
        if not Path(reference).is_file():
            raise InputError(f"{reference}: no such file")
        if weights:
            raise InputError(f"{reference} holds its own weights, so --weights does not apply")
        if suffix == ".pt2":
            return UserModel(*load_exported(Path(reference), device or torch.device("cpu")))
        classifier, metadata = open_checkpoint(Path(reference))
        return UserModel(classifier, input_spec_from(metadata), takes_scaled=True)
    with located(weights):
        tensors = under_key(read_weights(weights), weights_key) if weights else None
    if reference.startswith(PREFIX):
        with seeded(0, "user's model"):
            classifier, input_spec = load_timm(reference.removeprefix(PREFIX), tensors)
        model, net = UserModel(classifier, input_spec), classifier.net
    else:
        net = _call(reference)
        model = UserModel(net, InputSpec())
    with located(weights):
        return replace(model, notes=load_weights(net, tensors)) if tensors else model


def _call(reference: str) -> nn.Module:
    source, colon, name = reference.rpartition(":")
    if not colon and Path(reference).suffix.lower() in (".pt", ".pth", ".ckpt", ".bin"):
        raise InputError(
            f"{reference} can only give weights. Name the architecture too: "
            f"model.py:build --weights {reference}, or timm:NAME --weights {reference}"
        )
    if not colon:
        raise InputError(f"{reference}: name the function that returns the model, as in model.py:build")
    if source.endswith(".py"):
        module = import_file(Path(source))
    else:
        sys.path.append(str(Path.cwd()))  # as `python -m` would
        with user_code(f"cannot import {source}"), seeded(0, "user's file"):
            module = import_module(source)
    with located(reference):
        if not hasattr(module, name):
            raise unknown(
                "function",
                name,
                [key for key, value in vars(module).items() if callable(value) and key[0] != "_"],
            )
    with user_code(reference), seeded(0, "user's model"):
        model = getattr(module, name)()
        if not isinstance(model, nn.Module):
            raise InputError(f"the function must return a torch.nn.Module, not {type(model).__name__}")
    return model


def normalised(model: nn.Module, mean: Sequence[float], std: Sequence[float], channels: int) -> nn.Module:
    """`model` behind its normalisation, so that eps is in the units of the raw inputs."""
    if not (mean or std):
        return model
    for flag, values in (("--mean", mean), ("--std", std)):
        if len(values) not in (0, 1, channels):
            raise InputError(f"{flag} has {len(values)} values, and the inputs have {channels} channels")
    if any(value <= 0 for value in std):
        raise InputError("--std must be above 0")
    return Classifier(model, mean or [0.0], std or [1.0])
