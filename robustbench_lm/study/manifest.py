"""Build run.json: the resolved config, the data, the protocol, the machine, and notes on how it was run."""

import inspect
import platform
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from robustbench_lm import __version__
from robustbench_lm.config import Choice, TrainSettings
from robustbench_lm.config.schema import Loading
from robustbench_lm.data.further import FurtherFile
from robustbench_lm.evaluation import Protocol
from robustbench_lm.registry import Kind, Spec, component
from robustbench_lm.results import schema
from robustbench_lm.results.schema import AttackMetadata, Manifest, ProtocolMetadata, ThreatMetadata
from robustbench_lm.store import Store, as_keyed, content_key
from robustbench_lm.study.commits import commits
from robustbench_lm.study.jobs import AnyTrial
from robustbench_lm.study.methods import tuning_budget
from robustbench_lm.study.plan import Plan, named_datasets
from robustbench_lm.study.rescoring import lacks_best_checkpoint
from robustbench_lm.study.reuse import EVIDENCE
from robustbench_lm.study.selection import validation_split
from robustbench_lm.study.specs import Selection, Trial
from robustbench_lm.study.train import has_ranking
from robustbench_lm.threat import format_eps
from robustbench_lm.threat_models import Space, build_threat, members_of


def command_line(config: str | Path | Mapping[str, Any], overrides: Sequence[str]) -> str:
    if isinstance(config, Mapping):
        return "robustbench_lm.run(config)"
    return shlex.join(["run-bench", str(config), *(word for item in overrides for word in ("--set", item))])


def study_manifest(plan: Plan, command: str, every: Sequence[AnyTrial], store: Store) -> Manifest:
    config, trials = plan.config, [trial for trial in every if isinstance(trial, Trial)]
    # The devices that did the work, which on a cluster or in a shared store are not this machine's.
    devices, weights = set(), defaultdict(list)
    for trial in trials:
        trained = store.metadata("trainings", trial.training.key) or {}
        devices.add(trained.get("device"))
        weights[trial.labels["method"]].append(trained.get("weights"))
        if trained.get("remodelled_with") or not component("model", trial.training.model.name).built_in:
            # These cover the code around the weights, and what it reads.
            weights[trial.labels["method"]] += [trial.training.key, trained.get(EVIDENCE)]
    for loaded in plan.loaded_trials:
        devices.add((store.metadata("evaluations", loaded.key) or {}).get("device"))
        weights[loaded.labels["method"]].append(loaded.identity or loaded.key)
    measured = [store.metadata("evaluations", trial.key) or {} for trial in every]
    return Manifest(
        kind="run",
        name=config.name,
        command=command,
        config=_resolved(plan),
        methods=list(plan.methods),
        seeds=list(dict.fromkeys(trial.labels["seed"] for trial in every)),
        datasets=named_datasets(plan),
        protocol=protocol_metadata(
            config.evaluate.suite,
            plan.protocol,
            measured,
            transfer=config.evaluate.transfer,
            test_sets=plan.test_sets,
        ),
        models={method: content_key(found) for method, found in weights.items()},
        loaded={name: list(method.seeds(config.seeds)) for name, method in plan.loaded_methods.items()},
        directions=plan.directions,
        remarks=_remarks(trials, store),
        commits=commits(plan.loaded.folder),
        descriptions=_descriptions(plan),
        versions=versions(),
        device="; ".join(sorted(filter(None, devices))) or "unknown",
        notes=[
            *plan.notes,
            *_older_notes(trials, store),
            *_transfer_notes(plan, store),
            *_selection_notes(plan),
            *_memory_notes(every, store),
            *_extension_notes(measured),
        ],
    )


def _resolved(plan: Plan) -> dict[str, Any]:
    """Spell out every default of the config and expand its sweeps. The result is itself a valid config."""
    config = plan.config

    def choices(kind: Kind, given: tuple[Choice, ...]) -> list[dict[str, Any]]:
        return [{"name": c.name, **component(kind, c.name).resolve(c.settings).settings} for c in given]

    methods = {}
    for name, method in plan.methods.items():
        if isinstance(method, Loading):
            methods[name] = method.model_dump(exclude_defaults=True)
            continue
        train = TrainSettings(**method.settings["train"])
        own = {key: value for key, value in train if value != getattr(config.train, key)}
        grids = method.grids if len(method.grids) > 1 else method.grids[0]
        methods[name] = {
            key: v
            for key, v in (method.settings | {"train": own, "tune": grids}).items()
            if not (isinstance(v, dict) and not v)
        }
        methods[name] |= {} if method.in_regimes else {"regimes": False}
    resolved: dict[str, Any] = config.model_dump() | {
        "methods": methods,
        "validation": validation_split(config),
    }
    if not resolved["validation"] and any(group.selection for group in plan.groups):
        del resolved["validation"]  # null would turn off the split under label noise
    resolved["regimes"] |= resolved["regimes"].pop("registered")
    resolved["evaluate"]["threats"] |= resolved["evaluate"]["threats"].pop("registered")
    resolved["evaluate"]["metrics"] = choices("metric", config.evaluate.metrics)
    resolved["tuning"]["tune"] = {}  # each method now carries its whole grid
    resolved |= {"dataset": choices("dataset", config.dataset), "model": choices("model", config.model)}
    return to_jsonable_python(resolved, fallback=_shown)


