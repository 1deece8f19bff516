"""Train one model and store it."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split, TrainingSet, training_set
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import EvaluationError, TrainingError
from robustbench_lm.evaluation.measures import predict
from robustbench_lm.models import build_classifier
from robustbench_lm.models.checkpoint import Remodelling, restore
from robustbench_lm.models.layers import is_plain
from robustbench_lm.models.loss_hooks import LabelCounts
from robustbench_lm.registry import component
from robustbench_lm.results.schema import metric_row
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.curves import RobustCurves, accuracy_curves
from robustbench_lm.study.rebuilding import find_remodelling
from robustbench_lm.study.selection import scorer, watcher
from robustbench_lm.study.specs import Training
from robustbench_lm.study.tracking import UNTRACKED, Tracking
from robustbench_lm.training import Saver, Trainer, peak_memory
from robustbench_lm.training.loss_state import NotRestorableError, restoring
from robustbench_lm.training.margins import LEAST_EPOCHS
from robustbench_lm.training.probe import Usage, probe

#: How many examples set the normalisation.
_NORMALISATION_SAMPLE = 2000
#: Large images get a smaller sample, which would otherwise take gigabytes.
_NORMALISATION_VALUES = 2**23
#: In a training's record, the start of the names of the arrays that have a value for each training example.
EXAMPLES = "training_examples/"
_log = logging.getLogger(__name__)


def train_job(
    training: Training,
    store: Store,
    device: torch.device,
    *,
    save_every: float = math.inf,
    tracking: Tracking = UNTRACKED,
) -> None:
    """Train one model and store it. A divergence is stored too, since running again would only repeat it."""
    saver = Saver(partial(store.put, "unfinished", training.key), save_every)
    history: list[dict[str, Any]] = []

    def attempt(saved: Record | None) -> Record:
        with tracking.opened() as log, seeded(training.seed, "scoring", device=device):
            return train(training, device, saver, saved, history, log)

    try:
        try:
            record = attempt(store.get("unfinished", training.key))
        except NotRestorableError as error:
            _log.warning("Warning: a training with %s starts over, since %s.", training.loss.name, error)
            record = attempt(None)
    except (TrainingError, EvaluationError) as error:
        if error.__cause__:  # a device or an attack that failed may not fail next time
            raise
        record = Record({"failure": str(error), "history": history})
    store.put(
        "trainings", training.key, Record(record.metadata | {"device": device_name(device)}, record.arrays)
    )
    store.discard("unfinished", training.key)


def parameter_count(training: Training) -> int:
    with seeded(0, "weights that are only counted"):
        model = build_classifier(training.model, training.data.input_shape, training.data.classes)
    return sum(parameter.numel() for parameter in model.parameters())


def remodelling_of(training: Training, record: Record) -> Remodelling | None:
    labels = record.metadata.get("remodelled_with")
    return Remodelling(training.loss, LabelCounts(**labels)) if labels else None


def trained_model(training: Training, record: Record, checkpoint: str, device: torch.device) -> nn.Module:
    data, weights = training.data, record.under(f"{checkpoint}/")
    model = restore(training.model, data.input_shape, data.classes, weights, remodelling_of(training, record))
    if is_plain(model.to(device)):
        model.to(memory_format=torch.channels_last)  # which pools several times faster
    return model


def make_trainer(
    training: Training,
    train: Split,
    device: torch.device,
    labels: LabelCounts | None = None,
    usage: Usage | None = None,
) -> Trainer:
    classes, settings, seed = training.data.classes, training.settings, training.seed
    with seeded(seed, "initialisation"):
        model = build_classifier(training.model, train.input_shape, classes)
    count = min(_NORMALISATION_SAMPLE, max(16, _NORMALISATION_VALUES // math.prod(train.input_shape)))
    model.fit_normalisation(train.inputs(train.sample(count)))
    with seeded(seed, "loss", device=device):  # its factory and its `prepare` may draw numbers
        loss, labels = training.loss.build(), labels or LabelCounts.of(train.y, classes)
        return Trainer(model.to(device), loss, train.to(device), settings, seed, labels=labels, usage=usage)


def rehearsing(training: Training) -> AbstractContextManager[None]:
    """Undo what the block does to the globals and classes of the training's plug-ins."""
    used = (component(spec.kind, spec.name) for spec in (training.model, training.loss, *training.recipe))
    return restoring([found.factory for found in used if not found.built_in])


def _usage(training: Training, train: Split, device: torch.device) -> Usage:
    with rehearsing(training), seeded(0, "probe", device=device):
        trainer = make_trainer(training, train.take(train.sample(2)), device)
        return probe(trainer.model, trainer.hooks, trainer.data.inputs(), trainer.data.y)


