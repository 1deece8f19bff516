"""Losses that train on attacked inputs.

Their inner searches run with the model in eval mode, and keep their points in float32 at least. `bounds` is the
range of the inputs, and is the unit of eps. eps starts small, since a full budget can leave a net predicting one class.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import logit_margin, step_to_plane
from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.errors import InputError
from robustbench_lm.losses.basic import Loss, Share, ramp
from robustbench_lm.losses.calls import InputCheck, local, logits_at, taking_gradients
from robustbench_lm.models import at_least_float32, mode
from robustbench_lm.registry import register
from robustbench_lm.threat import Bounds, Norm, NormName, Threat, check_bounds

InputBounds = Annotated[tuple[float, float], KEYED_IF_SET]
StepSize = Annotated[PositiveFloat | None, KEYED_IF_SET]
Budgets = dict[NormName, NonNegativeFloat]


class InputRange:
    """The box in which a loss's inputs lie. An input outside it would be moved by the box, and not by the attack."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds, self.check = check_bounds(bounds), InputCheck()

    def checked(self, x: Tensor) -> Tensor:
        """`x` in float32 at least, unless it is outside the box by more than rounding."""
        if not x.is_floating_point():
            raise InputError(f"an adversarial loss needs floating-point inputs, not {x.dtype}")
        (low, high), wide = self.bounds, at_least_float32(x.detach())
        slack = max(1e-6, torch.finfo(x.dtype).eps) * (abs(low) + abs(high))
        if self.check.due(x) and ((wide < low - slack) | (wide > high + slack)).any():
            raise InputError(
                f"the inputs range from {wide.min():.3g} to {wide.max():.3g}, outside the loss's bounds. "
                "Give their range as bounds=(low, high), with eps in the same units, or normalise inside the model."
            )
        return wide

    def threats(self, norm: NormName, eps: float, others: Budgets | None, share: float) -> list[Threat]:
        """A threat in this box for `norm`, and one for each of the `others`, at that share of their budgets."""
        return [
            Threat(name, size * share, self.bounds) for name, size in [(norm, eps), *(others or {}).items()]
        ]


@torch.enable_grad()
def ascend(
    objective: Callable[[Tensor], Tensor],
    x: Tensor,
    threat: Threat,
    steps: int,
    step_size: float | None = None,
) -> Tensor:
    """Projected gradient ascent from a random point. By default the steps add up to 2.5 times the budget."""
    point, size = threat.random_point(x), 2.5 * threat.eps / steps if step_size is None else step_size
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(objective(point.requires_grad_()), point)
        point = threat.project(point.detach() + size * threat.norm.steepest(gradient), x)
    return point


