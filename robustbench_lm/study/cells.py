"""The cells of a study on one data set, and each method's trainings and measurements in them."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from robustbench_lm.config import Config, Regimes, TrainSettings
from robustbench_lm.data import Dataset, Regime
from robustbench_lm.data.examples import class_number
from robustbench_lm.data.label_file import read_labels
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.data.regimes import balanced_subset, corrupt
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation import Protocol
from robustbench_lm.models import build_classifier
from robustbench_lm.plugins import with_dependencies
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import derive, generator, seeded
from robustbench_lm.store import content_key
from robustbench_lm.study.methods import Candidate, ExpandedMethod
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
        return Trial(
            self.labels | {"seed": seed}, replace(self.trainings[position], seed=seed), self.measurement
        )


class Cells:
    """A config's regimes on one data set. The first is the main cell: clean labels and all of the data."""

    def __init__(
        self, config: Config, folder: Path, spec: Spec, dataset: Dataset, selection: Selection | None
    ) -> None:
        train, test, wanted = dataset.train, dataset.test, config.evaluate
        self.config, self.selection, self.full = config, selection, len(train)
        self.notes: list[str] = []
        self.pair = train.take(train.sample(2))
        self.kept = selection.split.kept(self.full) if selection else self.full
        aside = (selection and selection.split.examples) or 0
        if aside > self.full - len(dataset.classes):
            raise InputError(
                f"validation.examples: {aside} leaves too few of the {self.full} training examples"
            )
        with located("regimes"):
            self.regimes = regimes_for(dataset, config.regimes, folder, self.notes, aside=aside)
        with located("tuning.train_size"):
            self.most_for_tuning = subset_size(dataset, config.tuning.train_size or self.full, aside)
        self.data = Data(train.fingerprint, len(dataset.classes), train.input_shape, spec, test.fingerprint)
        examples, pairs = len(test.sample(wanted.examples)), _pairs(config, folder, train.input_shape)
        self.unattacked = Measurement(
            test.fingerprint, examples, None, None, wanted.measures, wanted.gaussian_noise, pairs
        )

    def groups(
        self, labels: dict[str, Any], model: Spec, methods: Mapping[str, ExpandedMethod], protocol: Protocol
    ) -> Iterator[Group]:
        model, methods = self._with_dependencies(model, methods)
        main, attacked = self.regimes[0], self._attacked(model, protocol)
        for regime in self.regimes:
            cell = {key: getattr(regime, key) for key in ("noise_type", "label_noise", "train_size")}
            measurement, selection = attacked, self.selection
            if regime is not main and self.config.evaluate.cells == "clean":
                # Where only accuracy is measured, accuracy decides.
                measurement, selection = (
                    self.unattacked,
                    selection and Selection(selection.split, "accuracy", None),
                )
            smaller = replace(regime, train_size=self.most_for_tuning)
            for name, method in methods.items():
                if not (method.in_regimes or regime is main):
                    continue
                candidates = method.candidates
                trainings = probes = [
                    self._training(model, c.loss, c.train, regime, selection) for c in candidates
                ]
                if regime.train_size > smaller.train_size:
                    probes = [self._training(model, c.loss, c.train, smaller, selection) for c in candidates]
                yield Group(labels | cell | {"method": name}, candidates, trainings, probes, measurement)

    def _with_dependencies(
        self, model: Spec, methods: Mapping[str, ExpandedMethod]
    ) -> tuple[Spec, dict[str, ExpandedMethod]]:
        """Key the plug-ins among the model and the losses by what they use on two training examples."""
        shape, classes = self.data.input_shape, self.data.classes

        @cache
        def net() -> nn.Module:
            return build_classifier(model, shape, classes)

        def try_loss(loss: Any) -> None:
            getattr(loss, "prepare", lambda _: None)(net())
            for progress in (0.0, 0.99):
                loss(net(), self.pair.inputs(), self.pair.y, progress=progress)

        def keyed(candidate: Candidate) -> Candidate:
            if not component("loss", candidate.loss.name).built_in:
                with suppress(InputError), seeded(0, "dependencies"):
                    net()  # here, so that what the model reads does not count for the first loss
            return replace(candidate, loss=with_dependencies(candidate.loss, try_loss))

        methods = {name: replace(m, candidates=list(map(keyed, m.candidates))) for name, m in methods.items()}
        return with_dependencies(model, lambda build: build(shape, classes)(self.pair.inputs())), methods

    def _attacked(self, model: Spec, protocol: Protocol) -> Measurement:
        plain = component("loss", "cross-entropy").resolve({})
        source = self._training(model, plain, self.config.train, self.regimes[0], None)
        transfers = self.config.evaluate.transfer and protocol.threats
        return replace(
            self.unattacked,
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


def regimes_for(
    dataset: Dataset, wanted: Regimes, folder: Path, notes: list[str], *, aside: int = 0
) -> list[Regime]:
    """List the cells: the clean, full-data one, then each noise and each size, or each pair if crossed.

    `aside` examples are for validation, and no subset can have them. Remarks on the cells are added to `notes`.
    """
    full = len(dataset.train)
    with located("noise_train_size"):
        noisy_size = subset_size(dataset, wanted.noise_train_size or full, aside)
    with located("train_size"):
        counts = [subset_size(dataset, size, aside) for size in wanted.train_size]
    sizes = [size for size in dict.fromkeys([*counts, noisy_size]) if size < full]
    noises: list[dict] = [
        {"noise_type": "symmetric", "label_noise": rate} for rate in wanted.label_noise if rate
    ]
    if asymmetric := wanted.asymmetric_noise:
        with located("asymmetric_noise.map"):
            pairs = _class_map(dataset, asymmetric.map)
        noises += [
            {"noise_type": "asymmetric", "label_noise": r, "class_map": pairs} for r in asymmetric.rates if r
        ]
    if file := wanted.label_file:
        with located("label_file"):
            noises += [
                _from_file(dataset, folder / Path(file.path).expanduser(), name, notes)
                for name in file.columns
            ]
    crossed = [Regime(n, **noise) for n in sizes if wanted.cross and n != noisy_size for noise in noises]
    noisy = [Regime(noisy_size, **noise) for noise in noises]
    for regime in (*noisy, *crossed):
        if regime.labels is None:
            _check_has_noise(dataset, regime)
    return [Regime(full), *noisy, *map(Regime, sizes), *crossed]


def _from_file(dataset: Dataset, path: Path, column: str, notes: list[str]) -> dict:
    true = dataset.train.y.numpy()
    labels, found = read_labels(path, column, dataset.classes, true)
    notes += found
    return {
        "noise_type": f"file:{column}",
        "label_noise": int((labels != true).sum()) / len(true),
        "labels": labels,
    }


def _class_map(dataset: Dataset, given: Mapping[int | str, int | str]) -> tuple[tuple[int, int], ...]:
    pairs = sorted(
        (class_number(a, dataset.classes), class_number(b, dataset.classes)) for a, b in given.items()
    )
    if len(dict(pairs)) < len(pairs):
        raise InputError("one class is mapped twice, under two names")
    return tuple(pairs)


def _check_has_noise(dataset: Dataset, regime: Regime) -> None:
    """Refuse a cell that would be called noisy without one wrong label."""
    y = dataset.train.y[balanced_subset(dataset.train.y, regime.train_size, generator(0, "subset"))]
    if corrupt(y, regime, len(dataset.classes), generator(0, "label noise")).equal(y):
        cause = "; the map must send a class that has examples to another class" * bool(regime.class_map)
        raise InputError(
            f"{regime.noise_type} noise of {regime.label_noise:g} changes none of the {len(y):,} labels{cause}"
        )


def subset_size(dataset: Dataset, size: float, aside: int) -> int:
    """Convert a count or a fraction of the training split to a count, and check it."""
    full, classes = len(dataset.train), len(dataset.classes)
    count = round(size * full) if size < 1 else int(size)
    if count > full:
        raise InputError(f"{count} is more than the {full} training examples")
    if full - aside < count < full:
        raise InputError(f"{count} is more than the {full - aside} examples that validation leaves")
    if count < classes:
        raise InputError(f"{size:g} leaves {count} examples, too few for {classes} classes")
    return count
