"""The work of a plan, and what of it the store lacks."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TypeVar

from robustbench_lm.engines import Job
from robustbench_lm.plan import Plan, choose
from robustbench_lm.store import Store
from robustbench_lm.trial import Training, Trial, evaluate_job, train_job

S = TypeVar("S", Training, Trial)


def trials_of(plan: Plan, store: Store) -> list[Trial]:
    """Until tuning is done, these are the trials of the best candidates so far."""
    chosen = ((group, choose(group, store)) for group in plan.groups)
    return [group.trial(position, seed) for group, position in chosen for seed in plan.config.seeds]


def distinct(subjects: Iterable[S]) -> list[S]:
    return list({subject.key: subject for subject in subjects}.values())


def trainings_of(trials: Sequence[Trial]) -> list[Training]:
    """Sources of transferred examples come first, since many evaluations wait for each."""
    sources = [trial.measurement.source for trial in trials if trial.measurement.source]
    return distinct([*sources, *(trial.training for trial in trials)])


def is_trained(training: Training, store: Store) -> bool:
    """A damaged record counts as missing."""
    return store.facts("trainings", training.key) is not None


def is_settled(trial: Trial, store: Store) -> bool:
    """Whether the trial has its outcome: a training that failed, or an evaluation of the stored weights.

    A training that is done again on a GPU gives other weights under the same key.
    """
    trained = store.facts("trainings", trial.training.key)
    if trained is None or "failure" in trained:
        return trained is not None
    measured = store.facts("evaluations", trial.key)
    return measured is not None and measured.get("weights") in (None, trained.get("weights"))


def training_jobs(trainings: Iterable[Training], store: Store, save_every: float) -> list[Job]:
    work = partial(train_job, save_every=save_every)
    return [Job(work, is_trained, t) for t in distinct(trainings) if not is_trained(t, store)]


def evaluation_jobs(trials: Iterable[Trial], store: Store) -> list[Job]:
    return [
        Job(evaluate_job, is_settled, trial, after=tuple(t.key for t in trainings_of([trial])))
        for trial in distinct(trials)
        if not is_settled(trial, store)
    ]