def pgd_examples(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    steps: int,
    step_size: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """The points that PGD on cross-entropy finds. The model takes its inputs in `dtype`."""

    def total(point: Tensor) -> Tensor:
        return F.cross_entropy(logits_at(local(model), point, dtype), y, reduction="sum")

    with mode(model, training=False):
        return ascend(total, x, threat, steps, step_size)


@register.loss("adversarial")
def adversarial(
    *,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    steps: PositiveInt = 7,
    step_size: StepSize = None,
    warmup: Share = 0.2,
    bounds: InputBounds = (0.0, 1.0),
) -> Loss:
    """Cross-entropy on PGD examples (Madry et al. 2018).

    `step_size` is by default 2.5 eps / `steps`. It grows with eps over the first `warmup` of the training.
    """
    box = InputRange(bounds)

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        share = ramp(progress, warmup)
        threat, size = Threat(norm, eps * share, box.bounds), step_size and step_size * share
        worst = pgd_examples(model, box.checked(x), y, threat, steps, size, x.dtype)
        return F.cross_entropy(logits_at(model, worst, x.dtype), y, reduction="none")

    return loss


@register.loss("n-fgsm")
def n_fgsm(
    *,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    noise: NonNegativeFloat = 2.0,
    other_norms: Budgets | None = None,
    warmup: Share = 0.2,
    bounds: tuple[float, float] = (0.0, 1.0),
) -> Loss:
    """Cross-entropy after noise of up to `noise` times eps and one step of eps (de Jorge et al. 2022).

    The point stays inside `bounds`, but is not brought back into the ball. With `other_norms`, such as
    `{"l2": 1.5}`, the norms share each batch equally.
    """
    box = InputRange(bounds)

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        threats, wide = box.threats(norm, eps, other_norms, ramp(progress, warmup)), box.checked(x)

        def moves(unit_step: Callable[[Norm, Tensor], Tensor], values: Tensor) -> Tensor:
            parts = zip(threats, values.tensor_split(len(threats)), strict=True)
            return torch.cat([threat.eps * unit_step(threat.norm, part) for threat, part in parts])

        start = (wide + noise * moves(lambda norm, part: norm.random_step(part), wide)).clamp_(*box.bounds)
        with mode(model, training=False):
            logits = logits_at(local(model), start.requires_grad_(), x.dtype)
            (gradient,) = torch.autograd.grad(F.cross_entropy(logits, y, reduction="sum"), start)
        worst = (start.detach() + moves(lambda norm, part: norm.steepest(part), gradient)).clamp_(*box.bounds)
        return F.cross_entropy(logits_at(model, worst, x.dtype), y, reduction="none")

    return loss


def _divergence(clean: Tensor, perturbed: Tensor) -> Tensor:
    """KL(clean || perturbed) per example, from logits."""
    p, q = clean.log_softmax(1), perturbed.log_softmax(1)
    return (p.exp() * (p - q)).sum(1)


@register.loss("trades")
def trades(
    *,
    beta: NonNegativeFloat = 6.0,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    steps: PositiveInt = 7,
    step_size: StepSize = None,
    warmup: Share = 0.2,
    bounds: InputBounds = (0.0, 1.0),
) -> Loss:
    """Clean cross-entropy plus `beta` times the largest KL divergence in the ball (Zhang et al. 2019)."""
    box = InputRange(bounds)

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        share = ramp(progress, warmup)
        threat, size = Threat(norm, eps * share, box.bounds), step_size and step_size * share
        wide, logits = box.checked(x), partial(logits_at, local(model), dtype=x.dtype)
        with mode(model, training=False), torch.no_grad():
            fixed = logits(x)
            worst = ascend(lambda point: _divergence(fixed, logits(point)).sum(), wide, threat, steps, size)
        clean = logits_at(model, x)
        return F.cross_entropy(clean, y, reduction="none") + beta * _divergence(clean, logits(worst))

    return loss


@register.loss("mart")
def mart(
    *,
    beta: NonNegativeFloat = 6.0,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    steps: PositiveInt = 7,
    step_size: PositiveFloat | None = None,
    warmup: Share = 0.2,
    bounds: tuple[float, float] = (0.0, 1.0),
) -> Loss:
    """Adversarial training that stresses the examples which are misclassified when clean (Wang et al. 2020).

    At a PGD example it is cross-entropy, less the log of 1 - p for the best wrong class, plus `beta` times the KL
    divergence from the clean prediction, weighted by the clean probability of a mistake.
    """
    box = InputRange(bounds)

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        share = ramp(progress, warmup)
        threat, size = Threat(norm, eps * share, box.bounds), step_size and step_size * share
        worst = pgd_examples(model, box.checked(x), y, threat, steps, size, x.dtype)
        clean, attacked = logits_at(model, x), logits_at(local(model), worst, x.dtype)
        rival = attacked.softmax(1).scatter(1, y[:, None], 0).amax(1)
        # The authors' 1.0001 bounds the term where the wrong class is certain.
        boosted = F.cross_entropy(attacked, y, reduction="none") - (1.0001 - rival).log()
        mistake = 1 - clean.softmax(1).gather(1, y[:, None])[:, 0]
        return boosted + beta * _divergence(clean, attacked) * mistake

    return loss


@register.loss("mma")
def mma(
    *,
    norm: NormName = "linf",
    d_max: PositiveFloat = 0.3,
    steps: PositiveInt = 7,
    clean_weight: Share = 1 / 3,
    bounds: InputBounds = (0.0, 1.0),
) -> Loss:
    """Cross-entropy at each example's own closest boundary point, within `d_max` (Ding et al. 2020).

    The point is sought by `steps` projections onto the linearised boundary. A misclassified example is its
    own closest point. The result is mixed with clean cross-entropy, which gets `clean_weight`.
    """
    box = InputRange(bounds)

    def closest(logits: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        point = x
        for step in range(steps):
            point = point.detach().requires_grad_()
            margin = logit_margin(logits(point), y)
            (gradient,) = torch.autograd.grad(margin.sum(), point)
            point = point.detach()
            anchor = point.lerp(x, 1 / (1 + step))
            remaining = margin.detach() + (gradient * (anchor - point)).flatten(1).sum(1)
            point = step_to_plane(anchor, remaining, gradient, threat)
        return point

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        threat = Threat(norm, bounds=box.bounds)
        wide, logits = box.checked(x), partial(logits_at, local(model), dtype=x.dtype)
        with mode(model, training=False):
            point = closest(logits, wide, y, threat)
        clean = F.cross_entropy(logits_at(model, x), y, reduction="none")
        boundary = F.cross_entropy(logits(point), y, reduction="none")
        near = threat.norm.length(point - wide) < d_max
        return clean_weight * clean + (1 - clean_weight) * near * boundary

    return loss
