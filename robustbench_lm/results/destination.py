"""Which run folder a command may write, and the mark that says that its results are out of date."""

import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Literal

from robustbench_lm.errors import BenchError, InputError, describe, foreign_traceback
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.results.files import MANIFEST, NAMES, TABLES, UNFINISHED, file_name, is_signed, our_files
from robustbench_lm.results.folder import read_manifest
from robustbench_lm.results.schema import Manifest, Subject
from robustbench_lm.store import content_key, writing

REPORTS = Path("reports")
_log = logging.getLogger(__name__)


class OccupiedError(InputError):
    """A folder holds something that this command must not replace."""


def run_folder(out: str | Path | None, name: str) -> Path:
    return Path(out).expanduser() if out else REPORTS / file_name(name)


def path_key(path: object, folder: Path) -> str:
    """Identify a file by where it lies from the run folder, which stays true when a project is moved."""
    with suppress(OSError, ValueError):  # no file name, or on another drive
        if (file := Path(str(path)).expanduser()).is_file():
            return content_key(os.path.relpath(file.resolve(), folder.resolve()))
    return content_key(str(path))


def study_subject(config: str | Path | Mapping[str, Any], name: str, folder: Path) -> Subject:
    """A study is known by its config file. A preset or a mapping is known by its name."""
    return Subject(
        kind="study", name=name, key=path_key(config, folder) if isinstance(config, str | Path) else name
    )


def check_destination(folder: Path, subject: Subject) -> None:
    """Refuse a folder that cannot be written, or that holds a baseline, another study, or files that no run wrote."""
    existing = next(parent for parent in (folder.resolve(), *folder.resolve().parents) if parent.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"cannot write {folder}: {existing} is not a writable folder")
    if not (folder / MANIFEST).is_file():
        ours = {path.relative_to(folder).parts[0] for path in our_files(folder)}
        if clash := [name for name in NAMES if (folder / name).exists() and name not in ours]:
            raise OccupiedError(f"{folder} is not a run folder, and its {clash[0]} would be overwritten")
        return
    held = _subject_in(folder)
    if held.kind == "baseline" != subject.kind:
        raise OccupiedError(
            f"{folder} is a baseline, which only `run-bench baseline RUN {folder}` replaces; give another --out"
        )
    if subject.kind == "baseline" != held.kind:
        raise OccupiedError(f"{folder} holds a whole run; give the baseline a folder of its own")
    same_study = held.key == subject.key if held.key and subject.key else held.name == subject.name
    if held.kind != subject.kind or (held.kind == "study" and not same_study):
        what = {"study": f"another study, {held.name}", "eval": "an eval"}.get(held.kind, "merged runs")
        raise OccupiedError(
            f"{folder} holds the results of {what}. Give another --out, or delete that folder."
        )


def make_room(folder: Path, subject: Subject) -> None:
    """Check the folder. Unless it is known to hold an earlier result of the same work, keep a copy of it."""
    check_destination(folder, subject)
    if not (folder / MANIFEST).is_file() or (subject.key and _subject_in(folder).key == subject.key):
        return
    copies = (folder.resolve().with_name(f"{folder.resolve().name}-{number}") for number in count(1))
    copy = next(path for path in copies if not os.path.lexists(path))
    with writing(copy):
        for path in (path for path in our_files(folder) if path.name != UNFINISHED):
            (place := copy / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, place)
    _log.warning(
        "Warning: %s may hold the results of other work. They are kept beside it, as %s.", folder, copy.name
    )


def subject_of(manifest: Manifest) -> Subject:
    """Format 1 recorded no subject, so its key is unknown."""
    kind: Any = "merged" if "merged" in manifest.config else "study" if manifest.kind == "run" else "eval"
    return manifest.subject or Subject(kind=kind, name=manifest.name)


def _subject_in(folder: Path) -> Subject:
    """A baseline has a run's results, but not their summary."""
    manifest, summaries = (
        read_manifest(folder),
        (folder / TABLES[name] for name in ("summary", "comparisons")),
    )
    if (folder / TABLES["results"]).exists() and not any(map(is_signed, summaries)):
        return Subject(kind="baseline")
    return subject_of(manifest)


@contextmanager
def attempting(folder: Path) -> Iterator[None]:
    """Mark the run folder as unfinished while the block works to replace it, and with the error if that fails.

    The gate refuses such a folder, so yesterday's results cannot pass for today's.
    """
    _mark(folder, "A command that was to replace these results is under way, or was stopped.")
    try:
        yield
    except Exception as error:
        mark_failed([folder], error)
        raise


def meant_folders(
    kind: Literal["run", "eval", "merged"], out: str | Path | None, sources: Sequence[Any]
) -> list[Path]:
    """The run folders that a command may have been meant for, if it failed before it could choose one.

    Without `out`, those are the default folders: of an eval with one of the names `sources`, or of a study with one
    of those configs, whose name cannot be read from a broken one.
    """
    if out:
        folders = [run_folder(out, "")]
    elif kind == "eval":
        folders = [run_folder(None, f"eval-{name}") for name in sources]
    else:
        folders = [
            path.parent for path in REPORTS.glob(f"*/{MANIFEST}") if _is_default_of(path.parent, sources)
        ]
    return [folder for folder in folders if _may_mark(folder, kind, named=bool(out))]


def _is_default_of(folder: Path, configs: Sequence[Any]) -> bool:
    with suppress(BenchError):
        held = subject_of(manifest := read_manifest(folder))
        names = [c.get("name", "benchmark") if isinstance(c, Mapping) else Path(c).stem for c in configs]
        keys = [
            study_subject(config, str(name), folder).key for config, name in zip(configs, names, strict=True)
        ]
        same = (
            held.key in keys
            if held.key
            else held.name in names or set(manifest.command.split()[1:2]) <= set(map(str, configs))
        )
        return same and folder.name == file_name(held.name)
    return False


def _may_mark(folder: Path, kind: str, *, named: bool) -> bool:
    with suppress(BenchError, OSError):
        if not (folder / MANIFEST).is_file():
            return named
        return _subject_in(folder).kind == ("study" if kind == "run" else kind)
    return False


def mark_failed(folders: Sequence[Path], error: BaseException) -> Path | None:
    """Note in each folder that the command which was to write it failed. Returns the path of one such note."""
    if isinstance(error, OccupiedError):
        return None
    reason = f"The last command that was to write it failed: {describe(error)}"
    notes = [_mark(folder, reason, foreign_traceback(error)) for folder in folders]
    return next(filter(None, notes), None)


def _mark(folder: Path, reason: str, traceback: str | None = None) -> Path | None:
    """A folder without results gets the note only for the sake of a traceback."""
    with suppress(OSError):
        if traceback or (folder / MANIFEST).exists() or (folder / UNFINISHED).exists():
            folder.mkdir(parents=True, exist_ok=True)
            text = without_absolute_paths(f"{reason}\n\n{traceback or ''}")
            (folder / UNFINISHED).write_text(text, "utf-8", "replace")
            return folder / UNFINISHED
    return None
