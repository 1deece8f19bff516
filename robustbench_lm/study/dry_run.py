"""Find what a run would do and use, without writing anything."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from robustbench_lm.config import load_config
from robustbench_lm.engines import Shard
from robustbench_lm.migration.trainings import older_forms, older_record
from robustbench_lm.store import DEFAULT_STORE, Store
from robustbench_lm.study.jobs import AnyTrial, distinct, is_settled, is_trained, reject_stale, trainings_of
from robustbench_lm.study.plan import make_plan
from robustbench_lm.study.preflight import preflight
from robustbench_lm.study.rescoring import equivalents, stored_equivalent
from robustbench_lm.study.run import ConfigSource, trials_of
from robustbench_lm.study.specs import Training, Trial

_DRY_RUN_PREFLIGHTS = 20
#: A training of format 1 that would take longer to check counts as remaining.
_DRY_RUN_SECONDS = 2


@dataclass(frozen=True)
class DryRun:
    """What a run would do. `stages` gives for each stage how many jobs are in the store, and how many in all."""

    name: str
    trials: int
    stages: dict[str, tuple[int, int]]
    #: The jobs that remain.
    trainings: list[Training] = field(repr=False)
    evaluations: list[AnyTrial] = field(repr=False)


def dry_run(
    config: ConfigSource,
    *,
    store: str | Path | None = None,
    overrides: Sequence[str] = (),
    shard: str = "1/1",
) -> DryRun:
    """Count the jobs that `run` would do, and those that it would find in the store."""
    part, plan = Shard.parse(shard), make_plan(load_config(config, overrides))
    records = Store.open(store or DEFAULT_STORE, create=False)
    tuning = distinct(plan.tuning_trainings())
    reject_stale(records, tuning)
    trials = part.part(trials_of(plan, records))
    trainings, evaluations = trainings_of(trials), distinct(trials)
    reject_stale(records, trainings, evaluations)
    missing = {
        t.key: t
        for t in distinct([*tuning, *trainings])
        if not (
            is_trained(t, records)
            or stored_equivalent(t, records)
            or older_record(t, records, torch.device("cpu"), _DRY_RUN_SECONDS)
        )
    }
    preflight(plan, missing.values(), limit=_DRY_RUN_PREFLIGHTS)
    cached = {
        "tuning": [t.key not in missing for t in tuning],
        "training": [t.key not in missing for t in trainings],
        "evaluation": [
            is_settled(t, records) and not (isinstance(t, Trial) and t.training.key in missing)
            for t in evaluations
        ],
    }
    stages = {stage: (sum(found), len(found)) for stage, found in cached.items() if found}
    remaining = [trial for trial, done in zip(evaluations, cached["evaluation"], strict=True) if not done]
    return DryRun(plan.config.name, len(trials), stages, list(missing.values()), remaining)


def needed_keys(config: ConfigSource, overrides: Sequence[str] = ()) -> set[str]:
    """The keys of every record that a run could use, whichever candidates its tuning chooses."""
    plan = make_plan(load_config(config, overrides))
    trials = [
        group.trial(position, seed)
        for group in plan.groups
        for position in range(len(group.candidates))
        for seed in plan.config.seeds
    ]
    trainings = (*plan.tuning_trainings(), *trainings_of(trials))
    keys = {form.key for t in trainings for found in (t, *equivalents(t)) for form in older_forms(found)}
    return keys | {trial.key for trial in trials} | {trial.key for trial in plan.loaded_trials}
