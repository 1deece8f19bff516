"""Measure a model, and store the result as a record."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Suite
from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.errors import BenchError, EvaluationError, InputError
from robustbench_lm.evaluation import Protocol, Results, Transfer, measure_model, measures
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches
from robustbench_lm.evaluation.measures import accuracy, layer_margins
from robustbench_lm.evaluation.metrics import Attacked, Metrics
from robustbench_lm.models import head_of
from robustbench_lm.models.layers import uses_head
from robustbench_lm.results.schema import AT_CHECKPOINTS, CHECKPOINTS, Row, metric_row
from robustbench_lm.seeds import seeded
from robustbench_lm.stats import quantile
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.rescoring import lacks_best_checkpoint
from robustbench_lm.study.specs import Measurement, Training, Trial
from robustbench_lm.study.train import EXAMPLES, has_ranking, trained_model

# The latest source of transferred examples, which remembers them for the trials that follow.
_transfers: dict[tuple[str, torch.device], Transfer] = {}
#: How many adversarial examples are stored for the gallery, and among how many examples they are looked for.
GALLERY, _CANDIDATES = 12, 64
#: An evaluation repeats these entries of its training's metadata, and is out of date if they have changed.
OF_TRAINING = ("weights", "has_mean_margins")


def measure_job(trial: Trial, store: Store, device: torch.device) -> None:
    trained = _stored(trial.training, store)
    with seeded(trial.training.seed, "measures", device=device):
        record = or_failure(partial(_measure_trial, trial, trained, store, device))
    # A training that is redone on a GPU gives other weights under the same key, and this shows it.
    metadata = {**record.metadata, **{name: trained.metadata.get(name) for name in OF_TRAINING}}
    store.put("evaluations", trial.key, Record(metadata, record.arrays))


def or_failure(work: Callable[[], Record]) -> Record:
    """The record of an evaluation, or of its failure if that would happen again."""
    try:
        return work()
    except EvaluationError as error:
        if error.__cause__:  # an attack that crashed may not crash next time
            raise
        return Record({"failure": str(error)})


def _stored(training: Training, store: Store) -> Record:
    record = store.get("trainings", training.key)
    if record is None:
        raise BenchError("a trained model that it needs is not in the store; run again")
    return record


def _measure_trial(trial: Trial, trained: Record, store: Store, device: torch.device) -> Record:
    """Measure the evaluated checkpoint in full. With validation, measure the other one's accuracies too."""
    training, wanted = trial.training, trial.measurement
    transfer = _transfer(wanted.source, store, device) if wanted.source and wanted.protocol else None
    measure_at = partial(_measure_checkpoint, training, trained, device, transfer)
    record = measure_at(training.checkpoint, wanted)
    if not training.selection:
        return record
    comparable = not lacks_best_checkpoint(training, trained.metadata)
    attacked = comparable and wanted.protocol and wanted.protocol.threats
    accuracies = replace(
        wanted,
        protocol=wanted.protocol if attacked else None,
        measures=(),
        gaussian_noise=(),
        pairs=None,
        metrics=tuple((name, spec) for name, spec in wanted.metrics if comparable and name in AT_CHECKPOINTS),
    )
    same = comparable and content_key(trained.under("last/")) == content_key(trained.under("selected/"))
    rows, warnings = list(record.metadata["figures"]), []
    for checkpoint in CHECKPOINTS:
        evaluated = checkpoint == training.checkpoint
        found = (record if evaluated or same else measure_at(checkpoint, accuracies)).metadata
        both = (row for row in found["figures"] if row["metric"] in AT_CHECKPOINTS)
        rows += [row | {"metric": AT_CHECKPOINTS[row["metric"]][checkpoint]} for row in both]
        warnings += [w | {"checkpoint": checkpoint, "evaluated": evaluated} for w in found["warnings"]]
    return Record(record.metadata | {"figures": rows, "warnings": warnings}, record.arrays)


