"""Everything that a model, a loss or an optimiser remembers between steps, as JSON and arrays.

That is whatever its variables reach: weights, gradients, attributes, closures, and the globals and classes of the
user's code. Nothing is unpickled, so a saved state is loaded into objects that were built afresh.
"""

import copy
import gc
import json
import random
import sys
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn, optim

from robustbench_lm.dependencies import Dependencies, names_in
from robustbench_lm.errors import BenchError, is_user_code
from robustbench_lm.registry import plug_ins
from robustbench_lm.store import Record, content_key

_SCALARS = (type(None), bool, int, float, str)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MODULE_INTERNALS = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_ABSENT = object()
#: Where a variable is: in a dictionary under a key, or in another object under an attribute.
_Variable = tuple[Any, str]


class NotRestorableError(BenchError):
    """A training holds something that cannot be given its saved value."""


def capture(thing: Any) -> Record:
    """Describe the state of `thing`. What cannot be saved is described by its fingerprint."""
    try:
        return _State(thing).record
    except RecursionError:
        return Record({"state": ["scalar", uuid.uuid4().hex]})


def restore(saved: Record, thing: Any, device: torch.device) -> None:
    """Give `thing` exactly the captured state, or leave it as it is and raise `NotRestorableError`."""
    before = _State(thing, fingerprints=False)
    with suppress(RuntimeError, AttributeError, TypeError, ValueError):  # which the comparison then finds
        _Loader(saved, device, {}).load(saved.metadata["state"], thing)
    if content_key(capture(thing)) != content_key(saved):
        before.put_back()
        raise NotRestorableError(
            "it keeps state that cannot be restored, such as an iterator, or a module or optimiser that it makes "
            "after prepare"
        )


@contextmanager
def restoring(thing: Any, leave_out: nn.Module | None = None) -> Iterator[None]:
    """Undo what the block does to the variables, containers and tensors that `thing` reaches."""
    before = _State(thing, leave_out, fingerprints=False)
    try:
        yield
    finally:
        before.put_back()


def move(loss: Any, device: torch.device) -> None:
    """Move a module to the device, with the tensors that it has as plain attributes."""
    for module in loss.to(device).modules() if isinstance(loss, nn.Module) else ():
        vars(module).update({k: v.to(device) for k, v in vars(module).items() if isinstance(v, Tensor)})


class _State:
    """Numbers the objects that `thing` reaches, and describes each where it is first met."""

    def __init__(self, thing: Any, leave_out: nn.Module | None = None, *, fingerprints: bool = True) -> None:
        self.thing, self.fingerprints = thing, fingerprints
        self.objects: list[Any] = (
            [*leave_out.modules(), *leave_out.state_dict(keep_vars=True).values()]
            if leave_out is not None
            else []
        )
        self.numbers = {id(part): number for number, part in enumerate(self.objects)}
        self.arrays: dict[str, np.ndarray] = {}
        self.memories: dict[int, int] = {}
        self.record = Record({"state": self.describe(thing)}, self.arrays)

    def put_back(self) -> None:
        loader = _Loader(self.record, torch.device("cpu"), dict(enumerate(self.objects)))
        loader.load(self.record.metadata["state"], self.thing)

    def describe(self, value: Any) -> list[Any]:
        if type(value) in _SCALARS:  # a dictionary may have the `id` of a weight as a key
            return (
                ["id", self.numbers[value]]
                if type(value) is int and value in self.numbers
                else ["scalar", value]
            )
        if id(value) in self.numbers:
            return ["again", self.numbers[id(value)]]
        number = len(self.objects)
        self.objects.append(value)
        if not isinstance(value, tuple | np.generic):  # whether two equal constants are one is chance
            self.numbers[id(value)] = number
        return [number, type(value).__name__, *self._content(value, str(number))]

    def _content(self, value: Any, name: str) -> list[Any]:
        if type(value) in (list, tuple):
            return ["items", list(map(self.describe, value))]
        if isinstance(value, dict):
            return ["entries", [[self.describe(key), self.describe(item)] for key, item in value.items()]]
        if (
            isinstance(value, np.ndarray | np.generic)
            and value.dtype.kind in "biuf"
            and not isinstance(value, np.memmap)
        ):
            self.arrays[name] = np.array(value)
            return ["array", None]
        if (variables := _variables(value)) is None:
            if (
                not self.fingerprints
                and type(value).__module__ in ("itertools", "builtins")
                and isinstance(value, Iterator)
            ):
                with suppress(TypeError):  # as a generator cannot be
                    self.objects[int(name)] = copy.copy(value)
            return ["fingerprint", self.fingerprints and Dependencies().add(_cached(value)).digest]
        held = ((label, _read(variable)) for label, variable in sorted(variables.items()))
        described = {label: self.describe(item) for label, item in held if item is not _ABSENT}
        if not isinstance(value, Tensor):
            return ["variables", described]
        self.arrays[name] = _as_bytes(value)
        memory = self.memories.setdefault(value.untyped_storage().data_ptr(), len(self.memories))
        form = [str(value.dtype).removeprefix("torch."), list(value.shape), _layout(value), value.is_cpu]
        return ["tensor", [*form, value.requires_grad, memory, described]]


