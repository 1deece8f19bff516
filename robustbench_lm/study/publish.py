"""Gather the stored records into tables, and write the run folder with its checkpoints and report."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from robustbench_lm.errors import InputError
from robustbench_lm.models.checkpoint import save_checkpoint
from robustbench_lm.report import write_report
from robustbench_lm.results.folder import Run, Samples, check_destination, write_run
from robustbench_lm.results.schema import Manifest, Row, table
from robustbench_lm.store import PARTIAL, Record, Store, content_key, waiting_for, write_atomically, writing
from robustbench_lm.study.plan import Plan
from robustbench_lm.study.specs import Trial
from robustbench_lm.threat import NORMS

REPORTS = Path("reports")
#: What the last run wrote, to tell its files from users' own and to spare writing them again.
_INDEX = ".written.json"
_FORMAT = 1


@dataclass
class Collector:
    results: list[Row] = field(default_factory=list)
    examples: list[pd.DataFrame] = field(default_factory=list)
    history: list[Row] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    warnings: list[Row] = field(default_factory=list)
    failures: list[Row] = field(default_factory=list)

    def add(self, labels: Row, record: Record, *, pictures: bool = False) -> None:
        """Take in one record, of an evaluation or a training, of the trial with these `labels`."""
        metadata, arrays = record.metadata, record.arrays
        self.results += [labels | row | {"status": "ok"} for row in metadata["figures"]]
        self.history += [labels | interval for interval in metadata.get("history", [])]
        self.warnings += [labels | warning for warning in metadata.get("warnings", [])]
        for norm in NORMS:
            if f"margin_upper/{norm}" in arrays:
                columns = record.under("examples/")
                columns |= {name.split("/")[0]: a for name, a in arrays.items() if name.endswith(f"/{norm}")}
                self.examples.append(pd.DataFrame(labels | columns | {"norm": norm}).sort_values("index"))
        if pictures and (shown := record.under("samples/")):
            self.samples.append(Samples(labels, shown))

    def fail(self, labels: Row, reason: str) -> None:
        self.results.append(labels | {"metric": "clean_accuracy", "status": "failed"})
        self.failures.append(labels | {"reason": reason})

    def run(self, manifest: Manifest, tuning: list[Row] | None = None) -> Run:
        return Run(
            manifest.model_copy(update={"warnings": self.warnings, "failures": self.failures}),
            results=table("results", self.results),
            examples=table("examples", pd.concat(self.examples) if self.examples else []),
            history=table("history", self.history),
            tuning=table("tuning", tuning or []),
            samples=self.samples,
        )


def file_name(text: str) -> str:
    """Turn `text` into one harmless part of a path."""
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-")[:80] or "run"


def destination(out: str | Path | None, name: str) -> Path:
    """Choose the run folder and check it, so that a bad one does not surface after hours of work."""
    folder = Path(out).expanduser() if out else REPORTS / file_name(name)
    check_destination(folder)
    existing = next(parent for parent in (folder.resolve(), *folder.resolve().parents) if parent.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"cannot write {folder}: {existing} is not a writable folder")
    return folder


def publish(run: Run, folder: Path, *, then: Callable[[], None] | None = None) -> Run:
    """Write the tables, whatever `then` adds, and the report. Runs that share the folder take turns."""
    with writing(folder), waiting_for(folder / ".lock"):
        for leftover in (*folder.glob(PARTIAL), *folder.glob(f"*/{PARTIAL}")):
            if leftover.parent == folder or leftover.parent.name in ("checkpoints", "figures"):
                leftover.unlink(missing_ok=True)
        write_run(run, folder)
        if then:
            then()
        write_report(run, folder)
    return replace(run, folder=folder)


def save_checkpoints(plan: Plan, trials: Sequence[Trial], store: Store, folder: Path) -> None:
    """Write a file per trained model, and remove those of an earlier run that no table describes any more."""
    earlier, index = _untouched(folder), {}
    for name, trial in _named(trials):
        training, dataset = trial.training, trial.labels["dataset"]
        classes, origin = plan.datasets[dataset].classes, plan.origins[dataset]
        metadata = store.metadata("trainings", training.key)
        if metadata is None or "failure" in metadata:
            continue
        source = content_key(training.key, metadata.get("weights"), classes, origin)
        if earlier.get(name) != source:
            if not (record := store.get("trainings", training.key)):
                continue
            weights = record.under(f"{training.checkpoint}/")
            save_checkpoint(
                folder / name, training.model, training.data.input_shape, classes, weights, origin
            )
        index[name] = {"source": source, "stamp": _stamp(folder / name)}
    with writing(folder):
        for name in earlier.keys() - index.keys():
            (folder / name).unlink(missing_ok=True)
    if index or earlier:
        write_atomically(folder / _INDEX, json.dumps({"format": _FORMAT, "files": index}).encode())


def _named(trials: Sequence[Trial]) -> Iterator[tuple[str, Trial]]:
    taken: set[str] = set()
    for trial in trials:
        labels, training = trial.labels, trial.training
        noise = f"{labels['noise_type']}{labels['label_noise']:g}" if labels["label_noise"] else "clean"
        parts = [labels["dataset"], labels["model"], labels["method"], noise]
        name = "_".join(map(file_name, [*parts, f"n{labels['train_size']}", f"seed{training.seed}"]))
        name += f"_{training.key[:8]}" if name.lower() in taken else ""
        taken.add(name.lower())
        yield f"{name}.safetensors", trial


def _stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _untouched(folder: Path) -> dict[str, Any]:
    """The source of each file that is still as the last run left it."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        files = index["files"] if index["format"] == _FORMAT else {}
        return {
            path.name: files[path.name]["source"]
            for path in folder.glob("*.safetensors")
            if path.name in files and files[path.name]["stamp"] == _stamp(path)
        }
    except (OSError, ValueError, KeyError, TypeError):
        return {}
