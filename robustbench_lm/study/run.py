"""Run a study: plan, train, measure, publish. Only the work that the store lacks is done."""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from robustbench_lm.config import load_config
from robustbench_lm.engines import Engine, Job, Setup, Shard, dispatch
from robustbench_lm.engines.jobs import Outcome
from robustbench_lm.engines.placement import Placement
from robustbench_lm.errors import InputError
from robustbench_lm.report.escaping import one_line
from robustbench_lm.results import schema
from robustbench_lm.results.destination import (
    attempting,
    check_destination,
    mark_failed,
    meant_folders,
    run_folder,
    study_subject,
)
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import Row
from robustbench_lm.results.tables import pack_training_examples
from robustbench_lm.store import DEFAULT_STORE, Record, RecordKind, Store
from robustbench_lm.study.jobs import (
    AnyTrial,
    evaluation_jobs,
    is_settled,
    reject_others,
    reject_stale,
    trained,
    training_jobs,
    trainings_of,
)
from robustbench_lm.study.manifest import command_line, study_manifest
from robustbench_lm.study.plan import Plan, make_plan
from robustbench_lm.study.preflight import preflight
from robustbench_lm.study.progress import progress_bars
from robustbench_lm.study.publish import (
    Collector,
    publish,
    save_checkpoints,
    training_examples,
)
from robustbench_lm.study.specs import Training, Trial
from robustbench_lm.study.tracking import trackings
from robustbench_lm.study.train import parameter_count
from robustbench_lm.study.tuning import choose, tuning_rows

#: Several workers share a GPU if no model has more weights, and no training batch more values, than these.
_SMALL_MODEL = 5_000_000
_SMALL_BATCH = 256 * 3 * 32 * 32
ConfigSource = str | Path | Mapping[str, Any]


def run(
    config: ConfigSource,
    *,
    out: str | Path | None = None,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    scheduler: Any = None,
    save_every: float = 30.0,
    progress: bool = False,
) -> Run:
    """Run a preset, a YAML file or a mapping, and return what was written to the run folder.

    `overrides` are `KEY=VALUE`, as for `--set`. `scheduler` is a Dask scheduler's address or a cluster. A training
    saves its state every `save_every` seconds. A trial that fails raises nothing: it is listed in
    `manifest.failures`, and the others finish.
    """
    study = _Invocation(config, overrides, out, store, device, workers, scheduler, save_every, progress)
    with attempting(study.folder):
        return study.publish(study.work(Shard()))


@dataclass(frozen=True)
class ShardResult:
    """What one shard did. `run` is None while any trial of the study is `outstanding`."""

    trials: int
    outstanding: int
    failures: list[Row]
    run: Run | None


def run_shard(config: ConfigSource, shard: str, **options: Any) -> ShardResult:
    """Run part `I/N` of the trials, given every keyword of `run`. The last shard to end writes the run folder."""
    part = Shard.parse(shard)
    study = _Invocation(config, **options)
    with attempting(study.folder):
        trials = study.work(part)
        own = part.part(trials)
        failures = [t.labels | {"reason": reason} for t in own if (reason := study.failure(t))]
        outstanding = sum(not is_settled(trial, study.store) for trial in trials)
        return ShardResult(len(own), outstanding, failures, None if outstanding else study.publish(trials))