def train(
    training: Training,
    device: torch.device,
    saver: Saver,
    saved: Record | None,
    history: list[dict[str, Any]],
    log: Callable[[dict[str, Any]], None] = lambda row: None,
) -> Record:
    """Train one model, from the state `saved` if there is one, and return its record."""
    selection, data = training.selection, training.data
    split = selection.split if selection else None
    given = training_set(data.load().train, data.classes, training.regime, split, training.seed)
    batch_size, wrong = default_batch_size(data.input_shape), given.train.y != given.true_labels
    labels = LabelCounts.of(given.train.y, data.classes, int(wrong.sum()) / len(wrong))
    usage = _usage(training, given.train, device)
    trainer = make_trainer(training, given.train, device, labels, usage)
    score = watch = None
    robust = RobustCurves.of(training)
    if selection and given.validation:
        score = scorer(selection, given.validation, batch_size)
        watch = None if robust and robust.selects else watcher(selection, given.validation, batch_size)
    trained = trainer.run(
        training.steps,
        accuracy=accuracy_curves(given, batch_size),
        validate=watch,
        attack=robust.scorer(given, batch_size) if robust else None,
        log=log,
        saver=saver,
        saved=saved,
        history=history,
    )
    remodelling = find_remodelling(training, trained.model, trainer.hooks, labels, given.train)
    checkpoints = {"last": trained.last, "selected": trained.selected}
    trained.model.load_state_dict(checkpoints[training.checkpoint])
    validation_score = score(trained.model) if score else None
    rows = [
        *fit_rows(trained.model, given, batch_size),
        metric_row("train_seconds", trained.seconds),
        metric_row("train_steps", training.steps),
        metric_row("peak_memory_mb", _step_memory(trainer, training.steps)),
    ]
    arrays = {
        f"{kind}/{name}": w.numpy() for kind, weights in checkpoints.items() for name, w in weights.items()
    }
    told = trainer.hooks.is_told_noise_rate() and training.loss.settings.get("noise_rate") in (None, "oracle")
    metadata = {
        "figures": rows,
        "history": trained.history,
        "validation_score": validation_score,
        "selected_by": selection and selection.metric,
        "weights": content_key(arrays),
        "precision": trainer.precision,
        "remodelled_with": remodelling and asdict(labels),
        "remarks": [*usage.remarks, *(["is told the true noise rate of each condition"] if told else [])],
    }
    if trained.mean_margins is not None:
        columns = {"index": given.index, "label": given.true_labels, "given_label": given.train.y}
        arrays |= {
            EXAMPLES + name: c.numpy()
            for name, c in (columns | {"mean_margin": trained.mean_margins}).items()
        }
        metadata |= {"has_mean_margins": True, "early_margins": True}
    return Record(metadata, arrays)


def has_blurred_margins(training: Training, metadata: dict[str, Any]) -> bool:
    """Whether a stored training averaged its margins to the end, where they may now stop before memorising."""
    size = training.regime.train_size
    size = training.selection.split.kept(size) if training.selection else size
    longer = training.steps * min(training.settings.batch_size, size) > LEAST_EPOCHS * size
    return longer and bool(metadata.get("has_mean_margins")) and not metadata.get("early_margins")


def has_ranking(training: Training, metadata: dict[str, Any]) -> bool:
    """Whether a stored training has the mean margins that it would get today."""
    return bool(metadata.get("has_mean_margins")) and not has_blurred_margins(training, metadata)


def fit_rows(model: nn.Module, given: TrainingSet, batch_size: int) -> list[dict]:
    """Measure how noisy the labels really were, and how many of the wrong ones the model learnt."""
    predicted, labels = predict(model, given.train, batch_size), given.train.y
    if len(predicted.unique()) == 1:
        raise TrainingError(
            f"collapsed: the model predicts class {int(predicted[0])} for every training example"
        )
    wrong = labels != given.true_labels
    if not wrong.any():
        return []
    return [
        metric_row("realised_noise", wrong.double().mean(), n=len(wrong)),
        metric_row("memorised_noise", (predicted == labels)[wrong].double().mean(), n=int(wrong.sum())),
    ]


def _step_memory(trainer: Trainer, steps: int) -> float:
    """Megabytes for the weights, the optimiser's state, and the peak of one more step, which is thrown away."""
    state = [value for values in trainer.optimizer.state.values() for value in values.values()]
    held = sum(tensor.nbytes for tensor in (*trainer.parameters, *state) if isinstance(tensor, torch.Tensor))
    rows, progress = next(trainer.batches()).to(trainer.device), 1 - 1 / steps
    with seeded(0, "memory", device=trainer.device), trainer.training_mode():
        return round(
            held / 1e6
            + peak_memory(lambda: trainer.gradients(rows, progress, trainer.inputs(rows, progress))),
            2,
        )
