"""The trial of a model that is loaded, not trained. `eval` has one, and a study one for each of its files."""

import math
import re
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.data import Split
from robustbench_lm.data.further import FurtherFile
from robustbench_lm.engines.devices import device_name
from robustbench_lm.errors import BenchError
from robustbench_lm.evaluation.blocks import Unfinished
from robustbench_lm.evaluation.classifier import classifier
from robustbench_lm.evaluation.evaluator import estimate_seconds
from robustbench_lm.loading.fitting import EvalInputs, load_inputs
from robustbench_lm.loading.identity import Sources, model_fingerprint, model_identity
from robustbench_lm.loading.options import EvalOptions
from robustbench_lm.results.schema import Row
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.measure import (
    NO_ATTACKS,
    batch_size_of,
    measure,
    metric_rows,
    noise_rows,
    or_failure,
    predictions,
)
from robustbench_lm.study.parts import Parts
from robustbench_lm.study.specs import Data, Measurement
from robustbench_lm.study.test_sets import further_rows
from robustbench_lm.threat.columns import Schema

#: The names of a record's arrays that hold class numbers.
_OF_CLASSES = re.compile(
    r"adversarial_prediction/.*|(examples|samples)/(.*/)?(label|feature_labels|(witness_)?prediction)"
)


@dataclass(frozen=True)
class Source:
    """Where a model and its examples come from. `like` fixes a table's ranges, and `data` is a study's data set."""

    options: EvalOptions
    like: Schema | None = None
    data: Data | None = None

    def load(self, device: torch.device) -> EvalInputs:
        return load_inputs(self.options, self.like, device, self.data.load() if self.data else None)

    def on(self, file: FurtherFile, like: Schema | None) -> "Source":
        """The same model on a further test set."""
        return Source(replace(self.options, data=str(file.path)), like)


@dataclass(frozen=True)
class LoadedTrial:
    """A loaded model and its measurement. It does not hold the model, so that it can be sent to a worker."""

    key: str
    measurement: Measurement
    labels: Row = field(compare=False)
    source: Source = field(compare=False)
    #: The rows of the test set that are attacked.
    index: Tensor = field(compare=False)
    #: The model's fingerprints: `model_identity` and `model_fingerprint`.
    identity: str | None = field(compare=False)
    behaviour: str = field(compare=False)
    #: A digest of the model, its examples and its seed.
    model_key: str = field(compare=False)
    #: In a study, the number of the class for which each of the model's outputs stands.
    classes: tuple[int, ...] | None = field(default=None, compare=False)
    #: In a study, what the model was loaded from as it was planned.
    sources: Sources | None = field(default=None, compare=False)
    #: Whether its adversarial examples can be shown as those of the data set.
    has_pictures: bool = field(default=True, compare=False)


def loaded_trial(
    labels: Row,
    source: Source,
    inputs: EvalInputs,
    wanted: Measurement,
    index: Tensor,
    device: torch.device,
    classes: tuple[int, ...] | None = None,
) -> LoadedTrial:
    """Fit the measurement to the `inputs` that `source` gave, and key the trial by their content."""
    test, protocol = inputs.test, wanted.protocol
    if protocol:
        constraints = inputs.encoding.constraints() if inputs.encoding else protocol.constraints
        protocol = replace(
            protocol, bounds=inputs.test_data.bounds, batch_size=inputs.batch_size, constraints=constraints
        )
        protocol.fitted(test.input_shape)
    wanted = replace(wanted, test_fingerprint=test.fingerprint, examples=len(index), protocol=protocol)
    model, batch_size = (inputs.model, inputs.description), batch_size_of(wanted, test)
    identity = model_identity(*model, test, batch_size, device)
    behaviour = model_fingerprint(*model, test.take(index), inputs.test_data.bounds, batch_size, device)
    examples = index.numpy(), inputs.schema, classes
    own = content_key(identity or uuid.uuid4().hex, behaviour, source.options.seed, *examples)
    return LoadedTrial(
        content_key(own, wanted.key), wanted, labels, source, index, identity, behaviour, own, classes
    )


