"""Check a config against the registry and the data, and list its work."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from robustbench_lm.attacks import load_suite
from robustbench_lm.config import Choice, Config, LoadedConfig, TrainSettings
from robustbench_lm.config.schema import Loading, Regimes
from robustbench_lm.data import Dataset, Split, load_dataset
from robustbench_lm.data.further import FurtherFile
from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.evaluation import Protocol
from robustbench_lm.evaluation.metrics import ALWAYS
from robustbench_lm.models.classifier import Origin
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.plugins import load_plugins
from robustbench_lm.registry import Kind, Spec, component
from robustbench_lm.results.schema import AT_CHECKPOINTS, RECORDED, DatasetMetadata, Row
from robustbench_lm.study.conditions import Conditions, Group, unattacked_measurement
from robustbench_lm.study.data_description import dataset_metadata, describe_loaded, identities
from robustbench_lm.study.keying import Keyer
from robustbench_lm.study.loaded import LoadedTrial
from robustbench_lm.study.loaded_methods import LoadedMethods, TestSet
from robustbench_lm.study.methods import (
    ExpandedMethod,
    check_size,
    expand_methods,
    method_count,
    tuning_budget,
)
from robustbench_lm.study.specs import Training
from robustbench_lm.study.test_sets import files_of, read_like
from robustbench_lm.study.tracking import trackers
from robustbench_lm.threat import format_eps
from robustbench_lm.threat_models import resolve_threats

_PATH_SETTINGS = ("root", "path")
#: The column `model` of a study that trains nothing. Plug-in metrics are then tried on an MLP.
_NO_MODEL = "loaded"
Metrics = tuple[tuple[str, Spec], ...]


@dataclass(frozen=True)
class Plan:
    loaded: LoadedConfig
    plugins: tuple[Path, ...]
    methods: dict[str, ExpandedMethod | Loading]
    protocol: Protocol
    datasets: dict[str, DatasetMetadata]
    groups: list[Group]
    #: By data set, what its checkpoints must remember; and what was done to the data, for the report.
    origins: dict[str, Origin] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: By data set, where that is a user's file, the names and digests of the attacked examples.
    identities: dict[str, pd.DataFrame] = field(default_factory=dict)
    #: By data set, where in a user's files each training example is.
    train_places: dict[str, Callable[[int], str] | None] = field(default_factory=dict)
    #: The registered metrics that get a verdict, with +1 where more is better.
    directions: dict[str, int] = field(default_factory=dict)
    trackers: tuple[Spec, ...] = ()
    loaded_trials: list[LoadedTrial] = field(default_factory=list)
    test_sets: tuple[FurtherFile, ...] = ()

    @property
    def config(self) -> Config:
        return self.loaded.config

    @property
    def trained_methods(self) -> dict[str, ExpandedMethod]:
        return {name: method for name, method in self.methods.items() if isinstance(method, ExpandedMethod)}

    @property
    def loaded_methods(self) -> dict[str, Loading]:
        return {name: method for name, method in self.methods.items() if isinstance(method, Loading)}

    def tuning_trainings(self) -> list[Training]:
        return [
            t
            for group in self.groups
            for position in range(len(group.candidates))
            for t in group.tuning(position)
        ]


def make_plan(loaded: LoadedConfig) -> Plan:
    """Check a config and list its work. The cheapest checks come first."""
    config, folder = loaded.config, loaded.folder
    with located(loaded.origin):
        plugins = tuple((folder / Path(name).expanduser()).resolve() for name in config.plugins)
        with located("plugins"):
            load_plugins(plugins)
        per_condition = len(config.model) * method_count(config) * (len(config.seeds) + tuning_budget(config))
        check_size(per_condition, "trainings")
        methods = expand_methods(config)
        models, sources = _named("model", config.model, folder), _named("dataset", config.dataset, folder)
        with located("evaluate.threats"):
            wanted = config.evaluate
            resolve_threats(wanted.levels)
        with located("evaluate.suite"):
            suite = load_suite(wanted.suite, folder)
            protocol = Protocol(
                suite,
                wanted.levels,
                wanted.margins,
                batch_size=wanted.batch_size,
                certify=wanted.certify,
                exact_seconds=wanted.exact_seconds,
                smooth=wanted.smooth,
                draws=wanted.draws,
            )
            protocol.check_exact_step()
        with located("evaluate.metrics"):
            metrics, directions = _metrics(config)
        with located("track"):
            loggers = trackers(config.track)
        plan = Plan(loaded, plugins, methods, protocol, {}, [], directions=directions, trackers=loggers)
        plan = replace(plan, test_sets=files_of(config, folder))
        if isinstance(methods[baseline := next(iter(methods))], Loading) and config.regimes != Regimes():
            raise InputError(
                f"methods.{baseline}: the baseline is needed in every regime, so it cannot be loaded"
            )
        models = models if plan.trained_methods else {_NO_MODEL: component("model", "mlp").resolve({})}
        for name, spec in sources.items():
            if not plan.trained_methods and spec.name == "files" and not spec.settings["test"]:
                plan = _with_test_set(plan, name, spec, models[_NO_MODEL], metrics)
                continue
            dataset = load_dataset(spec)
            plan = _with_keyed_protocol(plan, dataset.test)
            protocol = replace(plan.protocol, constraints=dataset.constraints)
            with located(f"evaluate.threats, on {name}"):
                protocol.fitted(dataset.test.input_shape)
            conditions = Conditions(config, folder, spec, dataset, protocol)
            for file in plan.test_sets if plan.trained_methods else ():
                read_like(file, conditions.data)
            check_size(per_condition * len(conditions.regimes) * len(sources), "trainings")
            _describe(plan, name, dataset, protocol, conditions.notes)
            loading = LoadedMethods(config, folder, plan.loaded_methods, spec, conditions.data)
            shared = TestSet(dataset.test, len(dataset.classes), dataset.schema, dataset.source)
            for title, model in models.items():
                labels = {"dataset": name, "model": title}
                measured = _measured(conditions.keyer, metrics, model)
                plan.groups.extend(
                    conditions.groups(labels, model, plan.trained_methods, measured, plan.test_sets)
                )
                _add_loaded(plan, loading, labels | conditions.labels(), shared, protocol, measured)
        with located("class_names"):
            named_datasets(plan)
    plan.notes.extend([*_threat_notes(plan.trained_methods), *_notes(config, plan.groups)])
    return plan


def _with_keyed_protocol(plan: Plan, test: Split) -> Plan:
    """Key the plug-in attacks and threats on the first data set."""
    return plan if plan.datasets else replace(plan, protocol=plan.protocol.keyed(test.input_shape))


def _measured(keyer: Keyer, metrics: dict[str, Spec], model: Spec) -> Metrics:
    with located("evaluate.metrics"):
        return tuple((name, keyer.metric(spec, model)) for name, spec in metrics.items())


def _describe(plan: Plan, name: str, dataset: Dataset, protocol: Protocol, notes: list[str]) -> None:
    index = dataset.test.sample(plan.config.evaluate.examples)
    plan.datasets[name] = dataset_metadata(dataset.test, index, dataset, protocol)
    if dataset.source:
        plan.identities[name] = identities(dataset.test, index, dataset.source, dataset.schema)
    plan.origins[name] = Origin(dataset.train.fingerprint, dataset.schema, dataset.label, dataset.seen)
    plan.train_places[name] = dataset.train_place
    columns = dataset.schema.describe(protocol.threats) if dataset.schema and protocol.threats else ()
    plan.notes.extend(f"{name}: {note}" for note in (*dataset.notes, *columns, *notes))


def _with_test_set(plan: Plan, name: str, spec: Spec, model: Spec, metrics: dict[str, Spec]) -> Plan:
    """Add a user's file on which nothing is trained. It is read as `eval` reads it, so none of it is held out."""
    loading = LoadedMethods(plan.config, plan.loaded.folder, plan.loaded_methods, spec, None)
    first = loading.first()
    test, examples, classes = first.test, first.test_data.examples, len(first.classes)
    plan, index = _with_keyed_protocol(plan, test), test.sample(plan.config.evaluate.examples)
    plan.datasets[name], plan.identities[name], columns = describe_loaded(first, index, plan.protocol)
    plan.notes.extend(f"{name}: {note}" for note in (*examples.notes, *columns[:1]))
    condition = {
        "dataset": name,
        "model": _NO_MODEL,
        "noise_type": "none",
        "label_noise": 0.0,
        "train_size": None,
    }
    measured = _measured(Keyer(test, classes), metrics, model)
    _add_loaded(
        plan, loading, condition, TestSet(test, classes, first.schema, examples), plan.protocol, measured
    )
    return plan


