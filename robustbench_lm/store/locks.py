"""Locks between processes. The system releases them when their holder dies, so none is ever stale."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from robustbench_lm.store.records import writing

if sys.platform != "win32":
    import fcntl


@contextmanager
def holding(path: Path) -> Iterator[bool]:
    """Whether the block has the lock on `path`, a file that exists only meanwhile. Never waits.

    Where the file system has no locks, everyone gets it: work may then be done twice, and none is lost.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    ours = False
    try:
        ours = _lock(descriptor) and _still_at(path, descriptor)
        yield ours
    finally:
        if ours:
            with suppress(OSError):
                path.unlink()
        os.close(descriptor)


@contextmanager
def waiting_for(path: Path) -> Iterator[None]:
    """Run the block with the lock on `path`, once its holder has let go."""
    while True:
        with holding(path) as ours:
            if ours:
                yield
                return
        time.sleep(0.1)


def _lock(descriptor: int) -> bool:
    try:
        if sys.platform != "win32":
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _still_at(path: Path, descriptor: int) -> bool:
    """The last holder may have removed the file between our opening and our locking it."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False
