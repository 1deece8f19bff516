"""A unit of work, and what a process needs in order to do it."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from robustbench_lm import __version__, registry
from robustbench_lm.dependencies import Dependencies
from robustbench_lm.errors import (
    BenchError,
    InputError,
    WriteError,
    describe,
    foreign_traceback,
    is_device_fault,
    is_out_of_memory,
)
from robustbench_lm.store import Store

if TYPE_CHECKING:
    import torch

_NO_MEMORY = "out of memory; use fewer --workers or a smaller batch_size, and run again"


@dataclass(frozen=True)
class Outcome:
    """How an attempt at a job ended. `busy` means that another run is doing the same job."""

    error: str | None = None
    busy: bool = False
    error_type: type[BenchError] = BenchError
    traceback: str | None = None
    device_fault: bool = False


@dataclass(frozen=True)
class Job:
    """A unit of work. `work(subject, store, device)` stores its result, after which `done(subject, store)` holds.

    `after` are the keys of the jobs whose results it reads. With `one_thread`, the result does not depend on
    how many jobs run beside it.
    """

    work: Callable[[Any, Store, torch.device], None]
    done: Callable[[Any, Store], bool]
    subject: Any
    after: tuple[str, ...] = ()
    one_thread: bool = True

    @property
    def key(self) -> str:
        return self.subject.key

    def do(self, store: Store, device: torch.device) -> Outcome:
        """Do the job under its lock, unless it is done. Errors go in the outcome, but for an unwritable store."""
        with store.claim(self.key) as ours:
            if not ours:
                return Outcome(busy=True)
            try:
                with _on_device(device, self.one_thread):
                    if not self.done(self.subject, store):
                        self.work(self.subject, store, device)
            except WriteError:
                raise
            except (Exception, SystemExit) as error:
                return Outcome(
                    _NO_MEMORY if is_out_of_memory(error) else describe(error),
                    error_type=type(error) if isinstance(error, BenchError) else BenchError,
                    traceback=foreign_traceback(error),
                    device_fault=is_device_fault(error),
                )
        return Outcome()


@contextmanager
def _on_device(device: torch.device, one_thread: bool) -> Iterator[None]:
    import torch

    with ExitStack() as stack:
        if one_thread:  # sums depend on how they are split between threads
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
            # Saturated softmaxes make subnormal numbers, on which a CPU can be many times slower.
            stack.callback(torch.set_flush_denormal, False)
            torch.set_flush_denormal(True)
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(_release_gpu_memory)
        yield


def _release_gpu_memory() -> None:
    """Hand cached memory back to the workers that share the GPU. After a device fault this fails as well."""
    import torch

    with suppress(RuntimeError):
        torch.cuda.empty_cache()


def _releases() -> str:
    return f"robustbench-lm {__version__} with torch {version('torch').partition('+')[0]}"


@dataclass(frozen=True)
class Setup:
    """The parent's import path and plug-ins, including any that it registered outside a plug-in file."""

    path: tuple[str, ...]
    files: tuple[Path, ...]
    components: bytes
    releases: str
    sources: dict[str, str]

    @classmethod
    def capture(cls, files: tuple[Path, ...], specs: Collection[registry.Spec]) -> Setup:
        used = {(spec.kind, spec.name) for spec in specs}
        needed = [found for found in registry.plug_ins() if (found.kind, found.name) in used]
        path = tuple(str(Path(entry).absolute()) for entry in sys.path)
        sources = {file: digest for spec in specs for file, digest in spec.sources.items()}
        return cls(path, files, _pickled_as_loaded(needed), _releases(), sources)

    def apply(self) -> None:
        from robustbench_lm.plugins import load_plugins

        if _releases() != self.releases:
            raise InputError(f"a worker has {_releases()}, and this run has {self.releases}")
        sys.path += [entry for entry in self.path if entry not in sys.path]
        if self.files:
            registry.check_unchanged({file: d for file, d in self.sources.items() if Path(file).exists()})
        load_plugins(self.files)
        for found in pickle.loads(self.components):
            registry.adopt(found)


def _pickled_as_loaded(components: list[registry.Component]) -> bytes:
    """Pickle components with the user's modules by value, since a worker's import could find an edited file."""
    from robustbench_lm.plugins import PREFIX

    in_memory = [found.factory for found in components if not found.factory.__module__.startswith(PREFIX)]
    with ExitStack() as stack, suppress(TypeError, pickle.PicklingError):
        for module in set(Dependencies().add(in_memory).modules):
            if sys.modules.get(module.__name__) is module:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(components)
    return cloudpickle.dumps(components)  # one of the modules holds something that cannot be pickled
