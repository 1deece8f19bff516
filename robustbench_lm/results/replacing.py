"""Replace what a run folder holds: all at once, and without losing a file that we did not write."""

import filecmp
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from robustbench_lm.dependencies import file_digest
from robustbench_lm.results.files import (
    FOLDERS,
    INDEX,
    TABLES,
    UNFINISHED,
    Part,
    our_files,
    signed_files,
    write_index,
)
from robustbench_lm.store import waiting_for, writing

_NEW, _OLD = ".run-bench-new", ".run-bench-old"
_log = logging.getLogger(__name__)


@contextmanager
def replacing(folder: Path, *parts: Part, indexed: bool = True) -> Iterator[Path]:
    """Yield an empty folder to write in, which takes the place of those parts of `folder` if the block ends well.

    The other parts, the user's own files and those that they edited stay. Writers of one folder take turns.
    Without `indexed`, which is for files that git may convert, an edit is not noticed.
    """
    if folder.name.endswith(_NEW):  # the caller is replacing a folder itself
        yield folder
        return
    given, folder = folder, folder.resolve()
    with writing(given):
        folder.parent.mkdir(parents=True, exist_ok=True)
    movable = os.access(folder.parent, os.W_OK) and not os.path.ismount(folder)
    new, old, lock = (
        (folder.parent if movable else folder) / f".{folder.name[:200]}{end}"
        for end in (_NEW, _OLD, ".run-bench-lock")
    )
    with writing(given), waiting_for(lock):
        _finish_swap(folder, old)  # of a writer that was killed
        shutil.rmtree(new, ignore_errors=True)
        try:
            new.mkdir()
            yield new
            ours = our_files(folder)
            replaced = {path for path, part in ours.items() if part in parts or path == folder / INDEX}
            if indexed:
                listed = [
                    *(path for path in ours.keys() - replaced if path.parent == folder),
                    *signed_files(new),
                ]
                write_index(
                    new,
                    {
                        p.name: file_digest(p)
                        for p in sorted(listed, key=lambda p: p.name)
                        if p.name != UNFINISHED
                    },
                )
            written = _files_in(new)
            edited = [path for path, part in signed_files(folder).items() if part in parts]
            replaced |= _move_aside(folder, new, [p for p in _files_in(folder) if p not in replaced], edited)
            if movable and not Path.cwd().is_relative_to(folder) and _link_all(folder, new, replaced):
                _swap(folder, new, old, replaced)
            else:
                _replace_one_by_one(folder, new, replaced, written)
        finally:
            shutil.rmtree(new, ignore_errors=True)


def _files_in(folder: Path) -> list[Path]:
    """List all that is in the folder, looking inside `figures` and `checkpoints` and no other subfolder."""
    return [
        found
        for path in folder.glob("*")
        for found in (path.iterdir() if path.name in FOLDERS and path.is_dir() else [path])
    ]


def _move_aside(folder: Path, new: Path, kept: list[Path], edited: list[Path]) -> set[Path]:
    """Rename the `kept` files that were `edited` or have a new file's name. Returns those that equal the new one."""
    same = set()
    for path in kept:
        successor = new / path.relative_to(folder)
        if successor.is_file() and path.is_file() and filecmp.cmp(path, successor, shallow=False):
            same.add(path)
        elif successor.exists() or path in edited:
            names = (path.with_name(f"kept-{number}-{path.name}") for number in count(1))
            other = path.rename(next(name for name in names if not os.path.lexists(name)))
            _log.warning(
                "Warning: %s may have been edited, or is not run-bench's. It is kept as %s.", path, other.name
            )
    return same


def _link_all(folder: Path, new: Path, replaced: set[Path]) -> bool:
    """Give `new` a hard link to each file that stays. Returns False if that cannot be done, as for a subfolder."""
    if any((folder / name).is_symlink() for name in FOLDERS):
        return False
    try:
        for path in (path for path in _files_in(folder) if path not in replaced):
            (link := new / path.relative_to(folder)).parent.mkdir(exist_ok=True)
            os.link(path, link, follow_symlinks=False)
    except (OSError, NotImplementedError):
        return False
    return True


def _swap(folder: Path, new: Path, old: Path, replaced: set[Path]) -> None:
    try:
        if folder.exists():
            shutil.copymode(folder, new)
            folder.rename(old)
        new.rename(folder)
        for path in replaced:
            (old / path.relative_to(folder)).unlink()
    finally:
        _finish_swap(folder, old)


def _finish_swap(folder: Path, old: Path) -> None:
    """Put the old folder back if the new one never arrived. Otherwise remove it, after saving any file made since."""
    if not old.exists():
        return
    if not folder.exists():
        old.rename(folder)
        return
    ours = our_files(old)
    for path in (path for path in _files_in(old) if path not in ours):
        if not os.path.lexists(place := folder / path.relative_to(old)):
            place.parent.mkdir(exist_ok=True)
            path.rename(place)
    shutil.rmtree(old)


def _replace_one_by_one(folder: Path, new: Path, replaced: set[Path], written: list[Path]) -> None:
    """Move the new files into a folder that cannot be swapped, such as the working directory or a mount point.

    The old page and results go first and the new results come last, so a kill leaves a folder that is refused as
    incomplete, never one that mixes two runs.
    """
    for path in sorted(replaced, key=lambda path: path.name not in (TABLES["results"], "report.html")):
        path.unlink()
    for path in sorted(written, key=lambda path: path.name == TABLES["results"]):
        (place := folder / path.relative_to(new)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, place)
    for name in FOLDERS:
        with suppress(OSError):
            (folder / name).rmdir()
