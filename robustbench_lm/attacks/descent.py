"""Runs of targeted PGD on (example, target class) pairs, which go where an example may still break."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, room_downhill, top_wrong_classes
from robustbench_lm.attacks.schedule import Schedule
from robustbench_lm.attacks.target import Target
from robustbench_lm.threat import Threat

#: Fewer pairs than this cost hardly less, since the calls' overhead takes over.
SMALLEST_CHUNK = 8
#: Up to this many values in an input, a call's overhead counts. Larger inputs get smaller chunks in proportion.
_SMALL_INPUT = 2**12


def chunk_scale(x: Tensor) -> float:
    """The factor on a least chunk size, for inputs as large as these."""
    return min(1, _SMALL_INPUT / x[0].numel())


def descend(
    model: Target,
    x: Tensor,
    y: Tensor,
    target_class: Tensor,
    threat: Threat,
    schedule: Schedule,
    start: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run PGD on the logit margin to `target_class`, from `start` or else from a random point.

    Returns the last points, the least margin on the way [N], and which examples broke [N]. An example drops out
    when it breaks, and the rest are packed into full batches. Only the gradient's direction is used, so the
    scale of the logits cannot matter.
    """
    points, broken = torch.empty_like(x), torch.zeros_like(y, dtype=torch.bool)
    least = torch.full_like(y, torch.inf, dtype=x.dtype)
    alive = torch.arange(len(x), device=x.device)
    point = threat.random_point(x) if start is None else start
    # A sparse step already moves its coordinates across the box, and the projection would remove dense noise.
    schedule, stride = (replace(schedule, noise=0), 1) if threat.norm.is_sparse else (schedule, 2)
    mean = x.new_zeros(x.shape if schedule.noise else len(x))
    for step in range(schedule.steps + 1):
        if step < schedule.steps:
            smoothing = schedule.smoothing_at(step)
            logits, gradient = model.margin_gradient(point, y, target_class, smoothing=smoothing)
        else:
            logits = model.logits(point)
        least[alive] = least[alive].minimum(logit_margin(logits, y, target_class))
        margin = logit_margin(logits, y)
        if (margin < 0).any():  # most steps break none, and are spared the rest
            broken[alive] = done = margin < -model.clearance(logits)
            if step == schedule.steps or done.all():
                break
            points[alive[done]] = point[done]
            keep = (~done).nonzero()[:, 0]
            alive, x, y, target_class, point, gradient, mean = (
                t.index_select(0, keep) for t in (alive, x, y, target_class, point, gradient, mean)
            )
        elif step == schedule.steps:
            break
        if not threat.norm.is_box:
            gradient = _inside_box(gradient, point, threat)
        if schedule.noise:
            mean.lerp_(threat.norm.dual.normalize(gradient), schedule.newest_weight)
            direction, length = schedule.noisy_step(step, mean, threat)
        else:  # The first step spans the ball, so that where it starts hardly matters.
            direction, length = threat.norm.steepest(gradient), stride * threat.eps * schedule.decay(step)
        point = threat.project(point.sub(direction, alpha=length), x)
    points[alive] = point
    return points, least, broken


def _inside_box(gradient: Tensor, point: Tensor, threat: Threat) -> Tensor:
    """The gradient without the coordinates where descent would leave the box, and so waste an L2 step."""
    return room_downhill(point, gradient.sign(), threat.box(point)).sign_().mul_(gradient)


class TargetedRuns:
    """Scores each (example, target class) pair by its least logit margin so far over its clean one; 0 is broken."""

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

    def unbroken(self, pairs: Tensor) -> Tensor:
        """Whether the example of each of `pairs` is still unbroken."""
        return self.best[self.example[pairs]] > -math.inf

    def run_stage(self, schedule: Schedule, chunk: int, *, reach: float, most: int) -> None:
        """Attack the lowest-scoring pairs, chunk by chunk, while a chunk breaks any or the next is within reach.

        A pair is within reach if `reach` times the largest gain of this stage so far would break it. So the
        effort follows how much more steps are seen to help on this model, up to `most` pairs. Each chunk is
        twice the last, up to one pair per example.
        """
        waiting = self.score.argsort(stable=True)
        limit, gain = math.inf, 0.0
        while most > 0:
            waiting = waiting[self.unbroken(waiting)]
            pairs = waiting[: min(chunk, most)]
            pairs = pairs[self.score[pairs] <= limit]
            if not len(pairs):
                return
            waiting, before = waiting[len(pairs) :], self.score[pairs]
            self.run(pairs, schedule)
            most -= len(pairs)
            chunk = max(chunk, min(2 * chunk, len(self.x)))
            gain = max(gain, (before - self.score[pairs]).max().item())
            # The leaders are expected to break; breaks at the back of a chunk say that more will follow.
            late_breaks = (self.score[pairs[len(pairs) // 2 :]] == 0).any()
            limit = math.inf if late_breaks or reach == math.inf else reach * gain

    def run(self, pairs: Tensor, schedule: Schedule, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Descend once on each of `pairs`, which may repeat. Returns each run's score and last point."""
        rows = self.example[pairs]
        x, y, target_class = self.x[rows], self.y[rows], self.target_class[pairs]
        points, margins, broken = descend(self.model, x, y, target_class, self.threat, schedule, start)
        score = (margins / self.clean_margin[pairs]).nan_to_num(1.0).clamp_min(0)
        self.score.scatter_reduce_(0, pairs, score, "amin")
        score[broken] = -math.inf
        keep_best(self.best, self.points, rows, score, points)
        return score.clamp_min(0), points


def keep_best(best: Tensor, kept: Tensor, rows: Tensor, score: Tensor, points: Tensor) -> None:
    """Write `score` into `best` and `points` into `kept`, at those of `rows` where it is the lowest so far."""
    best.scatter_reduce_(0, rows, score, "amin")
    # One winner per row, as an indexed write with repeated rows has no defined order.
    leading = (score == best[rows]).nonzero()[:, 0]
    winners = rows.new_full(best.shape, -1).scatter_reduce_(0, rows[leading], leading, "amax")
    winners = winners[winners >= 0]
    kept[rows[winners]] = points[winners]
