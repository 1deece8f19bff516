"""Run jobs on this machine."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle, islice
from typing import TYPE_CHECKING

import cloudpickle

from robustbench_lm.engines.devices import only
from robustbench_lm.engines.dispatch import Report
from robustbench_lm.engines.jobs import Job, Setup
from robustbench_lm.engines.process import WorkerProcess
from robustbench_lm.store import Store

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class InProcessEngine:
    """One job at a time in the caller's own process, where a debugger can follow it."""

    store: Store
    device: torch.device

    def prepare(self, jobs: int) -> None:
        """There is nothing to start."""

    def submit(self, job: Job, report: Report) -> None:
        report(job, job.do(self.store, self.device))

    def close(self) -> None:
        """There is nothing to stop."""


class LocalEngine:
    """Worker processes, which take the devices in turn. None is started before there is work for it."""

    def __init__(self, store: Store, setup: Setup, devices: Sequence[torch.device], workers: int) -> None:
        places = islice(cycle(devices), workers)
        self.workers = [WorkerProcess(setup, store, device.type, only(device)) for device in places]
        self._idle: queue.LifoQueue[WorkerProcess] = queue.LifoQueue()
        for worker in reversed(self.workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(workers)

    def prepare(self, jobs: int) -> None:
        for worker in self.workers[:jobs]:
            worker.start()

    def submit(self, job: Job, report: Report) -> None:
        self._threads.submit(self._delegate, job, report)

    def _delegate(self, job: Job, report: Report) -> None:
        worker = self._idle.get()
        try:
            report(job, worker.do(cloudpickle.dumps(job)))
        except Exception as error:
            report(job, error)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self.workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.close()
