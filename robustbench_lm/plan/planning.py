"""Check a config against the registry and the data, and list its work."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from robustbench_lm.attacks import Suite, load_suite
from robustbench_lm.attacks.suite import make_entry
from robustbench_lm.config import Choice, Config, LoadedConfig, TrainSettings, ValidationSettings
from robustbench_lm.data import Dataset, Regime, load_dataset
from robustbench_lm.data.intake import Origin
from robustbench_lm.data.pairs_file import read_pairs
from robustbench_lm.errors import located
from robustbench_lm.evaluation import Protocol
from robustbench_lm.plan.cells import regimes_for
from robustbench_lm.plan.methods import Candidate, check_size, expand_methods, method_count, tuning_budget
from robustbench_lm.registry import Kind, Spec, component, import_file
from robustbench_lm.runfolder import DatasetFacts
from robustbench_lm.seeds import derive
from robustbench_lm.store import content_key
from robustbench_lm.training import step_count
from robustbench_lm.trial import Data, Measurement, PairsSource, Selection, Training, Trial
from robustbench_lm.trial.facts import dataset_facts

_SOURCE_SEED = derive(0, "source of transferred examples")
_PATH_SETTINGS = ("root", "path")


@dataclass(frozen=True)
class Group:
    """One method in one cell. `trainings` has one entry per candidate, with the seed still to be set."""

    labels: dict[str, Any]
    candidates: list[Candidate]
    trainings: list[Training]
    measurement: Measurement

    def tuning(self, position: int) -> list[Training]:
        """The trainings that score one candidate. Their seeds do not depend on the config's."""
        return [
            replace(self.trainings[position], seed=seed) for seed in range(self.candidates[position].repeats)
        ]

    def trial(self, position: int, seed: int) -> Trial:
        return Trial(
            self.labels | {"seed": seed}, replace(self.trainings[position], seed=seed), self.measurement
        )


@dataclass(frozen=True)
class Plan:
    loaded: LoadedConfig
    plugins: tuple[Path, ...]
    methods: dict[str, list[Candidate]]
    protocol: Protocol
    selection: Selection | None
    datasets: dict[str, DatasetFacts]
    groups: list[Group]
    #: By data set, what its checkpoints must remember; and what was done to the data, for the report.
    origins: dict[str, Origin] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def config(self) -> Config:
        return self.loaded.config

    def tuning_trainings(self) -> list[Training]:
        return [
            t
            for group in self.groups
            for position in range(len(group.candidates))
            for t in group.tuning(position)
        ]


def make_plan(loaded: LoadedConfig) -> Plan:
    """Everything that can be wrong with a config is found here, the cheapest checks first."""
    config, folder = loaded.config, loaded.folder
    with located(loaded.origin):
        plugins = tuple((folder / Path(name).expanduser()).resolve() for name in config.plugins)
        with located("plugins"):
            for path in plugins:
                import_file(path)
        per_cell = len(config.model) * method_count(config) * (len(config.seeds) + tuning_budget(config))
        check_size(per_cell, "trainings")
        methods = expand_methods(config)
        models, sources = _named("model", config.model, folder), _named("dataset", config.dataset, folder)
        with located("evaluate.suite"):
            wanted = config.evaluate
            suite = load_suite(wanted.suite, folder)
            protocol = Protocol(
                suite,
                wanted.threats.by_norm(),
                wanted.margins,
                batch_size=wanted.batch_size,
                certify=wanted.certify or wanted.exact_seconds is not None,
                exact_seconds=wanted.exact_seconds,
            )
        plan = Plan(loaded, plugins, methods, protocol, _selection(config, protocol), {}, [])
        for name, spec in sources.items():
            dataset = load_dataset(spec)
            with located("regimes"):
                regimes = regimes_for(dataset, config.regimes, folder)
            check_size(per_cell * len(regimes) * len(sources), "trainings")
            plan.datasets[name] = dataset_facts(dataset.test, wanted.examples, dataset)
            plan.origins[name] = Origin(dataset.train.fingerprint, dataset.scale)
            plan.notes.extend(f"{name}: {note}" for note in dataset.notes)
            plan.groups.extend(_groups(plan, name, spec, dataset, models, regimes))
    return plan


