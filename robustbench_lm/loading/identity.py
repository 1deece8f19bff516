"""Fingerprints of a user's model, so that a changed one is never answered from the store."""

import ctypes
import hashlib
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from robustbench_lm.attacks import Target
from robustbench_lm.data import Split
from robustbench_lm.dependencies import (
    ALWAYS_THERE,
    Dependencies,
    closure_of,
    current_digest,
    names_in,
    package_digest,
)
from robustbench_lm.errors import is_user_code
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.models.adapters import WithSurrogate
from robustbench_lm.models.probe import Description
from robustbench_lm.plugins import warn_of_unknown
from robustbench_lm.reads import Reads
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.threat import LINF, Bounds, Threat


def model_identity(
    model: nn.Module, description: Description, sample: Split, batch_size: int, device: torch.device
) -> str | None:
    """Fingerprint a model by its weights, attributes and code, and by the files and variables that it reads.

    None if it holds something that has no fingerprint. No arithmetic has a part in it, so the gate can recognise
    the model on another machine.
    """
    uses, reads = _WhereverInstalled(), Reads(_is_foreign)
    with eval_mode(model), seeded(0, "identity", device=device), uses.add(model).watch(reads):
        for part, known in zip(WithSurrogate.split(model), (description, description.surrogate), strict=True):
            if part is not None and known:
                Target(part, known, batch_size).scores(sample.inputs(slice(2)).to(device))
    for code in sorted(reads.ran, key=lambda code: (code.co_qualname, code.co_firstlineno)):
        uses.add(list(_values_used(code, *reads.ran[code])))
    uses.add(sorted(map(current_digest, uses.named_files() - reads.written)))
    uses.add([(name, os.environ.get(name)) for name in sorted(uses.named_variables())])
    if unknown := "it asks another process or a server" if reads.asked_outside else uses.unknown:
        warn_of_unknown("the model", unknown)
    return None if unknown else uses.digest


class _WhereverInstalled(Dependencies):
    """Trusts no library's version, and no class's own account of its state, since a model may differ in either."""

    def __init__(self) -> None:
        super().__init__()
        self._package_digest = cache(package_digest)

    def _library(self, module: str | None, name: str) -> list[Any]:
        top = (module or "builtins").partition(".")[0]
        # The module's own file stands in where it is the user's compiled extension.
        files = top in ALWAYS_THERE or self._package_digest(top) or current_digest(_file_of(module))
        return [*super()._library(module, name), files]

    def _network(self, net: Any, torch: Any) -> list[Any]:
        return [
            *super()._network(net, torch),
            net.training,
        ]  # `eval` does not reach one inside another object

    def _is_output(self, value: Any, depth: int = 0) -> bool:
        return super()._is_output(value, 0)

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, np.ndarray) and value.dtype.names:  # the bytes between its fields are arbitrary
            return [(name, value[name]) for name in value.dtype.names]
        if isinstance(value, ContextVar | threading.local):
            return [value.get(None) if isinstance(value, ContextVar) else vars(value)]
        if isinstance(value, ctypes.CDLL) and not is_user_code(value._name or "<"):  # such as XGBoost's own
            return [current_digest(value._name or "")]
        parts = super()._parts(value)
        if isinstance(value, FunctionType) and not is_user_code(value.__code__.co_filename):
            # Two lambdas share a name, and a decorator keeps its settings in a closure.
            place = _is_foreign(value.__code__.co_filename) and value.__code__.co_firstlineno
            return [*parts, place, value.__defaults__, value.__kwdefaults__, closure_of(value)]
        if isinstance(value, partial):
            return [*parts, value.func, value.args, value.keywords]
        if is_user_code(_file_of(type(value).__module__)) and not isinstance(value, nn.Module | type):
            return [*parts, getattr(value, "__dict__", None)]
        return parts


def _file_of(module: str | None) -> str:
    return getattr(sys.modules.get(module or ""), "__dict__", {}).get("__file__") or "<unknown>"


