"""A unit of work, and what a process needs in order to do it."""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from robustbench_lm import registry
from robustbench_lm.errors import WriteError, describe
from robustbench_lm.store import Store


@dataclass(frozen=True)
class Job:
    """`work(subject, store, device)` leaves its result in the store under `subject.key`."""

    work: Callable[[Any, Store, torch.device], None]
    subject: Any

    def do(self, store: Store, device: torch.device) -> str | None:
        """Returns what went wrong, if anything. Only a store that cannot be written stops the other jobs."""
        threads = torch.get_num_threads()
        # One thread each, because sums depend on how they are split and results must not depend on workers.
        torch.set_num_threads(1)
        # Saturated softmaxes make subnormal numbers, on which a CPU can be many times slower.
        torch.set_flush_denormal(True)
        try:
            self.work(self.subject, store, device)
        except WriteError:
            raise
        except Exception as error:
            return describe(error)
        finally:
            torch.set_flush_denormal(False)
            torch.set_num_threads(threads)
        return None


@dataclass(frozen=True)
class Setup:
    """The parent's import path and plug-ins, including any that it registered outside a plug-in file."""

    path: tuple[str, ...]
    files: tuple[Path, ...]
    components: bytes

    @classmethod
    def capture(cls, files: tuple[Path, ...], used: set[tuple[str, str]]) -> "Setup":
        needed = [found for found in registry.plug_ins() if (found.kind, found.name) in used]
        return cls(tuple(sys.path), files, cloudpickle.dumps(needed))

    def apply(self) -> None:
        sys.path += [entry for entry in self.path if entry not in sys.path]
        for file in self.files:
            registry.import_file(file)
        for found in pickle.loads(self.components):
            registry.adopt(found)