def _measure_checkpoint(
    training: Training,
    trained: Record,
    device: torch.device,
    transfer: Transfer | None,
    checkpoint: str,
    wanted: Measurement,
) -> Record:
    test, load = training.data.load().test, partial(trained_model, training, trained, checkpoint, device)
    seed = training.seed
    with seeded(seed, "measures", device=device):
        record = measure(load(), test, wanted, device, clean_on_split=True, seed=seed, transfer=transfer)
    ranked = trained.under(EXAMPLES) if has_ranking(training, trained.metadata) else {}
    rows = metric_rows(load, test, wanted, record, device, seed, ranked)
    return Record(record.metadata | {"figures": record.metadata["figures"] + rows}, record.arrays)


def metric_rows(
    load: Callable[[], nn.Module],
    test: Split,
    wanted: Measurement,
    record: Record,
    device: torch.device,
    seed: int,
    training_examples: Mapping[str, np.ndarray] = {},
) -> list[Row]:
    """Compute the registered metrics of the model that `load` makes, whose attacks are in `record`."""
    attacked = None
    if wanted.protocol:
        distance = {norm: torch.from_numpy(d) for norm, d in record.under("margin_upper/").items()}
        sample = test.take(torch.from_numpy(record.arrays["examples/index"]))
        attacked = Attacked(sample, distance, wanted.protocol.threats)
    metrics = Metrics(load, device, test, training_examples, attacked, seed)
    return [metric_row(name, **found) for name, spec in wanted.metrics for found in metrics.compute(spec)]


def measure(
    model: nn.Module,
    test: Split,
    wanted: Measurement,
    device: torch.device,
    *,
    index: Tensor | None = None,
    clean_on_split: bool,
    seed: int,
    transfer: Transfer | None = None,
    **controls: Any,
) -> Record:
    """Measure `model` on the rows `index` of `test`, by default its fixed sample, for `run` and `eval` alike.

    Clean accuracy comes first. `run` takes it on the whole split. `eval` takes it on the sample, since its gate
    pairs the examples. `controls` go to `measure_model`.
    """
    protocol, index = (
        wanted.protocol or Protocol(Suite(())),
        test.sample(wanted.examples) if index is None else index,
    )
    sample, whole, batch_size = (
        test.take(index),
        test if clean_on_split else None,
        batch_size_of(wanted, test),
    )
    found = measure_model(
        model, sample, protocol, whole=whole, seed=seed, keep=_CANDIDATES, transfer=transfer, **controls
    )
    index = index[: len(found.prediction)]  # a time limit may have left some out
    sample = sample if len(index) == len(sample) else test.take(index)
    record = _attack_record(found, protocol, sample, index)
    rows = [
        metric_row("clean_accuracy", found.clean_accuracy, n=found.clean_count),
        *record.metadata["figures"],
    ]
    rows += noise_rows(model, test, wanted)
    with eval_mode(model):
        if wanted.pairs or {"features", "verification"} & set(wanted.measures):
            rows += with_smaller_batches(
                partial(_feature_rows, model, sample, wanted, device, record), batch_size
            )
        if "layer-margins" in wanted.measures:
            margins = with_smaller_batches(partial(layer_margins, model, sample, device), batch_size)
            for layer, both in margins.items():
                for metric, values in zip(("layer_margin", "normalised_layer_margin"), both, strict=True):
                    rows.append(
                        metric_row(metric, quantile(values, 0.5), norm="l2", layer=layer, n=len(sample))
                    )
    return Record(record.metadata | {"figures": rows}, record.arrays)


def batch_size_of(wanted: Measurement, test: Split) -> int:
    return (wanted.protocol and wanted.protocol.batch_size) or default_batch_size(test.input_shape)


def noise_rows(model: nn.Module, test: Split, wanted: Measurement) -> list[Row]:
    """Measure the accuracy under each deviation of Gaussian noise."""
    rows = []
    for sigma in wanted.gaussian_noise:
        share = with_smaller_batches(partial(accuracy, model, test, sigma=sigma), batch_size_of(wanted, test))
        rows.append(metric_row("gaussian_accuracy", share, eps=sigma, n=len(test)))
    return rows


def _transfer(source: Training, store: Store, device: torch.device) -> Transfer | None:
    """Load the source model of transferred examples. None if its training failed, which the run reports."""
    if (source.key, device) not in _transfers:
        record = _stored(source, store)
        if "failure" in record.metadata:
            return None
        _transfers.clear()
        _transfers[source.key, device] = Transfer(trained_model(source, record, "last", device))
    return _transfers[source.key, device]


