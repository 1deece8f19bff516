"""The files of a run folder, and how ours are told from a user's."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from robustbench_lm.dependencies import file_digest
from robustbench_lm.results.schema import COLUMNS, TRIAL, Row, first_columns, key
from robustbench_lm.store import PARTIAL, content_key, read_record, write_atomically

Part = Literal["tables", "report", "checkpoints"]

MANIFEST = "run.json"
SAMPLES = "samples.safetensors"
TABLES = {name: f"{name}.csv.gz" if name.endswith("examples") else f"{name}.csv" for name in COLUMNS}
TRACEBACKS = "tracebacks.txt"
TRACEBACKS_HEADING = "Written by run-bench: the tracebacks of the trials that failed."
#: There from the start of a command that would replace the folder's results, until it has done so.
UNFINISHED = "run-bench-unfinished.txt"
#: The subfolders. In each, and in the run folder itself, INDEX lists the files as we wrote them.
FOLDERS: dict[str, Part] = {"figures": "report", "checkpoints": "checkpoints"}
INDEX = ".written.json"

#: Each file with its part of the folder, and text that it has if we wrote it.
_SIGNED: dict[str, tuple[Part, str]] = {
    MANIFEST: ("tables", '"suite_fingerprint"'),
    **{file: ("tables", ",".join(first_columns(name))) for name, file in TABLES.items()},
    SAMPLES: ("tables", '"robustbench_lm"'),
    TRACEBACKS: ("tables", TRACEBACKS_HEADING),
    UNFINISHED: ("tables", ""),
    "report.html": ("report", "<footer>Made by robustbench-lm"),
    "summary.md": ("report", "## How far to trust it"),
    "leaderboard.tex": ("report", "% Written by run-bench"),
}
NAMES = (*_SIGNED, *FOLDERS)
_DOCUMENTS = ("summary.md", "leaderboard.tex")


def file_name(text: str) -> str:
    """Turn `text` into one harmless part of a path."""
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-")[:80] or "run"


def model_name(reference: str) -> str:
    """What an evaluated model is called, if no file of weights names it."""
    return re.sub(r"\.(safetensors|pt2|onnx|pt|joblib|pkl|json|ubj|txt)$", "", Path(reference).name)


def checkpoint_names(trials: Iterable[Row]) -> Iterator[str]:
    """Name the checkpoint of each of a run's trials, given in the order of results.csv."""
    taken: set[str] = set()
    for trial in trials:
        kind, rate = trial["noise_type"], trial["label_noise"]
        regime = f"{kind}{rate:g}" if rate else "clean" if kind == "none" else kind
        parts = [trial["dataset"], trial.get("architecture") or trial["model"], trial["method"], regime]
        name = "_".join(map(file_name, [*parts, f"n{trial['train_size']}", f"seed{trial['seed']}"]))
        name += f"_{content_key(key(trial, TRIAL))[:8]}" if name.lower() in taken else ""
        taken.add(name.lower())
        yield f"{name}.safetensors"


def signed_files(folder: Path) -> dict[Path, Part]:
    """Find the files at the top of `folder` that we once wrote, edited since or not, each with its part."""
    return {folder / name: part for name, (part, _) in _SIGNED.items() if is_signed(folder / name)}


def our_files(folder: Path) -> dict[Path, Part]:
    """Find the files in `folder` that are as we wrote them, each with its part."""
    found: dict[Path, Part] = dict.fromkeys([*folder.glob(PARTIAL), *folder.glob(INDEX)], "tables")
    index = read_index(folder)
    found |= {path: part for path, part in signed_files(folder).items() if _is_unedited(path, index)}
    for name, part in FOLDERS.items():
        index = read_index(folder / name)
        paths = [
            path
            for path in (folder / name).glob("*")
            if path.name in index and _is_as_written(path, index[path.name])
        ]
        found |= dict.fromkeys([*paths, *(folder / name).glob(PARTIAL), *(folder / name).glob(INDEX)], part)
    return found


def is_signed(path: Path) -> bool:
    """Whether a file at the top of a run folder is there, and has the text that we write in it."""
    with (
        suppress(OSError, EOFError, zlib.error),
        (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file,
    ):
        return _SIGNED[path.name][1].encode() in file.read(4096 if path.name in TABLES.values() else -1)
    return False


def _is_unedited(path: Path, index: dict[str, Any]) -> bool:
    """Without an index, as in a baseline, the documents and all that is newer than the page count as edited."""
    if path.name == UNFINISHED or index:
        return path.name == UNFINISHED or file_digest(path) == index.get(path.name)
    page = path.with_name("report.html")
    return path.name not in _DOCUMENTS and not (
        page.exists() and path.stat().st_mtime > page.stat().st_mtime + 2
    )


def _is_as_written(path: Path, entry: Any) -> bool:
    """Whether a figure has its listed digest, or a checkpoint its listed stamp or else its own checksum."""
    if not isinstance(entry, dict):
        return file_digest(path) == entry
    return entry.get("stamp") == stamp(path) or read_record(path) is not None


def stamp(path: Path) -> list[int]:
    """A file's size and time of modification."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def read_index(folder: Path) -> dict[str, Any]:
    """The entry for each file that the last run wrote in the folder."""
    try:
        index = json.loads((folder / INDEX).read_bytes())
        return dict(index["files"]) if index["format"] == 1 else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def write_index(folder: Path, files: dict[str, Any]) -> None:
    if files:
        write_atomically(folder / INDEX, json.dumps({"format": 1, "files": files}).encode())