def _shown(value: object) -> str:
    """Write a setting that JSON cannot hold, with a digest since its text may leave some of it out."""
    return f"{type(value).__name__} {content_key(value)[:12]}"


def _descriptions(plan: Plan) -> dict[str, str]:
    losses = (component("loss", method.settings["loss"]) for method in plan.trained_methods.values())
    # Not `getdoc`, which would give a class the docstring of torch's Module.
    return {
        loss.name: inspect.cleandoc(loss.factory.__doc__ or "A loss from a plug-in.").partition("\n")[0]
        for loss in losses
        if not loss.built_in
    }


def _remarks(trials: Sequence[Trial], store: Store) -> dict[str, list[str]]:
    """What sets each method apart from the rest, or looks like a mistake in it."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    first: dict[tuple[Any, ...], Spec] = {}
    for trial in trials:
        remarks = (store.metadata("trainings", trial.training.key) or {}).get("remarks", [])
        model = trial.training.model
        usual = first.setdefault(schema.key(trial.labels, schema.CONDITION), model)
        if changes := _changes(model, usual):
            remarks = [f"trains its own model, {model.name} with {changes}", *remarks]
        elif "architecture" in trial.labels:
            remarks = [f"trains its own model, {model.name}", *remarks]
        for remark in remarks:
            found[trial.labels["method"]][remark] = None
    for entry, preposition in (("device", "on"), ("precision", "in")):
        for method, own, others in _trained_differently(trials, store, entry):
            found[method][f"was trained {preposition} {own}, and the baseline {preposition} {others}"] = None
    return {method: list(remarks) for method, remarks in found.items()}


def _trained_differently(trials: Sequence[Trial], store: Store, entry: str) -> Iterator[tuple[str, str, str]]:
    """Each method whose trainings differ from the baseline's in an entry of their records that no key covers."""
    found: dict[tuple[Any, ...], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for trial in trials:
        value = (store.metadata("trainings", trial.training.key) or {}).get(entry)
        found[schema.key(trial.labels, schema.CONDITION)][trial.labels["method"]] |= (
            {value} if value else set()
        )
    for methods in found.values():
        usual = next(iter(methods.values()))
        for method, own in methods.items():
            if own and usual and own != usual:
                yield method, " and ".join(sorted(own)), " and ".join(sorted(usual))


def _changes(own: Spec, usual: Spec) -> str:
    """The settings in which a model differs from another of the same name."""
    if own.name != usual.name:
        return ""
    settings = dict.fromkeys(usual.settings, "default") | own.settings  # some defaults are left out of keys
    return ", ".join(f"{key}={value}" for key, value in settings.items() if value != usual.settings.get(key))


def _older_notes(trials: Sequence[Trial], store: Store) -> Iterator[str]:
    stored = [(trial.training, store.metadata("trainings", trial.training.key) or {}) for trial in trials]
    if older := sum("figures" in trained and not has_ranking(t, trained) for t, trained in stored):
        yield (
            f"{older} of {len(trials)} trials reuse a training that an earlier release stored. It recorded no mean "
            "margins from before memorising, so they have no rows in training_examples.csv.gz and no wrong_label_auc. "
            "To train them again, give a new --store."
        )
    if count := sum("figures" in trained and lacks_best_checkpoint(t, trained) for t, trained in stored):
        yield (
            f"{count} of {len(trials)} trials reuse a training whose checkpoint an earlier release selected by plain "
            "accuracy, so that one has no robust or balanced accuracy. To train them again, give a new --store."
        )


def _transfer_notes(plan: Plan, store: Store) -> Iterator[str]:
    sources = {g.measurement.source.key: g.labels for g in plan.groups if g.measurement.source}
    if sources:
        yield "Transferred examples come from PGD on an independently seeded cross-entropy model (clean data)."
    if sources and plan.loaded_methods:
        yield "Loaded models are attacked as `eval` attacks them, with no transferred examples."
    for key, labels in sources.items():
        if "failure" in (store.metadata("trainings", key) or {}):
            yield f"That model failed for {labels['model']} on {labels['dataset']}, so nothing was transferred there."


def _memory_notes(trials: Sequence[AnyTrial], store: Store) -> Iterator[str]:
    found = ((store.metadata("evaluations", trial.key) or {}).get("reduced_batch_size") for trial in trials)
    if sizes := [size for size in found if size]:
        yield (
            f"Memory ran out in {len(sizes)} of {len(trials)} evaluations, which went on in batches as small as "
            f"{min(sizes)}. Their results are valid, and may differ slightly on a machine with more memory; "
            f"evaluate.batch_size: {min(sizes)} makes them repeatable."
        )


def _extension_notes(measured: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if count := sum(bool(found.get("extended")) for found in measured):
        yield (
            f"{count} of {len(measured)} evaluations went on from stored ones, with the new attacks or levels only. "
            "In a new --store the attacks would run in another order, and could break a few other examples."
        )


def _selection_notes(plan: Plan) -> Iterator[str]:
    selections = [group.selection for group in plan.groups if group.selection]
    if not selections:
        return
    split = selections[0].split
    labels = (
        "as noisy as the training labels"
        if split.labels == "noisy"
        else "clean, whatever the training labels"
    )
    held = (
        f"{split.fraction:.0%} of the training examples are held out for validation"
        if split.fraction
        else f"{split.examples:,} training examples are set aside for validation before any subset is drawn"
    )
    if not validation_split(plan.config):
        held = "Under label noise, a fifth as many examples as the training set has are first set aside for validation"
    yield f"{held}. Their labels are {labels}."
    scores = dict.fromkeys(map(_score_name, selections))
    if len(scores) > 1:
        where = {"accuracy": " elsewhere", "balanced accuracy": " under class imbalance"}
        first, *rest = scores
        rest.sort(key=lambda name: name == "accuracy")
        scores = dict.fromkeys(
            [f"{first} with clean labels and all data", *(n + where.get(n, "") for n in rest)]
        )
    yield f"The validation score is {'; '.join(scores)}."
    yield (
        "Both the last checkpoint and the one selected on validation data are measured. "
        f"A figure that names neither is the {split.checkpoint} one's."
    )
    if budget := tuning_budget(plan.config):
        yield f"Tuning chose by the validation score, with {budget} trainings for each tuned method in each condition."
        if sizes := {g.probes[0].regime.train_size for g in plan.groups if g.probes is not g.trainings}:
            yield f"Larger conditions were tuned on a subset of {', '.join(f'{n:,}' for n in sorted(sizes))}."
        if fixed := [
            name for name, method in plan.trained_methods.items() if not method.candidates[0].repeats
        ]:
            yield f"Not tuned, for want of a grid: {', '.join(fixed)}."


def _score_name(selection: Selection) -> str:
    name, protocol = selection.metric.replace("_", " "), selection.protocol
    if protocol is None:
        return name
    threats = [f"{norm} {format_eps(eps)}" for norm, budgets in protocol.threats.items() for eps in budgets]
    return f"{name} ({'the mean over ' if threats[1:] else ''}{', '.join(threats or protocol.margins)})"


def protocol_metadata(
    names: Sequence[str],
    protocol: Protocol,
    measured: Sequence[Mapping[str, Any]],
    *,
    transfer: bool,
    test_sets: Sequence[FurtherFile] = (),
) -> ProtocolMetadata:
    """Describe the protocol. `measured` holds the metadata of each evaluation, which says what attacks ran."""
    entries = protocol.suite.entries
    ran = {name for found in measured for name in found.get("attacks_run", [entry.name for entry in entries])}
    described = ProtocolMetadata(
        suite=list(names),
        suite_fingerprint="",
        threats={norm: list(grid) for norm, grid in protocol.threats.items()},
        margins=list(protocol.margins),
        bounds=protocol.bounds,
        attacks=[
            AttackMetadata(**as_keyed(e), shipped_in=e.shipped_in, given=list(e.given), ran=e.name in ran)
            for e in entries
        ],
        suite_versions=protocol.suite.shipped_versions,
        evaluator_version=protocol.version,
        transfer=transfer,
        exact_seconds=protocol.exact_seconds,  # its counterexamples lower robust accuracy, as no bound does
        described={spec.name: _threat_metadata(spec) for spec in protocol.specs},
        smooth=protocol.smooth,
        draws=protocol.draws,
        test_sets={
            name: content_key([(file.name, file.fingerprint) for file in test_sets if file.of == name])
            for name in dict.fromkeys(file.of for file in test_sets)
        },
        extended=any(found.get("extended") for found in measured),
    )
    return described.model_copy(update={"suite_fingerprint": described.fingerprint(protocol.batch_size)})


def _threat_metadata(spec: Spec) -> ThreatMetadata:
    threat = build_threat(spec, Space(()))
    return ThreatMetadata(
        title=threat.title or spec.name,
        level_format=threat.level_format,
        unit=threat.unit,
        description=inspect.cleandoc(spec.component.factory.__doc__ or "").partition("\n")[0],
        version=spec.version,
        exhaustive=threat.exhaustive,
        searches=threat.searches,
        members=list(members_of(spec)),
    )


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "foolbox", "numpy")}
    return {"robustbench-lm": __version__, "python": platform.python_version(), **libraries}
