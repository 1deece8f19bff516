"""Where a run's jobs go: the engine for `--device`, `--workers` and `--scheduler`, and the part for `--shard`."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from robustbench_lm.engines.cluster import ClusterEngine
from robustbench_lm.engines.devices import check_device_name, default_workers, find_devices
from robustbench_lm.engines.dispatch import Engine
from robustbench_lm.engines.jobs import Setup
from robustbench_lm.engines.local import InProcessEngine, LocalEngine
from robustbench_lm.errors import InputError
from robustbench_lm.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Placement:
    """Where a run's jobs go. It changes no key."""

    device: str
    workers: int | None
    scheduler: Any

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be at least 1, not {self.workers}")
        if self.scheduler is None:
            find_devices(self.device)
        elif self.workers is not None:
            raise InputError("--workers does not go with --scheduler: the cluster's own workers are used")
        else:
            check_device_name(self.device)  # the devices are the workers', and this machine may have none

    def engine(self, store: Store, setup: Callable[[], Setup], is_small: Callable[[], bool]) -> Engine:
        """Make the engine. `setup` is called only for workers, and `is_small` only to share a GPU."""
        if self.scheduler is not None:
            return ClusterEngine(store, setup(), self.scheduler, self.device)
        devices = find_devices(self.device)
        workers = self.workers or default_workers(
            devices, small_models=devices[0].type == "cuda" and is_small()
        )
        if workers == 1:
            return InProcessEngine(store, devices[0])
        return LocalEngine(store, setup(), devices, workers)


@dataclass(frozen=True)
class Shard:
    """One of `count` equal parts of a study. Part 0 is also part `count`, for job arrays that count from 0."""

    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or int(found[1]) > int(found[2]) or not int(found[2]):
            raise InputError(f"--shard takes I/N with I from 1 to N (or from 0), as in 2/8, not {text!r}")
        return cls(int(found[1]), int(found[2]))

    def part(self, items: Sequence[T]) -> list[T]:
        """Take every `count`-th item, which balances the shards since neighbours cost about the same."""
        return list(items[(self.index - 1) % self.count :: self.count])

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"