def _feature_rows(
    model: nn.Module,
    sample: Split,
    wanted: Measurement,
    device: torch.device,
    record: Record,
    batch_size: int,
) -> list[Row]:
    """Measure the features' geometry and pair verification, and add their picture to `record`."""
    try:
        vectors = measures.unit_features(model, sample, device, batch_size)
    except InputError:  # a model with no linear head has no features
        return []
    rows = []
    if "features" in wanted.measures:
        measured = measures.geometry(vectors, sample.y, head_of(model).weight)
        if not uses_head(
            model, sample.inputs(slice(2)).to(device)
        ):  # a loss has put its own in that one's place
            del measured["angular_margin"]
        rows += [metric_row(metric, value, n=len(sample)) for metric, value in measured.items()]
        record.arrays["samples/features"] = measures.principal_plane(vectors).numpy()
        record.arrays["samples/feature_labels"] = sample.y.numpy()
    pairs = measures.sample_pairs(sample.y) if "verification" in wanted.measures else None
    if wanted.pairs:
        images, pairs = read_pairs(wanted.pairs.file, wanted.pairs.images, sample.input_shape)
        vectors = measures.unit_features(model, Split(images, torch.zeros(len(images))), device, batch_size)
    if pairs:
        rows += [
            metric_row(m, v, n=len(pairs.same)) for m, v in measures.verification(vectors, pairs).items()
        ]
    return rows


def _attack_record(found: Results, protocol: Protocol, sample: Split, index: Tensor) -> Record:
    """Convert the attacks' results to a record. `index` gives each example of `sample` its row in the test split."""
    count, rows = len(sample), []
    for norm, grid in protocol.threats.items():
        attacks = {name: distance for (name, of), distance in found.alone.items() if of == norm}
        for eps in grid:
            for name, distance in (*attacks.items(), ("worst_case", found.distance[norm])):
                share = int((distance > eps).sum()) / count
                rows.append(metric_row("robust_accuracy", share, attack=name, norm=norm, eps=eps, n=count))
            if found.lower:
                share = int((found.lower[norm].double() > eps).sum()) / count
                rows.append(metric_row("certified_accuracy", share, norm=norm, eps=eps, n=count))
    for norm in protocol.margins:
        rows.append(metric_row("median_margin", quantile(found.distance[norm], 0.5), norm=norm, n=count))
        rows.append(
            metric_row("median_margin_estimate", quantile(found.estimate[norm], 0.5), norm=norm, n=count)
        )
        if found.lower:
            rows.append(
                metric_row("median_margin_lower", quantile(found.lower[norm], 0.5), norm=norm, n=count)
            )
    arrays = {"examples/index": index, "examples/label": sample.y, "examples/prediction": found.prediction}
    arrays |= {f"margin_upper/{norm}": values for norm, values in found.distance.items()}
    # As float64, since the shortest text for a float32 may read back as a larger number.
    arrays |= {f"margin_lower/{norm}": values.double() for norm, values in found.lower.items()}
    arrays |= {f"margin_estimate/{norm}": values for norm, values in found.estimate.items()}
    arrays |= {f"adversarial_prediction/{norm}": c for norm, c in found.adversarial_prediction.items()}
    # The names of the arrays, like "figures" below, are part of the stored format.
    for norm, points in found.adversarial.items():
        distance = found.distance[norm][: len(points)]
        shown = ((distance > 0) & distance.isfinite()).nonzero()[:, 0]
        over_budget = distance[shown] > max(protocol.threats.get(norm, ()), default=math.inf)
        shown = shown[over_budget.int().argsort(stable=True)][:GALLERY]
        gallery = {
            "clean": sample.inputs(shown),
            "witness": points[shown],
            "index": index[shown],
            "label": sample.y[shown],
            "witness_prediction": found.adversarial_prediction[norm][shown],
        }
        arrays |= {f"samples/{norm}/{name}": values for name, values in gallery.items() if len(shown)}
    metadata: dict[str, Any] = {"figures": rows, "warnings": [asdict(warning) for warning in found.warnings]}
    metadata["attacks_run"] = found.attacks_run
    if found.reduced_batch_size:
        metadata["reduced_batch_size"] = found.reduced_batch_size
    return Record(metadata, {name: values.cpu().numpy() for name, values in arrays.items()})
