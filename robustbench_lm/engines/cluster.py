"""Run jobs on a Dask cluster that someone else started. Nothing here listens on any port."""

import logging
import uuid
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import Any

import cloudpickle

from robustbench_lm.engines import dask_worker
from robustbench_lm.engines.dispatch import Report
from robustbench_lm.engines.jobs import Job, Outcome, Setup
from robustbench_lm.errors import BenchError, InputError, describe, missing_extra
from robustbench_lm.store import Store

#: Seconds for each step of leaving, so that a dead cluster cannot hold up Ctrl-C.
_FAREWELL = 2
_log = logging.getLogger(__name__)


class ClusterEngine:
    """Submits jobs to Dask. Only their descriptions cross the network; data and results use the file system."""

    def __init__(self, store: Store, setup: Setup, address: Any, device: str) -> None:
        try:
            import distributed
        except ImportError:
            raise missing_extra("--scheduler", "cluster", "distributed") from None
        if isinstance(address, str) and not address.strip():  # Dask would start a cluster of its own
            raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
        # A cluster object brings its own certificates, which its address alone does not.
        self._dask, self._cluster = distributed, address
        self._address = getattr(address, "scheduler_address", address)
        self._state = dask_worker.WorkerState(uuid.uuid4().hex, setup, store, device)
        self._client: Any = None
        self._futures: set[Any] = set()
        self._numbers, self._stack = count(), ExitStack()

    def prepare(self, jobs: int) -> None:
        if self._client or not jobs:
            return
        self._stack.enter_context(self._state.store.claim(self._state.name))  # which the workers look for
        try:
            self._client = self._dask.Client(self._cluster, set_as_default=False)
        except Exception as error:
            cause = f" ({describe(error.__cause__)})" if error.__cause__ else ""
            raise InputError(
                f"cannot reach a Dask scheduler at {self._address}: {describe(error)}{cause}"
            ) from None
        if not self._client.nthreads():
            _log.warning("The scheduler at %s has no workers yet; waiting for them.", self._address)

    def submit(self, job: Job, report: Report) -> None:
        number = next(self._numbers)
        try:
            future = self._client.submit(
                dask_worker.do,
                cloudpickle.dumps((self._state, cloudpickle.dumps(job))),
                key=f"robustbench-{self._state.name}-{number}",
                priority=-number,
            )
        except Exception as error:
            raise self._lost(error) from None
        self._futures.add(future)  # Dask drops a task that nobody holds
        future.add_done_callback(partial(self._ended, job, report))

    def _ended(self, job: Job, report: Report, future: Any) -> None:
        try:
            report(job, future.result())
        except self._dask.KilledWorker:
            report(job, Outcome("every Dask worker that took it died; see their logs, and run again"))
        except BenchError as error:
            report(job, error)
        except BaseException as error:  # a cancellation is not an Exception
            report(job, self._lost(error))
        self._futures.discard(future)

    def _lost(self, error: BaseException) -> BenchError:
        return BenchError(
            f"the Dask cluster at {self._address} failed or went away ({describe(error)}). "
            "Finished work is in the store: run the same command to resume."
        )

    def close(self) -> None:
        with self._stack:
            if self._client is None:
                return
            if self._client.status == "running":
                # Dask cannot interrupt a task, so each worker is asked to kill this run's processes.
                with suppress(Exception):
                    self._client.run(
                        dask_worker.stop_run, self._state.name, on_error="ignore", callback_timeout=_FAREWELL
                    )
            with suppress(Exception):
                self._client.close(timeout=_FAREWELL)
