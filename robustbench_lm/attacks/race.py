"""Targeted PGD on (example, target class) pairs, which spends its steps where an example may still break."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, room_downhill, top_wrong_classes
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.config.settings import formerly
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat

#: Fewer pairs than this cost hardly less, since the calls' overhead takes over.
SMALLEST_CHUNK = 8

#: A round's steps, its pairs per chunk for each example in the race, and its ReLU smoothing.
Round = tuple[PositiveInt, PositiveFloat, NonNegativeFloat]
#: The same, and its noise.
NoisyRound = tuple[PositiveInt, PositiveFloat, NonNegativeFloat, NonNegativeFloat]
# Another random start mostly ends where the last one did; another smoothing finds another local minimum.
_ROUNDS = ((1, 1, 0.6), (3, 0.4, 0.6), (10, 0.1, 0.5), (25, 0.04, 0.2), (50, 0.03, 1.5))

#: With noise: the gradient's momentum, the share of the steps that have noise, the length of the first and the
#: last of those in eps, and the length of the first step without.
_MOMENTUM, _NOISY_SHARE, _FIRST_STEP, _LAST_STEP, _SETTLING_STEP = 0.7, 0.8, 0.9, 0.5, 0.3


def descend(
    model: Target,
    x: Tensor,
    y: Tensor,
    target_class: Tensor,
    threat: Threat,
    *,
    steps: int,
    smoothing: float,
    noise: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run PGD from a random start on the logit margin to `target_class`.

    Returns the last points, the least margin on the way [N], and which examples broke [N]. An example drops out
    when it breaks, and the rest are packed into full batches. Only the gradient's direction is used, so the
    scale of the logits cannot matter. The step and the ReLU smoothing shrink together.

    With `noise`, steps follow the gradient's running mean, and each adds Gaussian noise that starts at `noise`
    times eps and fades with the smoothing. That lets a point leave a poor local minimum.
    """
    points, broken = torch.empty_like(x), torch.zeros_like(y, dtype=torch.bool)
    least = torch.full_like(y, torch.inf, dtype=x.dtype)
    alive = torch.arange(len(x), device=x.device)
    point = threat.random_point(x)
    # A sparse step already moves its coordinates across the box, and the projection would remove dense noise.
    noise, stride = (0.0, 1) if threat.norm.is_sparse else (noise, 2)
    fading = math.ceil(_NOISY_SHARE * steps) if noise else steps
    mean = x.new_zeros(x.shape if noise else len(x))
    for step in range(steps + 1):
        decay = (1 + math.cos(math.pi * min(step, fading) / fading)) / 2
        if step < steps:
            logits, gradient = model.margin_gradient(point, y, target_class, smoothing=smoothing * decay**2)
        else:
            logits = model.logits(point)
        least[alive] = least[alive].minimum(logit_margin(logits, y, target_class))
        done = logit_margin(logits, y) < -model.clearance(logits)
        broken[alive] = done
        if step == steps or done.all():
            break
        if done.any():
            points[alive[done]] = point[done]
            keep = (~done).nonzero()[:, 0]
            alive, x, y, target_class, point, gradient, mean = (
                t.index_select(0, keep) for t in (alive, x, y, target_class, point, gradient, mean)
            )
        if not threat.norm.is_box:
            gradient = _inside_box(gradient, point, threat)
        if noise:
            mean.lerp_(threat.norm.dual.normalize(gradient), 1 - _MOMENTUM)
        if not noise:  # The first step spans the ball, so that where it starts hardly matters.
            direction, length = threat.norm.steepest(gradient), stride * threat.eps * decay
        elif step < fading:
            direction, length = _noisy_step(mean, threat, decay, noise), threat.eps
        else:
            left = (steps - step) / (steps - fading)
            direction, length = threat.norm.steepest(mean), _SETTLING_STEP * threat.eps * left**2
        point = threat.project(point.sub(direction, alpha=length), x)
    points[alive] = point
    return points, least, broken


def _noisy_step(mean: Tensor, threat: Threat, decay: float, noise: float) -> Tensor:
    """A step along `mean`, a gradient of dual length at most 1, with Gaussian noise, in units of eps.

    It keeps the gradient's proportions, so noise moves the coordinates that matter little and not the rest.
    """
    size = mean[0].numel()
    each = size ** (-1 / threat.norm.p)  # a coordinate of an even vector of length 1
    length = _LAST_STEP + (_FIRST_STEP - _LAST_STEP) * decay
    return torch.randn_like(mean).mul_(noise * decay * each).add_(mean, alpha=length * size * each**2)


def _inside_box(gradient: Tensor, point: Tensor, threat: Threat) -> Tensor:
    """The gradient without the coordinates where descent would leave the box, and so waste an L2 step."""
    return room_downhill(point, gradient.sign(), threat.box(point)).sign_().mul_(gradient)


