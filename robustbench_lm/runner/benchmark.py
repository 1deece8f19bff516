"""Run a benchmark: tune, train, evaluate, then write the run folder. Only missing work is done."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from robustbench_lm.config import load_config
from robustbench_lm.engines import Engine, Job, Shard, dispatch
from robustbench_lm.errors import InputError
from robustbench_lm.plan import Plan, make_plan, tuning_rows
from robustbench_lm.runfolder import Run
from robustbench_lm.runner.agenda import evaluation_jobs, is_settled, training_jobs, trainings_of, trials_of
from robustbench_lm.runner.checkpoints import save_checkpoints
from robustbench_lm.runner.manifest import benchmark_manifest, command_line
from robustbench_lm.runner.output import destination, progress_bars, publish
from robustbench_lm.runner.placement import Placement
from robustbench_lm.runner.rehearsal import rehearse_kinds
from robustbench_lm.store import DEFAULT_STORE, Record, Store
from robustbench_lm.tables import Row
from robustbench_lm.trial import Training, Trial
from robustbench_lm.trial.collect import Collector

Source = str | Path | Mapping[str, Any]


def run(
    config: Source,
    *,
    out: str | Path | None = None,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    save_every: float = 30.0,
    progress: bool = False,
) -> Run:
    """Run a preset, a YAML file or a mapping, and return what was written to the run folder.

    `overrides` are `KEY=VALUE`, as for `--set`. `scheduler` is the address of a Dask scheduler. A training saves
    its state every `save_every` seconds. A trial that fails raises nothing: it is listed in
    `manifest.failures`, and the others finish.
    """
    study = _Study(config, overrides, out, store, device, workers, scheduler, save_every, progress)
    return study.publish(study.work(Shard()))


@dataclass(frozen=True)
class ShardResult:
    """`run` is None while any trial of the study is `outstanding`. `failures` are this shard's own."""

    trials: int
    outstanding: int
    failures: list[Row]
    run: Run | None


def run_shard(config: Source, shard: str, **options: Any) -> ShardResult:
    """Run part `I/N` of the trials, given every keyword of `run`. The last shard to end writes the run folder."""
    part = Shard.parse(shard)
    study = _Study(config, **options)
    trials = study.work(part)
    own = part.part(trials)
    failures = [t.labels | {"reason": reason} for t in own if (reason := study.failure(t))]
    outstanding = sum(not is_settled(trial, study.store) for trial in trials)
    return ShardResult(len(own), outstanding, failures, None if outstanding else study.publish(trials))


class _Study:
    """One invocation. `errors` are the faults that left no record, and so are tried again next time."""

    def __init__(
        self,
        config: Source,
        overrides: Sequence[str],
        out: str | Path | None,
        store: str | Path | None,
        device: str,
        workers: int | None,
        scheduler: str | None,
        save_every: float,
        progress: bool,
    ) -> None:
        self.placement = Placement(device, workers, scheduler)
        if math.isnan(save_every) or save_every < 0:
            raise InputError(f"--save-every takes seconds, at least 0, not {save_every:g}")
        loaded = load_config(config, overrides)
        self.folder, self.command = destination(out, loaded.config.name), command_line(config, overrides)
        self.plan: Plan = make_plan(loaded)
        self.store = Store.open(store or DEFAULT_STORE)
        self.save_every, self.progress = save_every, progress
        self.errors: dict[str, str] = {}

    def work(self, shard: Shard) -> list[Trial]:
        """Do the shard's part. Returns all the study's trials."""
        plan, store = self.plan, self.store
        with closing(self.placement.engine(plan, store)) as engine:
            # Every shard needs all of the tuning. Each starts on its own part, and then helps the others.
            tuning = plan.tuning_trainings()
            if jobs := training_jobs([*shard.part(tuning), *tuning], store, self.save_every):
                untuned = [training for group in plan.groups for training in group.trainings]
                self._complete(engine, {"Tuning": jobs}, untuned)
            trials = trials_of(plan, store)
            own = shard.part(trials)
            training = training_jobs(trainings_of(own), store, self.save_every)
            stages = {"Training": training, "Evaluating": evaluation_jobs(own, store)}
            self._complete(engine, stages, [] if jobs else [job.subject for job in training])
        return trials

    def _complete(self, engine: Engine, stages: dict[str, list[Job]], rehearsed: Sequence[Training]) -> None:
        """The stages overlap, so that no worker idles while the last job of one of them ends."""
        titles = {job.key: title for title, jobs in stages.items() for job in jobs}
        engine.prepare(max(map(len, stages.values())))
        rehearse_kinds(self.plan, rehearsed)
        with progress_bars(Counter(titles.values()), shown=self.progress) as advance:
            for job, error in dispatch(engine, [job for jobs in stages.values() for job in jobs]):
                self.errors |= {job.key: error} if error else {}
                advance(titles[job.key], 1)

    def failure(self, trial: Trial) -> str | None:
        if not is_settled(trial, self.store):
            reason = self.errors.get(trial.training.key) or self.errors.get(trial.key)
            return reason or "its record is missing; run again"
        trained = self.store.facts("trainings", trial.training.key) or {}
        return trained.get("failure") or (self.store.facts("evaluations", trial.key) or {}).get("failure")

    def publish(self, trials: list[Trial]) -> Run:
        plan, store = self.plan, self.store
        manifest = benchmark_manifest(plan, self.command, trials, store)
        tuning = [row for group in plan.groups for row in tuning_rows(group, store)]
        models = partial(save_checkpoints, plan, trials, store, self.folder / "checkpoints")
        return publish(self._collect(trials).run(manifest, tuning), self.folder, then=models)

    def _collect(self, trials: list[Trial]) -> Collector:
        plan, collector = self.plan, Collector()
        for trial in trials:
            labels = trial.labels
            measured = self.store.get("evaluations", trial.key)
            trained = self.store.facts("trainings", trial.training.key)
            if (reason := self.failure(trial)) or not (measured and trained):
                collector.fail(labels, reason or "its record is missing; run again")
                continue
            full = labels["train_size"] == plan.datasets[labels["dataset"]].train_size
            shown = full and labels["noise_type"] == "none" and labels["seed"] == plan.config.seeds[0]
            collector.add(labels, measured, pictures=shown)
            collector.add(labels, Record(trained))
        return collector
