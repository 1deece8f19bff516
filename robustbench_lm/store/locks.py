"""Locks between processes. The system releases them when their holder dies, so none is ever stale."""

import errno
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from robustbench_lm.store.records import writing

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def holding(path: Path) -> Iterator[bool]:
    """Try to lock `path` for the block, without waiting, and yield whether that worked.

    Where the file system has no locks, everyone gets it: work may then be done twice, and none is lost.
    filelock's own fallback is not used, since a killed job on another machine would hold it for ever.
    """
    lock, ours = FileLock(path, blocking=False, fallback_to_soft=False), True
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            ours = False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    try:
        yield ours
    finally:
        if ours:
            with suppress(OSError):  # before the release, so that the next holder locks a new file
                path.unlink()
            lock.release()


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Run the block with the lock on `path`, once its holder has let go."""
    while True:
        with holding(path) as ours:
            if ours:
                yield
                return
        time.sleep(0.1)