class Pairs:
    """The (example, target class) pairs. Each is scored by its least logit margin over its clean one; 0 is broken."""

    def __init__(self, model: Target, x: Tensor, y: Tensor, threat: Threat, target_classes: int) -> None:
        self.model, self.x, self.y, self.threat = model, x, y, threat
        logits = model.logits(x)
        classes = top_wrong_classes(logits, y, target_classes)
        # Pairs are laid out class by class, so that ties in the score send the likeliest class first.
        self.example = torch.arange(len(x), device=x.device).repeat(classes.shape[1])
        self.target_class = classes.T.flatten()
        self.clean_margin = (
            logits[self.example, y[self.example]] - logits[self.example, self.target_class]
        ).clamp_min(1e-30)
        self.score = torch.ones_like(self.clean_margin)
        self.points, self.best = x.clone(), torch.full_like(y, torch.inf, dtype=x.dtype)

    def run_rounds(self, rounds: Iterable[NoisyRound], *, reach: float, budget: int) -> None:
        """Run every pair in the first round, and up to `budget` steps per example in each later one."""
        for number, (steps, share, smoothing, noise) in enumerate(rounds, 1):
            chunk = max(SMALLEST_CHUNK, math.ceil(share * len(self.x)))
            run = partial(self.run, steps=steps, smoothing=smoothing, noise=noise)
            if number == 1:
                self._run_round(run, chunk, reach=math.inf, most=len(self.score))
            else:
                self._run_round(run, chunk, reach=reach, most=max(chunk, budget * len(self.x) // steps))

    def _run_round(self, run: Callable[[Tensor], Tensor], chunk: int, *, reach: float, most: int) -> None:
        """Attack the lowest-scoring pairs, chunk by chunk, while a chunk breaks any or the next is within reach.

        A pair is within reach if `reach` times the largest gain of this round so far would break it. So the
        effort follows how much more steps are seen to help on this model, up to `most` pairs. Each chunk is
        twice the last, up to one pair per example.
        """
        waiting = self.score.argsort(stable=True)
        limit, gain = math.inf, 0.0
        while most > 0:
            waiting = waiting[self.best[self.example[waiting]] > -math.inf]
            pairs = waiting[: min(chunk, most)]
            pairs = pairs[self.score[pairs] <= limit]
            if not len(pairs):
                return
            waiting, before = waiting[len(pairs) :], self.score[pairs]
            run(pairs)
            most -= len(pairs)
            chunk = max(chunk, min(2 * chunk, len(self.x)))
            gain = max(gain, (before - self.score[pairs]).max().item())
            # The leaders are expected to break; breaks at the back of a chunk say that more will follow.
            late_breaks = (self.score[pairs[len(pairs) // 2 :]] == 0).any()
            limit = math.inf if late_breaks or reach == math.inf else reach * gain

    def run(self, pairs: Tensor, *, steps: int, smoothing: float, noise: float) -> Tensor:
        """Descend once on each of `pairs`, which may repeat, and keep the best. Returns the score of each run."""
        rows = self.example[pairs]
        points, margins, broken = descend(
            self.model,
            self.x[rows],
            self.y[rows],
            self.target_class[pairs],
            self.threat,
            steps=steps,
            smoothing=smoothing,
            noise=noise,
        )
        score = (margins / self.clean_margin[pairs]).nan_to_num(1.0).clamp_min(0)
        self.score.scatter_reduce_(0, pairs, score, "amin")
        score[broken] = -math.inf
        self.best.scatter_reduce_(0, rows, score, "amin")
        # One winner per example, as an indexed write with repeated rows has no defined order.
        leading = (score == self.best[rows]).nonzero()[:, 0]
        winners = torch.full_like(self.y, -1).scatter_reduce_(0, rows[leading], leading, "amax")
        winners = winners[winners >= 0]
        self.points[rows[winners]] = points[winners]
        return score.clamp_min(0)


@register.attack("race")
def race(
    *,
    target_classes: Annotated[PositiveInt, formerly("rivals")] = 9,
    rounds: Annotated[tuple[Round, ...], Field(min_length=1), formerly("heats")] = _ROUNDS,
    reach: NonNegativeFloat = 2.0,
    round_budget: Annotated[PositiveInt, formerly("heat_budget")] = 30,
) -> Attack:
    """Targeted PGD on each of the `target_classes` likeliest wrong classes, in rounds of growing length.

    Each of `rounds` gives its steps, its pairs per chunk for each example, and its ReLU smoothing. Every pair
    runs in the first round. A later one stops after `round_budget` steps per example. Every run starts at a
    random point, since a margin loss can leave the gradient at the input itself all but useless.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        pairs = Pairs(model, x, y, threat, target_classes)
        pairs.run_rounds(((*plain, 0.0) for plain in rounds), reach=reach, budget=round_budget)
        return pairs.points

    return attack