def _named(kind: Kind, choices: tuple[Choice, ...], folder: Path) -> dict[str, Spec]:
    """Each choice under its name in the tables, which shows its settings where the name alone is not enough."""
    specs, names = {}, list(map(_short_name, choices))
    for choice, name in zip(choices, names, strict=True):
        settings = dict(choice.settings)
        shown = ", ".join(f"{key}={value}" for key, value in settings.items())
        paths = ("path", "test") if choice.name == "files" else _PATH_SETTINGS
        for key in paths if kind == "dataset" else ():
            if isinstance(settings.get(key), str):
                settings[key] = str(folder / Path(settings[key]).expanduser())
        with located(kind):
            title = f"{name}({shown})" if shown and names.count(name) > 1 else name
            specs[title] = component(kind, choice.name).resolve(settings)
    return specs


def _short_name(choice: Choice) -> str:
    return (choice.name == "files" and Path(str(choice.settings.get("path", ""))).stem) or choice.name


def _selection(config: Config, protocol: Protocol) -> Selection | None:
    if not (config.validation or tuning_budget(config)):
        return None
    split, metric = config.validation or ValidationSettings(), config.tuning.metric
    if metric == "robust_accuracy":
        norm, grid = next(iter(protocol.threats.items()))
        return Selection(split, metric, Protocol(Suite((make_entry("race"),)), {norm: (max(grid),)}))
    if metric == "median_margin":
        walk = Suite((make_entry("boundary-walk", {"role": "margin"}),))
        return Selection(split, metric, Protocol(walk, margins=protocol.margins[:1] or ("l2",)))
    return Selection(split, metric, None)


def _groups(
    plan: Plan, name: str, spec: Spec, dataset: Dataset, models: dict[str, Spec], regimes: list[Regime]
) -> Iterator[Group]:
    train, test, wanted = dataset.train, dataset.test, plan.config.evaluate
    data = Data(train.fingerprint, len(dataset.classes), train.input_shape, spec, test.fingerprint)
    examples, pairs = plan.datasets[name].examples, _pairs(plan, train.input_shape)
    unattacked = Measurement(
        test.fingerprint, examples, None, None, wanted.measures, wanted.gaussian_noise, pairs
    )

    def training(model: Spec, loss: Spec, settings: TrainSettings, regime: Regime) -> Training:
        kept = len(train) * (1 - plan.selection.split.fraction) if plan.selection else len(train)
        steps = step_count(settings, round(kept), subset=regime.train_size < len(train))
        # The length is in `steps`, so a setting that did not decide it must not change the key.
        settings = settings.model_copy(update={"epochs": 1, "steps": None, "subset_steps": None})
        return Training(data, model, loss, settings, steps, regime, plan.selection, seed=0)

    for title, model in models.items():
        source = training(
            model, component("loss", "cross-entropy").resolve({}), plan.config.train, regimes[0]
        )
        attacked = replace(
            unattacked,
            protocol=plan.protocol if plan.protocol.norms else None,
            source=replace(source, selection=None, seed=_SOURCE_SEED)
            if wanted.transfer and plan.protocol.threats
            else None,
        )
        for regime in regimes:
            cell = {"dataset": name, "model": title, "noise_type": regime.noise_type}
            cell |= {"label_noise": regime.label_noise, "train_size": regime.train_size}  # type: ignore[dict-item]
            measurement = attacked if wanted.cells == "all" or regime is regimes[0] else unattacked
            for method, candidates in plan.methods.items():
                trainings = [
                    training(model, candidate.loss, candidate.train, regime) for candidate in candidates
                ]
                yield Group(cell | {"method": method}, candidates, trainings, measurement)


def _pairs(plan: Plan, input_shape: tuple[int, ...]) -> PairsSource | None:
    wanted, folder = plan.config.evaluate.pairs, plan.loaded.folder
    if wanted is None:
        return None
    file, images = folder / Path(wanted.file).expanduser(), folder / Path(wanted.images).expanduser()
    with located("evaluate.pairs"):
        pixels, pairs = read_pairs(file, images, input_shape)
    return PairsSource(content_key([part.numpy() for part in (pixels, *vars(pairs).values())]), file, images)
