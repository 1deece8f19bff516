"""Gradient estimators: wrappers of a `Target` that keep its decisions and change its logits or gradients.

They compose, as in `Jittered(Transferred(model, Heads(BPDA(surrogate, bridged=True), (0, 1), 2.0)), threat)`.
"""

from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from robustbench_lm.attacks.heads import head_recorder, mixture, with_decisions
from robustbench_lm.attacks.target import Target, as_logits, attempt, same_direction
from robustbench_lm.models.probe import ROUNDING
from robustbench_lm.threat import LINF, Threat

_TEMPERATURES = (2.0, 10.0)
_MOST_LEFT_OUT = 5


class GradientEstimator(Target):
    """Passes on the logits of `inner`. Calling it gives those too, so that other people's attacks can use it."""

    def __init__(self, inner: Target, **seed_terms: object) -> None:
        super().__init__(inner.model, inner.description, inner.batch_size, inner.passes)
        self.inner, self.has_gradients, self.seed_terms = inner, True, inner.seed_terms | seed_terms
        self.surrogate, self.scripted, self.width = inner.surrogate, inner.scripted, inner.width
        self.logit_rounding = inner.logit_rounding

    def forward(self, x: Tensor) -> Tensor:
        return self.differentiable_logits(x)

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        return self.inner.differentiable_logits(x, smoothing)

    def seed_name(self, attack: str) -> str:
        """Every result depends on this exact text."""
        terms = {"heads": (), "temperature": 1.0, "bridged": False, "borrowed": False, "jittered": False}
        listed = ", ".join(f"{name}={value}" for name, value in (terms | self.seed_terms).items())
        return f"{attack} View({listed})"


class BPDA(GradientEstimator):
    """The model's altered backward pass (Athalye et al. 2018). If `bridged`, it skips the preprocessing."""

    def __init__(self, inner: Target, *, bridged: bool) -> None:
        super().__init__(inner, bridged=bridged)
        self.bridged = bridged

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        return self._decided(x, *self.altered_pass(x, smoothing))


class Heads(GradientEstimator):
    """Takes the logits beneath a clamp or a vote: those of the heads at `positions`, mixed at `temperature`."""

    def __init__(self, inner: BPDA, positions: tuple[int, ...], temperature: float) -> None:
        super().__init__(inner, heads=positions, temperature=temperature)
        self.positions, self.temperature, self.logit_rounding = positions, temperature, ROUNDING

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        recorder = head_recorder(self.model, (len(x), self.description.width))
        out, beneath = self.inner.altered_pass(x, smoothing, recorder)
        if max(self.positions) < len(recorder.found):
            heads = [as_logits(recorder.found[position].to(out)) for position in self.positions]
            beneath = mixture(heads, self.temperature)
        return self._decided(x, out, beneath)


class Transferred(GradientEstimator):
    """Takes the logits and gradients of `surrogate`, a similar network.

    A model whose scores move with its batch keeps its own logits, since a point must be wrong by more than that.
    """

    def __init__(self, inner: Target, surrogate: Target) -> None:
        super().__init__(inner)
        self.surrogate: Target = surrogate
        self.logit_rounding = (inner if inner.description.batch_noise else surrogate).logit_rounding
        self.scripted = surrogate.scripted
        self.seed_terms = surrogate.seed_terms | {"borrowed": True}

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        logits = self.surrogate.differentiable_logits(x, smoothing)
        if self.description.batch_noise:
            return self.inner.logits(x.detach()) + (logits - logits.detach())
        with torch.no_grad():
            scores = self._two_columns(self._call(x.detach()))
        return with_decisions(logits, scores)