def _add_loaded(
    plan: Plan, loading: LoadedMethods, condition: Row, shared: TestSet, protocol: Protocol, metrics: Metrics
) -> None:
    if not plan.loaded_methods:
        return
    wanted = unattacked_measurement(plan.config, plan.loaded.folder, shared.test, protocol)
    measured = protocol if protocol.attacks else wanted.protocol
    wanted = replace(wanted, protocol=measured, metrics=metrics, test_sets=plan.test_sets)
    plan.loaded_trials.extend(loading.trials(condition, shared, wanted))
    plan.notes.extend(note for note in loading.notes if note not in plan.notes)


def named_datasets(plan: Plan) -> dict[str, DatasetMetadata]:
    """The data sets under the config's class names. These are for reading only: no key or checkpoint has them."""
    given, found = plan.config.class_names, dict(plan.datasets)
    for name, classes in (given if isinstance(given, dict) else dict.fromkeys(found, given)).items():
        if name not in found:
            raise unknown("data set", name, found)
        names, count = list(classes), len(found[name].classes)
        if names and not len(set(names)) == len(names) == count:
            raise InputError(
                f"{name} has {count} classes, and each needs a name of its own; {len(set(names))} are given"
            )
        found[name] = found[name].model_copy(update={"classes": names or found[name].classes})
    return found


