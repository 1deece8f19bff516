"""Everything that a loss remembers between steps: weights, buffers, plain attributes, closures and optimisers."""

import sys
import uuid
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from robustbench_lm.dependencies import Dependencies
from robustbench_lm.errors import BenchError, is_user_code
from robustbench_lm.store import Record, content_key

_MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}
_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}


class NotRestorableError(BenchError):
    """A loss holds something that cannot be given its saved value."""


def capture(loss: Any, model: nn.Module) -> Record:
    """Describe the state of `loss` as JSON and arrays. What cannot be saved is described by its fingerprint."""
    arrays: dict[str, np.ndarray] = {}
    seen = {id(part) for part in (*model.modules(), *model.parameters(), *model.buffers())}

    def describe(value: Any) -> list[Any]:
        if type(value) in _SCALARS:
            return ["scalar", value]
        if id(value) in seen or isinstance(value, type | ModuleType):
            return ["elsewhere"]
        if isinstance(value, Tensor):
            arrays[name := str(len(arrays))] = _as_bytes(value)
            return ["tensor", name, str(value.dtype).removeprefix("torch."), list(value.shape), value.is_cpu]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            arrays[name := str(len(arrays))] = np.array(value)
            return ["array", name]
        if type(value) in _SEQUENCES.values():
            return [type(value).__name__, [describe(item) for item in value]]
        if isinstance(value, dict) and all(type(key) in _SCALARS for key in value):
            return ["dict", [[key, describe(item)] for key, item in value.items()]]
        if isinstance(value, optim.Optimizer | optim.lr_scheduler.LRScheduler):
            return ["state_dict", describe(value.state_dict())]
        if (members := _members(value)) is None:
            return ["fingerprint", Dependencies().add(value).digest]
        seen.add(id(value))
        return ["object", {name: describe(member) for name, member in members.items()}]

    try:
        return Record({"state": describe(loss)}, arrays)
    except (RuntimeError, TypeError):  # as for a sparse tensor, or a list that holds itself
        return Record({"state": ["fingerprint", uuid.uuid4().hex]})


def load(saved: Record, loss: Any, device: torch.device) -> None:
    """Give `loss` as much of a captured state as it can take. Tensors are written in place, so views stay views."""

    def loaded(description: list[Any], current: Any) -> Any:
        match description:
            case ["scalar", value]:
                return value
            case ["tensor", name, dtype, shape, on_cpu]:
                tensor = torch.tensor(saved.arrays[name]).view(getattr(torch, dtype)).reshape(shape)
                if isinstance(current, Tensor) and (current.shape, current.dtype) == (
                    tensor.shape,
                    tensor.dtype,
                ):
                    current.detach().copy_(tensor)
                    return current
                return tensor.to("cpu" if on_cpu else device)
            case ["array", name]:
                return saved.arrays[name].copy()[()]
            case ["list" | "tuple" as kind, items]:
                held = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
                values = [loaded(item, held.get(place)) for place, item in enumerate(items)]
                if kind == "list" and isinstance(current, list):
                    current[:] = values
                    return current
                return _SEQUENCES[kind](values)
            case ["dict", items]:
                held = current if isinstance(current, dict) else {}
                entries = {key: loaded(item, held.get(key)) for key, item in items}
                held.clear()
                held.update(entries)
                return held
            case ["state_dict", state] if current is not None:
                current.load_state_dict(loaded(state, None))
            case ["object", members] if (found := _members(current)) is not None:
                for name, member in members.items():
                    if (value := loaded(member, found.get(name))) is not found.get(name, ...):
                        _assign(current, name, value)
        return current

    with suppress(RuntimeError, AttributeError, TypeError, ValueError):  # which `check` then finds
        loaded(saved.metadata["state"], loss)


def check(saved: Record, loss: Any, model: nn.Module) -> None:
    """Refuse to go on unless `loss` has exactly the captured state."""
    if content_key(capture(loss, model)) != content_key(saved):
        raise NotRestorableError(
            "the loss keeps state that cannot be restored, such as a random generator of its own or a module "
            "that it makes after prepare"
        )


def move(loss: Any, device: torch.device) -> None:
    """Move a module to the device, with the tensors that it has as plain attributes."""
    for module in loss.to(device).modules() if isinstance(loss, nn.Module) else ():
        vars(module).update({k: v.to(device) for k, v in vars(module).items() if isinstance(v, Tensor)})


def _as_bytes(tensor: Tensor) -> np.ndarray:
    """A copy of the tensor's bytes, since NumPy has no bfloat16."""
    return (
        tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    )


def _members(value: Any) -> dict[str, Any] | None:
    """The variables of a module, a function, or a plain object of the user's. None if its state is not in variables."""
    if isinstance(value, nn.Module):
        own = {name: member for name, member in vars(value).items() if name not in _MODULE_INTERNALS}
        return dict(sorted((own | value._parameters | value._buffers | value._modules).items()))
    if isinstance(value, FunctionType):
        cells = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                cells[name] = cell.cell_contents
        return cells | vars(value)
    if isinstance(value, MethodType):
        return {"__self__": value.__self__}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords} | vars(value)
    plain = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    return dict(sorted(vars(value).items())) if plain and not _is_from_library(type(value)) else None


def _is_from_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(file and not is_user_code(file) and not kind.__module__.startswith("robustbench_lm."))


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, FunctionType) and name in holder.__code__.co_freevars:
        (holder.__closure__ or ())[holder.__code__.co_freevars.index(name)].cell_contents = value
    elif isinstance(holder, nn.Module) and name in holder._buffers:
        holder._buffers[name] = value
    elif name in vars(holder) or not hasattr(holder, name):
        vars(holder)[name] = value
