"""Hand jobs to an engine as soon as what they read is ready."""

import logging
import queue
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from robustbench_lm.engines.jobs import Job, Outcome

Report = Callable[[Job, Outcome | BaseException], None]

#: Seconds between looks at a job that another run is doing.
_PATIENCE = 1.0
_log = logging.getLogger(__name__)


class Engine(Protocol):
    def prepare(self, jobs: int) -> None:
        """Get ready for that many jobs, without waiting for it."""

    def submit(self, job: Job, report: Report) -> None:
        """Have the job done, and `report` called from any thread. An exception stops the whole run."""

    def close(self) -> None:
        """Stop at once, and leave no process behind."""


def dispatch(engine: Engine, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
    """Run the jobs, whose keys must be distinct, and yield each with its outcome as it ends.

    A job fails unattempted if one that it follows failed. One that another run is doing is put aside until that
    run has finished or died, so runs that share a store share the work.
    """
    keys = {job.key for job in jobs}
    waits_for = {job.key: keys.intersection(job.after) for job in jobs}
    followers = defaultdict(list)
    for job in jobs:
        for key in waits_for[job.key]:
            followers[key].append(job)
    ready = deque(job for job in jobs if not waits_for[job.key])
    aside: deque[tuple[float, Job]] = deque()
    ended: queue.SimpleQueue[tuple[Job, Outcome | BaseException]] = queue.SimpleQueue()
    errors: dict[str, str] = {}
    left, told = len(jobs), False
    while left:
        if ready and ended.empty():
            engine.submit(ready.popleft(), lambda *answer: ended.put(answer))
            continue
        if aside and aside[0][0] <= time.monotonic():
            ready.append(aside.popleft()[1])
            continue
        try:
            job, outcome = ended.get(timeout=_PATIENCE / 4)
        except queue.Empty:
            continue
        if isinstance(outcome, BaseException):
            raise outcome
        if outcome.busy:
            if not told:
                _log.warning(
                    "Another run is doing some of this work in the same store; its results will be used."
                )
            aside.append((time.monotonic() + _PATIENCE, job))
            told = True
            continue
        for follower in followers[job.key]:
            if outcome.error:
                errors.setdefault(follower.key, f"a model that it needs was not trained: {outcome.error}")
            waits_for[follower.key].remove(job.key)
            if waits_for[follower.key]:
                continue
            if follower.key in errors:
                ended.put((follower, Outcome(errors[follower.key])))
            else:
                ready.append(follower)
        left -= 1
        yield job, outcome
