"""The store: a folder with a subfolder for each kind of record."""

import json
import os
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from safetensors import safe_open

from robustbench_lm.errors import InputError, WriteError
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
#: `unfinished` holds the latest saved state of each training that is under way or was interrupted. `parts`
#: holds the pieces of evaluations, from which another evaluation of the same model goes on.
RecordKind = Literal["trainings", "evaluations", "parts", "unfinished"]


@dataclass(frozen=True)
class Store:
    """A folder of records that runs may share. A record's modification time is when a run last used it."""

    root: Path
    read_only: bool = False
    _rejected: dict[tuple[RecordKind, str], tuple[int, int]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _checked: dict[tuple[RecordKind, str], tuple[tuple[int, int], dict[str, Any]]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def open(cls, root: str | Path, *, create: bool = True) -> "Store":
        """Open the store at `root`. Without `create`, looking at it leaves no trace.

        With it, an older store is marked as of today's format, so that an older release refuses it before any work.
        """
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
            raise InputError(
                f"{marker} is damaged, or is not run-bench's. Give another --store, or delete it; the records are kept."
            ) from None
        check_format(found, FORMAT, f"the store {root}")
        if create and found < FORMAT:
            with suppress(WriteError):  # a store that cannot be written can still be read
                write_atomically(marker, json.dumps({"format": FORMAT}).encode())
        return cls(root, read_only=not create)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.root, self.read_only)  # a worker has no use for what this process has checked

    def path(self, kind: RecordKind, key: str) -> Path:
        return self.root / kind / f"{key}.safetensors"

    def get(self, kind: RecordKind, key: str) -> Record | None:
        """The record, or None if it is absent or damaged."""
        identity = self._identity(kind, key)
        record = read_record(self.path(kind, key)) if identity else None
        if not (identity and record):
            self._checked.pop((kind, key), None)
            return None
        self._checked[kind, key] = identity, record.metadata
        if not self.read_only:
            with suppress(OSError):
                os.utime(self.path(kind, key))
        return record

    def metadata(self, kind: RecordKind, key: str) -> dict[str, Any] | None:
        """The record's metadata. Its arrays are read and checked only once, unless the file is replaced."""
        known = self._checked.get((kind, key))
        if known and known[0] == self._identity(kind, key):
            return known[1]
        record = self.get(kind, key)
        return record.metadata if record else None

    def under(self, kind: RecordKind, key: str, prefix: str) -> dict[str, np.ndarray]:
        """As `Record.under`, without reading the other arrays of a record that has been checked."""
        if self.metadata(kind, key) is None:
            return {}
        with safe_open(self.path(kind, key), framework="numpy") as file:
            names = sorted(name for name in file.keys() if name.startswith(prefix))  # noqa: SIM118
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}

    def put(self, kind: RecordKind, key: str, record: Record) -> None:
        self._checked.pop((kind, key), None)
        write_record(self.path(kind, key), record)

    def reject(self, kind: RecordKind, key: str) -> None:
        """Treat the record as absent until it is replaced. The file stays, in case the work cannot be done again."""
        if identity := self._identity(kind, key):
            self._rejected[kind, key] = identity

    def discard(self, kind: RecordKind, key: str) -> None:
        with writing(self.root / kind):
            self.path(kind, key).unlink(missing_ok=True)

    def claim_path(self, name: str) -> Path:
        return self.root / "claims" / f"{name}.lock"

    def claim(self, name: str) -> AbstractContextManager[bool]:
        """Lock the work called `name` for the block. Yields False if another process is doing it."""
        return holding(self.claim_path(name))

    def _identity(self, kind: RecordKind, key: str) -> tuple[int, int] | None:
        """The file's inode and size, which change when it is replaced. Paths are strings here, for speed."""
        try:
            # An NFS client remembers that a file was absent until it sees that the folder has changed.
            with os.scandir(f"{self.root}/{kind}"):
                status = os.stat(f"{self.root}/{kind}/{key}.safetensors")  # noqa: PTH116
        except OSError:
            return None
        identity = status.st_ino, status.st_size
        return None if identity == self._rejected.get((kind, key)) else identity
