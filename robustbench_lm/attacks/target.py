"""The model as attacks see it."""

import math
from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.attacks.surrogate import Surrogate
from robustbench_lm.errors import EvaluationError, InputError, describe, is_device_fault
from robustbench_lm.threat import Threat

#: Logits differ between batches and devices by a few units in their last place.
_ROUNDING = 1e-6


class Target(nn.Module):
    """A frozen classifier in eval mode, which counts the examples that pass through it.

    Calling it gives the model's own outputs and gradients, as scores [N, K] with K at least 2: that is what
    the referee and other people's attacks get. `logits` and `margin_gradient` see through a final softmax,
    rounding and a cut graph, and are for attacks that must not be fooled by those.
    """

    def __init__(self, model: nn.Module, probe: Tensor, batch_size: int) -> None:
        super().__init__()
        self.model, self.batch_size, self.training = model, batch_size, False
        self.forwards = self.backwards = 0
        floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self.device = next(
            (tensor.device for tensor in (*model.parameters(), *model.buffers())), probe.device
        )
        self.squashed = self.probabilities = self.bridged = False
        self._inspect(probe)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever mode an attack library asks for."""
        return self

    def forward(self, x: Tensor) -> Tensor:
        out = self._call(x)
        if out.shape[1] == 1:
            out = torch.cat([1 - out if self.squashed else torch.zeros_like(out), out], 1)
        return out

    def _call(self, x: Tensor) -> Tensor:
        self.forwards += len(x)
        out = self.model(
            x.to(self.device, self.dtype, copy=True)
        )  # a copy, since a model may normalise in place
        out = getattr(out, "logits", out)
        if not (isinstance(out, Tensor) and out.ndim in (1, 2) and len(out) == len(x)):
            found = f"shape {tuple(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise InputError(f"the model must return logits of shape [examples, classes], not {found}")
        out = (
            out.reshape(len(x), -1).to(x.device, torch.float32).clamp_min(-1e30)
        )  # the log of a zero probability
        if x.requires_grad and torch.is_grad_enabled() and not out.requires_grad:
            out = out + 0 * x.flatten(1)[:, :1]  # a zero gradient, where libraries would crash on none
        return self._counting(out)

    def _counting(self, out: Tensor) -> Tensor:
        def count(gradient: Tensor) -> None:
            self.backwards += len(gradient)

        if out.requires_grad:
            out.register_hook(count)
        return out

    def _inspect(self, probe: Tensor) -> None:
        """Find out whether the model is repeatable, ends in a softmax, or cuts its own graph."""
        try:
            with torch.no_grad(), Surrogate() as surrogate:
                out, again = self._call(probe), self._call(probe)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) or is_device_fault(error):
                raise
            shape = tuple(probe.shape[1:])
            raise InputError(f"the model fails on inputs of shape {shape}: {describe(error)}") from error
        _require_finite(out)
        if ((out - again).abs().amax(1) > 10 * tolerance(out)).any():
            raise EvaluationError(
                "the model is random at inference: the same input gave two different outputs. "
                "An attack would succeed by luck, so there is no verdict."
            )
        z = surrogate.unsquashed
        if z is not None and z.numel() == out.numel():
            z = z.reshape(out.shape).to(out)
            forms = [z.sigmoid(), z.softmax(1)] if z.shape[1] > 1 else [z.sigmoid()]
            self.squashed = any(form.allclose(seen, atol=1e-5) for form in forms for seen in (out, out.exp()))
        sums_to_one = out.shape[1] > 1 and bool(((out.sum(1) - 1).abs() < 1e-4).all() and (out >= 0).all())
        self.probabilities = sums_to_one and not self.squashed
        self.classes = max(2, out.shape[1])
        logits = self.logits(probe)
        # Scores near zero at the boundary still carry the rounding of the larger terms that made them.
        self._score_rounding, self._logit_rounding = (
            tolerance(v).median().item() for v in (self.scores(probe), logits)
        )
        if self.squashed or self.probabilities:
            self._logit_rounding = max(self._logit_rounding, 4 * _ROUNDING * math.log(1 + self.classes))
        labels = logits.argmax(1)
        try:
            x = probe.detach().requires_grad_()
            input_gradient(self(x), x)
            self.bridged = not self.margin_gradient(probe, labels, smoothing=1.0)[1].any()
        except RuntimeError as error:
            if is_device_fault(error):
                raise
            raise InputError(f"autograd fails on the model: {describe(error)}") from error

    def misclassified(self, scores: Tensor, y: Tensor) -> Tensor:
        """Whether `scores` are wrong by more than rounding, and so would be wrong in any other batch."""
        return logit_margin(scores, y) < -tolerance(scores).clamp_min(self._score_rounding)

    def clearance(self, logits: Tensor) -> Tensor:
        """How far below zero [N] an attack must push a logit margin for the referee to accept the point."""
        return 1.5 * tolerance(logits).clamp_min(self._logit_rounding)

    def in_batches(self, work: Callable[..., Tensor], *columns: Tensor) -> Tensor:
        """Call `work` on one batch of each of `columns` at a time, and join what it returns."""
        batches = zip(*(column.split(self.batch_size) for column in columns), strict=True)
        return torch.cat([work(*batch).detach() for batch in batches])

    def scores(self, x: Tensor) -> Tensor:
        """The model's own outputs, in batches and checked to be numbers."""
        with torch.no_grad():
            return _require_finite(self.in_batches(self, x))

    def logits(self, x: Tensor) -> Tensor:
        """The scores before any final softmax, in batches and without a gradient."""
        with torch.no_grad():
            return self.in_batches(self.surrogate_logits, x)

    def surrogate_logits(self, x: Tensor, smoothing: float = 0.0) -> Tensor:
        """The scores before any final softmax, in the graph that `Surrogate` builds."""
        with Surrogate(smoothing, x if self.bridged and x.requires_grad else None) as surrogate:
            out = self._call(x)
        z = surrogate.unsquashed
        if self.squashed and z is not None:
            out = (
                self._counting(z.reshape(out.shape).to(out))
                if z.requires_grad or not x.requires_grad
                else out
            )
        elif self.probabilities:
            out = (out + 1e-37).log()
        return torch.cat([torch.zeros_like(out), out], 1) if out.shape[1] == 1 else out

    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The logits [N, K], and the gradient of each example's logit margin to `target_class`, in batches."""
        logits, gradients = [], []
        for start in range(0, len(x), self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = x[rows].detach().requires_grad_()
            with torch.enable_grad():
                out = self.surrogate_logits(batch, smoothing)
                gradients.append(
                    input_gradient(
                        logit_margin(out, y[rows], None if target_class is None else target_class[rows]),
                        batch,
                    )
                )
            logits.append(out.detach())
        return torch.cat(logits), torch.cat(gradients)


class Attack(Protocol):
    def __call__(self, model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        """One point per example: a misclassified one if the attack succeeded, else its best try."""


def input_gradient(values: Tensor, x: Tensor, **options: Any) -> Tensor:
    """The gradient of `values.sum()`, with zeros wherever it is missing or not finite."""
    (gradient,) = torch.autograd.grad(values.sum(), x, materialize_grads=True, **options)
    return gradient.nan_to_num(0, 0, 0)


def tolerance(logits: Tensor) -> Tensor:
    """How far past the boundary a point must be, in logits, for rounding not to bring it back."""
    # The third logit stands for the model's scale where the two at the boundary happen to be near zero.
    top = logits.topk(min(3, logits.shape[1])).values
    return _ROUNDING * top.where(top > -1e4 * (1 + top[:, :1].abs()), 0).abs().sum(1)  # masked classes aside


def _require_finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        raise EvaluationError("the model gave NaN or infinite outputs for a valid input, so it has no score")
    return scores
