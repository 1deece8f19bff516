"""The model that a user names for `eval`."""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import torch
from torch import nn

from robustbench_lm.data.files import image_format_for
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.split import Split
from robustbench_lm.errors import InputError, describe, located, unknown, user_code
from robustbench_lm.models import boosters, hf_adapter
from robustbench_lm.models.adapters import Predictor, is_model
from robustbench_lm.models.checkpoint import input_spec_from, open_checkpoint
from robustbench_lm.models.classifier import Classifier, InputSpec
from robustbench_lm.models.exported import load_exported
from robustbench_lm.models.onnx_adapter import load_onnx
from robustbench_lm.models.preprocessing import Resized, changes
from robustbench_lm.models.timm_adapter import PREFIX, load_timm
from robustbench_lm.models.weights import load_weights, read_weights, under_key
from robustbench_lm.plugins import import_file
from robustbench_lm.seeds import seeded

#: Preprocessing is checked on this many of the user's examples.
_CHECKED = 16


@dataclass(frozen=True)
class UserModel:
    """A model that the user named. With `takes_scaled` it takes features in [0, 1], else a table's own values."""

    module: nn.Module
    input_spec: InputSpec
    takes_scaled: bool = False
    notes: tuple[str, ...] = ()
    #: A conversion of `module` that has gradients, if it has none of its own.
    converted: nn.Module | None = None
    #: It takes an image's pixels as whole numbers from 0 to 255.
    takes_levels: bool = False

    @property
    def image_format(self) -> ImageFormat:
        """What the model tells about the images that it takes. A first convolution tells their channels."""
        first = next((weight for weight in self.module.parameters() if weight.ndim > 1), torch.empty(0))
        channels = first.shape[1] if first.ndim == 4 and first.shape[1] in (1, 3) else None
        return (
            self.input_spec.image_format or image_format_for(self.input_spec.shape) or ImageFormat(channels)
        )

    def fitted(
        self, data: Split, mean: Sequence[float], std: Sequence[float], *, from_files: bool
    ) -> nn.Module:
        """The model behind all of its preprocessing, so that eps is in the units of the inputs as attacked.

        Images `from_files` passed through the model's own resizing and cropping as they were read.
        """
        model, fit, shape, own = self.module, self.image_format.fit, data.input_shape, self.input_spec.shape
        if (mean or std) and fit and isinstance(model, Classifier):
            mean, std, model = mean or model.mean.tolist(), std or model.std.tolist(), model.net
        elif (mean or std) and (fit or self.takes_levels or self.input_spec.origin):
            raise InputError("this model does its own normalisation; leave out --mean and --std")
        x = data.inputs(data.sample(_CHECKED))
        # Values outside [0, 1] are no pixels: the user has prepared them for the model.
        pixels = (len(shape) > 1 or getattr(data.x, "dtype", None) == torch.uint8) and x.equal(x.clamp(0, 1))
        model = normalised(model, mean, [1 / 255] if pixels and self.takes_levels else std, (own or shape)[0])
        arrays = pixels and not from_files and len(shape) == 3
        if fit and own and arrays and shape[0] in (1, own[0]) and (shape != own or changes(fit, shape)):
            return Resized(model, fit, own[0], x)
        if self.input_spec.shape not in (None, shape):
            raise InputError(
                f"the model takes inputs of shape {self.input_spec.shape}, and the data has {shape}"
            )
        return model


