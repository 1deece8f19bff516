"""The training loop. Data stays on the device, and nothing in a step waits for it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.errors import InputError, TrainingError
from robustbench_lm.losses import Loss
from robustbench_lm.models import head_of, mode
from robustbench_lm.seeds import generator, seeded
from robustbench_lm.training.recipe import augment, lr_factor, make_optimizer

#: A training is cut into this many equal legs. The loss is checked and the model scored after each.
LEGS = 20


def step_count(settings: TrainSettings, full_size: int, *, subset: bool) -> int:
    """A small training set gets as many steps as the full one, since its epochs would be far too few."""
    if subset and settings.subset_steps:
        return settings.subset_steps
    return settings.steps or settings.epochs * max(1, full_size // settings.batch_size)


@dataclass(frozen=True)
class Trained:
    """The weights at the end and at the best validation score, and a row of history per leg."""

    last: dict[str, Tensor]
    selected: dict[str, Tensor]
    history: list[dict[str, Any]]
    seconds: float


class Trainer:
    """Trains `model` in place on `data`, which is on the model's device."""

    def __init__(self, model: nn.Module, loss: Loss, data: Split, settings: TrainSettings, seed: int) -> None:
        self.model, self.loss, self.data, self.settings, self.seed = model, loss, data, settings, seed
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.batch_size = min(settings.batch_size, len(data))

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return make_optimizer(self.parameters, self.settings)

    def gradients(self, rows: Tensor, progress: float) -> Tensor:
        """Put the gradient of the mean loss on those rows into the weights' `grad`, and return that loss."""
        x = augment(self.data.inputs(rows), self.settings.augment)
        values = self.loss(self.model, x, self.data.y[rows], progress=progress)
        if not isinstance(values, Tensor) or values.shape != rows.shape:
            raise InputError('a loss must return one value per example; use reduction="none"')
        mean = values.mean()
        self.model.zero_grad()
        mean.backward(inputs=self.parameters)  # spares the margin losses a second gradient at the input
        return mean.detach()

    def step(self, rows: Tensor, progress: float) -> Tensor:
        """One update on those rows. Returns the mean loss."""
        settings, loss = self.settings, self.gradients(rows, progress)
        if settings.grad_clip:
            nn.utils.clip_grad_norm_(self.parameters, settings.grad_clip)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.lr * lr_factor(settings.schedule, progress)
        self.optimizer.step()
        return loss

    def batches(self) -> Iterator[Tensor]:
        """Row numbers, epoch after epoch. An epoch's incomplete last batch is left out."""
        random, size = generator(self.seed, "batch order"), self.batch_size
        while True:
            order = torch.randperm(len(self.data), generator=random).to(self.data.y.device)
            yield from order[: len(order) // size * size].split(size)

    def run(
        self,
        steps: int,
        *,
        accuracy: Callable[[nn.Module], float],
        validate: Callable[[nn.Module], float] | None = None,
    ) -> Trained:
        """Take `steps` steps. `accuracy` feeds the history, and `validate` selects a checkpoint."""
        self.optimizer.zero_grad()  # making the first optimiser imports much of torch, which is not training time
        batches, history, seconds = self.batches(), [], 0.0
        selected, best, done = {}, -math.inf, 0
        for end in sorted({math.ceil(steps * leg / LEGS) for leg in range(1, LEGS + 1)}):
            started = time.perf_counter()
            loss = self._leg(batches, range(done, end), steps)
            seconds, done = seconds + time.perf_counter() - started, end
            score = validate(self.model) if validate else None
            history.append(
                {"step": end, "loss": loss, "train_accuracy": accuracy(self.model), "validation_score": score}
            )
            if score is not None and score >= best:
                selected, best = self._weights(), score
        return Trained(self._weights(), selected, history, seconds)

    def _leg(self, batches: Iterator[Tensor], leg: range, steps: int) -> float:
        with ExitStack() as stack:
            stack.enter_context(mode(self.model, training=True))
            stack.enter_context(seeded(self.seed, "training", leg.start, device=self.data.y.device))
            if self.settings.dropout:
                stack.enter_context(head_of(self.model).register_forward_pre_hook(self._drop_features))
            loss = torch.stack([self.step(next(batches), step / steps) for step in leg]).mean().item()
        if not (math.isfinite(loss) and all(parameter.isfinite().all() for parameter in self.parameters)):
            raise TrainingError(
                f"diverged: the loss or a weight was not finite by step {leg.stop} of {steps}"
            )
        return loss

    def _drop_features(self, head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return F.dropout(inputs[0], self.settings.dropout, head.training)

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
