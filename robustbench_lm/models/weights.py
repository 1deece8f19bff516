"""Weights from a safetensors file or a torch checkpoint, under whatever wrappers saved them."""

import pickle
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from zipfile import is_zipfile

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from robustbench_lm.errors import InputError, describe

#: What DataParallel, DistributedDataParallel and torch.compile add to a name.
_WRAPPERS = ("module", "_orig_mod")
#: Where the settings and scores that trainers save beside the weights come from.
_BYSTANDERS: tuple[str, ...] = ("argparse.", "pathlib.", "datetime.", "numpy.", "torch.torch_version.")
_BYSTANDERS += ("lightning.", "lightning_fabric.", "pytorch_lightning.")
_TRAINER_STATE = ("optim", "callbacks", "loops", "scheduler", "lr_scheduler")
_DEEPEST = 4


class _Skipped:
    """Takes the place of an object that is not needed, so that none of its code is imported or run."""

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)

    def __setstate__(self, _state: Any) -> None:
        self.__dict__.clear()


def read_weights(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file, with the keys that lead to it joined by dots."""
    try:
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickle_tensors(path)
    except InputError:
        raise
    except Exception as error:
        reason = "" if isinstance(error, pickle.UnpicklingError) else f" {describe(error)}"
        raise InputError(
            f"damaged, or not a safetensors file or a state dict of plain tensors.{reason}"
        ) from None
    if not (tensors := dict(_flattened(content, "", _DEEPEST))):
        raise InputError("there is no state dict in it")
    return tensors


def _unpickle_tensors(path: Path) -> Any:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zipfile(path) else []
    if foreign := sorted(name for name in names if not name.startswith(_BYSTANDERS)):
        raise InputError(
            f"it holds pickled objects ({', '.join(foreign[:3])}), and loading those could run any code. "
            "Save only the weights: torch.save(model.state_dict(), FILE)"
        )
    stand_ins: list[Any] = [(OrderedDict if name.endswith("Dict") else _Skipped, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _flattened(content: Any, prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) and depth else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        else:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def under_key(tensors: Mapping[str, Tensor], key: str | None) -> dict[str, Tensor]:
    """The tensors under that key of the file, or all of them."""
    prefix = f"{key.removesuffix('.')}." if key else ""
    if not (chosen := {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}):
        tops = sorted({name.partition(".")[0] for name in tensors})
        raise InputError(f"there are no weights under the key {key!r}; there are under {', '.join(tops[:8])}")
    return chosen


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Fill all of `model` from the one place in the file that fits it. Returns notes for the reader."""
    if model.state_dict().keys() == tensors.keys():
        own, stored = {name: name for name in tensors}, dict(tensors)
    else:
        own = {_unwrapped(name): name for name in model.state_dict()}
        stored = {_unwrapped(name): tensor for name, tensor in tensors.items()}
        if len(stored) < len(tensors):
            raise InputError("it holds a wrapped and a bare copy of the weights; choose with --weights-key")
    prefix = _prefix(list(own), stored)
    inside = {name.removeprefix(prefix): tensor for name, tensor in stored.items() if name.startswith(prefix)}
    missing = [name for name in own if name not in inside and not name.endswith("num_batches_tracked")]
    if missing and {own[name] for name in missing} <= dict(model.named_buffers()).keys():
        raise InputError(
            f"the weights lack the model's buffers {', '.join(missing[:8])}. If those are constants, as for "
            "normalisation, register them with persistent=False."
        )
    try:
        model.load_state_dict({own.get(name, name): tensor for name, tensor in inside.items()})
    except RuntimeError as error:
        raise InputError(f"the weights do not fit the model: {' '.join(str(error).split()):.500}") from None
    # A wrapper's own normalisation, or a layer that the model lacks, would be lost without a word.
    beside = [name for name in stored if not name.startswith(prefix) and not name.startswith(_TRAINER_STATE)]
    note = (
        f"The weights come from under {prefix.removesuffix('.')!r}. The model has no place for the file's "
        f"{len(beside)} other tensors, such as {', '.join(beside[:3])}."
    )
    return (note,) if beside else ()


def _prefix(wanted: list[str], stored: Mapping[str, Tensor]) -> str:
    """What comes before the model's own names, such as Lightning's `state_dict.model.`."""
    if not wanted:
        raise InputError("the model has no weights to fill")
    known = set(wanted)
    cuts = ((name, at) for name in stored for at in range(len(name)) if at == 0 or name[at - 1] == ".")
    fits = Counter(name[:at] for name, at in cuts if name[at:] in known)
    if not fits:
        raise InputError(
            f"the weights do not fit the model: its names start with {wanted[0]!r}, "
            f"and the file's with {next(iter(stored))!r}"
        )
    best = sorted(start for start, count in fits.items() if count == max(fits.values()))
    if len(best) > 1 and best[0]:
        keys = " and ".join(start.removesuffix(".") for start in best)
        raise InputError(f"it holds several sets of weights, under {keys}; choose with --weights-key")
    return best[0]
