"""The box margin: the logit margin at the worst point of a ball within the input box, to first order."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import room_downhill
from robustbench_lm.losses.adversarial import Budgets, InputRange
from robustbench_lm.losses.basic import Loss, Share, ramp
from robustbench_lm.losses.calls import logits_at, taking_gradients, twice_differentiable
from robustbench_lm.losses.gradients import per_example_gradients
from robustbench_lm.registry import register
from robustbench_lm.threat import NormName, Threat

_NEWTON_STEPS = 3


@register.loss("box-margin")
def box_margin(
    *,
    norm: NormName = "linf",
    eps: NonNegativeFloat = 0.1,
    k: NonNegativeFloat = 1.2,
    noise: NonNegativeFloat = 0.0,
    other_norms: Budgets | None = None,
    warmup: Share = 0.2,
    bounds: tuple[float, float] = (0.0, 1.0),
) -> Loss:
    """Cross-entropy of the logit margin less `k` times the most that its linearisation can fall within eps.

    It needs a smooth activation such as GELU, and makes no adversarial example. `noise` first moves each input at
    random by up to that many times eps. `other_norms`, such as `{"l2": 1.5}`, adds balls in further norms, and
    each example's worst one counts.
    """
    box = InputRange(bounds)

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        threats, wide = box.threats(norm, eps, other_norms, ramp(progress, warmup)), box.checked(x)
        if noise:
            wide = (wide + noise * threats[0].eps * threats[0].norm.random_step(wide)).clamp_(*box.bounds)
        centre = _centre(wide, threats[0]).requires_grad_()
        with twice_differentiable(model):
            logits = logits_at(model, centre, x.dtype)
        margin = logits.gather(1, y[:, None])[:, 0] - logits.scatter(1, y[:, None], -torch.inf).logsumexp(1)
        with per_example_gradients(logits, differentiable=True):
            (gradient,) = torch.autograd.grad(margin.sum(), centre, create_graph=True)
        moves = (centre.detach() - _lowest_point(wide, gradient.detach(), threat) for threat in threats)
        fall = torch.stack([(gradient * move).flatten(1).sum(1) for move in moves]).amax(0)
        return F.softplus(k * fall - margin)

    return loss


def _centre(x: Tensor, threat: Threat) -> Tensor:
    """The centre of the largest cube in the ball, once the box has cut it.

    A pixel on the bound can move one way only, and a net linearised there learns to be flat at just that value.
    """
    (low, high), reach = threat.bounds, threat.eps / x.shape[1:].numel() ** (1 / threat.norm.p)
    return ((x - reach).clamp_min(low) + (x + reach).clamp_max(high)) / 2


def _lowest_point(x: Tensor, gradient: Tensor, threat: Threat) -> Tensor:
    """The point of the ball and the box at which a linear function with that gradient is lowest."""
    direction = gradient.sign()
    slope, room = gradient.abs().flatten(1), room_downhill(x, direction, threat.bounds).flatten(1)
    if not threat.norm.is_box:
        slope, room = slope.double(), room.double()
    move = threat.norm.best_move(slope, room, slope.new_full((len(x),), threat.eps), _NEWTON_STEPS)
    return x - direction * move.to(x.dtype).view(x.shape)