def _threat_notes(methods: dict[str, ExpandedMethod]) -> Iterator[str]:
    """Say which settings the threat decided."""
    takers = defaultdict(list)
    for name, method in methods.items():
        for found in (c.from_threat for c in method.candidates if c.from_threat):
            values = (f"{k} = {v if isinstance(v, str) else format_eps(v)}" for k, v in found.items())
            takers[", ".join(values)].append(name)
    for settings, names in takers.items():
        yield f"From the threat, for training {', '.join(dict.fromkeys(names))}: {settings}."


def _notes(config: Config, groups: list[Group]) -> Iterator[str]:
    """Say which settings have no effect, and which methods are therefore one model under two names."""
    if config.train.steps and config.train.epochs != TrainSettings().epochs:
        yield f"train.epochs has no effect, since train.steps is {config.train.steps}. Set that to null to use it."
    trainings: dict[str, list[str]] = defaultdict(list)
    for group in groups:
        trainings[group.labels["method"]] += [training.key for training in group.trainings]
    names: dict[tuple[str, ...], str] = {}
    for method, keys in trainings.items():
        if (first := names.setdefault(tuple(keys), method)) != method:
            yield f"The methods {first} and {method} train the very same models."


def _metrics(config: Config) -> tuple[dict[str, Spec], dict[str, int]]:
    """The registered metrics to measure, and the directions of those that the study is about."""
    listed = _named("metric", config.evaluate.metrics, Path())
    if taken := sorted(RECORDED & listed.keys()):
        raise InputError(f"{taken[0]} is the name of one of the study's own metrics; choose another")
    always = {name: component("metric", name).resolve({}) for name in ALWAYS}
    if config.regimes.imbalance:
        listed.setdefault("balanced_accuracy", always["balanced_accuracy"])
    directions = {name: component("metric", spec.name).direction for name, spec in listed.items()}
    if balanced := directions.get("balanced_accuracy"):
        directions |= dict.fromkeys(AT_CHECKPOINTS["balanced_accuracy"].values(), balanced)
    return always | listed, {name: direction for name, direction in directions.items() if direction}


def _named(kind: Kind, choices: tuple[Choice, ...], folder: Path) -> dict[str, Spec]:
    """Resolve each choice under its name in the tables, which shows its settings if two share a name."""
    specs, names = {}, list(map(_short_name, choices))
    for choice, name in zip(choices, names, strict=True):
        settings = dict(choice.settings)
        shown = without_absolute_paths(", ".join(f"{key}={value}" for key, value in settings.items()))
        paths = ("path", "test") if choice.name == "files" else _PATH_SETTINGS
        for key in paths if kind == "dataset" else ():
            if isinstance(settings.get(key), str):
                settings[key] = str(folder / Path(settings[key]).expanduser())
        with located(kind):
            title = f"{name}({shown})" if shown and names.count(name) > 1 else name
            if title in specs:
                raise InputError(f"two of them would both be called {title}")
            specs[title] = component(kind, choice.name).resolve(settings)
    return specs


def _short_name(choice: Choice) -> str:
    return (choice.name == "files" and Path(str(choice.settings.get("path", ""))).stem) or choice.name
