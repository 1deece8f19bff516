"""Descriptions of work. Their keys cover every field but those marked `compare=False`."""

import pickle
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from robustbench_lm.config import TrainSettings, ValidationSettings
from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.data import Dataset, Regime, load_dataset
from robustbench_lm.data.further import FurtherFile
from robustbench_lm.errors import BenchError
from robustbench_lm.evaluation import Protocol
from robustbench_lm.migration.keys import training_as_stored
from robustbench_lm.registry import Spec
from robustbench_lm.store import as_keyed, content_key, keyed_fields
from robustbench_lm.threat import Threat

# Raise one of these when a change to the training loop, or to a measure, can change a result.
TRAINING_VERSION = 1
MEASUREMENT_VERSION = 2


@dataclass(frozen=True)
class Data:
    """A data set, keyed by the fingerprint of its training split so that test labels cannot reach a training."""

    fingerprint: str
    classes: int
    input_shape: tuple[int, ...]
    spec: Spec = field(compare=False)
    test_fingerprint: str = field(compare=False)

    def load(self) -> Dataset:
        return _load(pickle.dumps(self.spec), self.fingerprint, self.test_fingerprint)


@lru_cache(maxsize=1)
def _load(spec: bytes, train: str, test: str) -> Dataset:
    dataset = load_dataset(pickle.loads(spec))
    if (dataset.train.fingerprint, dataset.test.fingerprint) != (train, test):
        raise BenchError(
            "the data set is not the one that was planned: it changed during the run, or is random"
        )
    return dataset


@dataclass(frozen=True)
class Selection:
    """The validation split, and the score on it. `protocol` is for the scores that need an attack."""

    split: ValidationSettings
    metric: str
    protocol: Protocol | None

    @property
    def threat(self) -> Threat | None:
        """The threat under which a checkpoint is selected for robust accuracy: the first norm's largest."""
        if not (self.protocol and self.protocol.budgets):
            return None
        norm, budgets = next(iter(self.protocol.budgets.items()))
        return self.protocol.threat(norm, max(budgets))

    @property
    def watched(self) -> str:
        """The metric that selects the best checkpoint. One that is too slow to take 20 times does so only on demand."""
        slow = self.protocol and not self.threat
        return "accuracy" if slow and self.split.checkpoint == "last" else self.metric


class _Same:
    """Lets a cache know an object by its identity."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


@lru_cache(maxsize=256)
def _keyed(part: _Same) -> Any:
    """Cache the keyed form of a part. Thousands of trainings share parts, and one may hold every label."""
    return as_keyed(part.value)


@dataclass(frozen=True)
class Training:
    data: Data
    model: Spec
    loss: Spec
    settings: TrainSettings
    steps: int
    regime: Regime
    selection: Selection | None
    seed: int
    version: int = TRAINING_VERSION
    #: The plug-ins that `settings` names.
    recipe: Annotated[tuple[Spec, ...], KEYED_IF_SET] = ()

    @cached_property
    def key(self) -> str:
        parts = {
            name: p if isinstance(p, int) else _keyed(_Same(p)) for name, p in keyed_fields(self).items()
        }
        return content_key(training_as_stored(parts))

    @property
    def checkpoint(self) -> str:
        """Which weights are evaluated: `last` or `selected`."""
        return self.selection.split.checkpoint if self.selection else "last"


@dataclass(frozen=True)
class PairsSource:
    fingerprint: str
    file: Path = field(compare=False)
    images: Path = field(compare=False)


@dataclass(frozen=True)
class Measurement:
    """What is measured on a trained model. `source` makes the transferred examples."""

    test_fingerprint: str
    examples: int
    protocol: Protocol | None
    source: Training | None
    measures: tuple[str, ...]
    gaussian_noise: tuple[float, ...]
    pairs: PairsSource | None
    version: int = MEASUREMENT_VERSION
    #: The registered metrics, each with its name in the tables.
    metrics: Annotated[tuple[tuple[str, Spec], ...], KEYED_IF_SET] = ()
    test_sets: Annotated[tuple[FurtherFile, ...], KEYED_IF_SET] = ()

    @property
    def attacks(self) -> Protocol | None:
        """The protocol, if it has a threat or a margin."""
        return self.protocol if self.protocol and self.protocol.attacks else None

    @cached_property
    def key(self) -> str:
        return content_key(self, self.protocol and metadata.version("foolbox"))  # which runs FGSM, PGD and CW


@dataclass(frozen=True)
class Trial:
    """One training and its measurement. `labels` are its columns in the tables, and are not in its key."""

    labels: dict[str, Any]
    training: Training
    measurement: Measurement

    @cached_property
    def key(self) -> str:
        return content_key(self.training.key, self.measurement.key)
