"""The training loop. Data stays on the device, and nothing in a step waits for it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, repeat, tee
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.data.dataset import as_floats
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import TrainingError
from robustbench_lm.models import Classifier, mode
from robustbench_lm.models.backends import training_kernels
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks, one_per_example
from robustbench_lm.seeds import generator, seeded
from robustbench_lm.store import Record
from robustbench_lm.training import loss_state, state
from robustbench_lm.training.finishing import finished_copy, tolerating_unfinished
from robustbench_lm.training.margins import MeanMargins
from robustbench_lm.training.precision import arithmetic
from robustbench_lm.training.probe import Usage
from robustbench_lm.training.recipe import augment, feature_dropout, lr_factor, make_optimizer
from robustbench_lm.training.state import Saver, TrainState

#: A training is cut into this many equal intervals. The loss is checked and the model scored after each.
INTERVALS = 20
_STAGED = 1000
Weights = dict[str, Tensor]


def step_count(settings: TrainSettings, full_size: int, *, subset: bool) -> int:
    """The number of steps. A subset gets as many as the full set, since its epochs would be far too few."""
    if subset and settings.subset_steps:
        return settings.subset_steps
    return settings.steps or settings.epochs * max(1, full_size // settings.batch_size)


@dataclass(frozen=True)
class Trained:
    """The finished model, its weights at the end and at the best validation score, and a row per interval."""

    model: nn.Module
    last: Weights
    selected: Weights
    history: list[dict[str, Any]]
    seconds: float
    mean_margins: Tensor | None


class Trainer:
    """Trains `model` in place on `data`, which is on the model's device, and with it the weights of `loss`.

    `labels` is what the loss may be told about the data. Given the loss's `usage`, margins are recorded.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Any,
        data: Split,
        settings: TrainSettings,
        seed: int,
        *,
        labels: LabelCounts | None = None,
        usage: Usage | None = None,
    ) -> None:
        self.model, self.loss, self.data, self.settings, self.seed = model, loss, data, settings, seed
        self.batch_size, self.device = min(settings.batch_size, len(data)), data.y.device
        self.hooks, self.needs_finish = LossHooks(loss), bool(usage and usage.needs_finish)
        loss_state.move(loss, self.device)
        self.hooks.prepare(model, labels or LabelCounts.of(data.y))
        loss_state.move(loss, self.device)
        own = [weight for weight in model.to(self.device).parameters() if weight.requires_grad]
        self.parameters = list(dict.fromkeys([*own, *self.hooks.parameters()]))
        self.tap = usage.tap(model) if usage else None
        self.margins = MeanMargins(data, self.tap) if usage else None

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        return make_optimizer(self.parameters, self.settings, self.nets())

    def nets(self) -> list[nn.Module]:
        """The model, and the copies of it that the loss trains."""
        held = self.loss.modules() if isinstance(self.loss, nn.Module) else ()
        copies = [part for part in held if isinstance(part, Classifier)]
        trained = [net for net in copies if not set(self.parameters).isdisjoint(net.parameters())]
        return list(dict.fromkeys([self.model, *trained]))

    def values(self, rows: Tensor, progress: float, x: Tensor | None = None) -> Tensor:
        """The loss of each of those rows. `x` is their inputs, if they have been read already."""
        x, y = augment(self.data.inputs(rows) if x is None else x, self.settings.augment), self.data.y[rows]
        if self.tap:
            self.tap.expect(x)
        keywords = self.hooks.forward.named(progress=progress, index=rows)
        return one_per_example(self.loss(self.model, x, y, **keywords), y)

    def gradients(self, rows: Tensor, progress: float, x: Tensor | None = None) -> Tensor:
        """Put the gradient of the mean loss on those rows into the weights' `grad`, and return that loss."""
        mean = self.values(rows, progress, x).mean()
        for weight in self.parameters:
            weight.grad = None
        mean.backward(inputs=self.parameters)  # spares the margin losses a second gradient at the input
        return mean.detach()

    def step(
        self, rows: Tensor, progress: float, done: float | None = None, x: Tensor | None = None
    ) -> Tensor:
        """One update on those rows, which takes the training from `progress` to `done`. Returns the mean loss."""
        settings, loss = self.settings, self.gradients(rows, progress, x)
        if self.margins:
            self.margins.after_step(rows)
        if settings.grad_clip:
            nn.utils.clip_grad_norm_(self.parameters, settings.grad_clip)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.lr * lr_factor(settings.schedule, progress)
        self.optimizer.step()
        self.hooks.after_step(self.model, progress=done or progress)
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
        accuracy: Callable[[nn.Module], float | Mapping[str, float]],
        validate: Callable[[nn.Module], float] | None = None,
        saver: Saver | None = None,
        saved: Record | None = None,
        history: list[dict[str, Any]] | None = None,
    ) -> Trained:
        """Take `steps` steps. `accuracy` gives the history one number or several, and `validate` selects a checkpoint.

        `saved` is a state that a `saver` was given during an earlier attempt at the same training. The
        history is written to the list `history`, so that the caller has it even if the training fails.
        """
        self.optimizer.zero_grad()  # making the first optimiser imports much of torch, which is not training time
        saved = saved if saved and state.is_usable(saved, self.device) else None
        train_state = self._start(saved)
        if history is not None:
            history[:], train_state.history = train_state.history, history
        batches = islice(self.batches(), train_state.step, None)
        ends = sorted({math.ceil(steps * interval / INTERVALS) for interval in range(1, INTERVALS + 1)})
        passes = self.margins.pass_steps(ends, self.batch_size) if self.margins else set()
        for end in ends[len(train_state.history) :]:
            with self.training_mode(), seeded(self.seed, "training", train_state.step, device=self.device):
                if saved and train_state.losses:
                    state.restore_random(saved, self.device)
                loss = self._train_until(train_state, batches, end, steps, saver)
            row = {"step": end, "loss": loss, "train_accuracy": None, "validation_score": None}
            observe = partial(self._observe, row, accuracy, with_pass=end in passes)
            if not self.needs_finish:
                observe(self.model)
            if validate or self.needs_finish or end == steps:
                with tolerating_unfinished(self.hooks, early=end < steps):
                    finished = finished_copy(self.model, self.hooks, self.seed, self.device)
                    if self.needs_finish:
                        observe(finished)
                    if validate:
                        row["validation_score"] = train_state.select(finished, validate(finished))
            train_state.history.append(row)
        means = self.margins.means(finished) if self.margins else None
        last = state.weights_of(finished)
        return Trained(finished, last, train_state.selected, train_state.history, train_state.seconds, means)

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """Put the model in train mode. It gets the settings' precision and dropout, as do the loss's copies of it."""
        with ExitStack() as stack:
            stack.enter_context(mode(self.model, training=True))
            stack.enter_context(training_kernels(deterministic=self.settings.deterministic))
            for net in self.nets():
                stack.enter_context(arithmetic(net, self.settings.precision, self.device))
                stack.enter_context(feature_dropout(net, self.settings.dropout))
            if self.tap:
                stack.enter_context(self.tap.attached())
            yield

    def staged(self, batches: Iterator[Tensor], count: int) -> Iterator[Tensor]:
        """Yield the next `count` batches on the device. A copy makes the host wait, so many go over at once."""
        for start in range(0, count, _STAGED):
            yield from torch.stack(list(islice(batches, min(_STAGED, count - start)))).to(self.device)

    def loaded(self, batches: Iterator[Tensor], count: int) -> Iterator[tuple[Tensor, Tensor | None]]:
        """As `staged`, with each batch's inputs if they are not in memory."""
        if not isinstance(self.data.x, Stream):
            return zip(self.staged(batches, count), repeat(None))
        to_stage, to_read = tee(islice(batches, count))
        return zip(self.staged(to_stage, count), map(as_floats, self.data.x.read_ahead(to_read)), strict=True)

    def _train_until(
        self, train_state: TrainState, batches: Iterator[Tensor], end: int, steps: int, saver: Saver | None
    ) -> float:
        """Go on to step `end`. Returns the interval's mean loss."""
        started = time.perf_counter()
        for rows, x in self.loaded(batches, end - train_state.step):
            train_state.losses.append(
                self.step(rows, train_state.step / steps, (train_state.step + 1) / steps, x)
            )
            train_state.step += 1
            if saver and saver.due():
                train_state.losses[-1].item()  # what the device still has to do is training time
                train_state.seconds += time.perf_counter() - started
                if self.margins:
                    self.margins.flush()
                saver.save(
                    partial(state.capture, train_state, self.model, self.loss, self.optimizer, self.device)
                )
                started = time.perf_counter()
        loss, train_state.losses = torch.stack(train_state.losses).mean().item(), []
        finite = torch.stack([parameter.isfinite().all() for parameter in self.parameters]).all()
        if not (math.isfinite(loss) and finite):
            train_state.history.append({"step": end, "loss": loss})
            raise TrainingError(f"diverged: the loss or a weight was not finite by step {end} of {steps}")
        train_state.seconds += time.perf_counter() - started
        return loss

    def _start(self, saved: Record | None) -> TrainState:
        if not saved:
            return TrainState(margin_sums=self.margins.sums if self.margins else None)
        train_state = state.restore(saved, self.model, self.loss, self.optimizer, self.device)
        if train_state.margin_sums is None:  # the earlier attempt recorded none
            self.margins = self.tap = None
        elif self.margins:
            self.margins.sums = train_state.margin_sums
        return train_state

    def _observe(
        self, row: dict[str, Any], accuracy: Callable[[nn.Module], Any], model: nn.Module, *, with_pass: bool
    ) -> None:
        found = accuracy(model)
        row |= found if isinstance(found, Mapping) else {"train_accuracy": found}
        if self.margins and with_pass:
            self.margins.add_pass(model)
