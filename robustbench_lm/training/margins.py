"""Each training example's mean logit margin before memorising: the area under the margin (Pleiss et al. 2020)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.models import at_least_float32, mode

#: Logits are turned into margins for this many steps at once, so that a step pays for one copy only.
_PENDING = 64
#: A pass without gradients costs up to a third of an epoch, so one in this many epochs stays under 5%.
_EPOCHS_PER_PASS = 10
#: Margins are averaged over this many epochs at least, or over the whole of a shorter training.
LEAST_EPOCHS = 10
#: Each later point at which the average may end is this many times as far into the training as the one before.
_GROWTH = 1.1


class LogitTap:
    """Catches the output of `layer` in the first call of `model` after `expect`, if that is on the batch itself."""

    def __init__(self, model: nn.Module, layer: nn.Module) -> None:
        self.model, self.layer = model, layer
        self.batch: tuple[Tensor, int] | None = None
        #: Whether the model got the batch: a tensor where finding out would make the host wait.
        self.clean: Tensor | bool = False
        self.logits: Tensor | None = None

    def expect(self, x: Tensor) -> None:
        self.batch, self.clean, self.logits = (x, x._version), False, None

    def before_model(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if module is self.model and self.batch:
            (x, version), self.batch = self.batch, None
            if inputs and inputs[0].shape == x.shape and x._version == version:
                self.clean = inputs[0] is x or (inputs[0] == x).all()

    def after_layer(self, module: nn.Module, output: Tensor) -> None:
        if module is self.layer and self.logits is None and self.clean is not False:
            self.logits = output.detach().clone()

    @contextmanager
    def attached(self) -> Iterator[None]:
        # A loss that copies the model copies its hooks: so they test their module, and are not bound methods.
        with (
            self.model.register_forward_pre_hook(lambda module, inputs: self.before_model(module, inputs)),
            self.layer.register_forward_hook(lambda module, _, output: self.after_layer(module, output)),
        ):
            yield


class MeanMargins:
    """Sums the margins of the given labels.

    With a `tap` they come from the training steps' own logits. A loss that never shows the model its batch as
    it is has none, and gets passes over the data at evenly spaced moments.

    Wrong labels' margins fall while the model learns the classes, and rise once it memorises. So the means are kept
    as they were when the negative ones added up to most, which needs no true label.
    """

    def __init__(self, data: Split, tap: LogitTap | None) -> None:
        self.data, self.tap = data, tap
        self.sums = torch.zeros(
            len(data), 4, device=data.y.device
        )  # the margins' sum and count: so far, and as kept
        self.pending: list[tuple[Tensor, Tensor, Tensor]] = []
        self.yes = torch.ones((), dtype=torch.bool, device=data.y.device)

    def after_step(self, rows: Tensor) -> None:
        if self.tap and self.tap.logits is not None:
            clean = self.tap.clean
            self.pending.append((rows, self.tap.logits, clean if isinstance(clean, Tensor) else self.yes))
            if len(self.pending) == _PENDING:
                self.flush()

    def flush(self) -> None:
        if self.pending:
            rows, logits, clean = zip(*self.pending, strict=True)
            self._add(torch.cat(rows), torch.cat(logits), torch.stack(clean).repeat_interleave(len(rows[0])))
            self.pending = []

    def pass_steps(self, ends: list[int], batch_size: int) -> set[int]:
        """Choose among the intervals' `ends` those that get a pass: the middles of equal parts of the training."""
        count = max(1, ends[-1] * batch_size // (len(self.data) * _EPOCHS_PER_PASS))
        middles = [] if self.tap else [ends[-1] * (part + 0.5) / count for part in range(count)]
        return {min(ends, key=lambda end: abs(end - middle)) for middle in middles}

    def cut_steps(self, steps: int, batch_size: int) -> set[int]:
        """The steps before the last after which the average may end."""
        cuts, step = set(), LEAST_EPOCHS * len(self.data) / batch_size
        while step < steps:
            cuts.add(math.ceil(step))
            step *= _GROWTH
        return cuts

    def keep_if_deepest(self) -> None:
        self.flush()
        now, kept = self.sums.split(2, dim=1)
        now_depth, kept_depth = (
            (sums[:, 0] / sums[:, 1].clamp_min(1)).neg().relu().sum() for sums in (now, kept)
        )
        kept.copy_(now.where(now_depth >= kept_depth, kept))

    def add_pass(self, model: nn.Module, rows: Tensor | None = None) -> None:
        rows = torch.arange(len(self.data), device=self.data.y.device) if rows is None else rows
        with mode(model, training=False), torch.no_grad():
            for batch in rows.split(default_batch_size(self.data.input_shape)):
                self._add(batch, model(self.data.inputs(batch)), self.yes)

    def means(self, model: nn.Module) -> Tensor:
        """The mean margins [N]. An example that no step drew gets its margin under the finished `model`."""
        self.keep_if_deepest()
        if len(unseen := (self.sums[:, 1] == 0).nonzero()[:, 0]):
            self.add_pass(model, unseen)
        now, kept = self.sums.split(2, dim=1)
        total, count = kept.where(kept[:, 1:] > 0, now).T
        return (total / count).cpu()

    def _add(self, rows: Tensor, logits: Tensor, counted: Tensor) -> None:
        margins = logit_margin(at_least_float32(logits), self.data.y[rows]).float()
        counted = counted & margins.isfinite()
        self.sums[:, :2].index_add_(0, rows, torch.stack([margins.where(counted, 0), counted.float()], 1))
