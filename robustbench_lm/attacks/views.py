"""Find the ways to attack a model beneath what is wrapped around it, and test whether their gradients are true."""

from itertools import product

import torch
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, top_wrong_classes
from robustbench_lm.attacks.heads import recording_heads
from robustbench_lm.attacks.target import Target, View, attempt, same_direction
from robustbench_lm.threat import L2, LINF, Threat

_TEMPERATURES = (2.0, 10.0)
_MOST_LEFT_OUT = 5
_DIRECTIONS = 6
#: Steps for finite differences, as shares of the input range. The larger are for models that round.
_STEPS = (3e-4, 1e-2, 5e-2)
#: A gradient is trusted if its cosine with the finite differences is at least this, on average.
TRUSTED = 0.85


def find_views(model: Target, x: Tensor, threat: Threat) -> list[Target]:
    """List the views of `model` whose gradients differ around the few inputs `x` [N, ...]. A black box has none.

    A plain network has only itself. Preprocessing gives a view that skips it, a tail one on the head beneath it, and
    an ensemble several on mixtures of its members.
    """
    points = torch.cat([x, threat.jitter(x, 0.15), x.lerp(x.roll(1, 0), 0.45)])
    points = points if len(x) > 2 else points[:: len(x)]  # so few inputs are large, and every pass counts
    heads = attempt(lambda: _heads(model, points)) or ()
    outputs = [((), 1.0), *((heads, t) for t in _TEMPERATURES[: len(heads)])]
    if 2 < len(heads) <= _MOST_LEFT_OUT:
        outputs += [(tuple(h for h in heads if h != left_out), _TEMPERATURES[0]) for left_out in heads]
    y = model.scores(points).argmax(1)
    own = model.margin_gradient(points, y)[1]
    found, gradients = ([model], [own]) if model.has_gradients or own.any() else ([], [])
    model.has_gradients = bool(found)
    for (mixed, temperature), bridged in product(outputs, (False, True)):
        view = model.through(View(mixed, temperature, bridged))
        gradient = None if view.view == model.view else view.try_gradient(points, y)
        if (
            gradient is not None
            and gradient.any()
            and not any(same_direction(gradient, g) for g in gradients)
        ):
            found.append(view)
            gradients.append(gradient)
    return found


@torch.no_grad()
def _heads(model: Target, points: Tensor) -> tuple[int, ...]:
    """The positions of the layers that mostly predict what the model does. None if its output is its only head."""
    agreeing, plain, width = [], True, model.description.width
    for batch in points.split(model.batch_size):
        with recording_heads(model.model, (len(batch), width)) as heads:
            scores = model(batch)
        decisions = [head.argmax(1) if width > 1 else (head[:, 0] > 0).long() for head in heads]
        agreeing.append(torch.stack(decisions).to(scores.device) == scores.argmax(1))
        plain &= len(heads) == 1 and heads[0].to(scores).equal(scores[:, -width:])
    # Well above chance, since an ensemble's members disagree, and a tail may tie.
    shares = torch.cat(agreeing, 1).float().mean(1)
    return () if plain else tuple((shares > 0.3 + 0.6 / model.classes).nonzero()[:, 0].tolist())


def gradient_agreement(model: Target, views: list[Target], x: Tensor, y: Tensor, threat: Threat) -> float:
    """Compare gradients near the points `x` [N, ...] with finite differences in random directions.

    Returns the mean cosine between the two, for the best of the views. A flat logit counts as 0.
    """
    best, (low, high) = 0.0, threat.box(x)
    # A range that is vast beside the budget belongs to a table's largest feature, and not to all.
    span = (high - low + torch.zeros_like(x)).clamp_max(100 * threat.eps)
    for step, view in product(_STEPS, views):
        # Away from `x` itself, since attacks end on the kinks of a ReLU network.
        centre = (x + min(30 * step, 0.03) * span * LINF.random_step(x)).clamp(low, high)
        target_class = top_wrong_classes(view.logits(centre), y, 1)[:, 0]
        gradient = view.margin_gradient(centre, y, target_class)[1]
        moves = step * span * torch.randn(_DIRECTIONS, *x.shape, device=x.device).sign()
        up, down = ((centre + sign * moves).clamp(low, high) for sign in (1, -1))
        change = _change(view.lender or view, up, down)
        classes = y.repeat(_DIRECTIONS), target_class.repeat(_DIRECTIONS)
        measured = logit_margin(change, *classes).view(_DIRECTIONS, -1)
        cosine = _cosine(measured, (gradient * (up - down)).flatten(2).sum(2))
        if view.lender:  # whose logits must also move as the model's do
            own = logit_margin(_change(model, up, down), *classes).view(_DIRECTIONS, -1)
            cosine = cosine.minimum(_cosine(own, measured))
        moving = (change.view(_DIRECTIONS, len(x), -1) != 0).any(0)
        alive = moving.gather(1, torch.stack([y, target_class], 1)).sum(1) >= (2 if view.classes > 2 else 1)
        best = max(best, (cosine * alive).mean().item())
        if best >= TRUSTED:
            break
    return best


def _change(model: Target, up: Tensor, down: Tensor) -> Tensor:
    return model.logits(up.flatten(0, 1)) - model.logits(down.flatten(0, 1))


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    """For each example, the cosine between two sets of changes [directions, N]."""
    return (L2.normalize(a.T.double()) * L2.normalize(b.T.double())).sum(1).nan_to_num(0)
