"""What a store holds, and what can go. Files that a run did not write are neither counted nor removed."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from robustbench_lm.errors import InputError
from robustbench_lm.store.records import PARTIAL, writing
from robustbench_lm.store.shelves import MARKER, Shelf, Store

_RECORD = f"{'[0-9a-f]' * 32}.safetensors"
_DAY = 24 * 3600
#: No write takes this many seconds, so an older partial file has lost its writer.
_ABANDONED = 3600


@dataclass(frozen=True)
class Entry:
    """One file. `idle` is the seconds since a run last used it."""

    shelf: Shelf
    path: Path
    size: int
    idle: float

    @property
    def key(self) -> str | None:
        """None for a partial file."""
        return self.path.stem if self.path.suffix == ".safetensors" else None


@dataclass(frozen=True)
class Pruning:
    """`waste` is of no use to any run. `unwanted` is sound work that a run would have to do again."""

    waste: list[Entry]
    unwanted: list[Entry]


def existing_store(root: Path) -> Store:
    store = Store.open(root, create=False)
    if not (store.root / MARKER).is_file():
        raise InputError(f"{root} is not a store: it has no {MARKER}")
    return store


def entries(store: Store) -> Iterator[Entry]:
    now = time.time()
    for shelf in get_args(Shelf):
        for path in (*(store.root / shelf).glob(_RECORD), *(store.root / shelf).glob(PARTIAL)):
            with suppress(FileNotFoundError):  # a run may be at work
                status = path.stat()
                yield Entry(shelf, path, status.st_size, now - status.st_mtime)


def plan_pruning(
    store: Store, *, keep: Collection[str] | None = None, unused_days: float | None = None
) -> Pruning:
    """A sound record is unwanted if a condition is given, and it meets every one that is."""
    pruning = Pruning([], [])
    for entry in entries(store):
        if _is_waste(store, entry):
            pruning.waste.append(entry)
        elif entry.key and (keep is not None or unused_days is not None):
            recent = unused_days is not None and entry.idle < unused_days * _DAY
            if not (recent or entry.key in (keep or ())):
                pruning.unwanted.append(entry)
    return pruning


def _is_waste(store: Store, entry: Entry) -> bool:
    if entry.key is None:
        return entry.idle > _ABANDONED
    if entry.shelf == "unfinished" and store.facts("trainings", entry.key) is not None:
        return True
    if store.facts(entry.shelf, entry.key) is not None:
        return False
    try:
        entry.path.open("rb").close()
    except OSError:  # a colleague's record that we may not read is not thereby damaged
        return False
    return True


def remove(doomed: Iterable[Entry]) -> None:
    for entry in doomed:
        with writing(entry.path.parent):
            entry.path.unlink(missing_ok=True)