class Jittered(GradientEstimator):
    """Takes each smoothed gradient at a random valid point, as far off as the smoothing says, and smooths it more.

    The gradient at the input knows nothing of a move across a threshold, or across a coordinate's whole range.
    """

    def __init__(self, inner: Target, threat: Threat, *, with_logits: bool = True) -> None:
        super().__init__(inner, jittered=True)
        self.threat, self.with_logits = threat, with_logits
        self.rough = Jittered(inner.rough or inner, threat, with_logits=False) if with_logits else None

    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float | None = 0.0
    ) -> tuple[Tensor, Tensor]:
        if not smoothing:
            return self.inner.margin_gradient(x, y, target_class, smoothing=smoothing)
        point = self.threat.jitter(x, min(1, smoothing))
        smoothing = min(2, 4 * smoothing)
        if self.with_logits and self.width and 2 * len(x) <= self.batch_size and target_class is not None:
            both = torch.cat([x, point]), y.repeat(2), target_class.repeat(2)
            logits, gradient = self.inner.margin_gradient(*both, smoothing=smoothing)
            return logits[: len(x)], gradient[len(x) :]
        nearby, gradient = self.inner.margin_gradient(point, y, target_class, smoothing=smoothing)
        return self.logits(x) if self.with_logits else nearby, gradient


class Averaged(GradientEstimator):
    """Sums gradients at `samples` points, in which a coordinate moves by up to `radius` times its part of eps."""

    def __init__(self, inner: Target, threat: Threat, samples: int, radius: float) -> None:
        super().__init__(inner)
        self.threat, self.samples, self.radius = threat, samples, radius

    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float | None = 0.0
    ) -> tuple[Tensor, Tensor]:
        eps = self.radius * self.threat.eps / self.threat.norm.diameter((0, 1), x[0].numel())
        nearby = (replace(self.threat, norm=LINF, eps=eps).random_point(x) for _ in range(self.samples))
        gradients = (self.inner.margin_gradient(p, y, target_class, smoothing=smoothing)[1] for p in nearby)
        return self.logits(x), sum(gradients, torch.zeros_like(x))


class BlackBox(GradientEstimator):
    """The model with its gradients declared useless, for an attack that can also search without them."""

    def __init__(self, inner: Target) -> None:
        super().__init__(inner)
        self.has_gradients = False


def find_estimators(model: Target, x: Tensor, threat: Threat) -> list[Target]:
    """List the gradient estimators of `model` that differ around the few inputs `x` [N, ...]. A black box has none.

    A plain network has only itself. Preprocessing gives one that skips it, a tail one on the head beneath it, and
    an ensemble several on mixtures of its members.
    """
    points = torch.cat([x, threat.jitter(x, 0.15), x.lerp(x.roll(1, 0), 0.45)])
    points = points if len(x) > 2 else points[:: len(x)]  # so few inputs are large, and every pass counts
    heads = attempt(lambda: _agreeing_heads(model, points)) or ()
    mixtures = [(heads, temperature) for temperature in _TEMPERATURES[: len(heads)]]
    if 2 < len(heads) <= _MOST_LEFT_OUT:
        mixtures += [(tuple(h for h in heads if h != left_out), _TEMPERATURES[0]) for left_out in heads]
    candidates: list[Target] = [BPDA(model, bridged=not model.bridged)]
    candidates += (Heads(BPDA(model, bridged=b), *mixed) for mixed, b in product(mixtures, (False, True)))
    y = model.scores(points).argmax(1)
    own = model.margin_gradient(points, y)[1]
    found, gradients = ([model], [own]) if model.has_gradients or own.any() else ([], [])
    model.has_gradients = bool(found)
    for estimator in candidates:
        gradient = estimator.try_gradient(points, y)
        if gradient is None or not gradient.any() or any(same_direction(gradient, g) for g in gradients):
            continue
        found.append(estimator)
        gradients.append(gradient)
    return found


@torch.no_grad()
def _agreeing_heads(model: Target, points: Tensor) -> tuple[int, ...]:
    """The positions of the layers that mostly predict what the model does. None if its output is its only head."""
    agreeing, plain, width = [], True, model.description.width
    for batch in points.split(model.batch_size):
        recorder = head_recorder(model.model, (len(batch), width))
        with recorder:
            scores, heads = model(batch), recorder.found
        decisions = [head.argmax(1) if width > 1 else (head[:, 0] > 0).long() for head in heads]
        agreeing.append(torch.stack(decisions).to(scores.device) == scores.argmax(1))
        plain &= len(heads) == 1 and heads[0].to(scores).equal(scores[:, -width:])
    # Well above chance, since an ensemble's members disagree, and a tail may tie.
    shares = torch.cat(agreeing, 1).float().mean(1)
    return () if plain else tuple((shares > 0.3 + 0.6 / model.classes).nonzero()[:, 0].tolist())