def measure_loaded(
    trial: LoadedTrial, inputs: EvalInputs, store: Store, device: torch.device, **controls: Any
) -> Record:
    """Attack the model, going on from any interrupted attempt. `controls` go to `measure_model`."""
    return measure(
        inputs.model,
        inputs.test,
        trial.measurement,
        device,
        index=trial.index,
        clean_on_split=trial.classes is not None and len(trial.index) < len(inputs.test),
        seed=trial.source.options.seed,
        unfinished=Unfinished(store, trial.key),
        description=inputs.description,
        **controls,
    )


def seconds_to_attack(trial: LoadedTrial, inputs: EvalInputs, store: Store | None = None) -> float:
    """Estimate the attacks' time, less what an interrupted attempt has left in the `store`."""
    if not (protocol := trial.measurement.attacks):
        return 0.0
    unfinished = Unfinished(store, trial.key) if store else None
    sample = inputs.test.take(trial.index)
    return estimate_seconds(inputs.model, sample, protocol, unfinished, description=inputs.description)


def loaded_job(trial: LoadedTrial, store: Store, device: torch.device) -> None:
    """Load and measure one of a study's models."""
    inputs = trial.source.load(device)
    same_data = inputs.test.fingerprint == trial.measurement.test_fingerprint
    if not (same_data and trial.sources and trial.sources.still_give(inputs.model)):
        raise BenchError("the model or its data changed during the run; run again")
    with seeded(trial.source.options.seed, "measures", device=device):
        record = or_failure(lambda: _in_study(trial, inputs, store, device))
    store.put(
        "evaluations", trial.key, Record(record.metadata | {"device": device_name(device)}, record.arrays)
    )


def _in_study(trial: LoadedTrial, inputs: EvalInputs, store: Store, device: torch.device) -> Record:
    """What `eval` measures and the study's further metrics, with the classes numbered as the study's are."""
    wanted, classes = trial.measurement, np.array(trial.classes)
    parts, seed = Parts(store).of(wanted, trial.model_key), trial.source.options.seed
    found = measure_loaded(trial, inputs, store, device, parts=parts)
    arrays = {
        name: np.where(values < 0, values, classes[values]) if _OF_CLASSES.fullmatch(name) else values
        for name, values in found.arrays.items()
    }
    test = Split(inputs.test.x, torch.from_numpy(classes)[inputs.test.y])
    model = _Logits(_classifier(inputs, wanted), classes.tolist())

    def classify(file: FurtherFile) -> tuple[Tensor, Tensor]:
        other = trial.source.on(file, inputs.schema).load(device)
        return predictions(_classifier(other, wanted), other.test, wanted, seed, device), other.test.y

    rows = found.metadata["figures"] + noise_rows(
        lambda: model, test, wanted, inputs.space, device, seed, parts
    )
    rows += further_rows(wanted.test_sets, classify, parts)
    rows += metric_rows(lambda: model, test, wanted, found, device, seed, parts)
    return Record(found.metadata | {"figures": rows, "parts": parts.keys}, arrays)


def _classifier(inputs: EvalInputs, wanted: Measurement) -> nn.Module:
    protocol = replace(wanted.protocol or NO_ATTACKS, constraints=inputs.space.constraints)
    return classifier(inputs.model, inputs.description, inputs.test, protocol)


class _Logits(nn.Module):
    """Any model as metrics expect one: it gives logits [N, K], in the order of the study's classes."""

    def __init__(self, target: nn.Module, classes: list[int]) -> None:
        super().__init__()
        self.target, self.classes = target, classes

    def forward(self, x: Tensor) -> Tensor:
        scores = self.target(x)
        if (scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all():
            scores = scores.log()
        logits = scores.new_full((len(scores), max(self.classes) + 1), -math.inf)
        logits[:, self.classes] = scores
        return logits
