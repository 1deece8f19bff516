"""The cells of a study on one data set, and each method's trainings and measurements in them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from robustbench_lm.config import Config, TrainSettings
from robustbench_lm.data import Dataset, Regime
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation import Protocol
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import derive
from robustbench_lm.store import content_key
from robustbench_lm.study.keying import Keyer
from robustbench_lm.study.methods import Candidate, ExpandedMethod
from robustbench_lm.study.regimes import checked_size, regimes_for, subset_size
from robustbench_lm.study.specs import Data, Measurement, PairsSource, Selection, Training, Trial
from robustbench_lm.training import step_count

_SOURCE_SEED = derive(0, "source of transferred examples")


@dataclass(frozen=True)
class Group:
    """One method in one cell.

    `trainings` has one entry per candidate, with the seed still to be set. So has `probes`, which are what
    tuning trains: the same, or the same on fewer examples.
    """

    labels: dict[str, Any]
    candidates: list[Candidate]
    trainings: list[Training]
    probes: list[Training]
    measurement: Measurement

    def tuning(self, position: int) -> list[Training]:
        """The trainings that score one candidate. Their seeds do not depend on the config's."""
        return [
            replace(self.probes[position], seed=seed) for seed in range(self.candidates[position].repeats)
        ]

    def trial(self, position: int, seed: int) -> Trial:
        own = self.candidates[position].model
        labels = self.labels | {"seed": seed} | ({"architecture": own.name} if own else {})
        return Trial(labels, replace(self.trainings[position], seed=seed), self.measurement)


class Cells:
    """A config's regimes on one data set. The first is the main cell: clean labels and all of the data."""

    def __init__(
        self, config: Config, folder: Path, spec: Spec, dataset: Dataset, selection: Selection | None
    ) -> None:
        train, test, wanted = dataset.train, dataset.test, config.evaluate
        self.config, self.selection, self.full = config, selection, len(train)
        self.notes: list[str] = []
        self.keyer = Keyer(train.take(train.sample(2)), len(dataset.classes))
        self.kept = selection.split.kept(self.full) if selection else self.full
        aside = (selection and selection.split.examples) or 0
        if aside > self.full - len(dataset.classes):
            raise InputError(
                f"validation.examples: {aside} leaves too few of the {self.full} training examples"
            )
        with located("regimes"):
            self.regimes = regimes_for(dataset, config.regimes, folder, self.notes, aside=aside)
            size_of = partial(
                checked_size, dataset, validation=selection.split if selection else None, seeds=config.seeds
            )
            self.sizes = list(map(size_of, self.regimes))
        with located("tuning.train_size"):
            self.most_for_tuning = subset_size(dataset, config.tuning.train_size or self.full, aside)
            for regime, size in zip(self.regimes, self.sizes, strict=True):
                # A regime that leaves examples out may lose a class in the smaller set.
                if size < regime.train_size and self.most_for_tuning < regime.train_size:
                    size_of(replace(regime, train_size=self.most_for_tuning))
        self.data = Data(train.fingerprint, len(dataset.classes), train.input_shape, spec, test.fingerprint)
        examples, pairs = len(test.sample(wanted.examples)), _pairs(config, folder, train.input_shape)
        self.unattacked = Measurement(
            test.fingerprint, examples, None, None, wanted.measures, wanted.gaussian_noise, pairs
        )

    def groups(
        self,
        labels: dict[str, Any],
        model: Spec,
        methods: Mapping[str, ExpandedMethod],
        protocol: Protocol,
        metrics: Mapping[str, Spec],
    ) -> Iterator[Group]:
        keyer, main = self.keyer, self.regimes[0]
        keyed = {name: [self._keyed(c, model) for c in method.candidates] for name, method in methods.items()}
        with located("evaluate.metrics"):
            measured = tuple((name, keyer.metric(spec, model)) for name, spec in metrics.items())
        unattacked = replace(self.unattacked, metrics=measured)
        attacked = self._attacked(unattacked, keyer.model(model), protocol)
        for regime, size in zip(self.regimes, self.sizes, strict=True):
            cell = {"noise_type": regime.noise_type, "label_noise": regime.label_noise, "train_size": size}
            measurement, selection = attacked, self.selection
            if regime is not main and self.config.evaluate.cells == "clean":
                # Where only accuracy is measured, accuracy decides.
                measurement, selection = (
                    unattacked,
                    selection and Selection(selection.split, "accuracy", None),
                )
            smaller = replace(regime, train_size=self.most_for_tuning)
            for name, method in methods.items():
                if not (method.in_regimes or regime is main):
                    continue
                trainings = probes = [self._training(*parts, regime, selection) for parts in keyed[name]]
                if regime.train_size > smaller.train_size:
                    probes = [self._training(*parts, smaller, selection) for parts in keyed[name]]
                yield Group(
                    labels | cell | {"method": name}, method.candidates, trainings, probes, measurement
                )

    def _keyed(self, candidate: Candidate, shared: Spec) -> tuple[Spec, Spec, TrainSettings]:
        model = candidate.model or shared
        return self.keyer.model(model), self.keyer.loss(candidate.loss, model), candidate.train

    def _attacked(self, unattacked: Measurement, model: Spec, protocol: Protocol) -> Measurement:
        plain = component("loss", "cross-entropy").resolve({})
        source = self._training(model, plain, self.config.train, self.regimes[0], None)
        transfers = self.config.evaluate.transfer and protocol.threats
        return replace(
            unattacked,
            protocol=protocol if protocol.norms else None,
            source=replace(source, seed=_SOURCE_SEED) if transfers else None,
        )

    def _training(
        self, model: Spec, loss: Spec, settings: TrainSettings, regime: Regime, selection: Selection | None
    ) -> Training:
        steps = step_count(settings, self.kept, subset=regime.train_size < self.full)
        # The length is in `steps`, so a setting that did not decide it must not change the key.
        settings = settings.model_copy(update={"epochs": 1, "steps": None, "subset_steps": None})
        return Training(self.data, model, loss, settings, steps, regime, selection, seed=0)


def _pairs(config: Config, folder: Path, input_shape: tuple[int, ...]) -> PairsSource | None:
    wanted = config.evaluate.pairs
    if wanted is None:
        return None
    file, images = folder / Path(wanted.file).expanduser(), folder / Path(wanted.images).expanduser()
    with located("evaluate.pairs"):
        pixels, pairs = read_pairs(file, images, input_shape)
    return PairsSource(content_key([part.numpy() for part in (pixels, *vars(pairs).values())]), file, images)
