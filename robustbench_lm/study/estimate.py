"""Estimate how long a study's remaining work takes, by timing a little of each kind."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import nn

from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.engines.devices import default_workers, find_devices
from robustbench_lm.evaluation import Protocol
from robustbench_lm.evaluation.evaluator import estimate_seconds
from robustbench_lm.evaluation.measures import predict
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.study.curves import CURVE_SAMPLE
from robustbench_lm.study.jobs import AnyTrial
from robustbench_lm.study.loaded import LoadedTrial, seconds_to_attack
from robustbench_lm.study.selection import ATTACKED_SAMPLE
from robustbench_lm.study.specs import Training
from robustbench_lm.study.train import make_trainer
from robustbench_lm.training.loop import INTERVALS

#: The seconds for which one kind of training is timed, and after which no more settings of a loss are.
_STEPPING, _ALL_STEPPING = 0.3, 6
#: The most seconds that the model may take in a trial block of the attacks.
_ATTACKING = 1.5
#: Starting, and writing the run folder with its report.
_OVERHEAD = 15
_SAMPLE = 512


def estimate_study(
    trainings: Sequence[Training], trials: Sequence[AnyTrial], device: str, workers: int | None
) -> tuple[float, int]:
    """The seconds that these jobs would take, and on how many workers."""
    devices, threads = find_devices(device), torch.get_num_threads()
    workers, timer = workers or default_workers(devices), _Timer(devices[0])
    torch.set_num_threads(1)  # as a job has
    try:
        with seeded(0, "estimate", device=devices[0]):
            stages = list(map(timer.training, trainings)), list(map(timer.evaluation, trials))
    finally:
        torch.set_num_threads(threads)
    at_once = min(workers, max(len(devices), default_workers([torch.device("cpu")]), 1))
    return _OVERHEAD + sum(max(sum(jobs) / at_once, *jobs) for jobs in stages if jobs), workers


class _Timer:
    """Times each kind of work once. Attacks are timed on a barely trained model, with its own predictions as labels."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stepped = device, 0.0
        self.known: dict[Hashable, float] = {}
        self.models: dict[str, tuple[nn.Module, Split]] = {}

    def training(self, training: Training) -> float:
        selection, net = training.selection, self._net(training)
        kind = net, training.loss.name, training.settings.batch_size
        exact = (*kind, content_key(training.loss))
        if kind not in self.known or (exact not in self.known and self.stepped < _ALL_STEPPING):
            self.known[kind] = self.known[exact] = self._step(training)
        size = training.regime.train_size
        held = size - selection.split.kept(size) if selection else 0
        seconds = training.steps * self.known.get(exact, self.known[kind])
        seconds += (size + INTERVALS * (CURVE_SAMPLE + held)) * self._forward(training)
        if selection and selection.protocol:
            times = 1 + INTERVALS * (training.checkpoint == "selected" and not selection.threat)
            seconds += times * self._attacks(training, selection.protocol, min(held, ATTACKED_SAMPLE))
        return seconds

    def evaluation(self, trial: AnyTrial) -> float:
        if isinstance(trial, LoadedTrial):
            kind = trial.labels["dataset"], trial.labels["method"]
            return self._once(kind, lambda: seconds_to_attack(trial, trial.source.load(self.device)))
        training, wanted = trial.training, trial.measurement
        passes = len(training.data.load().test) * (2 + len(wanted.gaussian_noise)) + 5 * wanted.examples
        attacks = self._attacks(training, wanted.attacks, wanted.examples) if wanted.attacks else 0
        return (2 if training.selection else 1) * attacks + passes * self._forward(training)

    def _net(self, training: Training) -> str:
        return content_key(training.data.fingerprint, training.model)

    def _once(self, kind: Hashable, work: Callable[[], float]) -> float:
        if kind not in self.known:
            self.known[kind] = work()
        return self.known[kind]

    def _step(self, training: Training) -> float:
        train = training.data.load().train
        sample = train.take(train.sample(max(_SAMPLE, training.settings.batch_size)))
        trainer, times = make_trainer(training, sample, self.device), list[float]()
        with trainer.training_mode():
            for rows in islice(trainer.batches(), 200):
                began = time.monotonic()
                trainer.step(rows.to(self.device), 0.5).item()
                times.append(time.monotonic() - began)
                if len(times) > 2 and sum(times[1:]) > _STEPPING:  # the first step also loads much of torch
                    break
        self.stepped += sum(times[1:])
        self.models.setdefault(self._net(training), (trainer.model, sample))
        return sum(times[1:]) / len(times[1:])

    def _model(self, training: Training) -> tuple[nn.Module, Split]:
        if self._net(training) not in self.models:
            self._step(training)
        return self.models[self._net(training)]

    def _forward(self, training: Training) -> float:
        """The seconds of one example's forward pass."""

        def work() -> float:
            (model, sample), size = self._model(training), default_batch_size(training.data.input_shape)
            batch = sample.take(sample.sample(size))
            predict(model, batch, size)  # the first pass also chooses kernels and takes memory
            began = time.monotonic()
            predict(model, batch, size)
            return (time.monotonic() - began) / len(batch)

        return self._once(("forward", self._net(training)), work)

    def _attacks(self, training: Training, protocol: Protocol, examples: int) -> float:
        def work() -> float:
            model, sample = self._model(training)
            sample = replace(sample, y=predict(model, sample, default_batch_size(sample.input_shape)))
            count = min(examples, 4 * len(sample))
            data = sample.take(torch.arange(count) % len(sample))
            return estimate_seconds(model, data, protocol, trial_seconds=_ATTACKING) / count

        return examples * self._once((self._net(training), id(protocol)), work)
