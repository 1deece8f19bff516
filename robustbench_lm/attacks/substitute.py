"""A black-box attack that trains a substitute for the model, and follows its gradients."""

import math

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import logit_margin
from robustbench_lm.attacks.gradient_estimators import GradientEstimator
from robustbench_lm.attacks.heads import with_decisions
from robustbench_lm.attacks.multi_targeted import MultiTargetedPGD
from robustbench_lm.attacks.stages import Stage
from robustbench_lm.attacks.target import Attack, Target, input_gradient
from robustbench_lm.registry import register
from robustbench_lm.threat import Threat

_LONGEST_SIDE = 32
_WIDTH, _BATCH = 256, 256
#: The most input values that are kept to train on.
_KEPT_VALUES = 2**26
_STAGES = Stage(steps=5, share=1, smoothing=0), Stage(steps=20, share=0.3, smoothing=0)


class _Substitute(GradientEstimator):
    """Takes the gradient of a small network, which learns from every answer that the model gives."""

    def __init__(self, model: Target, x: Tensor, threat: Threat) -> None:
        super().__init__(model)
        low, high = threat.box(x)
        self.low, self.high = (low + 0 * x).amin(0), (high + 0 * x).amax(0)
        self.points: list[Tensor] = []
        self.answers: list[Tensor] = []
        self.size = self._features(x[:1]).shape[1]
        layers = [nn.Linear(self.size, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()]
        self.net = nn.Sequential(*layers, nn.Linear(_WIDTH, model.classes)).to(x.device)
        self.labels_only = len(model.logits(threat.random_point(x[:64])).unique()) <= 2 * model.classes

    def _features(self, x: Tensor) -> Tensor:
        x = (x - (self.low + self.high) / 2) * (4 / (self.high - self.low)).nan_to_num(0, 0)
        if x.ndim == 4 and max(x.shape[2:]) > _LONGEST_SIDE:
            x = F.adaptive_avg_pool2d(x, _LONGEST_SIDE)
        return x.flatten(1)

    def ask(self, x: Tensor) -> Tensor:
        """Query the model, and keep the answer to learn from."""
        self.points.append(self._features(x))
        self.answers.append(self.inner.logits(x))
        return self.answers[-1]

    @torch.enable_grad()
    def fit(self, steps: int) -> None:
        points, answers = (
            torch.cat(kept)[-(_KEPT_VALUES // self.size) :] for kept in (self.points, self.answers)
        )
        self.points, self.answers = [points], [answers]
        wanted = answers.clamp_min(answers.topk(min(10, answers.shape[1])).values[:, -1:])
        wanted = (wanted - wanted.mean(1, keepdim=True)) / wanted.std(1).mean().clamp_min(1e-30)
        optimizer = torch.optim.Adam(self.net.parameters(), fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 2e-3 * (1 + math.cos(math.pi * step / steps))
            rows = torch.randint(len(points), (_BATCH,), device=points.device)
            out = self.net(points[rows])
            loss = (
                F.cross_entropy(out, answers[rows].argmax(1))
                if self.labels_only
                else F.mse_loss(out, wanted[rows])
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    def logits(self, x: Tensor) -> Tensor:
        answer = self.ask(x)
        with torch.no_grad():
            return with_decisions(self.net(self._features(x)), answer) if self.labels_only else answer

    @torch.enable_grad()
    def margin_gradient(
        self, x: Tensor, y: Tensor, target_class: Tensor | None = None, *, smoothing: float | None = 0.0
    ) -> tuple[Tensor, Tensor]:
        point = x.detach().requires_grad_()
        return self.logits(x), input_gradient(
            logit_margin(self.net(self._features(point)), y, target_class), point
        )


@register.attack("substitute", gradient_free=True)
def substitute(*, rounds: PositiveInt = 4, queries: PositiveInt = 100, steps: PositiveInt = 500) -> Attack:
    """Train a copy of the model on its answers, and attack it with the copy's gradients (Papernot et al. 2017).

    Labels are enough. Each of `rounds` asks about `queries` points per example, on both sides of the boundary, trains
    for `steps` steps, and attacks. The attack's own points are learnt from too.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        copy, best = _Substitute(model, x, threat), x.clone()
        pgd = MultiTargetedPGD(_STAGES, target_classes=4)
        rows, toward = torch.arange(len(x), device=x.device), x
        for _ in range(rounds):
            for _ in range(queries):
                share = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device)
                other = x.lerp(x[torch.randperm(len(x))], share)
                along = x.lerp(toward, 0.5 + 2 * share)
                centre = along.where(torch.rand_like(share) < 0.7 * (toward is not x), other)
                copy.ask(threat.random_point(threat.random_point(centre.clamp(*threat.box(centre)))))
            copy.fit(steps)
            best[rows] = pgd(copy, x[rows], y[rows], threat=threat)
            logits, toward = model.logits(best), best
            rows = (~model.crossed(logits, y)).nonzero()[:, 0]
            if not len(rows):
                break
        return best

    return attack
