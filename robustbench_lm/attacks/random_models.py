"""A model that is random at inference: its mean for the attacks, and its majority vote for the referee."""

import math

import torch
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, top_wrong_classes
from robustbench_lm.attacks.gradient_estimators import GradientEstimator
from robustbench_lm.attacks.target import Target, fresh_draws, input_gradient
from robustbench_lm.threat import TINY

#: How many draws are averaged by default, and at most.
DRAWS, _MOST_DRAWS = 16, 64
#: A vote is clear once one class leads another by so many standard errors.
_CLEAR = 3.0
#: A close vote goes on to so many times its first draws.
_CLOSE_VOTE = 256


def _draws(model: Target, x: Tensor, count: int, smoothing: float | None) -> Tensor:
    """The logits [count, N, K] of so many fresh draws."""
    with fresh_draws():
        if model.description.random == "by row" and len(x) * count <= model.batch_size:
            return model.differentiable_logits(torch.cat([x] * count), smoothing).unflatten(0, (count, -1))
        return torch.stack([model.differentiable_logits(x, smoothing) for _ in range(count)])


class Expectation(GradientEstimator):
    """The mean of the logits over fresh draws (Athalye et al. 2018). `x` holds a few inputs.

    An attack has crossed the boundary only once the draws agree and their mean is beyond its noise.
    """

    def __init__(self, inner: Target, x: Tensor, draws: int | None) -> None:
        super().__init__(inner)
        self.has_gradients, self.draws = inner.has_gradients, max(2, min(draws or DRAWS, _MOST_DRAWS))
        self.batch_size = max(1, inner.batch_size // self.draws)
        with torch.no_grad():
            each = torch.cat([_draws(inner, part, self.draws, 0.0) for part in x.split(self.batch_size)], 1)
        leaders = each.gather(2, each.mean(0).topk(2).indices.expand(self.draws, -1, -1))
        error = leaders.diff().std(0).median().item() / math.sqrt(self.draws)
        self.logit_rounding = max(inner.logit_rounding, 2 * error)

    def _logits(self, x: Tensor, smoothing: float | None) -> Tensor:
        return self._mean(_draws(self.inner, x, self.draws, smoothing))

    def _mean(self, each: Tensor) -> Tensor:
        mean = each.mean(0)
        top, leader = mean.detach().topk(2)
        agreed = (each.argmax(2) == leader[:, 0]).float().mean(0) >= 0.85
        excess = (top[:, 0] - top[:, 1] - self.logit_rounding).clamp_min(0) * ~agreed
        return mean.scatter_add(1, leader[:, :1], -excess[:, None])

    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float | None = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The draws that are not yet fooled weigh the most, since it takes a majority."""
        logits, gradients = [], []
        for start in range(0, len(x), self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = x[rows].detach().requires_grad_()
            with torch.enable_grad():
                each = _draws(self.inner, batch, self.draws, smoothing)
                logits.append(self._mean(each.detach()))
                towards = (
                    top_wrong_classes(logits[-1], y[rows], 1)[:, 0]
                    if target_class is None
                    else target_class[rows]
                )
                classes = (of.repeat(self.draws) for of in (y[rows], towards))
                margins = logit_margin(each.flatten(0, 1), *classes).view(self.draws, -1)
                weights = (margins / margins.std(0).clamp_min(TINY)).detach().clamp(-4, 4).sigmoid()
                gradients.append(input_gradient(margins * weights / weights.sum(0), batch))
        return torch.cat(logits), torch.cat(gradients)


class Vote(Target):
    """The majority vote over fresh draws. Its `scores` are counts, and calling it gives the log of their shares."""

    def __init__(self, inner: Target, draws: int | None) -> None:
        super().__init__(inner.model, inner.description, inner.batch_size, inner.passes)
        self.inner, self.first = inner, min(draws or DRAWS, _MOST_DRAWS)
        self.most = max(_CLOSE_VOTE * self.first, draws or 0)

    def forward(self, x: Tensor) -> Tensor:
        counts = self.scores(x)
        return (counts / counts.sum(1, keepdim=True)).clamp_min(TINY).log()

    def count(self, x: Tensor, draws: int) -> Tensor:
        """How many of so many fresh draws give each class [N, K]."""

        def of_batch(batch: Tensor) -> Tensor:
            counts = batch.new_zeros(len(batch), self.classes)
            at_once = self.batch_size // len(batch) if self.description.random == "by row" else 1
            for done in range(0, draws, at_once):
                copies = min(at_once, draws - done)
                answers = self.inner.scores(torch.cat([batch] * copies)).argmax(1).view(copies, -1).T
                counts.scatter_add_(1, answers, torch.ones_like(answers, dtype=counts.dtype))
            return counts

        with fresh_draws():
            return self.in_batches(of_batch, x)

    def scores(self, x: Tensor) -> Tensor:
        """Each input's draws double until its vote is clear."""
        counts, drawn = self.count(x, self.first), self.first
        rows = torch.arange(len(x), device=x.device)
        while drawn < self.most:
            rows = rows[~_leads(*counts[rows].topk(2).values.T)]
            if not len(rows):
                break
            counts[rows] += self.count(x[rows], more := min(drawn, self.most - drawn))
            drawn += more
        return counts

    def misclassified(self, scores: Tensor, y: Tensor) -> Tensor:
        """Whether a wrong class clearly wins, and so would win another vote."""
        own = scores.gather(1, y[:, None])[:, 0]
        return _leads(own - logit_margin(scores, y), own)


def _leads(first: Tensor, second: Tensor) -> Tensor:
    return first - second >= _CLEAR * (first + second).sqrt()
