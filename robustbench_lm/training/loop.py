"""The training loop. Data stays on the device, and nothing in a step waits for it."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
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
from robustbench_lm.store import Record
from robustbench_lm.training import state
from robustbench_lm.training.precision import arithmetic
from robustbench_lm.training.recipe import augment, lr_factor, make_optimizer
from robustbench_lm.training.state import Saver, TrainState

#: A training is cut into this many equal intervals. The loss is checked and the model scored after each.
INTERVALS = 20
_STAGED = 1000


def step_count(settings: TrainSettings, full_size: int, *, subset: bool) -> int:
    """The number of steps. A subset gets as many as the full set, since its epochs would be far too few."""
    if subset and settings.subset_steps:
        return settings.subset_steps
    return settings.steps or settings.epochs * max(1, full_size // settings.batch_size)


@dataclass(frozen=True)
class Trained:
    """The weights at the end and at the best validation score, and a row of history per interval."""

    last: dict[str, Tensor]
    selected: dict[str, Tensor]
    history: list[dict[str, Any]]
    seconds: float


class Trainer:
    """Trains `model` in place on `data`, which is on the model's device."""

    def __init__(self, model: nn.Module, loss: Loss, data: Split, settings: TrainSettings, seed: int) -> None:
        self.model, self.loss, self.data, self.settings, self.seed = model, loss, data, settings, seed
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.batch_size, self.device = min(settings.batch_size, len(data)), data.y.device
        if isinstance(loss, nn.Module):
            loss.to(self.device)
        if prepare := getattr(loss, "prepare", None):
            prepare(model)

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
        """Yield batches of row numbers on the CPU, epoch after epoch, without an epoch's incomplete last one."""
        random, size = generator(self.seed, "batch order"), self.batch_size
        while True:
            order = torch.randperm(len(self.data), generator=random)
            yield from order[: len(order) // size * size].split(size)

    def run(
        self,
        steps: int,
        *,
        accuracy: Callable[[nn.Module], float],
        validate: Callable[[nn.Module], float] | None = None,
        saver: Saver | None = None,
        saved: Record | None = None,
        history: list[dict[str, Any]] | None = None,
    ) -> Trained:
        """Take `steps` steps. `accuracy` feeds the history, and `validate` selects a checkpoint.

        `saved` is a state that a `saver` was given during an earlier attempt at the same training. The
        history is written to the list `history`, so that the caller has it even if the training fails.
        """
        self.optimizer.zero_grad()  # making the first optimiser imports much of torch, which is not training time
        saved = saved if saved and state.is_usable(saved, self.device) else None
        train_state = (
            state.restore(saved, self._stateful, self.optimizer, self.device) if saved else TrainState()
        )
        if history is not None:
            history[:], train_state.history = train_state.history, history
        batches = islice(self.batches(), train_state.step, None)
        ends = sorted({math.ceil(steps * interval / INTERVALS) for interval in range(1, INTERVALS + 1)})
        for end in ends[len(train_state.history) :]:
            with self.training_mode(), seeded(self.seed, "training", train_state.step, device=self.device):
                if saved and train_state.losses:
                    state.restore_random(saved, self.device)
                loss = self._train_until(train_state, batches, end, steps, saver)
            score = validate(self.model) if validate else None
            if score is not None and all(
                score >= interval["validation_score"] for interval in train_state.history
            ):
                train_state.selected = self._weights()
            train_state.history.append(
                {"step": end, "loss": loss, "train_accuracy": accuracy(self.model), "validation_score": score}
            )
        return Trained(self._weights(), train_state.selected, train_state.history, train_state.seconds)

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """Put the model in train mode, with the settings' precision and dropout."""
        with ExitStack() as stack:
            stack.enter_context(mode(self.model, training=True))
            stack.enter_context(arithmetic(self.model, self.settings.precision, self.device))
            if self.settings.dropout:
                stack.enter_context(head_of(self.model).register_forward_pre_hook(self._drop_features))
            yield

    def staged(self, batches: Iterator[Tensor], count: int) -> Iterator[Tensor]:
        """Yield the next `count` batches on the device. A copy makes the host wait, so many go over at once."""
        for start in range(0, count, _STAGED):
            yield from torch.stack(list(islice(batches, min(_STAGED, count - start)))).to(self.device)

    def _train_until(
        self, train_state: TrainState, batches: Iterator[Tensor], end: int, steps: int, saver: Saver | None
    ) -> float:
        """Go on to step `end`. Returns the interval's mean loss."""
        started = time.perf_counter()
        for rows in self.staged(batches, end - train_state.step):
            train_state.losses.append(self.step(rows, train_state.step / steps))
            train_state.step += 1
            if saver and saver.due():
                train_state.losses[-1].item()  # what the device still has to do is training time
                train_state.seconds += time.perf_counter() - started
                saver.save(lambda: state.capture(train_state, self._stateful, self.optimizer, self.device))
                started = time.perf_counter()
        loss, train_state.losses = torch.stack(train_state.losses).mean().item(), []
        finite = torch.stack([parameter.isfinite().all() for parameter in self.parameters]).all()
        if not (math.isfinite(loss) and finite):
            train_state.history.append({"step": end, "loss": loss})
            raise TrainingError(f"diverged: the loss or a weight was not finite by step {end} of {steps}")
        train_state.seconds += time.perf_counter() - started
        return loss

    @property
    def _stateful(self) -> dict[str, nn.Module]:
        """The modules whose state is saved: the model, and the loss if it is one."""
        return {"model": self.model} | ({"loss": self.loss} if isinstance(self.loss, nn.Module) else {})

    def _drop_features(self, head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return F.dropout(inputs[0], self.settings.dropout, head.training)

    def _weights(self) -> dict[str, Tensor]:
        return {name: value.to("cpu", copy=True) for name, value in self.model.state_dict().items()}
