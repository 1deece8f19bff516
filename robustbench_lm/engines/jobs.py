"""A unit of work, and what a process needs in order to do it."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cloudpickle

from robustbench_lm import __version__, registry
from robustbench_lm.errors import BenchError, InputError, WriteError, describe
from robustbench_lm.store import Store

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Outcome:
    """How an attempt at a job ended. `busy` means that another run is doing the same job."""

    error: str | None = None
    busy: bool = False
    error_type: type[BenchError] = BenchError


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
        import torch

        with store.claim(self.key) as ours, _on_device(device, self.one_thread):
            if not ours:
                return Outcome(busy=True)
            try:
                if not self.done(self.subject, store):
                    self.work(self.subject, store, device)
            except WriteError:
                raise
            except (torch.OutOfMemoryError, MemoryError):
                return Outcome("out of memory; use fewer --workers or a smaller batch_size, and run again")
            except (Exception, SystemExit) as error:
                return Outcome(
                    describe(error), error_type=type(error) if isinstance(error, BenchError) else BenchError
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
            stack.callback(torch.cuda.empty_cache)  # other workers may share the GPU
        yield


def _releases() -> str:
    return f"robustbench-lm {__version__} with torch {version('torch').partition('+')[0]}"


@dataclass(frozen=True)
class Setup:
    """The parent's import path and plug-ins, including any that it registered outside a plug-in file."""

    path: tuple[str, ...]
    files: tuple[Path, ...]
    components: bytes
    releases: str

    @classmethod
    def capture(cls, files: tuple[Path, ...], used: set[tuple[str, str]]) -> Setup:
        needed = [found for found in registry.plug_ins() if (found.kind, found.name) in used]
        path = tuple(str(Path(entry).absolute()) for entry in sys.path)
        return cls(path, files, cloudpickle.dumps(needed), _releases())

    def apply(self) -> None:
        if _releases() != self.releases:
            raise InputError(f"a worker has {_releases()}, and this run has {self.releases}")
        sys.path += [entry for entry in self.path if entry not in sys.path]
        for file in self.files:
            registry.import_file(file)
        for found in pickle.loads(self.components):
            registry.adopt(found)
