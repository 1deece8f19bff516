"""The run folder: everything about one run, complete without the store."""

import gzip
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import robustbench_lm
from robustbench_lm.errors import InputError, describe, unknown
from robustbench_lm.migration.documents import manifest_as_today
from robustbench_lm.results.files import (
    MANIFEST,
    SAMPLES,
    TABLES,
    UNFINISHED,
    checkpoint_names,
    is_signed,
)
from robustbench_lm.results.replacing import replacing
from robustbench_lm.results.schema import (
    CONDITION,
    FORMAT,
    OPTIONAL_COLUMNS,
    TRIAL,
    Manifest,
    Row,
    rows,
    table,
)
from robustbench_lm.results.summary import against_baseline, between_pairs, summarise
from robustbench_lm.results.tables import from_csv, to_csv
from robustbench_lm.results.trials import Trials
from robustbench_lm.store import Record, check_format, read_record, write_atomically, write_record

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class Samples:
    """The arrays of one trial that the report draws.

    `clean` and `witness` (the adversarial example) are [G, ...], with `index`, `label` and `witness_prediction`
    [G], each prefixed by its threat (`l2/clean`). `features` [N, 2] are the unit feature vectors on their first two
    principal axes, with `feature_labels` [N].
    """

    trial: Row
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class Run:
    """A run's manifest and tables. `summary`, `comparisons` and `pairwise` always derive from `results`."""

    manifest: Manifest
    results: pd.DataFrame
    examples: pd.DataFrame
    history: pd.DataFrame = field(default_factory=lambda: table("history"))
    tuning: pd.DataFrame = field(default_factory=lambda: table("tuning"))
    samples: list[Samples] = field(default_factory=list)
    folder: Path | None = None
    #: Why the folder's results are out of date, if a later command that was to replace them did not finish.
    unfinished: str | None = None
    #: The content of training_examples.csv.gz. It can have millions of rows, and is parsed on first use.
    packed_training_examples: bytes = field(default=b"", repr=False)

    def __repr__(self) -> str:
        return _shown().as_text(self)

    def _repr_markdown_(self) -> str:
        return _shown().as_markdown(self)

    @property
    def trials(self) -> Trials:
        return self.indexed(
            examples=bool(self.manifest.loaded)
        )  # only their verdicts can rest on the examples

    def indexed(self, *, examples: bool = True) -> Trials:
        found = self.manifest
        return Trials.of(
            self.results,
            found.warnings,
            self.examples if examples else None,
            found.loaded,
            found.protocol.means,
        )

    @property
    def summary(self) -> pd.DataFrame:
        return table("summary", summarise(self.trials))

    @property
    def comparisons(self) -> pd.DataFrame:
        found = self.manifest
        return table("comparisons", against_baseline(self.trials, found.methods[0], found.directions))

    @property
    def pairwise(self) -> pd.DataFrame:
        return table("pairwise", between_pairs(self.trials, self.manifest.methods, self.manifest.directions))

    def without_examples(self) -> "Run":
        """The run without the pictures, rows and names of any example."""
        samples = [
            Samples(found.trial, {name: array for name, array in found.arrays.items() if "/" not in name})
            for found in self.samples
        ]
        examples = table("examples", self.examples.assign(name=None, groups=None))
        return replace(self, examples=examples, samples=samples, packed_training_examples=b"")

    @cached_property
    def training_examples(self) -> pd.DataFrame:
        name, content = "training_examples", self.packed_training_examples
        return from_csv(content, name, (self.folder or Path()) / TABLES[name]) if content else table(name)

    def model(self, method: str | None = None, *, seed: int | None = None, **condition: Any) -> "nn.Module":
        """Load one trial's trained model, in eval mode. It takes inputs in [0, 1].

        `condition` takes `dataset`, `model`, `noise_type`, `label_noise` and `train_size`. What is left out is that of
        the first trial that fits: the baseline, the first seed, clean labels and all of the data.
        """
        if self.folder is None or not (self.folder / "checkpoints").is_dir():
            raise InputError("this run has no checkpoints; only the folder that `run` wrote holds them")
        if read_manifest(self.folder).models != self.manifest.models:
            raise InputError(f"{self.folder} now holds another run, and not this one's models")
        trials = rows(self.results.drop_duplicates(TRIAL))
        fitting = list(zip(trials, checkpoint_names(trials), strict=True))
        for column, value in {"method": method, "seed": seed, **condition}.items():
            if column not in TRIAL:
                raise unknown("keyword", column, CONDITION)
            choices = {str(trial[column]) for trial, _ in fitting}
            if not (fitting := [(trial, name) for trial, name in fitting if value in (None, trial[column])]):
                raise unknown(column, value, choices)
        trial, name = fitting[0]
        if trial["status"] != "ok":
            raise InputError(f"the trial of {trial['method']} with seed {trial['seed']} failed")
        return robustbench_lm.load_checkpoint(self.folder / "checkpoints" / name)


