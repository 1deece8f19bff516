"""What runs inside a Dask worker: it passes each job to a worker process of ours.

Jobs seed the global generators and import plug-ins, so they cannot share a process with other threads or
other runs. A process of our own can also be killed at once, and gives its GPU memory back when it ends.
"""

import os
import pickle
import socket
import threading
from collections import defaultdict
from dataclasses import dataclass

from robustbench_lm.engines.jobs import Outcome, Setup
from robustbench_lm.engines.process import WorkerProcess
from robustbench_lm.errors import InputError
from robustbench_lm.store import Store

#: Seconds for which an idle process is kept. A run that was killed never says that it has gone.
_LINGER = 60

_guard = threading.Lock()
_idle: defaultdict[str, dict[WorkerProcess, threading.Timer]] = defaultdict(dict)
_busy: defaultdict[str, set[WorkerProcess]] = defaultdict(set)
_gone: set[str] = set()


@dataclass(frozen=True)
class WorkerState:
    """What a Dask worker needs for one run's jobs. The run holds the store's claim on `name` while it lasts."""

    name: str
    setup: Setup
    store: Store
    device: str


def do(message: bytes) -> Outcome:
    """Do one job in a worker process. `message` is the pickled state and job, so Dask cannot look into them."""
    state, job = pickle.loads(message)
    with _guard:
        if state.name in _gone:
            return Outcome("stopped")
        if _idle[state.name]:
            worker, timer = _idle[state.name].popitem()
            timer.cancel()
        else:
            _check_shared(state)
            worker = WorkerProcess(state.setup, state.store, state.device, {})
        _busy[state.name].add(worker)
    try:
        return worker.do(job)
    finally:
        with _guard:
            _busy[state.name].remove(worker)
            timer = threading.Timer(0 if state.name in _gone else _LINGER, _expire, (state.name, worker))
            timer.daemon, _idle[state.name][worker] = True, timer
            timer.start()


def stop_run(name: str) -> None:
    """End that run's processes, whatever they are doing."""
    with _guard:
        _gone.add(name)
        for worker in _busy[name]:
            worker.kill()
        idle = list(_idle[name])
    for worker in idle:
        _expire(name, worker)


def _expire(name: str, worker: WorkerProcess) -> None:
    with _guard:
        timer = _idle[name].pop(worker, None)
    if timer:
        timer.cancel()
        worker.close()


def _check_shared(state: WorkerState) -> None:
    """Refuse a worker that has a folder of its own at the store's path, and so could deliver nothing."""
    sign = state.store.claim_path(state.name)
    if not (os.access(sign.parent, os.R_OK) and sign in sign.parent.iterdir()):
        raise InputError(
            f"the Dask worker on {socket.gethostname()} cannot see the store {state.store.root}. "
            "Give --store a folder on a file system that every worker has at the same path."
        )
