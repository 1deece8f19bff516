"""Score a stored training again, where the one that is wanted would take the very same steps."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from robustbench_lm.config import default_batch_size
from robustbench_lm.data import training_set
from robustbench_lm.errors import TrainingError
from robustbench_lm.results.schema import CHECKPOINTS
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store
from robustbench_lm.study.selection import scorer
from robustbench_lm.study.specs import Selection, Training
from robustbench_lm.study.tracking import UNTRACKED, Tracking
from robustbench_lm.study.train import fit_rows, train_job, trained_model


def equivalents(training: Training) -> list[Training]:
    """The trainings that differ only in the evaluated checkpoint, or in being validated by plain accuracy."""
    if not (selection := training.selection):
        return []
    splits = [selection.split.model_copy(update={"checkpoint": name}) for name in CHECKPOINTS]
    others = [replace(selection, split=split) for split in splits] + [Selection(splits[0], "accuracy", None)]
    return [replace(training, selection=other) for other in others if other != selection]


def selected_by(training: Training, metadata: Mapping[str, Any]) -> str:
    """The metric that chose a stored training's selected checkpoint. Not every record names it."""
    selection = training.selection
    if not selection or selection.watched != selection.metric:
        return "accuracy"
    return metadata.get("selected_by") or ("accuracy" if training.checkpoint == "last" else selection.metric)


def lacks_best_checkpoint(training: Training, metadata: Mapping[str, Any]) -> bool:
    """Whether the stored training's selected checkpoint was not chosen by the robust or balanced accuracy asked for."""
    metric = training.selection.watched if training.selection else "accuracy"
    return metric.endswith("_accuracy") and selected_by(training, metadata) != metric


def stored_equivalent(training: Training, store: Store) -> Training | None:
    """A stored training with the wanted checkpoints. One that names no metric will do if it has the evaluated one."""
    for other in equivalents(training):
        metadata = store.metadata("trainings", other.key)
        if training.selection and metadata and "failure" not in metadata:
            unnamed = "selected_by" not in metadata and training.checkpoint == "last"
            if unnamed or selected_by(other, metadata) == training.selection.metric:
                return other
    return None


def rescore_or_train(
    training: Training,
    store: Store,
    device: torch.device,
    *,
    save_every: float,
    tracking: Tracking = UNTRACKED,
) -> None:
    other = stored_equivalent(training, store)
    if other and training.selection and (record := store.get("trainings", other.key)):
        # If this checkpoint has collapsed, training records that with its history.
        with suppress(TrainingError), seeded(training.seed, "scoring", device=device):
            scores = _scores(training, training.selection, record, device)
            metadata = record.metadata | scores | {"selected_by": selected_by(other, record.metadata)}
            tracking.replay(record.metadata["history"])
            return store.put("trainings", training.key, Record(metadata, record.arrays))
    return train_job(training, store, device, save_every=save_every, tracking=tracking)


def _scores(training: Training, selection: Selection, record: Record, device: torch.device) -> dict[str, Any]:
    """The entries of a training's metadata that depend on the evaluated checkpoint and the validation score."""
    data, batch_size = training.data, default_batch_size(training.data.input_shape)
    given = training_set(data.load().train, data.classes, training.regime, selection.split, training.seed)
    model = trained_model(training, record, training.checkpoint, device)
    rows = {row["metric"]: row for row in (*record.metadata["figures"], *fit_rows(model, given, batch_size))}
    score = scorer(selection, given.validation, batch_size)(model) if given.validation else None
    return {"figures": list(rows.values()), "validation_score": score}