def _shown() -> Any:
    """The report builds on this module, so it is looked up only when a run is shown."""
    return import_module("robustbench_lm.report.notebook")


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


def write_baseline_files(run: Run, folder: Path) -> None:
    with replacing(folder, "tables", "report", indexed=False) as new:
        _write_tables(run, new, ("results", "examples"))


def _write_tables(run: Run, folder: Path, only: Iterable[str]) -> None:
    write_atomically(
        folder / MANIFEST, run.manifest.without_paths().model_dump_json(indent=2).encode() + b"\n"
    )
    if run.samples:
        arrays = {f"{i}/{name}": a for i, found in enumerate(run.samples) for name, a in found.arrays.items()}
        write_record(folder / SAMPLES, Record({"trials": [found.trial for found in run.samples]}, arrays))
    for name in only:
        if content := _content(run, name):
            write_atomically(folder / TABLES[name], content)


def _content(run: Run, name: str) -> bytes:
    """The content of a table's file. Empty for a table that is left out when it has no rows."""
    if name == "training_examples":
        return run.packed_training_examples
    frame = getattr(run, name)
    frame = frame.drop(columns=[c for c in OPTIONAL_COLUMNS if c in frame and frame[c].isna().all()])
    if frame.empty and name in ("history", "tuning"):
        return b""
    return gzip.compress(to_csv(frame), 6, mtime=0) if name == "examples" else to_csv(frame)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f". {reason}" if (reason := _unfinished(folder)) else ""
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}{cause}")
    try:
        content = json.loads(path.read_bytes())
        check_format(content["format"], FORMAT, f"the run folder {folder}")
        return Manifest.model_validate(manifest_as_today(content)).without_paths()
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or was not written by run-bench: {describe(error)}") from None


def read_run(folder: str | Path) -> Run:
    folder = Path(folder)
    manifest = read_manifest(folder)
    frames = {name: _read_table(folder, name) for name in ("results", "examples")}
    frames |= {
        name: _read_table(folder, name) for name in ("history", "tuning") if is_signed(folder / TABLES[name])
    }
    record = read_record(folder / SAMPLES) or Record({"trials": []})
    samples = [Samples(trial, {}) for trial in record.metadata["trials"]]
    for name, array in record.arrays.items():
        number, _, rest = name.partition("/")
        samples[int(number)].arrays[rest] = array
    path = folder / TABLES["training_examples"]
    return Run(
        manifest,
        samples=samples,
        folder=folder,
        unfinished=_unfinished(folder),
        packed_training_examples=path.read_bytes() if is_signed(path) else b"",
        **frames,
    )


def _read_table(folder: Path, name: str) -> pd.DataFrame:
    path = folder / TABLES[name]
    if not path.is_file():
        raise InputError(f"{folder} is incomplete: it has no {path.name}")
    try:
        return from_csv(path.read_bytes(), name, path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
