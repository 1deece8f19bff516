"""The training loop. It gives the weights that this plain one does:

    optimizer.zero_grad()
    loss(model, x, y).mean().backward()
    optimizer.step()
    loss.after_step(model)

Data stays on the device, and nothing in a step waits for it.
"""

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
from torch.nn.parameter import is_lazy

from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.data.split import as_floats
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import TrainingError
from robustbench_lm.models import Classifier
from robustbench_lm.models.backends import training_kernels
from robustbench_lm.models.layers import head_of, is_plain
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks, one_per_example
from robustbench_lm.seeds import generator, seeded
from robustbench_lm.store import Record
from robustbench_lm.training import loss_state, state
from robustbench_lm.training.averaging import BatchStatistics, WeightAverage
from robustbench_lm.training.finishing import finished_copy, leaving_no_trace, tolerating_unfinished
from robustbench_lm.training.margins import MeanMargins
from robustbench_lm.training.optimizers import exempt_from_decay, unfuse_where_unsafe
from robustbench_lm.training.own_optimizers import SelfTrained
from robustbench_lm.training.precision import arithmetic, chosen_precision
from robustbench_lm.training.probe import Usage
from robustbench_lm.training.recipe import Recipe, feature_dropout, needs_closure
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


def interval_ends(steps: int) -> list[int]:
    return sorted({math.ceil(steps * interval / INTERVALS) for interval in range(1, INTERVALS + 1)})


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
        self.hooks, self.recipe = LossHooks(loss), Recipe(settings)
        self.average = WeightAverage(settings.ema) if settings.ema else None
        self.needs_finish = bool(self.average or (usage and usage.needs_finish))
        #: Only where no user's code can tell does the loop depart from plain torch to save time.
        self.built_in = self.hooks.is_built_in() and is_plain(model) and not self.recipe.plug_ins
        if self.built_in:
            model.to(memory_format=torch.channels_last)  # which pools several times faster
        loss_state.move(loss, self.device)
        self.hooks.prepare(model.train(), labels or LabelCounts.of(data.y))
        loss_state.move(loss, self.device)
        if not model.to(self.device).training:  # single layers that `prepare` has frozen stay so
            model.train()
        weights = [*model.parameters(), *(loss.parameters() if isinstance(loss, nn.Module) else ())]
        #: Frozen weights are among them, since a loss may thaw them. They come last.
        self.parameters = sorted(dict.fromkeys(weights), key=lambda weight: not weight.requires_grad)
        self.nets = list(dict.fromkeys([model, *self._trained_copies()]))
        self.self_trained, self.statistics = SelfTrained(self.hooks), BatchStatistics(model)
        extras = [*self.recipe.plug_ins, *([self.average] if self.average else [])]
        #: What has state that a resumed training needs, besides the model and the optimiser.
        self.stateful = [loss, *extras] if extras else loss
        self.tap = usage.tap(model) if usage else None
        self.margins = MeanMargins(data, self.tap) if usage else None

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.recipe.optimizer.optimizer(self.parameters, self.nets)
        if not self.settings.decay_head:
            exempt_from_decay(
                optimizer, {weight for net in self.nets for weight in head_of(net).parameters()}
            )
        return optimizer

    @cached_property
    def _needs_closure(self) -> bool:
        return needs_closure(self.optimizer)

    def _trained_copies(self) -> list[nn.Module]:
        held = self.loss.modules() if isinstance(self.loss, nn.Module) else ()
        trained = set(self.hooks.parameters())
        return [
            net for net in held if isinstance(net, Classifier) and not trained.isdisjoint(net.parameters())
        ]

    def inputs(self, rows: Tensor, progress: float, x: Tensor | None = None) -> Tensor:
        """The augmented inputs of those rows. `x` is their inputs, if they have been read already."""
        x = self.recipe.augmented(self.data.inputs(rows) if x is None else x, self.data.y[rows], progress)
        return x if self.built_in else x.contiguous()

    def gradients(self, rows: Tensor, progress: float, x: Tensor) -> Tensor:
        """Clear the weights' `grad`, go backwards from the mean loss on the inputs `x` of those rows, and return it."""
        for weight in self.parameters:
            if weight not in self.self_trained.held:
                weight.grad = None
        if self.tap:
            self.tap.expect(x)
        y, keywords = self.data.y[rows], self.hooks.forward.named(progress=progress, index=rows)
        mean = one_per_example(self.loss(self.model, x, y, **keywords), y).mean()
        if self.built_in:  # spares the margin losses a second gradient at the input
            mean.backward(inputs=[weight for weight in self.parameters if weight.requires_grad])
        elif mean.requires_grad:  # else the loss has gone backwards itself
            mean.backward()
        return mean.detach()

    def step(
        self, rows: Tensor, progress: float, done: float | None = None, x: Tensor | None = None
    ) -> Tensor:
        """One update on those rows, which takes the training from `progress` to `done`. Returns the mean loss."""
        x = self.inputs(rows, progress, x)
        loss = self.gradients(rows, progress, x)
        if self.margins:
            self.margins.after_step(rows)
        self.recipe.set_rate(self.optimizer, progress)
        with self.self_trained.left_alone():
            if self.settings.grad_clip:
                nn.utils.clip_grad_norm_(self.parameters, self.settings.grad_clip)
            if not self.built_in:
                unfuse_where_unsafe(self.optimizer)
            closure: Any = [partial(self.gradients, rows, progress, x)] if self._needs_closure else []
            self.optimizer.step(*closure)
        self.hooks.after_step(self.model, progress=done or progress)
        if self.average:
            self.average.update([*self.parameters, *self.statistics.running()])
        return loss

    def finished(self) -> nn.Module:
        """The model to be scored now: averaged, finished by the loss, and with batch statistics of its own."""
        live = [*self.parameters, *self.statistics.running()]
        averaged = dict(zip(live, self.average.means, strict=True)) if self.average else {}
        model = finished_copy(self.model, self.hooks, self.seed, self.device, averaged)
        if model is not self.model:
            self.statistics.renew(model, self.data, self.batch_size)
        return model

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
        attack: Callable[[nn.Module, int], Mapping[str, float]] | None = None,
        log: Callable[[dict[str, Any]], None] = lambda row: None,
        saver: Saver | None = None,
        saved: Record | None = None,
        history: list[dict[str, Any]] | None = None,
    ) -> Trained:
        """Take `steps` steps. `accuracy` gives the history one number or several, and `validate` selects a checkpoint.

        `attack(model, step)` gives further columns, and may give the `validation_score` in place of `validate`.
        `saved` is a state that a `saver` was given during an earlier attempt at the same training. The history goes
        to `log` row by row, and to the list `history`, so that the caller has it even if the training fails.
        """
        _ = self.optimizer  # making the first optimiser imports much of torch, which is not training time
        saved = saved if saved and state.is_usable(saved, self.device) else None
        train_state = self._start(saved)
        if history is not None:
            history[:], train_state.history = train_state.history, history
        for row in train_state.history:
            log(row)
        batches, ends = islice(self.batches(), train_state.step, None), interval_ends(steps)
        passes = self.margins.pass_steps(ends, self.batch_size) if self.margins else set()
        for end in ends[len(train_state.history) :]:
            with self.training_mode(), seeded(self.seed, "training", train_state.step, device=self.device):
                if saved and train_state.losses:
                    state.restore_random(saved, self.device)
                loss = self._train_until(train_state, batches, end, steps, saver)
            row = {"step": end, "loss": loss, "train_accuracy": None, "validation_score": None}
            observe = partial(self._observe, row, accuracy, with_pass=end in passes)
            with leaving_no_trace(self.model, self.loss):
                if not self.needs_finish:
                    observe(self.model)
                if validate or attack or self.needs_finish or end == steps:
                    with tolerating_unfinished(self.hooks, early=end < steps):
                        finished = self.finished()
                        if self.needs_finish:
                            observe(finished)
                        row |= attack(finished, end) if attack else {}
                        if (score := validate(finished) if validate else row["validation_score"]) is not None:
                            row["validation_score"] = train_state.select(finished, score)
            train_state.history.append(row)
            log(row)
        last = state.weights_of(finished)
        means = self.margins.means(finished) if self.margins else None
        return Trained(finished, last, train_state.selected, train_state.history, train_state.seconds, means)

    @property
    def precision(self) -> str:
        values = self.batch_size * math.prod(self.data.input_shape)
        return chosen_precision(self.settings.precision, self.model, values, self.device)

    @contextmanager
    def training_mode(self) -> Iterator[None]:
        """In the block, the model and the loss's copies of it have the settings' precision and dropout."""
        with ExitStack() as stack:
            stack.enter_context(training_kernels(deterministic=self.settings.deterministic))
            for net in self.nets:
                stack.enter_context(arithmetic(net, self.precision, self.device))
                stack.enter_context(feature_dropout(net, self.settings.dropout))
            if self.tap:
                stack.enter_context(self.tap.attached())
            if not self.built_in:
                stack.enter_context(self.self_trained.watching())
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
        cuts = self.margins.cut_steps(steps, self.batch_size) if self.margins else set()
        for rows, x in self.loaded(batches, end - train_state.step):
            train_state.losses.append(
                self.step(rows, train_state.step / steps, (train_state.step + 1) / steps, x)
            )
            train_state.step += 1
            if self.margins and train_state.step in cuts:
                self.margins.keep_if_deepest()
            if saver and saver.due():
                train_state.losses[-1].item()  # what the device still has to do is training time
                train_state.seconds += time.perf_counter() - started
                if self.margins:
                    self.margins.flush()
                saver.save(
                    partial(
                        state.capture, train_state, self.model, self.stateful, self.optimizer, self.device
                    )
                )
                started = time.perf_counter()
        loss, train_state.losses = torch.stack(train_state.losses).mean().item(), []
        trained = (weight for weight in self.parameters if weight.requires_grad and not is_lazy(weight))
        if not (math.isfinite(loss) and all(weight.isfinite().all() for weight in trained)):
            train_state.history.append({"step": end, "loss": loss})
            raise TrainingError(f"diverged: the loss or a weight was not finite by step {end} of {steps}")
        train_state.seconds += time.perf_counter() - started
        return loss

    def _start(self, saved: Record | None) -> TrainState:
        if not saved:
            return TrainState(margin_sums=self.margins.sums if self.margins else None)
        train_state = state.restore(saved, self.model, self.stateful, self.optimizer, self.device)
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