class _Loader:
    """Loads a description, in place wherever it can, so that views stay views and what was shared stays shared.

    `objects` has by its number each object that is known to be the one described.
    """

    def __init__(self, saved: Record, device: torch.device, objects: dict[int, Any]) -> None:
        self.arrays, self.device, self.objects = saved.arrays, device, objects
        self.taken: set[int] = set()

    def load(self, description: list[Any], current: Any) -> Any:
        """The described value, which is `current` if that could be made to fit."""
        match description:
            case ["scalar", value]:
                return current if type(current) is type(value) and repr(current) == repr(value) else value
            case ["again" | "id" as kind, number]:
                return self.objects.get(number) if kind == "again" else id(self.objects.get(number))
        number, kind, form, content = description
        current = self.objects.get(number, None if id(current) in self.taken else current)
        if form == "tensor":
            current = self._tensor(self.arrays[str(number)], kind, current, *content[:5])
        elif form == "array":
            current = _array(self.arrays[str(number)], current)
        elif kind in ("list", "dict") and type(current).__name__ != kind:
            current = [] if kind == "list" else {}
        self.objects[number] = current
        self.taken |= set() if isinstance(current, tuple) else {id(current)}
        if form == "items":
            held = dict(enumerate(current)) if isinstance(current, list | tuple) else {}
            items = [self.load(item, held.get(place)) for place, item in enumerate(content)]
            if kind == "tuple":
                return (
                    current
                    if list(map(id, items)) == list(map(id, held.values())) and current is not None
                    else tuple(items)
                )
            current[:] = items
        elif form == "entries":
            entries = [(k := self.load(key, None), self.load(item, current.get(k))) for key, item in content]
            if len(entries) != len(current) or any(
                current.get(k, _ABSENT) is not item for k, item in entries
            ):
                current.clear()
                current.update(dict(entries))
        elif form in ("variables", "tensor"):
            self._set_variables(current, content[-1] if form == "tensor" else content)
        return current

    def _tensor(
        self,
        content: np.ndarray,
        kind: str,
        current: Any,
        dtype: str,
        shape: list[int],
        layout: list[int],
        on_cpu: bool,
        learns: bool,
    ) -> Tensor:
        values = torch.tensor(content).view(getattr(torch, dtype)).reshape(shape)
        if not (
            isinstance(current, Tensor) and (current.shape, current.dtype) == (values.shape, values.dtype)
        ):
            current = torch.empty_permuted(
                shape, layout, dtype=values.dtype, device="cpu" if on_cpu else self.device
            )
            current = nn.Parameter(current, learns) if kind == "Parameter" else current
        if not np.array_equal(_as_bytes(current), content):
            current.detach().copy_(values)
        return current.requires_grad_(learns) if current.is_leaf else current

    def _set_variables(self, holder: Any, described: dict[str, list[Any]]) -> None:
        variables = _variables(holder) or {}
        for label in sorted(variables.keys() | described.keys()):
            place, name = variable = variables.get(label) or (
                holder if isinstance(holder, type) else vars(holder),
                label,
            )
            before = _read(variable)
            value = self.load(described[label], before) if label in described else _ABSENT
            if value is _ABSENT and before is not _ABSENT:
                place.pop(name) if isinstance(place, dict) else delattr(place, name)
            elif value is not before:
                place.update({name: value}) if isinstance(place, dict) else setattr(place, name, value)


def _variables(value: Any) -> dict[str, _Variable] | None:
    """Where an object keeps its state, by a label. None if that is not in variables, as for an iterator."""
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, type):
        own = vars(value).items() if _is_own(sys.modules.get(value.__module__)) else ()
        names = [
            n for n, member in own if isinstance(member, FunctionType) or not n.startswith(("__", "_abc_"))
        ]
        return {name: (value, name) for name in (*names, "__bases__")} if own else {}
    if isinstance(value, ModuleType | weakref.ref):
        return {}
    if type(value) in (random.Random, np.random.RandomState, np.random.Generator, torch.Generator):
        return {"state": (_RandomState(value), "text")}
    if isinstance(value, _Globals):
        return {name: (value.scope, name) for name in value.names}
    if isinstance(value, CellType):
        return {"contents": (value, "cell_contents")}
    if isinstance(value, MethodType):
        return {name: (value, name) for name in ("__self__", "__func__")}
    attributes = {name: (vars(value), name) for name in getattr(value, "__dict__", ())}
    if isinstance(value, Tensor):
        dense = value.layout == torch.strided and not (
            value.is_quantized or value.is_meta or nn.parameter.is_lazy(value)
        )
        attributes["grad"] = (value, "grad") if value.is_leaf else _computed(None)
        return attributes | {"hooks": _hooks(value._backward_hooks or {})} if dense else None
    if isinstance(value, partial):
        return attributes | {name: (value, name) for name in ("func", "args", "keywords")}
    if isinstance(value, torch.jit.ScriptModule | fx.GraphModule) or hasattr(value, "_orig_mod"):
        return {"weights": _computed((*value.parameters(), *value.buffers()))}
    attributes["__class__"] = (value, "__class__")
    if isinstance(value, nn.Module):
        hooks = {name: _hooks(getattr(value, name)) for name in _HOOKS}
        return {name: found for name, found in attributes.items() if name not in _MODULE_INTERNALS} | hooks
    kind = type(value)
    plain = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
    ours = kind.__module__.startswith("robustbench_lm.") or _is_own(sys.modules.get(kind.__module__))
    known = isinstance(value, optim.Optimizer | optim.lr_scheduler.LRScheduler | SimpleNamespace)
    return attributes if known or (plain and ours) else None


