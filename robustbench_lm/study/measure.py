"""Measure a model, and store the result as a record."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Suite
from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.data.further import FurtherFile
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.errors import BenchError, EvaluationError, InputError
from robustbench_lm.evaluation import Protocol, Transfer, measure_model, measures
from robustbench_lm.evaluation.classifier import classifier
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches
from robustbench_lm.evaluation.measures import Change, layer_margins, predict
from robustbench_lm.evaluation.metrics import Attacked, Metrics
from robustbench_lm.evaluation.tally import Keep
from robustbench_lm.models import head_of
from robustbench_lm.models.layers import uses_head
from robustbench_lm.registry import component
from robustbench_lm.results.schema import AT_CHECKPOINTS, CHECKPOINTS, Row, metric_row
from robustbench_lm.seeds import seeded
from robustbench_lm.stats import quantile
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.attack_record import attack_record
from robustbench_lm.study.parts import Parts
from robustbench_lm.study.rescoring import lacks_best_checkpoint
from robustbench_lm.study.specs import Measurement, Training, Trial
from robustbench_lm.study.test_sets import further_rows, read_like
from robustbench_lm.study.train import EXAMPLES, has_ranking, trained_model
from robustbench_lm.threat_models import Space, build_threat

# The latest source of transferred examples, which remembers them for the trials that follow.
_transfers: dict[tuple[str, torch.device], Transfer] = {}
#: How many adversarial examples are stored for the gallery, for each threat.
GALLERY = 12
NO_ATTACKS = Protocol(Suite(()))
#: An evaluation repeats these entries of its training's metadata, and is out of date if they have changed.
OF_TRAINING = ("weights", "has_mean_margins")


def measure_job(trial: Trial, store: Store, device: torch.device) -> None:
    trained, parts = _stored(trial.training, store), Parts(store, training=trial.training)
    with seeded(trial.training.seed, "measures", device=device):
        record = or_failure(partial(_measure_trial, trial, trained, store, device, parts))
    # A training that is redone on a GPU gives other weights under the same key, and this shows it.
    metadata = {**record.metadata, **{name: trained.metadata.get(name) for name in OF_TRAINING}}
    store.put("evaluations", trial.key, Record(metadata | {"parts": parts.keys}, record.arrays))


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


def _measure_trial(trial: Trial, trained: Record, store: Store, device: torch.device, parts: Parts) -> Record:
    """Measure the evaluated checkpoint in full. With validation, measure the other one's accuracies too."""
    training, wanted = trial.training, trial.measurement
    transfer = _transfer(wanted.source, store, device) if wanted.source and wanted.protocol else None
    measure_at = partial(_measure_checkpoint, training, trained, device, transfer, parts)
    record = measure_at(training.checkpoint, wanted)
    if not training.selection:
        return record
    comparable = not lacks_best_checkpoint(training, trained.metadata)
    protocol = wanted.protocol
    accuracies = replace(
        wanted,
        protocol=protocol and (protocol if comparable and protocol.threats else protocol.without_threats()),
        test_sets=(),
        measures=(),
        gaussian_noise=(),
        pairs=None,
        metrics=tuple((name, spec) for name, spec in wanted.metrics if comparable and name in AT_CHECKPOINTS),
    )
    same = comparable and content_key(trained.under("last/")) == content_key(trained.under("selected/"))
    rows, warnings, arrays = list(record.metadata["figures"]), [], dict(record.arrays)
    for checkpoint in CHECKPOINTS:
        evaluated = checkpoint == training.checkpoint
        found = record if evaluated or same else measure_at(checkpoint, accuracies)
        both = (row for row in found.metadata["figures"] if row["metric"] in AT_CHECKPOINTS)
        rows += [row | {"metric": AT_CHECKPOINTS[row["metric"]][checkpoint]} for row in both]
        warnings += [
            w | {"checkpoint": checkpoint, "evaluated": evaluated} for w in found.metadata["warnings"]
        ]
        for threat, margins in found.under("margin_upper/").items():
            arrays[f"{checkpoint}_margin_upper/{threat}"] = margins
            arrays[f"{checkpoint}_prediction/{threat}"] = found.arrays["examples/prediction"]
    return Record(record.metadata | {"figures": rows, "warnings": warnings}, arrays)


def _measure_checkpoint(
    training: Training,
    trained: Record,
    device: torch.device,
    transfer: Transfer | None,
    parts: Parts,
    checkpoint: str,
    wanted: Measurement,
) -> Record:
    dataset, load = training.data.load(), partial(trained_model, training, trained, checkpoint, device)
    test, seed, of_training = (
        dataset.test,
        training.seed,
        [trained.metadata.get(name) for name in OF_TRAINING],
    )
    parts = parts.of(wanted, training.key, trained.under(f"{checkpoint}/"), of_training)
    with seeded(seed, "measures", device=device):
        record = measure(
            load(), test, wanted, device, clean_on_split=True, seed=seed, transfer=transfer, parts=parts
        )

    def scored() -> nn.Module:
        return classifier(load(), None, test, wanted.protocol or NO_ATTACKS)

    def classify(file: FurtherFile) -> tuple[Tensor, Tensor]:
        data = read_like(file, training.data)
        return predictions(scored(), data, wanted, seed, device), data.y

    ranked = trained.under(EXAMPLES) if has_ranking(training, trained.metadata) else {}
    space = Space(test.input_shape, constraints=dataset.constraints)
    rows = noise_rows(scored, test, wanted, space, device, seed, parts)
    rows += further_rows(wanted.test_sets, classify, parts)
    rows += metric_rows(scored, test, wanted, record, device, seed, parts, ranked)
    return Record(record.metadata | {"figures": record.metadata["figures"] + rows}, record.arrays)