def load_model(
    reference: str,
    weights: Path | None = None,
    *,
    weights_key: str | None = None,
    device: torch.device | None = None,
) -> UserModel:
    """Load `file.py:NAME`, `package.module:NAME`, `timm:NAME`, `hf:NAME`, or a file that holds a whole model."""
    path, device = Path(reference), device or torch.device("cpu")
    if weights_key and not weights:
        raise InputError("--weights-key goes with --weights")
    if (read := _reader(path)) or reference.startswith(hf_adapter.PREFIX):
        if weights:
            raise InputError(f"{reference} holds its own weights, so --weights does not apply")
        if reference.startswith(hf_adapter.PREFIX) or not read:
            return UserModel(*hf_adapter.load_hf(reference.removeprefix(hf_adapter.PREFIX)))
        if not path.is_file():
            raise InputError(f"{reference}: no such file")
        return read(path, device)
    with located(weights):
        tensors = under_key(read_weights(weights), weights_key) if weights else None
    if reference.startswith(PREFIX):
        with seeded(0, "user's model"):
            classifier, input_spec = load_timm(reference.removeprefix(PREFIX), tensors)
        model, net = UserModel(classifier, input_spec), classifier.net
    else:
        model = _from_object(_call(reference))
        net = model.module
    with located(weights):
        return replace(model, notes=load_weights(net, tensors)) if tensors else model


def _reader(path: Path) -> Callable[[Path, torch.device], UserModel] | None:
    """The function that reads that kind of file, if it is one that holds a whole model."""
    if path.is_file() and is_zipfile(path):
        with suppress(BadZipFile, OSError), ZipFile(path) as archive:
            if any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist()):
                return _torchscript
    return _READERS.get(path.suffix.lower())


def _checkpoint(path: Path, _device: torch.device) -> UserModel:
    classifier, metadata = open_checkpoint(path)
    return UserModel(classifier, input_spec_from(metadata), takes_scaled=True)


def _torchscript(path: Path, device: torch.device) -> UserModel:
    try:
        with warnings.catch_warnings(action="ignore"):  # that the format is deprecated
            return UserModel(torch.jit.load(path, map_location=device), InputSpec())
    except RuntimeError as error:
        raise InputError(f"{path}: cannot load this TorchScript file: {describe(error)}") from None


def _onnx(path: Path, _device: torch.device) -> UserModel:
    with located(path):
        found = load_onnx(path)
    input_spec = InputSpec(tuple((str(name),) for name in found.classes), found.shape)
    model = replace(_from_object(found.model), input_spec=input_spec, takes_levels=found.takes_levels)
    if isinstance(found.converted, nn.Module):
        return replace(model, converted=found.converted)
    note = f"{path.name} cannot be converted to torch: {found.converted}"
    return replace(model, notes=(note,)) if isinstance(found.model, nn.Module) else model


def _pickled(path: Path, _device: torch.device) -> UserModel:
    import joblib

    sys.path.append(str(Path.cwd()))  # where the classes that it names may be
    with user_code(f"cannot load {path}"):
        return _from_object(joblib.load(path))


_READERS: dict[str, Callable[[Path, torch.device], UserModel]] = {
    ".safetensors": _checkpoint,
    ".pt2": lambda path, device: UserModel(*load_exported(path, device)),
    ".onnx": _onnx,
    **dict.fromkeys((".joblib", ".pkl", ".pickle"), _pickled),
    **dict.fromkeys(boosters.SUFFIXES, lambda path, _device: _from_object(boosters.load_booster(path))),
}


def _from_object(model: Any) -> UserModel:
    if isinstance(model, nn.Module):
        return UserModel(model, InputSpec())
    predictor = Predictor(model)
    return UserModel(predictor, InputSpec(tuple((name,) for name in predictor.classes)))


def _call(reference: str) -> Any:
    """The object that `reference` names, or what it returns if it is a function that needs no argument."""
    source, colon, name = reference.rpartition(":")
    if not colon and Path(reference).suffix.lower() in (".pt", ".pth", ".ckpt", ".bin"):
        if not Path(reference).is_file():
            raise InputError(f"{reference}: no such file")
        raise InputError(
            f"{reference} is no TorchScript file, so it can only give weights. Name the architecture too: "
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
        model = getattr(module, name)
        if inspect.isclass(model) or (not isinstance(model, nn.Module) and _needs_no_argument(model)):
            model = model()
        if not is_model(model):
            raise InputError(
                f"expected a torch.nn.Module, a function of arrays or an estimator, not {type(model).__name__}"
            )
    return model


def _needs_no_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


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
