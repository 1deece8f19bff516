"""Run a benchmark: tune, train, evaluate, then write the run folder. Only missing work is done."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustbench_lm.config import load_config
from robustbench_lm.engines import Job, LocalEngine, Setup, default_workers, find_devices
from robustbench_lm.errors import InputError, located
from robustbench_lm.models.checkpoint import save_checkpoint
from robustbench_lm.plan import Plan, choose, make_plan, tuning_rows
from robustbench_lm.runfolder import Run
from robustbench_lm.runner.manifest import benchmark_manifest, command_line
from robustbench_lm.runner.output import STORE, destination, file_name, progress_bar, publish
from robustbench_lm.store import Shelf, Store, content_key
from robustbench_lm.trial import Training, Trial, evaluate_job, rehearse, train_job
from robustbench_lm.trial.collect import Collector

Source = str | Path | Mapping[str, Any]
_DRY_REHEARSALS = 20


def run(
    config: Source,
    *,
    out: str | Path | None = None,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> Run:
    """Run a preset, a YAML file or a mapping, and return what was written to the run folder.

    `overrides` are `KEY=VALUE`, as for `--set`. A trial that fails raises nothing: it is listed in
    `manifest.failures`, and the others finish.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")
    loaded = load_config(config, overrides)
    folder, devices = destination(out, loaded.config.name), find_devices(device)
    plan = make_plan(loaded)
    records = Store.open(store or STORE)
    errors: dict[str, str] = {}
    setup = Setup.capture(plan.plugins, _components(plan))

    with LocalEngine(records, setup, devices, workers or default_workers(devices)) as engine:

        def complete(title: str, work: Callable[..., None], missing: Sequence[Training | Trial]) -> None:
            with progress_bar(title, len(missing), shown=progress) as advance:
                for job, error in engine.run([Job(work, subject) for subject in missing]):
                    errors.update({job.subject.key: error} if error else {})
                    advance(1)

        def train(title: str, trainings: Iterable[Training]) -> None:
            missing = _missing(records, "trainings", trainings)
            _rehearse(plan, {training.key for training in missing})
            complete(title, train_job, missing)

        train("Tuning", plan.tuning_trainings())
        trials = _trials(plan, records)
        train("Training", _trainings(trials))
        trained = [
            trial for trial in trials if not _failure(records, "trainings", trial.training.key, errors)
        ]
        complete("Evaluating", evaluate_job, _missing(records, "evaluations", trained))

    collector = _collect(plan, trials, records, errors)
    manifest = benchmark_manifest(plan, command_line(config, overrides), devices[0], records)
    result = publish(
        collector.run(manifest, [row for g in plan.groups for row in tuning_rows(g, records)]), folder
    )
    _save_checkpoints(plan, trained, records, folder / "checkpoints")
    return result


@dataclass(frozen=True)
class Outlook:
    """For each stage: how many jobs are in the store, and how many there are in all."""

    name: str
    trials: int
    stages: dict[str, tuple[int, int]]


def outlook(config: Source, *, store: str | Path | None = None, overrides: Sequence[str] = ()) -> Outlook:
    """What `run` would do. Nothing is written."""
    plan = make_plan(load_config(config, overrides))
    records = Store.open(store or STORE, create=False)
    _rehearse(plan, limit=_DRY_REHEARSALS)

    def count(shelf: Shelf, subjects: Sequence[Training | Trial]) -> tuple[int, int]:
        total = len({subject.key for subject in subjects})
        return total - len(_missing(records, shelf, subjects)), total

    # Until tuning is done, the trials are those of the best candidates so far.
    trials = _trials(plan, records)
    stages = {
        "tuning": count("trainings", plan.tuning_trainings()),
        "training": count("trainings", _trainings(trials)),
        "evaluation": count("evaluations", trials),
    }
    return Outlook(plan.config.name, len(trials), {stage: n for stage, n in stages.items() if n[1]})


def _trials(plan: Plan, store: Store) -> list[Trial]:
    chosen = ((group, choose(group, store)) for group in plan.groups)
    return [group.trial(position, seed) for group, position in chosen for seed in plan.config.seeds]


def _trainings(trials: list[Trial]) -> list[Training]:
    sources = [trial.measurement.source for trial in trials if trial.measurement.source]
    return [*(trial.training for trial in trials), *sources]


def _missing(store: Store, shelf: Shelf, subjects: Iterable[Any]) -> list[Any]:
    """Each key once. A damaged record counts as missing."""
    return [subject for key, subject in {s.key: s for s in subjects}.items() if store.get(shelf, key) is None]


def _components(plan: Plan) -> set[tuple[str, str]]:
    specs = [entry.spec for entry in plan.protocol.suite.entries]
    specs += [
        spec for group in plan.groups for t in group.trainings for spec in (t.data.spec, t.model, t.loss)
    ]
    return {(spec.kind, spec.name) for spec in specs}


def _rehearse(plan: Plan, missing: set[str] | None = None, limit: int | None = None) -> None:
    """Try each pairing of data, model and loss once, unless there is nothing to train."""
    if missing == set():
        return
    pairings = {}
    for group in plan.groups:
        for t in group.trainings:
            pairings[content_key(t.data, t.model, t.loss, t.settings.augment)] = group.labels["method"], t
    for method, training in list(pairings.values())[:limit]:
        with located(f"{plan.loaded.origin}: methods.{method}"):
            rehearse(training)


def _failure(store: Store, shelf: Shelf, key: str, errors: dict[str, str]) -> str | None:
    record = store.get(shelf, key)
    return record.facts.get("failure") if record else errors.get(key, "its record is missing; run again")


def _collect(plan: Plan, trials: list[Trial], store: Store, errors: dict[str, str]) -> Collector:
    collector = Collector()
    for trial in trials:
        labels = trial.labels
        steps: list[tuple[Shelf, str]] = [("trainings", trial.training.key), ("evaluations", trial.key)]
        trained, measured = (store.get(shelf, key) for shelf, key in steps)
        if trained and measured and "failure" not in trained.facts | measured.facts:
            clean = (
                labels["noise_type"] == "none"
                and labels["train_size"] == plan.datasets[labels["dataset"]].train_size
            )
            collector.add(labels, measured, pictures=clean and labels["seed"] == plan.config.seeds[0])
            collector.add(labels, trained)
        else:
            collector.fail(labels, next(filter(None, (_failure(store, *step, errors) for step in steps))))
    return collector


def _save_checkpoints(plan: Plan, trials: list[Trial], store: Store, folder: Path) -> None:
    """One file per trial. Files from an earlier run in this folder are never removed."""
    taken: set[str] = set()
    for trial in trials:
        labels, training = trial.labels, trial.training
        noise = f"{labels['noise_type']}{labels['label_noise']:g}" if labels["label_noise"] else "clean"
        parts = (
            labels["dataset"],
            labels["model"],
            labels["method"],
            noise,
            f"n{labels['train_size']}",
            f"seed{training.seed}",
        )
        name = "_".join(map(file_name, parts))
        name += f"_{training.key[:8]}" if name.lower() in taken else ""
        taken.add(name.lower())
        if record := store.get("trainings", training.key):
            classes, weights = (
                plan.datasets[labels["dataset"]].classes,
                record.under(f"{training.checkpoint}/"),
            )
            save_checkpoint(
                folder / f"{name}.safetensors", training.model, training.data.input_shape, classes, weights
            )