def predictions(
    model: nn.Module,
    data: Split,
    wanted: Measurement,
    seed: int,
    device: torch.device,
    change: Change | None = None,
) -> Tensor:
    with seeded(seed, "predictions", device=device):
        return with_smaller_batches(partial(predict, model, data, change=change), batch_size_of(wanted, data))


def noise_rows(
    load: Callable[[], nn.Module],
    test: Split,
    wanted: Measurement,
    space: Space,
    device: torch.device,
    seed: int,
    parts: Parts,
) -> list[Row]:
    """Measure the accuracy on the whole test split under each deviation of Gaussian noise."""
    noise = build_threat(component("threat", "gaussian", built_in=True).resolve({}), space)

    def work(sigma: float) -> list[Row]:
        def change(x: Tensor) -> Tensor:
            return space.valid(noise.apply(x, x.new_full((len(x),), sigma)), x)

        share = (predictions(load(), test, wanted, seed, device, change) == test.y.cpu()).double().mean()
        return [metric_row("gaussian_accuracy", share, threat="gaussian", eps=sigma, n=len(test))]

    return [
        row for sigma in wanted.gaussian_noise for row in parts.rows(("noise", sigma), partial(work, sigma))
    ]


def metric_rows(
    load: Callable[[], nn.Module],
    test: Split,
    wanted: Measurement,
    record: Record,
    device: torch.device,
    seed: int,
    parts: Parts,
    training_examples: Mapping[str, np.ndarray] = {},
) -> list[Row]:
    """Compute the registered metrics of the model that `load` makes, whose attacks are in `record`."""
    attacked, found = None, record.under("margin_upper/")
    if wanted.attacks:
        sample = test.take(torch.from_numpy(record.arrays["examples/index"]))
        threats = {name: levels for name, levels in wanted.attacks.threats.items() if name in found}
        attacked = Attacked(sample, {name: torch.from_numpy(d) for name, d in found.items()}, threats)
    metrics, rows = Metrics(load, device, test, training_examples, attacked, seed), []
    for name, spec in wanted.metrics:
        seen = (found, attacked.threats) if attacked and metrics.sees_attacks(spec) else None
        rows += [metric_row(name, **row) for row in parts.rows((spec, seen), partial(metrics.compute, spec))]
    return rows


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
    parts: Parts | None = None,
    **controls: Any,
) -> Record:
    """Measure `model` on the rows `index` of `test`, by default its fixed sample, for `run` and `eval` alike.

    Clean accuracy comes first. `run` takes it on the whole split. `eval` takes it on the sample, since its gate
    pairs the examples, and has pictures of the weakest of those. `controls` go to `measure_model`.
    """
    protocol, keep, parts = wanted.protocol or NO_ATTACKS, Keep(GALLERY, closest=not parts), parts or Parts()
    index = test.sample(wanted.examples) if index is None else index
    sample, whole, earlier = test.take(index), test if clean_on_split else None, parts.earlier_attacks(wanted)
    if earlier and (unfinished := controls.get("unfinished")):  # whose attacks are others than without it
        controls["unfinished"] = replace(
            unfinished, key=content_key(unfinished.key, sorted(earlier.steps, key=str))
        )
    found = measure_model(
        model,
        sample,
        protocol,
        whole=whole,
        seed=seed,
        keep=keep,
        transfer=transfer,
        earlier=earlier,
        **controls,
    )
    if found.tally:
        parts.keep_attacks(wanted, found.tally)
    index = index[: len(found.prediction)]  # a time limit may have left some out
    sample = sample if len(index) == len(sample) else test.take(index)
    record, batch_size = attack_record(found, protocol, sample, index), batch_size_of(wanted, test)
    rows = record.metadata["figures"]
    with eval_mode(model):
        if wanted.pairs or {"features", "verification"} & set(wanted.measures):
            work = partial(
                with_smaller_batches, partial(_features, model, sample, wanted, device), batch_size
            )
            features = parts.remembered(
                (sorted(set(wanted.measures) - {"layer-margins"}), wanted.pairs), work
            )
            rows += features.metadata["figures"]
            record.arrays.update(features.arrays)
        if "layer-margins" in wanted.measures:
            rows += parts.rows("layer-margins", partial(_layer_rows, model, sample, device, batch_size))
    return record


def _layer_rows(model: nn.Module, sample: Split, device: torch.device, batch_size: int) -> list[Row]:
    margins = with_smaller_batches(partial(layer_margins, model, sample, device), batch_size)
    return [
        metric_row(metric, quantile(values, 0.5), threat="l2", layer=layer, n=len(sample))
        for layer, both in margins.items()
        for metric, values in zip(("layer_margin", "normalised_layer_margin"), both, strict=True)
    ]


def batch_size_of(wanted: Measurement, test: Split) -> int:
    return (wanted.protocol and wanted.protocol.batch_size) or default_batch_size(test.input_shape)


def _transfer(source: Training, store: Store, device: torch.device) -> Transfer | None:
    """Load the source model of transferred examples. None if its training failed, which the run reports."""
    if (source.key, device) not in _transfers:
        record = _stored(source, store)
        if "failure" in record.metadata:
            return None
        _transfers.clear()
        _transfers[source.key, device] = Transfer(trained_model(source, record, "last", device))
    return _transfers[source.key, device]


def _features(
    model: nn.Module, sample: Split, wanted: Measurement, device: torch.device, batch_size: int
) -> Record:
    """Measure the features' geometry and pair verification. The arrays are their picture."""
    rows: list[Row] = []
    record = Record({"figures": rows})
    try:
        vectors = measures.unit_features(model, sample, device, batch_size)
    except InputError:  # a model with no linear head has no features
        return record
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
    return record
