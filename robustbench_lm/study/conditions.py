"""The conditions of a study on one data set, and each method's trainings and measurements in them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from robustbench_lm.config import Config, TrainSettings
from robustbench_lm.data import Dataset, Regime, Split
from robustbench_lm.data.further import FurtherFile
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation import Protocol
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import derive
from robustbench_lm.store import content_key
from robustbench_lm.study.keying import Keyer
from robustbench_lm.study.methods import Candidate, ExpandedMethod
from robustbench_lm.study.regimes import checked_size, regimes_for, subset_size
from robustbench_lm.study.selection import selection_for, validation_split
from robustbench_lm.study.specs import Data, Measurement, PairsSource, Selection, Training, Trial
from robustbench_lm.training import step_count

_SOURCE_SEED = derive(0, "source of transferred examples")
Specs = tuple[Spec, ...]


@dataclass(frozen=True)
class Group:
    """One method in one condition.

    `trainings` has one entry per candidate, with the seed still to be set. So has `probes`, which are what
    tuning trains: the same, or the same on fewer examples.
    """

    labels: dict[str, Any]
    candidates: list[Candidate]
    trainings: list[Training]
    probes: list[Training]
    measurement: Measurement

    @property
    def selection(self) -> Selection | None:
        return self.trainings[0].selection

    def tuning(self, position: int) -> list[Training]:
        """The trainings that score one candidate. Their seeds do not depend on the config's."""
        return [
            replace(self.probes[position], seed=seed) for seed in range(self.candidates[position].repeats)
        ]

    def trial(self, position: int, seed: int) -> Trial:
        own = self.candidates[position].model
        labels = self.labels | {"seed": seed} | ({"architecture": own.name} if own else {})
        return Trial(labels, replace(self.trainings[position], seed=seed), self.measurement)


class Conditions:
    """A config's regimes on one data set. The first is the main condition: clean labels and all of the data."""

    def __init__(
        self, config: Config, folder: Path, spec: Spec, dataset: Dataset, protocol: Protocol
    ) -> None:
        train, test = dataset.train, dataset.test
        self.config, self.protocol, self.full = config, protocol, len(train)
        self.notes: list[str] = []
        self.keyer = Keyer(train, len(dataset.classes))
        split = validation_split(config)
        self.kept, aside = (split.kept(self.full), split.examples or 0) if split else (self.full, 0)
        if aside > self.full - len(dataset.classes):
            raise InputError(
                f"validation.examples: {aside} leaves too few of the {self.full} training examples"
            )
        with located("regimes"):
            self.regimes = regimes_for(dataset, config.regimes, folder, self.notes, aside=aside)
        self.selections = [
            selection_for(config, protocol, regime, len(dataset.classes), main=not position)
            for position, regime in enumerate(self.regimes)
        ]
        with located("regimes"):
            self.sizes = [
                checked_size(dataset, regime, selection.split if selection else None, config.seeds)
                for regime, selection in zip(self.regimes, self.selections, strict=True)
            ]
        with located("tuning.train_size"):
            self.most_for_tuning = subset_size(dataset, config.tuning.train_size or self.full, aside)
            for regime, size in zip(self.regimes, self.sizes, strict=True):
                # A regime that leaves examples out may lose a class in the smaller set.
                if size < regime.train_size and self.most_for_tuning < regime.train_size:
                    checked_size(
                        dataset, replace(regime, train_size=self.most_for_tuning), split, config.seeds
                    )
        self.data = Data(train.fingerprint, len(dataset.classes), train.input_shape, spec, test.fingerprint)
        self.unattacked = unattacked_measurement(config, folder, test, protocol)

    def labels(self, position: int = 0) -> dict[str, Any]:
        """The columns that name one of the regimes, by default the main one."""
        regime, size = self.regimes[position], self.sizes[position]
        return {"noise_type": regime.noise_type, "label_noise": regime.label_noise, "train_size": size}

    def groups(
        self,
        labels: dict[str, Any],
        model: Spec,
        methods: Mapping[str, ExpandedMethod],
        metrics: tuple[tuple[str, Spec], ...],
        test_sets: tuple[FurtherFile, ...],
    ) -> Iterator[Group]:
        keyer, main = self.keyer, self.regimes[0]
        keyed = {}
        for name, method in methods.items():
            with located(f"methods.{name}"):
                keyed[name] = [self._keyed(candidate, model) for candidate in method.candidates]
        unattacked = replace(self.unattacked, metrics=metrics, test_sets=test_sets)
        attacked = self._attacked(unattacked, keyer.model(model), self.protocol)
        for position, (regime, selection) in enumerate(zip(self.regimes, self.selections, strict=True)):
            condition = self.labels(position)
            measurement = attacked if regime is main or self.config.evaluate.cells == "all" else unattacked
            smaller = replace(regime, train_size=self.most_for_tuning)
            for name, method in methods.items():
                if not (method.in_regimes or regime is main):
                    continue
                trainings = probes = [self._training(*parts, regime, selection) for parts in keyed[name]]
                if regime.train_size > smaller.train_size:
                    probes = [self._training(*parts, smaller, selection) for parts in keyed[name]]
                yield Group(
                    labels | condition | {"method": name}, method.candidates, trainings, probes, measurement
                )

    def _keyed(self, candidate: Candidate, shared: Spec) -> tuple[Spec, Spec, TrainSettings, Specs]:
        model = candidate.model_for(shared)
        recipe = self.keyer.recipe(candidate.train, model)
        return self.keyer.model(model), self.keyer.loss(candidate.loss, model), candidate.train, recipe

    def _attacked(self, unattacked: Measurement, model: Spec, protocol: Protocol) -> Measurement:
        plain = component("loss", "cross-entropy").resolve({})
        recipe = self.keyer.recipe(self.config.train, model)
        source = self._training(model, plain, self.config.train, recipe, self.regimes[0], None)
        transfers = self.config.evaluate.transfer and protocol.budgets
        return replace(
            unattacked,
            protocol=protocol if protocol.attacks else unattacked.protocol,
            source=replace(source, seed=_SOURCE_SEED) if transfers else None,
        )

    def _training(
        self,
        model: Spec,
        loss: Spec,
        settings: TrainSettings,
        recipe: Specs,
        regime: Regime,
        selection: Selection | None,
    ) -> Training:
        steps = step_count(settings, self.kept, subset=regime.train_size < self.full)
        # The length is in `steps`, so a setting that did not decide it must not change the key.
        settings = settings.without_length()
        return Training(self.data, model, loss, settings, steps, regime, selection, seed=0, recipe=recipe)


def unattacked_measurement(config: Config, folder: Path, test: Split, protocol: Protocol) -> Measurement:
    """What the config measures without an attack, other than its registered metrics."""
    wanted = config.evaluate
    examples, pairs = len(test.sample(wanted.examples)), _pairs(config, folder, test.input_shape)
    measures = wanted.measures, wanted.gaussian_noise, pairs
    return Measurement(test.fingerprint, examples, protocol.without_threats(), None, *measures)


def _pairs(config: Config, folder: Path, input_shape: tuple[int, ...]) -> PairsSource | None:
    wanted = config.evaluate.pairs
    if wanted is None:
        return None
    file, images = folder / Path(wanted.file).expanduser(), folder / Path(wanted.images).expanduser()
    with located("evaluate.pairs"):
        pixels, pairs = read_pairs(file, images, input_shape)
    return PairsSource(content_key([part.numpy() for part in (pixels, *vars(pairs).values())]), file, images)
