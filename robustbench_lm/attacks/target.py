"""The model as attacks see it."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from robustbench_lm.attacks.bpda import SHARP, BPDAMode, ScriptedRamps
from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.attacks.heads import is_scripted, with_decisions
from robustbench_lm.errors import is_device_fault
from robustbench_lm.models.generators import drawing_from_global, own_generators
from robustbench_lm.models.probe import (
    ROUNDING,
    Description,
    UnrepeatableError,
    placement,
    probe_batches,
    require_finite,
    scores_of,
    tolerance,
)
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import L2, Threat

_fresh = ContextVar("fresh draws", default=False)


@contextmanager
def fresh_draws() -> Iterator[None]:
    """Let a random model draw anew on each call. Outside the block, a `Target` gives it the same draw every time."""
    token = _fresh.set(True)
    try:
        yield
    finally:
        _fresh.reset(token)


@dataclass
class Passes:
    """Counts the examples that go through a model, and tells `watch` of each forward batch."""

    forward: int = 0
    backward: int = 0
    watch: Callable[[int], None] | None = None

    def count_forward(self, examples: int) -> None:
        self.forward += examples
        if self.watch:
            self.watch(examples)

    def count_backward(self, gradient: Tensor) -> None:
        self.backward += len(gradient)


class Target(nn.Module):
    """A frozen classifier in eval mode, which counts the examples that pass through it.

    Calling it gives the model's own outputs and gradients, as scores [N, K] with K at least 2: that is what
    the referee and other people's attacks get. `logits` and `margin_gradient` see through a final softmax,
    rounding and a cut graph, and are for attacks that must not be fooled by those.

    `known` is the model's description, or a few inputs [N, ...] to make it from.
    """

    def __init__(
        self, model: nn.Module, known: Description | Tensor, batch_size: int, passes: Passes | None = None
    ) -> None:
        super().__init__()
        self.model, self.batch_size, self.training = model, batch_size, False
        self.passes = passes or Passes()
        self.scripted = is_scripted(model)
        self.surrogate: Target | None = None  # the network whose gradients it takes, if that is another
        self.rough: Target | None = None  # a less exact copy, for steps far from the boundary
        #: Where the batch is wide, as for a GPU, so many rows cost no more than one. Otherwise 0.
        self.width = 0
        self.bridged = False
        if isinstance(known, Tensor):
            self.description = Description(*placement(model, known.device))
            try:
                self.description = probe_batches(self._call, known, batch_size, self.description)
            except UnrepeatableError:
                self._note(generators=own_generators(model))
                self.description = probe_batches(self._call, known, batch_size, self.description)
            self._probe_outputs(known)
            self._probe_gradients(known)
        else:
            self.description = known
        self.bridged, self.has_gradients = self.description.bridged, self.description.has_gradients
        self.logit_rounding = self.description.logit_rounding
        #: What tells its gradient estimators apart, in the seeds of their attacks.
        self.seed_terms: dict[str, object] = {"bridged": self.bridged}

    @property
    def classes(self) -> int:
        return self.description.classes

    @property
    def squashed(self) -> bool:
        return self.description.squashed

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever mode an attack library asks for."""
        return self

    def seed_name(self, attack: str) -> str:
        """The text that seeds the suite entry `attack` on this model."""
        return attack

    def forward(self, x: Tensor) -> Tensor:
        if len(x) == 1 and self.description.needs_two:
            return self(torch.cat([x, x]))[:1]
        return self._two_columns(
            _connected(self._call(x if self.description.differentiable else x.detach()), x)
        )

    def _two_columns(self, out: Tensor) -> Tensor:
        return (
            torch.cat([1 - out if self.squashed else torch.zeros_like(out), out], 1)
            if out.shape[1] == 1
            else out
        )

    def _call(self, x: Tensor) -> Tensor:
        self.passes.count_forward(len(x))
        # A model that seeds the global generators would give every restart of an attack the same numbers.
        fixed = self.description.draws_numbers and not _fresh.get()
        own = self.description.generators
        with (
            seeded(0, "model", device=x.device) if fixed else nullcontext(),
            drawing_from_global(own) if own else nullcontext(),
        ):
            out = self.model(
                x.to(self.description.device, self.description.dtype, copy=True)
            )  # a copy, as it may normalise in place
        out = scores_of(out, len(x)).to(x.device, torch.float32)
        return self._counting(out.clamp_min(-1e30))  # the log of a zero probability

    def _counting(self, out: Tensor) -> Tensor:
        if out.requires_grad:
            out.register_hook(self.passes.count_backward)
        return out

    def _note(self, **found: Any) -> None:
        self.description = replace(self.description, **found)

    def _probe_outputs(self, x: Tensor) -> None:
        """Find out whether the model ends in a softmax, and how its outputs round."""
        with torch.no_grad(), BPDAMode() as mode:
            out = self._call(x if len(x) > 1 or not self.description.needs_two else x[[0, 0]])
        squashed = mode.is_squashed(out)
        sums_to_one = out.shape[1] > 1 and bool(((out.sum(1) - 1).abs() < 1e-4).all() and (out >= 0).all())
        self._note(squashed=squashed, probabilities=sums_to_one and not squashed)
        # Scores near zero at the boundary still carry the rounding of the larger terms that made them.
        of_scores, of_logits = (
            max(tolerance(values).median().item(), self.description.batch_noise)
            for values in (self.scores(x), self.logits(x))
        )
        least = 4 * ROUNDING * math.log(1 + self.classes) if squashed or sums_to_one else 0
        self._note(score_rounding=of_scores, logit_rounding=max(of_logits, least))

    def _probe_gradients(self, x: Tensor) -> None:
        """Find out whether autograd reaches the input, and whether our altered backward pass is right for it."""
        y, leaf = self.scores(x).argmax(1), x.detach().requires_grad_()
        self._note(differentiable=attempt(lambda: _gradient(self(leaf), leaf)) is not None)
        plain, altered, smoothed = (self.try_gradient(x, y, smoothing) for smoothing in (None, SHARP, 1.0))
        if any(found is not None and found.any() for found in (plain, smoothed)):
            # It is wrong where the forward pass is run again for the backward one, as under checkpointing.
            agrees = plain is not None and altered is not None and same_direction(plain, altered)
            self._note(alterable=agrees and smoothed is not None)
            return
        self.bridged = True
        if (bridged := self.try_gradient(x, y, 1.0)) is not None and bridged.any():
            self._note(bridged=True)
        else:
            self._note(
                has_gradients=False, differentiable=self.description.differentiable and smoothed is not None
            )

    def try_gradient(self, x: Tensor, y: Tensor, smoothing: float | None = 0.0) -> Tensor | None:
        """The gradient of the logit margin, or None if the model cannot be run that way."""
        return attempt(lambda: self.margin_gradient(x, y, smoothing=smoothing)[1])

    def misclassified(self, scores: Tensor, y: Tensor) -> Tensor:
        """Whether `scores` are wrong by more than rounding, and so would be wrong in any other batch."""
        return logit_margin(scores, y) < -tolerance(scores).clamp_min(self.description.score_rounding)

    def clearance(self, logits: Tensor) -> Tensor:
        """How far below zero [N] an attack must push a logit margin for the referee to accept the point."""
        return 1.5 * tolerance(logits).clamp_min(self.logit_rounding)

    def crossed(self, logits: Tensor, y: Tensor) -> Tensor:
        """Whether an attack has reached its goal at each of these `logits` [N, K]."""
        return logit_margin(logits, y) < -self.clearance(logits)

    def in_batches(self, work: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """Call `work` on one batch of each of `columns` at a time, and join what it returns."""
        batches = zip(*(column.split(self.batch_size) for column in columns), strict=True)
        return torch.cat([work(*batch).detach() for batch in batches])

    def scores(self, x: Tensor) -> Tensor:
        """The model's own outputs, in batches and checked to be numbers."""
        with torch.no_grad():
            return require_finite(self.in_batches(self, x))

    def logits(self, x: Tensor) -> Tensor:
        """The scores before any final softmax, in batches and without a gradient."""
        with torch.no_grad():
            return self.in_batches(self.differentiable_logits, x)

    def differentiable_logits(self, x: Tensor, smoothing: float | None = 0.0) -> Tensor:
        """The logits [N, K] of one batch, in a graph with BPDA's backward pass."""
        if len(x) == 1 and self.description.needs_two:
            return self._logits(torch.cat([x, x]), smoothing)[:1]
        return self._logits(x, smoothing)

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        return self._decided(x, *self.altered_pass(x, smoothing))

    def altered_pass(
        self, x: Tensor, smoothing: float | None, recorder: AbstractContextManager[Any] | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Run the model under BPDA. Returns its outputs, and the logits beneath them if it ends in a softmax."""
        bridge = x if self.bridged and x.requires_grad and torch.is_grad_enabled() else None
        mode = BPDAMode(smoothing if self.description.alterable else None, bridge)
        with mode, recorder or nullcontext():
            out = self._call(x if self.description.differentiable and bridge is None else x.detach())
        if self.squashed and mode.unsquashed is not None and mode.unsquashed.numel() == out.numel():
            return out, as_logits(mode.unsquashed.reshape(out.shape).to(out))
        return out, None

    def _decided(self, x: Tensor, out: Tensor, beneath: Tensor | None) -> Tensor:
        """The logits `beneath`, with the decisions of the outputs `out`. Without any, those outputs as logits."""
        if beneath is None:
            return _connected(as_logits((out + 1e-37).log() if self.description.probabilities else out), x)
        return _connected(self._counting(with_decisions(beneath, self._two_columns(out))), x)

    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float | None = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The logits [N, K], and the gradient of each example's logit margin to `target_class`, in batches."""
        logits, gradients = [], []
        for start in range(0, len(x), self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = x[rows].detach().requires_grad_()
            ramps = ScriptedRamps(smoothing) if smoothing and self.scripted else nullcontext()
            with torch.enable_grad(), ramps:
                out = self.differentiable_logits(batch, smoothing)
                margin = logit_margin(out, y[rows], None if target_class is None else target_class[rows])
                gradients.append(input_gradient(margin, batch))
            logits.append(out.detach())
        return torch.cat(logits), torch.cat(gradients)


class Attack(Protocol):
    def __call__(self, model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        """One point per example: a misclassified one if the attack succeeded, else its best try."""


def input_gradient(values: Tensor, x: Tensor, **options: Any) -> Tensor:
    """The gradient of `values.sum()`, with zeros wherever it is missing or not finite."""
    gradient = _gradient(values, x, **options)
    return torch.zeros_like(x) if gradient is None else gradient.nan_to_num(0, 0, 0)


def _gradient(values: Tensor, x: Tensor, **options: Any) -> Tensor | None:
    return torch.autograd.grad(values.sum(), x, allow_unused=True, **options)[0]


def attempt(work: Callable[[], Any]) -> Any:
    """The result of `work`, or None if the model cannot be run that way."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return work()
    except Exception as error:
        if is_device_fault(error):
            raise
        return None


def same_direction(a: Tensor, b: Tensor) -> bool:
    """Whether two gradients [N, ...] point the same way for every example, or are both zero."""
    first, second = (L2.normalize(v.double()) for v in (a, b))
    return bool((L2.length(first - second) < 0.1).all())


def as_logits(out: Tensor) -> Tensor:
    """One logit z stands for the two logits 0 and z."""
    return torch.cat([torch.zeros_like(out), out], 1) if out.shape[1] == 1 else out


def _connected(out: Tensor, x: Tensor) -> Tensor:
    """Give outputs that have no gradient a zero one, since attack libraries crash on none."""
    return (
        out + 0 * x.flatten(1)[:, :1]
        if x.requires_grad and torch.is_grad_enabled() and not out.requires_grad
        else out
    )
