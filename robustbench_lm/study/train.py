"""Train one model and store it."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split, TrainingSet, training_set
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import EvaluationError, InputError, TrainingError, located
from robustbench_lm.evaluation import measure_model
from robustbench_lm.evaluation.measures import accuracy, predict
from robustbench_lm.models import Classifier, build_classifier
from robustbench_lm.models.checkpoint import restore
from robustbench_lm.results.schema import metric_row
from robustbench_lm.seeds import seeded
from robustbench_lm.stats import quantile
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.plan import Plan
from robustbench_lm.study.specs import Selection, Training
from robustbench_lm.training import Saver, Trainer, peak_memory

# How many examples set the normalisation, feed the training curve, and are attacked for a validation score.
_NORMALISATION_SAMPLE = 2000
_CURVE_SAMPLE = 256
_ATTACKED_SAMPLE = 400
#: Large images get a smaller sample, which would otherwise take gigabytes.
_NORMALISATION_VALUES = 2**23


def train_job(
    training: Training, store: Store, device: torch.device, *, save_every: float = math.inf
) -> None:
    """Train one model and store it. A divergence is stored too, since running again would only repeat it."""
    saver = Saver(partial(store.put, "unfinished", training.key), save_every)
    history: list[dict[str, Any]] = []
    try:
        with seeded(training.seed, "scoring", device=device):
            record = _train(training, device, saver, store.get("unfinished", training.key), history)
    except (TrainingError, EvaluationError) as error:
        if error.__cause__:  # a device or an attack that failed may not fail next time
            raise
        record = Record({"failure": str(error), "history": history})
    store.put(
        "trainings", training.key, Record(record.metadata | {"device": device_name(device)}, record.arrays)
    )
    store.discard("unfinished", training.key)


def preflight(plan: Plan, missing: Iterable[Training], *, limit: int | None = None) -> None:
    """Take one tiny step for each kind of training in `missing`, to find mistakes before hours are spent."""
    wanted = {_kind(t) for t in {_family(t): t for t in missing}.values()}
    found: dict[str, tuple[str, Training]] = {}
    for group in plan.groups if wanted else ():
        for training in group.trainings:
            if (kind := _kind(training)) in wanted:
                found.setdefault(kind, (group.labels["method"], training))
    for method, training in list(found.values())[:limit]:
        with located(f"{plan.loaded.origin}: methods.{method}"):
            _try_one_step(training)


def _family(training: Training) -> tuple[int, ...]:
    """Identify the seeds of one candidate, far more cheaply than by a key."""
    return id(training.data), id(training.model), id(training.loss), id(training.settings)


def _kind(training: Training) -> str:
    """Key a training without its real-valued settings: the schema has checked those, and a sweep has hundreds."""
    loss, settings = training.loss, training.settings
    named = {name: value for name, value in loss.settings.items() if not isinstance(value, float)}
    return content_key(
        training.data, training.model, loss.name, named, settings.augment, settings.dropout > 0
    )


def _try_one_step(training: Training) -> None:
    """Take one tiny step, so that a wrong layer name or model shape is an error before any training starts."""
    full = training.data.load().train
    try:
        with seeded(0, "preflight"):
            trainer = _trainer(training, full.take(full.sample(2)), torch.device("cpu"))
            with trainer.training_mode():
                trainer.gradients(torch.arange(2), 0.0)
    except InputError:
        raise
    except (Exception, SystemExit):  # any other fault is for the trial itself to meet and record
        return


def parameter_count(training: Training) -> int:
    with seeded(0, "weights that are only counted"):
        model = build_classifier(training.model, training.data.input_shape, training.data.classes)
    return sum(parameter.numel() for parameter in model.parameters())


def trained_model(training: Training, record: Record, checkpoint: str, device: torch.device) -> Classifier:
    data = training.data
    return _placed(
        restore(training.model, data.input_shape, data.classes, record.under(f"{checkpoint}/")), device
    )


def _placed(model: Classifier, device: torch.device) -> Classifier:
    """Move the model to the device. Built-in models go channels last, which pools several times faster."""
    model.to(device)
    if all(type(module).__module__.startswith(("torch.", "robustbench_lm.")) for module in model.modules()):
        model.to(memory_format=torch.channels_last)
    return model


def _trainer(training: Training, train: Split, device: torch.device) -> Trainer:
    with seeded(training.seed, "initialisation"):
        model = build_classifier(training.model, train.input_shape, training.data.classes)
    count = min(_NORMALISATION_SAMPLE, max(16, _NORMALISATION_VALUES // math.prod(train.input_shape)))
    model.fit_normalisation(train.inputs(train.sample(count)))
    with seeded(training.seed, "loss", device=device):  # its factory and its `prepare` may draw numbers
        loss = training.loss.build()
        return Trainer(_placed(model, device), loss, train.to(device), training.settings, training.seed)


def _train(
    training: Training,
    device: torch.device,
    saver: Saver,
    saved: Record | None,
    history: list[dict[str, Any]],
) -> Record:
    selection, data = training.selection, training.data
    given = training_set(
        data.load().train,
        data.classes,
        training.regime,
        selection.split if selection else None,
        training.seed,
    )
    batch_size = default_batch_size(data.input_shape)
    trainer = _trainer(training, given.train, device)
    score = watch = None
    if selection and given.validation:
        score = _scorer(selection, given.validation, batch_size)
        # An attack after every interval is worth its time only if it picks the checkpoint that is evaluated.
        plain = partial(accuracy, data=given.validation, batch_size=batch_size)
        watch = score if training.checkpoint == "selected" else plain
    trained = trainer.run(
        training.steps,
        accuracy=partial(
            accuracy, data=given.train.take(given.train.sample(_CURVE_SAMPLE)), batch_size=batch_size
        ),
        validate=watch,
        saver=saver,
        saved=saved,
        history=history,
    )
    checkpoints = {"last": trained.last, "selected": trained.selected}
    trainer.model.load_state_dict(checkpoints[training.checkpoint])
    validation_score = score(trainer.model) if score else None
    rows = [
        *_fit(trainer.model, given, batch_size),
        metric_row("train_seconds", trained.seconds),
        metric_row("train_steps", training.steps),
        metric_row("peak_memory_mb", _step_memory(trainer)),
    ]
    arrays = {
        f"{kind}/{name}": w.numpy() for kind, weights in checkpoints.items() for name, w in weights.items()
    }
    metadata = {"figures": rows, "history": trained.history, "validation_score": validation_score}
    return Record(metadata | {"weights": content_key(arrays)}, arrays)


def _scorer(selection: Selection, data: Split, batch_size: int) -> Callable[[nn.Module], float]:
    protocol = selection.protocol
    if protocol is None:
        return partial(accuracy, data=data, batch_size=batch_size)
    sample, (norm,) = data.take(data.sample(_ATTACKED_SAMPLE)), protocol.norms

    def score(model: nn.Module) -> float:
        distance = measure_model(model, sample, protocol, keep=0).distance[norm]
        if selection.metric == "median_margin":
            # An unbroken example means that the attack failed, which must not win the selection.
            return quantile(distance.nan_to_num(posinf=0), 0.5)
        return (distance > protocol.threats[norm][0]).double().mean().item()

    return score


def _fit(model: nn.Module, given: TrainingSet, batch_size: int) -> list[dict]:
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


def _step_memory(trainer: Trainer) -> float:
    """Megabytes for the weights, the optimiser's state, and the peak of one more step, which is thrown away."""
    state = [value for values in trainer.optimizer.state.values() for value in values.values()]
    held = sum(tensor.nbytes for tensor in (*trainer.parameters, *state) if isinstance(tensor, torch.Tensor))
    rows = next(trainer.batches()).to(trainer.device)
    with seeded(0, "memory", device=trainer.device), trainer.training_mode():
        return round(held / 1e6 + peak_memory(lambda: trainer.gradients(rows, 1.0)), 2)