@dataclass
class _Globals:
    scope: dict[str, Any]
    names: list[str]


class _RandomState:
    """The state of a random generator of Python, NumPy or torch, as JSON."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator.bit_generator if isinstance(generator, np.random.Generator) else generator

    @property
    def text(self) -> str:
        held = self.generator
        state = (
            held.getstate()
            if isinstance(held, random.Random)
            else held.state
            if isinstance(held, np.random.BitGenerator)
            else held.get_state()
        )
        return json.dumps(state, default=lambda array: array.tolist())

    @text.setter
    def text(self, text: str) -> None:
        held, state = self.generator, json.loads(text)
        if isinstance(held, random.Random):
            held.setstate((state[0], tuple(state[1]), state[2]))
        elif isinstance(held, np.random.BitGenerator):
            held.state = state
        else:
            held.set_state(
                torch.tensor(state, dtype=torch.uint8) if isinstance(held, torch.Generator) else tuple(state)
            )


def _of_function(function: FunctionType) -> dict[str, _Variable]:
    scope, attributes = function.__globals__, vars(function)
    if scope.get("__name__", "").partition(".")[0] == "torch" or function.__code__.co_filename == "<string>":
        return {"__wrapped__": (attributes, "__wrapped__")}
    found: dict[str, _Variable] = {name: (attributes, name) for name in attributes}
    found |= {name: (function, name) for name in ("__closure__", "__defaults__", "__kwdefaults__")}
    if is_user_code(function.__code__.co_filename) or _is_own(sys.modules.get(scope.get("__name__", ""))):
        # The globals that it names, and the same of the user's modules among them: `helper.COUNT`.
        names = [name for name in names_in(function.__code__) if not name.startswith("__")]
        scopes = [("", scope)]
        for label, held in scopes:
            found[f"globals of {label}"] = _computed(_Globals(held, names))
            named = (held.get(name, sys.modules.get(name)) for name in names)
            modules = {m.__name__: vars(m) for m in named if isinstance(m, ModuleType) and _is_own(m)}
            scopes += [(name, modules[name]) for name in sorted(modules.keys() - dict(scopes).keys())]
    return found


def _is_own(module: ModuleType | None) -> bool:
    """Whether it is the user's: a file of theirs, a notebook, or a part of an installed plug-in."""
    if module is None or (file := getattr(module, "__file__", None)) is None:
        return module is None or module.__name__ == "__main__"
    package = module.__name__.partition(".")[0]
    return is_user_code(file) or any(c.factory.__module__.partition(".")[0] == package for c in plug_ins())


def _computed(value: Any) -> _Variable:
    """A variable of no object, for a value whose parts are loaded in place."""
    return {"value": value}, "value"


def _hooks(hooks: dict[int, Any]) -> _Variable:
    """The hooks but the loop's own. Their keys count those that this process has made, and are left out."""
    loops = f"{__package__}."
    return _computed(
        [hook for hook in hooks.values() if not str(getattr(hook, "__module__", "")).startswith(loops)]
    )


def _cached(value: Any) -> Any:
    """An object with what it remembers, if it is a function under `functools.cache`."""
    remembered = gc.get_referents(value) if hasattr(value, "cache_info") else ()
    return value, [part for part in remembered if type(part) is not object]


def _read(variable: _Variable) -> Any:
    place, name = variable
    with suppress(ValueError):  # a closure's variable that is not assigned yet
        return place.get(name, _ABSENT) if isinstance(place, dict) else getattr(place, name, _ABSENT)
    return _ABSENT


def _array(saved: np.ndarray, current: Any) -> Any:
    if not (isinstance(current, np.ndarray) and (current.shape, current.dtype) == (saved.shape, saved.dtype)):
        return saved.copy()[()]
    if current.flags.writeable:
        current[...] = saved
    return current


def _layout(tensor: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. A fused optimiser needs that of each weight."""
    return list(tensor.dim_order())


def _as_bytes(tensor: Tensor) -> np.ndarray:
    """A copy of the tensor's bytes, since NumPy has no bfloat16."""
    return (
        tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    )