class _Invocation:
    """One call of `run`. `errors` are the faults that left no record, and so are tried again next time."""

    def __init__(
        self,
        config: ConfigSource,
        overrides: Sequence[str],
        out: str | Path | None,
        store: str | Path | None,
        device: str,
        workers: int | None,
        scheduler: Any,
        save_every: float,
        progress: bool,
    ) -> None:
        try:
            self.placement = Placement(device, workers, scheduler)
            if math.isnan(save_every) or save_every < 0:
                raise InputError(f"--save-every takes seconds, at least 0, not {save_every:g}")
            loaded = load_config(config, overrides)
        except InputError as error:
            mark_failed(meant_folders("run", out, [config]), error)
            raise
        self.folder, self.command = run_folder(out, loaded.config.name), command_line(config, overrides)
        self.subject = study_subject(config, loaded.config.name, self.folder)
        check_destination(self.folder, self.subject)
        with attempting(self.folder):
            self.plan = make_plan(loaded)
            self.store = Store.open(store or DEFAULT_STORE)
        for note in self.plan.notes if progress else ():
            print(f"Note: {one_line(note)}", file=sys.stderr)
        self.save_every, self.progress = save_every, progress
        self.errors: dict[str, Outcome] = {}

    def work(self, shard: Shard) -> list[AnyTrial]:
        """Do the shard's part. Returns all the study's trials."""
        plan, store = self.plan, self.store
        with closing(self.placement.engine(store, partial(_setup, plan), partial(_is_small, plan))) as engine:
            # Every shard needs all of the tuning. Each starts on its own part, and then helps the others.
            tuning = plan.tuning_trainings()
            reject_stale(store, tuning)
            if jobs := training_jobs([*shard.part(tuning), *tuning], store, self.save_every):
                untuned = [training for group in plan.groups for training in group.trainings]
                self._complete(engine, {"Tuning": jobs}, untuned)
            trials = trials_of(plan, store)
            own = shard.part(trials)
            reject_stale(store, trainings_of(trials), trials)
            tracked = trackings(plan.trackers, self.folder, trained(trials))
            for key in tracked.keys() & {trial.training.key for trial in trained(own)}:
                tracked[key].replay((store.metadata("trainings", key) or {}).get("history", ()))
            training = training_jobs(trainings_of(own), store, self.save_every, tracked)
            stages = {"Training": training, "Evaluating": evaluation_jobs(own, store)}
            self._complete(engine, stages, [] if jobs else [job.subject for job in training])
        reject_others(store, [*tuning, *trainings_of(trials)], trials)
        return trials

    def _complete(self, engine: Engine, stages: dict[str, list[Job]], untried: Sequence[Training]) -> None:
        """Run the stages' jobs together, so that no worker idles while the last job of one stage ends."""
        titles = {job.key: title for title, jobs in stages.items() for job in jobs}
        engine.prepare(max(map(len, stages.values())))
        preflight(self.plan, untried)
        with progress_bars(Counter(titles.values()), shown=self.progress) as advance:
            for job, outcome in dispatch(engine, [job for jobs in stages.values() for job in jobs]):
                self.errors |= {job.key: outcome} if outcome.error else {}
                advance(titles[job.key], 1)

    def failure(self, trial: AnyTrial) -> str | None:
        keys: dict[RecordKind, str] = {"trainings": trial.training.key} if isinstance(trial, Trial) else {}
        keys["evaluations"] = trial.key
        if not is_settled(trial, self.store):
            errors = (self.errors[key].error for key in keys.values() if key in self.errors)
            return next(errors, "its record is missing; run again")
        stored = (self.store.metadata(kind, key) or {} for kind, key in keys.items())
        return next((found["failure"] for found in stored if "failure" in found), None)

    def publish(self, trials: list[AnyTrial]) -> Run:
        plan, store = self.plan, self.store
        manifest = study_manifest(plan, self.command, trials, store).model_copy(
            update={"subject": self.subject}
        )
        tuning = [row for group in plan.groups for row in tuning_rows(group, store)]
        models = partial(save_checkpoints, plan, trained(trials), store, self.folder / "checkpoints")
        tracebacks = list(dict.fromkeys(found.traceback for found in self.errors.values() if found.traceback))
        examples = pack_training_examples(training_examples(plan, trained(trials), store))
        collected = replace(self._collect(trials).run(manifest, tuning), packed_training_examples=examples)
        return publish(collected, self.folder, checkpoints=models, tracebacks=tracebacks)

    def _collect(self, trials: list[AnyTrial]) -> Collector:
        plan, collector = self.plan, Collector(identities=self.plan.identities)
        for trial in trials:
            labels = trial.labels
            measured = self.store.get("evaluations", trial.key)
            trains = isinstance(trial, Trial)
            training = (
                self.store.metadata("trainings", trial.training.key) if isinstance(trial, Trial) else None
            )
            if (reason := self.failure(trial)) or not measured or (trains and not training):
                collector.fail(
                    labels, reason or "its record is missing; run again", (training or {}).get("history", ())
                )
                continue
            if isinstance(trial, Trial):
                full = labels["train_size"] == plan.datasets[labels["dataset"]].train_size
                shown = full and labels["noise_type"] == "none"
            else:
                shown = trial.has_pictures
            collector.add(labels, measured, pictures=shown and labels["seed"] == plan.config.seeds[0])
            if training:
                collector.add(labels, Record(training))
        return collector


def trials_of(plan: Plan, store: Store) -> list[AnyTrial]:
    """List the study's trials, each with the best candidate that tuning has found so far."""
    chosen = ((group, choose(group, store)) for group in plan.groups)
    trials: list[AnyTrial] = [group.trial(best, seed) for group, best in chosen for seed in plan.config.seeds]
    trials += plan.loaded_trials
    conditions = {
        condition: at
        for at, condition in enumerate(
            dict.fromkeys(schema.key(trial.labels, schema.CONDITION) for trial in trials)
        )
    }
    methods = {name: at for at, name in enumerate(plan.methods)}
    return sorted(
        trials,
        key=lambda trial: (
            conditions[schema.key(trial.labels, schema.CONDITION)],
            methods[trial.labels["method"]],
        ),
    )


def _setup(plan: Plan) -> Setup:
    specs = [*plan.trackers, *plan.protocol.specs, *(entry.spec for entry in plan.protocol.suite.entries)]
    specs += [
        spec for g in plan.groups for t in g.trainings for spec in (t.data.spec, t.model, t.loss, *t.recipe)
    ]
    specs += [t.regime.spec for g in plan.groups for t in g.trainings if t.regime.spec]
    specs += [spec for g in plan.groups for _, spec in g.measurement.metrics]
    specs += [spec for trial in plan.loaded_trials for _, spec in trial.measurement.metrics]
    return Setup.capture(plan.plugins, specs)


def _is_small(plan: Plan) -> bool:
    trainings = [training for group in plan.groups for training in group.trainings]
    if plan.loaded_trials or any(
        t.settings.batch_size * math.prod(t.data.input_shape) > _SMALL_BATCH for t in trainings
    ):
        return False
    nets = {(id(training.data), id(training.model)): training for training in trainings}
    return all(parameter_count(training) <= _SMALL_MODEL for training in nets.values())
