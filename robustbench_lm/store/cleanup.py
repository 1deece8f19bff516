"""What a store holds, and what can go. Files that a run did not write are neither counted nor removed."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from robustbench_lm.errors import InputError
from robustbench_lm.store.directory import MARKER, RecordKind, Store
from robustbench_lm.store.records import PARTIAL, writing

_RECORD = f"{'[0-9a-f]' * 32}.safetensors"
_DAY = 24 * 3600
#: No write takes this many seconds, so an older partial file has lost its writer.
_ABANDONED = 3600


@dataclass(frozen=True)
class StoredFile:
    """One file. `idle` is the seconds since a run last used it."""

    kind: RecordKind
    path: Path
    size: int
    idle: float

    @property
    def key(self) -> str | None:
        """None for a partial file."""
        return self.path.stem if self.path.suffix == ".safetensors" else None


@dataclass(frozen=True)
class Pruning:
    """The files to remove: `waste` is of no use, and `unwanted` is sound work that would have to be done again."""

    waste: list[StoredFile]
    unwanted: list[StoredFile]


def existing_store(root: Path) -> Store:
    store = Store.open(root, create=False)
    if not (store.root / MARKER).is_file():
        raise InputError(f"{root} is not a store: it has no {MARKER}")
    return store


def stored_files(store: Store) -> Iterator[StoredFile]:
    now = time.time()
    for kind in get_args(RecordKind):
        for path in (*(store.root / kind).glob(_RECORD), *(store.root / kind).glob(PARTIAL)):
            with suppress(FileNotFoundError):  # a run may be at work
                status = path.stat()
                yield StoredFile(kind, path, status.st_size, now - status.st_mtime)


def plan_pruning(
    store: Store, *, keep: Collection[str] | None = None, unused_days: float | None = None
) -> Pruning:
    """Choose what to remove. A sound record goes if a condition is given, and it meets every one that is."""
    pruning = Pruning([], [])
    if keep is not None:
        keep = {
            *keep,
            *(part for key in keep for part in (store.metadata("evaluations", key) or {}).get("parts", ())),
        }
    for entry in stored_files(store):
        if _is_waste(store, entry):
            pruning.waste.append(entry)
        elif entry.key and (keep is not None or unused_days is not None):
            recent = unused_days is not None and entry.idle < unused_days * _DAY
            if not (recent or entry.key in (keep or ())):
                pruning.unwanted.append(entry)
    return pruning


def _is_waste(store: Store, entry: StoredFile) -> bool:
    if entry.key is None:
        return entry.idle > _ABANDONED
    if entry.kind == "unfinished" and store.metadata("trainings", entry.key) is not None:
        return True
    if store.metadata(entry.kind, entry.key) is not None:
        return False
    try:
        entry.path.open("rb").close()
    except OSError:  # a colleague's record that we may not read is not thereby damaged
        return False
    return True


def remove(doomed: Iterable[StoredFile]) -> None:
    for entry in doomed:
        with writing(entry.path.parent):
            entry.path.unlink(missing_ok=True)
