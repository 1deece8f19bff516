"""From `--device`, `--workers` and `--scheduler` to an engine."""

import math
from dataclasses import dataclass

from robustbench_lm.engines import (
    ClusterEngine,
    Engine,
    InProcessEngine,
    LocalEngine,
    Setup,
    check_device_name,
    default_workers,
    find_devices,
)
from robustbench_lm.errors import InputError
from robustbench_lm.plan import Plan
from robustbench_lm.store import Store
from robustbench_lm.trial import parameter_count

#: Several workers share a GPU if no model has more weights, and no training batch more values, than these.
_SMALL_MODEL = 5_000_000
_SMALL_BATCH = 256 * 3 * 32 * 32


@dataclass(frozen=True)
class Placement:
    """Where a run's jobs go. It changes no key."""

    device: str
    workers: int | None
    scheduler: str | None

    def __post_init__(self) -> None:
        if self.workers is not None and self.workers < 1:
            raise InputError(f"workers must be at least 1, not {self.workers}")
        if self.scheduler is None:
            find_devices(self.device)
        elif self.workers is not None:
            raise InputError("--workers does not go with --scheduler: the cluster's own workers are used")
        else:
            check_device_name(self.device)  # the devices are the workers', and this machine may have none

    def engine(self, plan: Plan, store: Store) -> Engine:
        if self.scheduler is not None:
            return ClusterEngine(store, _setup(plan), self.scheduler, self.device)
        devices = find_devices(self.device)
        workers = self.workers or default_workers(
            devices, small_models=devices[0].type == "cuda" and _is_small(plan)
        )
        if workers == 1:
            return InProcessEngine(store, devices[0])
        return LocalEngine(store, _setup(plan), devices, workers)


def _setup(plan: Plan) -> Setup:
    specs = [entry.spec for entry in plan.protocol.suite.entries]
    specs += [spec for g in plan.groups for t in g.trainings for spec in (t.data.spec, t.model, t.loss)]
    return Setup.capture(plan.plugins, {(spec.kind, spec.name) for spec in specs})


def _is_small(plan: Plan) -> bool:
    trainings = [training for group in plan.groups for training in group.trainings]
    if any(t.settings.batch_size * math.prod(t.data.input_shape) > _SMALL_BATCH for t in trainings):
        return False
    nets = {(g.labels["dataset"], g.labels["model"]): g.trainings[0] for g in plan.groups}
    return all(parameter_count(training) <= _SMALL_MODEL for training in nets.values())
