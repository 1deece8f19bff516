"""A worker process, as its parent sees it.

Workers are plain subprocesses, not multiprocessing's: a script that calls `run` then needs no `__main__`
guard, and a worker that is killed costs only its own job.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from robustbench_lm.engines.jobs import Outcome, Setup
from robustbench_lm.errors import BenchError
from robustbench_lm.store import Store

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
#: A job whose worker is killed resumes in a new one. If that dies too, the job is the likely cause.
_ATTEMPTS = 2


class WorkerProcess:
    """Does one pickled job at a time, and starts again after it dies. Any thread may `kill` it."""

    def __init__(self, setup: Setup, store: Store, device: str, environment: Mapping[str, str]) -> None:
        self._greeting = pickle.dumps(sys.path) + pickle.dumps(pickle.dumps((setup, store, device)))
        self._environment = dict(os.environ) | _ONE_THREAD | dict(environment)
        self._process: subprocess.Popen[bytes] | None = None
        self._guard, self._killed = threading.Lock(), False

    def start(self) -> "subprocess.Popen[bytes] | None":
        """The running process, or None after `kill`."""
        with self._guard:
            if self._process is None and not self._killed:
                command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
                self._process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._environment
                )
                with suppress(OSError):  # `do` finds out that it died
                    _send(self._process, self._greeting)
            return None if self._killed else self._process

    def do(self, job: bytes) -> Outcome:
        for _ in range(_ATTEMPTS):
            process = self.start()
            if process is None:
                return Outcome("stopped")
            assert process.stdout
            try:
                _send(process, pickle.dumps(job))
                answer = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                self.close()
                code = process.returncode
                continue
            if isinstance(answer, BenchError):
                raise answer
            if answer.device_fault:  # which could fail every later job of that process
                self.close()
            return answer
        return Outcome(f"its worker died twice, with exit code {code}; if memory ran out, use fewer workers")

    def kill(self) -> None:
        with self._guard:
            self._killed = True
            if self._process:
                self._process.kill()

    def close(self) -> None:
        """End the process and wait for it. No other thread may be in `do`."""
        with self._guard:
            process, self._process = self._process, None
        if process:
            process.kill()
            # Not `communicate`, which would wait for any child of a plug-in that holds the pipes.
            with suppress(OSError), process:
                pass
            process.wait()


def _send(process: "subprocess.Popen[bytes]", message: bytes) -> None:
    assert process.stdin
    process.stdin.write(message)
    process.stdin.flush()
