"""The model that a user names for `eval`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from safetensors.torch import load_file
from torch import nn

from robustbench_lm.errors import InputError, describe, located, unknown
from robustbench_lm.models.checkpoint import load_checkpoint
from robustbench_lm.models.classifier import Classifier
from robustbench_lm.registry import import_file
from robustbench_lm.seeds import seeded


def load_model(reference: str, weights: Path | None = None) -> nn.Module:
    """`file.py:function`, `package.module:function`, or a checkpoint that `run` wrote."""
    if reference.endswith(".safetensors"):
        if not Path(reference).is_file():
            raise InputError(f"{reference}: no such file")
        model: nn.Module = load_checkpoint(reference)
    else:
        model = _call(reference)
    if weights:
        with located(weights):
            try:
                model.load_state_dict(load_file(weights))
            except Exception as error:
                raise InputError(f"cannot load these safetensors weights: {describe(error)}") from error
    return model


def _call(reference: str) -> nn.Module:
    source, colon, name = reference.rpartition(":")
    if not colon:
        raise InputError(f"{reference}: name the function that returns the model, as in model.py:build")
    if source.endswith(".py"):
        module = import_file(Path(source))
    else:
        sys.path.append(str(Path.cwd()))  # as `python -m` would
        try:
            module = import_module(source)
        except Exception as error:
            raise InputError(f"cannot import {source}: {describe(error)}") from error
    with located(reference):
        if not hasattr(module, name):
            raise unknown(
                "function",
                name,
                [key for key, value in vars(module).items() if callable(value) and key[0] != "_"],
            )
        try:
            with seeded(0, "user's model"):
                model = getattr(module, name)()
        except Exception as error:
            raise InputError(describe(error)) from error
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
