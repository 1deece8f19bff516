"""The store: a folder with a shelf for each kind of record."""

import json
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from robustbench_lm.errors import InputError
from robustbench_lm.store.locks import holding
from robustbench_lm.store.records import (
    FORMAT,
    Record,
    check_format,
    read_record,
    write_atomically,
    write_record,
    writing,
)

DEFAULT_STORE = Path("reports", ".store")
MARKER = "store.json"
#: `unfinished` holds the latest saved state of each training that is under way or was interrupted.
Shelf = Literal["trainings", "evaluations", "unfinished"]


@dataclass(frozen=True)
class Store:
    """Runs may share a store. A record's modification time is when a run last used it."""

    root: Path
    read_only: bool = False
    _checked: dict[tuple[Shelf, str], tuple[tuple[int, int], dict[str, Any]]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def open(cls, root: str | Path, *, create: bool = True) -> "Store":
        """Without `create`, looking at the store leaves no trace in it."""
        root = Path(root).expanduser().resolve()
        marker = root / MARKER
        try:
            found = int(json.loads(marker.read_bytes())["format"])
        except (FileNotFoundError, NotADirectoryError):
            found = FORMAT
            if create:
                write_atomically(marker, json.dumps({"format": FORMAT}).encode())
        except OSError as error:
            raise InputError(f"cannot read {marker}: {error.strerror}") from None
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{marker} is damaged. Delete it; the records are kept.") from None
        check_format(found, FORMAT, f"the store {root}")
        return cls(root, read_only=not create)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.root, self.read_only)  # a worker has no use for what this process has checked

    def path(self, shelf: Shelf, key: str) -> Path:
        return self.root / shelf / f"{key}.safetensors"

    def get(self, shelf: Shelf, key: str) -> Record | None:
        """The record, or None if it is absent or damaged."""
        identity = self._identity(shelf, key)
        record = read_record(self.path(shelf, key)) if identity else None
        if not (identity and record):
            self._checked.pop((shelf, key), None)
            return None
        self._checked[shelf, key] = identity, record.facts
        if not self.read_only:
            with suppress(OSError):
                os.utime(self.path(shelf, key))
        return record

    def facts(self, shelf: Shelf, key: str) -> dict[str, Any] | None:
        """The record's facts. Its arrays are read and checked only once, unless the file is replaced."""
        known = self._checked.get((shelf, key))
        if known and known[0] == self._identity(shelf, key):
            return known[1]
        record = self.get(shelf, key)
        return record.facts if record else None

    def put(self, shelf: Shelf, key: str, record: Record) -> None:
        self._checked.pop((shelf, key), None)
        write_record(self.path(shelf, key), record)

    def discard(self, shelf: Shelf, key: str) -> None:
        with writing(self.root / shelf):
            self.path(shelf, key).unlink(missing_ok=True)

    def claim_path(self, name: str) -> Path:
        return self.root / "claims" / f"{name}.lock"

    def claim(self, name: str) -> AbstractContextManager[bool]:
        """Whether the block may do the work called `name`, or another process is doing it."""
        return holding(self.claim_path(name))

    def _identity(self, shelf: Shelf, key: str) -> tuple[int, int] | None:
        """Changes when the file is replaced. Paths are strings here, as a large plan asks 100,000 times."""
        try:
            # An NFS client remembers that a file was absent until it sees that the folder has changed.
            with os.scandir(f"{self.root}/{shelf}"):
                status = os.stat(f"{self.root}/{shelf}/{key}.safetensors")  # noqa: PTH116
        except OSError:
            return None
        return status.st_ino, status.st_size