@cache
def _is_foreign(file: str) -> bool:
    """Whether the code is the user's, or that of an installed library other than torch, NumPy and our own."""
    parts = Path(file).parts
    libraries = [after for before, after in pairwise(parts) if before in ("site-packages", "dist-packages")]
    return libraries[-1] not in ALWAYS_THERE if libraries else is_user_code(file)


def _values_used(code: CodeType, scope: dict[str, Any], variables: dict[str, Any]) -> Iterator[Any]:
    """The values that a function names in its module, in other modules and in classes, such as imported settings."""
    names = [name for name in names_in(code) if not name.startswith("__")]
    holders: list[ModuleType | type] = [base for value in variables.values() for base in type(value).__mro__]
    holders += [value for value in variables.values() if isinstance(value, ModuleType | type)]
    values = [scope[name] for name in names if name in scope]
    for holder in dict.fromkeys(holders):
        values += _members(holder, names)
    for value in values:
        if isinstance(value, ModuleType | type):
            values += [] if value in holders else _members(value, names)
            holders.append(value)
        elif not hasattr(type(value), "__get__"):  # a function is covered if it runs
            yield value


def _members(holder: ModuleType | type, names: list[str]) -> list[Any]:
    foreign = _is_foreign(_file_of(holder.__module__ if isinstance(holder, type) else holder.__name__))
    return [vars(holder)[name] for name in names if foreign and name in vars(holder)]


def model_fingerprint(
    model: nn.Module,
    description: Description,
    sample: Split,
    bounds: Bounds,
    batch_size: int,
    device: torch.device,
) -> str:
    """Fingerprint a model by its weights, the user's source files, and its behaviour.

    Behaviour is its outputs and gradients at clean and noisy inputs. It guards the store against an upgrade of torch,
    and is the gate's hint that a model is that of a baseline of format 1.
    """
    weights = _weights(model)
    with eval_mode(model), seeded(0, "fingerprint", device=device):
        x = sample.inputs(slice(8)).to(device)
        target, behaviour = Target(model, description, len(x) if batch_size > 1 else 1), []
        for eps in (0, 0.01, 0.1, 1):
            point = Threat(LINF, eps * (bounds[1] - bounds[0]), bounds).random_point(x)
            scores = target.scores(point)
            behaviour += [scores, target.margin_gradient(point, scores.argmax(1))[1]]
    sources = sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in _user_sources())
    return content_key(weights, sources, [values.cpu().numpy() for values in behaviour])


@dataclass(frozen=True)
class Sources:
    """Digests of a model's files and weights, by which a job knows that it has loaded the model that was planned."""

    files: dict[str, str]
    weights: str

    @classmethod
    def of(cls, named: Iterable[Path], model: nn.Module) -> "Sources":
        files = map(str, (*named, *_user_sources()))
        return cls({file: current_digest(file) for file in files}, content_key(_weights(model)))

    def still_give(self, model: nn.Module) -> bool:
        # A worker of a cluster need not have every file that the planner had imported.
        same = all(current_digest(file) == d for file, d in self.files.items() if Path(file).exists())
        return same and content_key(_weights(model)) == self.weights


def _weights(model: nn.Module) -> dict[str, np.ndarray]:
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    return {name: t.cpu().flatten().contiguous().view(torch.uint8).numpy() for name, t in tensors.items()}


def _user_sources() -> list[Path]:
    """Every imported file that is neither ours nor an installed library's."""
    installed = [Path(path) for path in sysconfig.get_paths().values()] + [Path(__file__).parents[1]]
    installed = [folder for folder in installed if folder != Path(sysconfig.get_path("data"))]
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    prefixes = tuple(f"{folder}{os.sep}" for folder in installed)
    own = (Path(file) for file in files if isinstance(file, str) and not file.startswith(prefixes))
    return [path for path in own if path.is_file()]
