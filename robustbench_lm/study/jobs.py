"""The jobs of a study: the trainings and evaluations for which the store has no record that can be served."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch

from robustbench_lm.engines import Job
from robustbench_lm.migration.trainings import is_outdated, older_record
from robustbench_lm.store import Store
from robustbench_lm.study.loaded import LoadedTrial, loaded_job
from robustbench_lm.study.measure import OF_TRAINING, measure_job
from robustbench_lm.study.rescoring import equivalents, rescore_or_train
from robustbench_lm.study.reuse import PlugIns, reject_changed, with_evidence
from robustbench_lm.study.specs import Training, Trial
from robustbench_lm.study.tracking import UNTRACKED, Tracking

#: A trial's model is trained or loaded.
AnyTrial = Trial | LoadedTrial
S = TypeVar("S", bound=Training | AnyTrial)


def distinct(subjects: Iterable[S]) -> list[S]:
    return list({subject.key: subject for subject in subjects}.values())


def trained(trials: Iterable[AnyTrial]) -> list[Trial]:
    return [trial for trial in trials if isinstance(trial, Trial)]


def trainings_of(trials: Sequence[AnyTrial]) -> list[Training]:
    """List the trainings that the trials need. Sources of transferred examples come first, as many wait for them."""
    sources = [trial.measurement.source for trial in trials if trial.measurement.source]
    return distinct([*sources, *(trial.training for trial in trained(trials))])


def reject_stale(store: Store, trainings: Sequence[Training], trials: Sequence[AnyTrial] = ()) -> None:
    """Have the store treat as missing those of their records that cannot be served as they are."""
    trainings = [found for training in trainings for found in (training, *equivalents(training))]
    reject_changed(store, "trainings", trainings)
    reject_changed(store, "evaluations", trials)
    for training in filter(partial(is_outdated, store=store), trainings):
        store.reject("trainings", training.key)


def reject_others(store: Store, trainings: Sequence[Training], trials: Sequence[AnyTrial]) -> None:
    """After the work, reject what another run has stored under the same keys meanwhile, say with another teacher."""
    reject_changed(store, "trainings", trainings, PlugIns.compute_as)
    reject_changed(store, "evaluations", trials, PlugIns.compute_as)


def is_trained(training: Training, store: Store) -> bool:
    """Whether the store has the training's record. A damaged one counts as missing."""
    return store.metadata("trainings", training.key) is not None


def is_settled(trial: AnyTrial, store: Store) -> bool:
    """Whether the trial has its outcome: a training that failed, or an evaluation of the stored weights.

    A training that is done again on a GPU gives other weights under the same key.
    """
    if isinstance(trial, LoadedTrial):
        return store.metadata("evaluations", trial.key) is not None
    training = store.metadata("trainings", trial.training.key)
    if training is None or "failure" in training:
        return training is not None
    measured = store.metadata("evaluations", trial.key)
    if measured is None or measured.get("weights") is None:
        return measured is not None
    return all(measured.get(name) == training.get(name) for name in OF_TRAINING)


def training_jobs(
    trainings: Iterable[Training], store: Store, save_every: float, tracked: Mapping[str, Tracking] = {}
) -> list[Job]:
    work = partial(_take_over_or_train, save_every=save_every)
    missing = (t for t in distinct(trainings) if not is_trained(t, store))
    return [
        Job(partial(with_evidence, partial(work, tracking=tracked.get(t.key, UNTRACKED))), is_done, t)
        for t in missing
    ]


def evaluation_jobs(trials: Iterable[AnyTrial], store: Store) -> list[Job]:
    return [
        Job(
            partial(with_evidence, measure_job if isinstance(trial, Trial) else loaded_job),
            is_done,
            trial,
            after=tuple(t.key for t in trainings_of([trial])),
        )
        for trial in distinct(trials)
        if not is_settled(trial, store)
    ]


def _take_over_or_train(
    training: Training, store: Store, device: torch.device, *, save_every: float, tracking: Tracking
) -> None:
    reject_stale(store, [training])
    if older := older_record(training, store, device):
        store.put("trainings", *older)
    if found := store.metadata("trainings", training.key):
        tracking.replay(found["history"])
    else:
        rescore_or_train(training, store, device, save_every=save_every, tracking=tracking)


def is_done(subject: Training | AnyTrial, store: Store) -> bool:
    """Whether another run has done the job. A worker must find out for itself that a record is stale."""
    if not isinstance(subject, Training):
        reject_stale(store, [], [subject])
        return is_settled(subject, store)
    reject_stale(store, [subject])
    return is_trained(subject, store)
