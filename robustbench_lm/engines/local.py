"""Run jobs on this machine.

Workers are plain subprocesses, not multiprocessing's: a script that calls `run` then needs no `__main__`
guard, and a worker that is killed fails only its own job.
"""

import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Self

import cloudpickle
import torch

from robustbench_lm.engines.jobs import Job, Setup
from robustbench_lm.errors import BenchError
from robustbench_lm.store import Store

# glibc hands large blocks back to the system at once, and every step then pays to fault them in again.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class _Worker:
    """One process, started for its first job and again after it dies."""

    def __init__(self, greeting: bytes) -> None:
        self.greeting, self.stopped = greeting, False
        self.process: subprocess.Popen[bytes] | None = None

    def do(self, job: Job) -> str | None:
        messages = [cloudpickle.dumps(job)]
        if self.stopped:
            return "stopped"
        if self.process is None:
            command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
            environment = _KEEP_MEMORY | dict(os.environ) | _ONE_THREAD
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
            messages.insert(0, self.greeting)
        process = self.process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(b"".join(map(pickle.dumps, messages)))
            process.stdin.flush()
            answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            return (
                f"its worker died with exit code {process.returncode}; if memory ran out, use fewer --workers"
            )
        if isinstance(answer, BenchError):
            raise answer
        return answer

    def kill(self) -> None:
        self.stopped = True
        if process := self.process:
            process.kill()

    def close(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            with suppress(OSError):
                process.communicate()


class LocalEngine:
    """With one worker, jobs run in this process. With more, workers take the devices in turn."""

    def __init__(self, store: Store, setup: Setup, devices: Sequence[torch.device], workers: int) -> None:
        self.store, self.device = store, devices[0]
        greetings = (pickle.dumps((setup, store, devices[i % len(devices)])) for i in range(workers))
        self.workers = [_Worker(greeting) for greeting in greetings] if workers > 1 else []
        self.idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in reversed(self.workers):
            self.idle.put(worker)
        self.threads = ThreadPoolExecutor(workers)

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, str | None]]:
        """Each job as it ends, with what went wrong, if anything."""
        if not self.workers:
            yield from ((job, job.do(self.store, self.device)) for job in jobs)
            return
        futures = {self.threads.submit(self._delegate, job): job for job in jobs}
        yield from ((futures[future], future.result()) for future in as_completed(futures))

    def _delegate(self, job: Job) -> str | None:
        worker = self.idle.get()
        try:
            return worker.do(job)
        finally:
            self.idle.put(worker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()
        self.threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.close()
