"""The run folder: everything about one run, complete without the store."""

import gzip
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from robustbench_lm.errors import InputError, describe
from robustbench_lm.results.schema import COLUMNS, FORMAT, TEXT_COLUMNS, WHOLE_COLUMNS, Manifest, Row, table
from robustbench_lm.results.summary import compare, summarise
from robustbench_lm.store import Record, check_format, read_record, write_atomically, write_record

MANIFEST = "run.json"
_SAMPLES = "samples.safetensors"
_FILES = {name: f"{name}.csv.gz" if name == "examples" else f"{name}.csv" for name in COLUMNS}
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

    @property
    def summary(self) -> pd.DataFrame:
        return table("summary", summarise(self.results, self.manifest.warnings))

    @property
    def comparisons(self) -> pd.DataFrame:
        baseline = self.manifest.methods[0]
        return table("comparisons", compare(self.results, baseline, self.manifest.warnings))


def check_destination(folder: Path) -> None:
    """Refuse to write a run over files that no run wrote."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; --out takes a folder")
    if (folder / MANIFEST).is_file():
        read_manifest(folder)
        return
    ours = [*_FILES.values(), "report.html", "summary.md", "leaderboard.tex", "figures", "checkpoints"]
    if clash := [name for name in ours if (folder / name).exists()]:
        raise InputError(f"{folder} is not a run folder, and its {clash[0]} would be overwritten")


def write_run(run: Run, folder: Path, *, only: Iterable[str] = tuple(_FILES)) -> None:
    """Write the manifest, the samples and the tables named in `only`.

    The old results go first and the new ones come last, so an interrupted write leaves a folder that is
    refused as incomplete, never one that mixes two runs.
    """
    check_destination(folder)
    for name in (*_FILES.values(), _SAMPLES):
        (folder / name).unlink(missing_ok=True)
    write_atomically(folder / MANIFEST, run.manifest.model_dump_json(indent=2).encode() + b"\n")
    if run.samples:
        arrays = {f"{i}/{name}": a for i, found in enumerate(run.samples) for name, a in found.arrays.items()}
        write_record(folder / _SAMPLES, Record({"trials": [found.trial for found in run.samples]}, arrays))
    for name in sorted(only, key="results".__eq__):
        frame = getattr(run, name)
        if len(frame) or name not in ("history", "tuning"):
            text = _map_text(frame, _escape).to_csv(index=False, lineterminator="\n").encode()
            write_atomically(
                folder / _FILES[name], gzip.compress(text, 6, mtime=0) if name == "examples" else text
            )


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}")
    try:
        content = json.loads(path.read_bytes())
        check_format(content["format"], FORMAT, f"the run folder {folder}")
        return Manifest.model_validate(content)
    except (ValidationError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or was not written by run-bench: {describe(error)}") from None


def read_run(folder: str | Path) -> Run:
    folder = Path(folder)
    manifest = read_manifest(folder)
    frames = {name: _read_table(folder, name) for name in ("results", "examples")}
    frames |= {
        name: _read_table(folder, name) for name in ("history", "tuning") if (folder / _FILES[name]).exists()
    }
    record = read_record(folder / _SAMPLES) or Record({"trials": []})
    samples = [Samples(trial, {}) for trial in record.metadata["trials"]]
    for name, array in record.arrays.items():
        number, _, rest = name.partition("/")
        samples[int(number)].arrays[rest] = array
    return Run(manifest, samples=samples, folder=folder, **frames)


def _read_table(folder: Path, name: str) -> pd.DataFrame:
    path = folder / _FILES[name]
    if not path.is_file():
        raise InputError(f"{folder} is incomplete: it has no {path.name}")
    try:
        # Read as text, because not every pandas parses a float back to the very number that was written.
        frame = pd.read_csv(path, dtype=object, keep_default_na=False, na_values=[""])
        if missing := [column for column in COLUMNS[name] if column not in frame]:
            raise InputError(f"it has no column {missing[0]!r}; was it saved again by a spreadsheet?")
        return table(
            name, _map_text(frame, _unescape).astype(dict.fromkeys(WHOLE_COLUMNS & set(frame), float))
        )
    except (ValueError, TypeError, OSError, EOFError) as error:
        raise InputError(f"{path} is damaged: {describe(error)}") from None


def _escape(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _map_text(frame: pd.DataFrame, change: Any) -> pd.DataFrame:
    texts = {column: frame[column].dropna().unique() for column in frame if column in TEXT_COLUMNS}
    changes = {column: {text: change(text) for text in found} for column, found in texts.items()}
    return frame.assign(**{column: frame[column].map(mapping) for column, mapping in changes.items()})
