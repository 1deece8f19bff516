"""The run folder: everything about one run, complete without the store."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm.errors import InputError, describe
from robustbench_lm.results.files import MANIFEST, NAMES, SAMPLES, TABLES, UNFINISHED, is_ours, our_files
from robustbench_lm.results.replacing import replacing
from robustbench_lm.results.schema import (
    COLUMNS,
    FORMAT,
    OPTIONAL_COLUMNS,
    TEXT_COLUMNS,
    WHOLE_COLUMNS,
    Manifest,
    Row,
    table,
)
from robustbench_lm.results.summary import compare, summarise
from robustbench_lm.store import Record, check_format, read_record, write_atomically, write_record

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


@dataclass(frozen=True)
class Samples:
    """The arrays of one trial that the report draws.

    `clean` and `witness` (the adversarial example) are [G, ...], with `index`, `label` and `witness_prediction`
    [G], each prefixed by its norm (`l2/clean`). `features` [N, 2] are the unit feature vectors on their first two
    principal axes, with `feature_labels` [N].
    """

    trial: Row
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class Run:
    """A run's manifest and tables. `summary` and `comparisons` always derive from `results`."""

    manifest: Manifest
    results: pd.DataFrame
    examples: pd.DataFrame
    history: pd.DataFrame = field(default_factory=lambda: table("history"))
    tuning: pd.DataFrame = field(default_factory=lambda: table("tuning"))
    samples: list[Samples] = field(default_factory=list)
    folder: Path | None = None
    #: Why the folder's results are out of date, if a later command that was to replace them did not finish.
    unfinished: str | None = None

    @property
    def summary(self) -> pd.DataFrame:
        return table("summary", summarise(self.results, self.manifest.warnings))

    @property
    def comparisons(self) -> pd.DataFrame:
        baseline = self.manifest.methods[0]
        return table("comparisons", compare(self.results, baseline, self.manifest.warnings))


def is_baseline(folder: Path) -> bool:
    """Whether `run-bench baseline` wrote the folder: it has a run's results, but not their summary."""
    summaries = (folder / TABLES[name] for name in ("summary", "comparisons"))
    return (folder / TABLES["results"]).exists() and not any(map(is_ours, summaries))


def check_destination(folder: Path, *, for_baseline: bool = False) -> None:
    """Refuse to write a run over a baseline, or over files that no run wrote."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out takes a folder")
    if (folder / MANIFEST).is_file():
        read_manifest(folder)
        if is_baseline(folder) and not for_baseline:
            raise InputError(
                f"{folder} is a baseline, which only `run-bench baseline RUN {folder}` replaces; give another --out"
            )
        return
    ours = {path.relative_to(folder).parts[0] for path in our_files(folder)}
    if clash := [name for name in NAMES if (folder / name).exists() and name not in ours]:
        raise InputError(f"{folder} is not a run folder, and its {clash[0]} would be overwritten")


def mark_unfinished(folder: Path, reason: str, traceback: str | None = None) -> Path | None:
    """Note in a run folder that its results are about to be replaced, or that replacing them failed.

    The gate refuses such a folder, so yesterday's results cannot pass for today's. Another folder gets the note
    only for the sake of a traceback. Returns the note's path, if one was written.
    """
    with suppress(InputError, OSError):
        check_destination(folder)
        if traceback or (folder / MANIFEST).exists() or (folder / UNFINISHED).exists():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / UNFINISHED).write_text(f"{reason}\n\n{traceback or ''}", "utf-8", "replace")
            return folder / UNFINISHED
    return None


def _unfinished(folder: Path) -> str | None:
    if not (folder / UNFINISHED).is_file():
        return None
    reason = (folder / UNFINISHED).read_text("utf-8", "replace").partition("\n")[0]
    return reason or "The last command that was to write it did not finish."


def write_run(run: Run, folder: Path, *, only: Iterable[str] = tuple(TABLES)) -> None:
    """Write the manifest, the samples and the tables named in `only`, in place of the folder's tables and report."""
    with replacing(folder, "tables", "report") as new:
        _write_tables(run, new, only)
        if run.unfinished:
            write_atomically(new / UNFINISHED, run.unfinished.encode())


def _write_tables(run: Run, folder: Path, only: Iterable[str]) -> None:
    write_atomically(folder / MANIFEST, run.manifest.model_dump_json(indent=2).encode() + b"\n")
    if run.samples:
        arrays = {f"{i}/{name}": a for i, found in enumerate(run.samples) for name, a in found.arrays.items()}
        write_record(folder / SAMPLES, Record({"trials": [found.trial for found in run.samples]}, arrays))
    for name in only:
        frame = getattr(run, name)
        frame = frame.drop(columns=[c for c in OPTIONAL_COLUMNS if c in frame and frame[c].isna().all()])
        if len(frame) or name not in ("history", "tuning"):
            text = _map_text(frame, _escape).to_csv(index=False, lineterminator="\n").encode()
            write_atomically(
                folder / TABLES[name], gzip.compress(text, 6, mtime=0) if name == "examples" else text
            )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f". {reason}" if (reason := _unfinished(folder)) else ""
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}{cause}")
    try:
        content = json.loads(path.read_bytes())
        check_format(content["format"], FORMAT, f"the run folder {folder}")
        return Manifest.model_validate(content)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not written by run-bench: {describe(error)}") from None


def read_run(folder: str | Path) -> Run:
    folder = Path(folder)
    manifest = read_manifest(folder)
    frames = {name: _read_table(folder, name) for name in ("results", "examples")}
    frames |= {
        name: _read_table(folder, name) for name in ("history", "tuning") if is_ours(folder / TABLES[name])
    }
    record = read_record(folder / SAMPLES) or Record({"trials": []})
    samples = [Samples(trial, {}) for trial in record.metadata["trials"]]
    for name, array in record.arrays.items():
        number, _, rest = name.partition("/")
        samples[int(number)].arrays[rest] = array
    return Run(manifest, samples=samples, folder=folder, unfinished=_unfinished(folder), **frames)


def _read_table(folder: Path, name: str) -> pd.DataFrame:
    path = folder / TABLES[name]
    if not path.is_file():
        raise InputError(f"{folder} is incomplete: it has no {path.name}")
    try:
        # Read as text, because not every pandas parses a float back to the very number that was written.
        frame = pd.read_csv(path, dtype=object, keep_default_na=False, na_values=[""])
        if missing := [column for column in COLUMNS[name] if column not in (*frame, *OPTIONAL_COLUMNS)]:
            raise InputError(f"it has no column {missing[0]!r}; was it saved again by a spreadsheet?")
        numbers = {c: pd.to_numeric(frame[c]) for c in WHOLE_COLUMNS & set(frame)}
        return table(name, _map_text(frame, _unescape).assign(**numbers))
    except (ValueError, TypeError, OSError, EOFError, OverflowError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {describe(error)}") from None


def _escape(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _map_text(frame: pd.DataFrame, change: Any) -> pd.DataFrame:
    texts = {column: frame[column].dropna().unique() for column in frame if column in TEXT_COLUMNS}
    changes = {column: {text: change(text) for text in found} for column, found in texts.items()}
    return frame.assign(**{column: frame[column].map(mapping) for column, mapping in changes.items()})
