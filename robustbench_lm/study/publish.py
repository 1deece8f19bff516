"""Gather the stored records into tables, and write the run folder with its checkpoints and report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from robustbench_lm.models.checkpoint import save_checkpoint
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.report import write_report
from robustbench_lm.report.escaping import one_line
from robustbench_lm.results.destination import make_room, subject_of
from robustbench_lm.results.files import (
    TRACEBACKS,
    TRACEBACKS_HEADING,
    Part,
    checkpoint_names,
    read_index,
    stamp,
    write_index,
)
from robustbench_lm.results.folder import Run, Samples, write_run
from robustbench_lm.results.replacing import replacing
from robustbench_lm.results.schema import BY_CHECKPOINT, Manifest, Row, table, with_threat
from robustbench_lm.store import Record, Store, content_key, write_atomically
from robustbench_lm.study.plan import Plan
from robustbench_lm.study.specs import Trial
from robustbench_lm.study.train import EXAMPLES, has_ranking, remodelling_of
from robustbench_lm.threat import in_order

_BY_THREAT = ("margin_lower", "margin_estimate", "margin_upper", "adversarial_prediction", *BY_CHECKPOINT)


@dataclass
class Collector:
    results: list[Row] = field(default_factory=list)
    examples: list[pd.DataFrame] = field(default_factory=list)
    history: list[Row] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    warnings: list[Row] = field(default_factory=list)
    failures: list[Row] = field(default_factory=list)
    #: By data set, columns that say who each example is, by its index.
    identities: Mapping[str, pd.DataFrame] = field(default_factory=dict)

    def add(self, labels: Row, record: Record, *, pictures: bool = False) -> None:
        """Take in one record, of an evaluation or a training, of the trial with these `labels`."""
        metadata, arrays = record.metadata, record.arrays
        self.results += [labels | row | {"status": "ok"} for row in metadata["figures"]]
        self.history += [labels | interval for interval in metadata.get("history", [])]
        self.warnings += [labels | with_threat(warning) for warning in metadata.get("warnings", [])]
        for threat in in_order(record.under("margin_upper/")):
            columns = record.under("examples/")
            columns |= {
                column: arrays[name] for column in _BY_THREAT if (name := f"{column}/{threat}") in arrays
            }
            frame = pd.DataFrame(labels | columns | {"threat": threat}).sort_values("index")
            known = self.identities.get(labels["dataset"])
            self.examples.append(frame if known is None else frame.join(known, on="index"))
        if pictures and (shown := record.under("samples/")):
            self.samples.append(Samples(labels, shown))

    def fail(self, labels: Row, reason: str, history: Sequence[Row] = ()) -> None:
        self.history += [labels | interval for interval in history]
        self.results.append(labels | {"metric": "clean_accuracy", "status": "failed"})
        self.failures.append(labels | {"reason": reason})

    def run(self, manifest: Manifest, tuning: list[Row] | None = None) -> Run:
        return Run(
            manifest.model_copy(
                update={"warnings": self.warnings, "failures": self.failures}
            ).without_paths(),
            results=table("results", self.results),
            examples=table("examples", pd.concat(self.examples) if self.examples else []),
            history=table("history", self.history),
            tuning=table("tuning", tuning or []),
            samples=self.samples,
        )


def publish(
    run: Run,
    folder: Path,
    *,
    checkpoints: Callable[[Path], None] | None = None,
    tracebacks: Sequence[str] = (),
) -> Run:
    """Write the tables, the report and any checkpoints beside the run folder, and swap them in."""
    make_room(folder, subject_of(run.manifest))
    parts: list[Part] = ["tables", "report", "checkpoints"] if checkpoints else ["tables", "report"]
    with replacing(folder, *parts) as new:
        write_run(run, new)
        if checkpoints:
            checkpoints(new / "checkpoints")
        if tracebacks:
            text = without_absolute_paths("\n\n".join([TRACEBACKS_HEADING, *tracebacks]))
            write_atomically(new / TRACEBACKS, text.encode(errors="replace"))
        write_report(run, new)
    return replace(run, folder=folder)


def training_examples(
    plan: Plan, trials: Sequence[Trial], store: Store
) -> Iterator[tuple[Row, pd.DataFrame]]:
    """Yield the labels and the training examples of each trial that recorded them."""
    for trial in trials:
        if not has_ranking(trial.training, store.metadata("trainings", trial.training.key) or {}):
            continue
        if columns := store.under("trainings", trial.training.key, EXAMPLES):
            rows = pd.DataFrame(columns)
            if place := plan.train_places[trial.labels["dataset"]]:
                rows["source"] = [one_line(place(row)) for row in rows["index"].tolist()]
            yield trial.labels, rows


def save_checkpoints(plan: Plan, trials: Sequence[Trial], store: Store, previous: Path, folder: Path) -> None:
    """Write a file per trained model into `folder`. One that `previous` holds unchanged is linked, not written."""
    earlier, index = read_index(previous), {}
    for name, trial in zip(checkpoint_names(trial.labels for trial in trials), trials, strict=True):
        training, dataset = trial.training, trial.labels["dataset"]
        classes, origin = plan.datasets[dataset].classes, plan.origins[dataset]
        metadata = store.metadata("trainings", training.key)
        if metadata is None or "failure" in metadata:
            continue
        source = content_key(training.key, metadata.get("weights"), classes, origin)
        with suppress(OSError):
            if earlier.get(name) == {"source": source, "stamp": stamp(previous / name)}:
                folder.mkdir(exist_ok=True)
                (folder / name).hardlink_to(previous / name)
        if not (folder / name).exists():
            if not (record := store.get("trainings", training.key)):
                continue
            weights, shape = record.under(f"{training.checkpoint}/"), training.data.input_shape
            changed = remodelling_of(training, record)
            save_checkpoint(folder / name, training.model, shape, classes, weights, origin, changed)
        index[name] = {"source": source, "stamp": stamp(folder / name)}
    write_index(folder, index)
