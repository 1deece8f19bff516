"""Measure one stored model and store the result."""

from functools import partial

import torch

from robustbench_lm.data import Split
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.errors import BenchError, EvaluationError, InputError
from robustbench_lm.evaluation import Transfer, examine, features
from robustbench_lm.evaluation.accuracy import accuracy
from robustbench_lm.evaluation.borrowing import borrowed
from robustbench_lm.evaluation.layer_margins import layer_margins
from robustbench_lm.evaluation.protocol import default_batch_size
from robustbench_lm.evaluation.shrinking import with_smaller_batches
from robustbench_lm.models import Classifier, head_of
from robustbench_lm.stats import quantile
from robustbench_lm.store import Record, Store
from robustbench_lm.tables import Row
from robustbench_lm.trial.figures import GALLERY, examination_record, figure
from robustbench_lm.trial.specs import Measurement, Training, Trial
from robustbench_lm.trial.train import trained_model

# The latest source of transferred examples, which remembers them for the trials that follow.
_transfers: dict[tuple[str, torch.device], Transfer] = {}


def evaluate_job(trial: Trial, store: Store, device: torch.device) -> None:
    trained = _stored(trial.training, store)
    try:
        record = _evaluate(trial, trained, store, device)
    except EvaluationError as error:
        if error.__cause__:  # an attack that crashed may not crash next time
            raise
        record = Record({"failure": str(error)})
    # A training that is redone on a GPU gives other weights under the same key, and this shows it.
    facts = {**record.facts, "weights": trained.facts.get("weights")}
    store.put("evaluations", trial.key, Record(facts, record.arrays))


def _stored(training: Training, store: Store) -> Record:
    record = store.get("trainings", training.key)
    if record is None:
        raise BenchError("a trained model that it needs is not in the store; run again")
    return record


def _evaluate(trial: Trial, trained: Record, store: Store, device: torch.device) -> Record:
    training, wanted = trial.training, trial.measurement
    test = training.data.load().test
    model = trained_model(training, trained, training.checkpoint, device)
    protocol, index = wanted.protocol, test.sample(wanted.examples)
    batch_size = (protocol and protocol.batch_size) or default_batch_size(test.input_shape)
    sample = test.take(index)

    def tested(net: Classifier, sigma: float = 0.0) -> float:
        return with_smaller_batches(partial(accuracy, net, test, sigma=sigma), batch_size)

    clean = tested(model)
    figures = [figure("clean_accuracy", clean, n=len(test))]
    for checkpoint in ("last", "selected") if training.selection else ():
        same = checkpoint == training.checkpoint
        value = clean if same else tested(trained_model(training, trained, checkpoint, device))
        figures.append(figure(f"{checkpoint}_accuracy", value, n=len(test)))
    record = Record({"figures": [], "warnings": []})
    if protocol:
        transfer = _transfer(wanted.source, store, device) if wanted.source else None
        found = examine(model, sample, protocol, seed=training.seed, witnesses=GALLERY, transfer=transfer)
        record = examination_record(found, protocol, sample, index)
    figures += record.facts["figures"]
    for sigma in wanted.gaussian_noise:
        figures.append(figure("gaussian_accuracy", tested(model, sigma), eps=sigma, n=len(test)))
    with borrowed(model):
        figures += with_smaller_batches(
            partial(_feature_figures, model, sample, wanted, device, record), batch_size
        )
        if "layer-margins" in wanted.measures:
            margins = with_smaller_batches(partial(layer_margins, model, sample, device), batch_size)
            for layer, both in margins.items():
                for metric, values in zip(("layer_margin", "normalised_layer_margin"), both, strict=True):
                    figures.append(
                        figure(metric, quantile(values, 0.5), norm="l2", layer=layer, n=len(sample))
                    )
    return Record({**record.facts, "figures": figures}, record.arrays)


def _transfer(source: Training, store: Store, device: torch.device) -> Transfer | None:
    """None if the source's own training failed, which the run reports."""
    if (source.key, device) not in _transfers:
        record = _stored(source, store)
        if "failure" in record.facts:
            return None
        _transfers.clear()
        _transfers[source.key, device] = Transfer(trained_model(source, record, "last", device))
    return _transfers[source.key, device]


def _feature_figures(
    model: Classifier,
    sample: Split,
    wanted: Measurement,
    device: torch.device,
    record: Record,
    batch_size: int,
) -> list[Row]:
    """Geometry and pair verification. The features' picture is added to `record`."""
    try:
        vectors = features.unit_features(model, sample, device, batch_size)
    except InputError:  # a model with no linear head has no features
        return []
    figures = []
    if "features" in wanted.measures:
        measured = features.geometry(vectors, sample.y, head_of(model).weight)
        figures += [figure(metric, value, n=len(sample)) for metric, value in measured.items()]
        record.arrays["samples/features"] = features.principal_plane(vectors).numpy()
        record.arrays["samples/feature_labels"] = sample.y.numpy()
    pairs = features.sample_pairs(sample.y) if "verification" in wanted.measures else None
    if wanted.pairs:
        images, pairs = read_pairs(wanted.pairs.file, wanted.pairs.images, sample.input_shape)
        vectors = features.unit_features(model, Split(images, torch.zeros(len(images))), device, batch_size)
    if pairs:
        figures += [figure(m, v, n=len(pairs.same)) for m, v in features.verification(vectors, pairs).items()]
    return figures
