"""Runs of targeted PGD on (example, target class) pairs, which go where an example may still break."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_lm.attacks.fast_copy import FastCopy
from robustbench_lm.attacks.geometry import logit_margin, room_downhill, top_wrong_classes
from robustbench_lm.attacks.schedule import Schedule
from robustbench_lm.attacks.target import Target
from robustbench_lm.threat import Threat, per_example

#: Fewer pairs than this cost hardly less, since the calls' overhead takes over.
SMALLEST_CHUNK = 8
#: Up to this many values in an input, a call's overhead counts. Larger inputs get smaller chunks in proportion.
_SMALL_INPUT = 2**12


def chunk_scale(x: Tensor) -> float:
    """The factor on a least chunk size, for inputs as large as these."""
    return min(1, _SMALL_INPUT / x[0].numel())


def least_chunk(model: Target, scale: float = 1.0) -> int:
    """The fewest rows that are worth a call."""
    return max(model.width, math.ceil(scale * SMALLEST_CHUNK))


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
    when it breaks. In a wide batch it stands still instead, so that no step waits for the device. Only the
    gradient's direction is used, so the scale of the logits cannot matter.
    """
    points, least = torch.empty_like(x), torch.full_like(y, torch.inf, dtype=x.dtype)
    broken, alive = torch.zeros_like(y, dtype=torch.bool), torch.arange(len(x), device=x.device)
    point = threat.random_point(x) if start is None else start
    if threat.norm.is_sparse:  # whose projection would remove dense noise
        schedule = replace(schedule, noise=0)
    mean = x.new_zeros(x.shape if schedule.noise else len(x))
    for step in range(schedule.steps):
        rough = model.rough if schedule.may_be_rough(step) else None
        logits, gradient = (rough or model).margin_gradient(
            point, y, target_class, smoothing=schedule.smoothing_at(step)
        )
        if not rough:
            least.scatter_reduce_(0, alive, logit_margin(logits, y, target_class), "amin")
            if model.width:
                broken |= model.crossed(logits, y)
            elif (logit_margin(logits, y) < 0).any():  # most steps break none, and are spared the rest
                broken[alive] = done = model.crossed(logits, y)
                points[alive[done]] = point[done]
                if not len(keep := (~done).nonzero()[:, 0]):
                    return points, least, broken
                alive, x, y, target_class, point, gradient, mean = (
                    t.index_select(0, keep) for t in (alive, x, y, target_class, point, gradient, mean)
                )
        moved = _step(x, point, gradient, mean, threat, schedule, step)
        point = point.where(per_example(broken, x), moved) if model.width else moved
    logits = model.logits(point)
    least.scatter_reduce_(0, alive, logit_margin(logits, y, target_class), "amin")
    points[alive], broken[alive] = point, broken[alive] | model.crossed(logits, y)
    return points, least, broken


def _step(
    x: Tensor, point: Tensor, gradient: Tensor, mean: Tensor, threat: Threat, schedule: Schedule, step: int
) -> Tensor:
    """Move `point` downhill. With noise, that follows the gradient's running `mean`, which it updates."""
    if not threat.norm.is_box:
        gradient = _inside_box(gradient, point, threat)
    if schedule.noise:
        mean.lerp_(threat.norm.dual.normalize(gradient), schedule.newest_weight)
        direction, length = schedule.noisy_step(step, mean, threat)
    else:  # The first step spans the ball, so that its start hardly matters. A sparse one spans the box anyway.
        stride = 1 if threat.norm.is_sparse else 2
        direction, length = threat.norm.steepest(gradient), stride * threat.eps * schedule.decay(step)
    return threat.project(point.sub(direction, alpha=length), x)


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

    def screen(self, model: FastCopy, smoothing: float) -> None:
        """Give every pair one step. An example's classes share its start and that forward pass.

        The likeliest class goes first and alone, since it breaks most of what one step can.
        """
        count, schedule = len(self.x), Schedule(1, smoothing)
        self.run(torch.arange(count, device=self.x.device), schedule)
        others = torch.arange(count, len(self.example), count, device=self.x.device)[:, None]
        left = (self.best > -math.inf).nonzero()[:, 0]
        for rows in left.split(model.rows_per_call) if len(left) and len(others) else ():
            start, pairs = self.threat.random_point(self.x[rows]), others + rows
            gradient = model.margin_gradients(start, self.y[rows], self.target_class[pairs], smoothing)
            start, pairs = start.repeat(len(others), *[1] * (start.ndim - 1)), pairs.flatten()
            x, y = self.x[self.example[pairs]], self.y[self.example[pairs]]
            points = _step(x, start, gradient, gradient, self.threat, schedule, 0)
            logits = model.logits(points)
            self._note(
                pairs, points, logit_margin(logits, y, self.target_class[pairs]), model.crossed(logits, y)
            )

    def run_stage(self, schedule: Schedule, chunk: int, *, reach: float, most: int) -> None:
        """Attack the lowest-scoring pairs, chunk by chunk, while a chunk breaks any or the next is within reach.

        A pair is within reach if `reach` times the largest gain of this stage so far would break it. So the
        effort follows how much more steps are seen to help on this model, up to `most` pairs. Each chunk is
        twice the last, up to one pair per example. A wide batch is filled with further runs of the same pairs.
        """
        waiting = self.score.argsort(stable=True)
        limit, gain = math.inf, 0.0
        while most > 0:
            waiting = waiting[self.unbroken(waiting)]
            pairs = waiting[: min(chunk, most)]
            pairs = pairs if limit == math.inf else pairs[self.score[pairs] <= limit]
            if not len(pairs):
                return
            waiting, before = waiting[len(pairs) :], self.score[pairs]
            self.run(
                pairs.repeat(max(1, math.ceil(self.model.width / len(pairs))))[
                    : max(len(pairs), self.model.width)
                ],
                schedule,
            )
            most -= len(pairs)
            chunk = max(chunk, min(2 * chunk, len(self.x)))
            # The leaders are expected to break; breaks at the back of a chunk say that more will follow.
            late_breaks = bool((self.score[pairs[len(pairs) // 2 :]] == 0).any())
            if self.model.width and not (late_breaks or reach == math.inf):
                return
            gain = max(gain, (before - self.score[pairs]).max().item())
            limit = math.inf if late_breaks or reach == math.inf else reach * gain

    def run(self, pairs: Tensor, schedule: Schedule, start: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Descend once on each of `pairs`, which may repeat. Returns each run's score and last point."""
        rows = self.example[pairs]
        x, y, target_class = self.x[rows], self.y[rows], self.target_class[pairs]
        points, margins, broken = descend(self.model, x, y, target_class, self.threat, schedule, start)
        return self._note(pairs, points, margins, broken), points

    def _note(self, pairs: Tensor, points: Tensor, margins: Tensor, broken: Tensor) -> Tensor:
        score = (margins / self.clean_margin[pairs]).nan_to_num(1.0).clamp_min(0)
        self.score.scatter_reduce_(0, pairs, score, "amin")
        keep_best(self.best, self.points, self.example[pairs], score.masked_fill(broken, -math.inf), points)
        return score.masked_fill(broken, 0)


def keep_best(best: Tensor, kept: Tensor, rows: Tensor, score: Tensor, points: Tensor) -> None:
    """Write `score` into `best` and `points` into `kept`, at those of `rows` where it is the lowest so far."""
    best.scatter_reduce_(0, rows, score, "amin")
    # One winner per row, as an indexed write with repeated rows has no defined order.
    leading = torch.arange(len(rows), device=rows.device).where(score == best[rows], -1)
    winners = rows.new_full(best.shape, -1).scatter_reduce_(0, rows, leading, "amax")
    winners = winners[winners >= 0]
    kept[rows[winners]] = points[winners]
