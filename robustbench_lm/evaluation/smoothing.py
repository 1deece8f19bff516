"""Randomised smoothing (Cohen et al. 2019): a model behind Gaussian noise, and the certificate of its vote."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.random_models import Vote
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.stats import SMOOTHING_ALPHA
from robustbench_lm.threat import Constraints, get_norm

#: The most draws for one example, unless the protocol says otherwise.
MOST_DRAWS = 100_000
#: The draws at the first look, and the factor by which they grow from look to look.
_FIRST_LOOK, _GROWTH = 64, 1.4
#: The last look has this share of alpha, and the others share the rest.
_LAST_SHARE = 0.5
#: Sampling is given up for an eps once the chance that it will be certified seems to be below this: at the first
#: look, and at the last, by when going on costs the most.
_HOPELESS = 0.005, 0.05
#: A margin is settled once its bound is this share of the largest that it may yet reach.
_TIGHT = 0.9


def l2_share(norm: str, size: int) -> float:
    """The radius of the largest ball of that norm inside an L2 ball of radius 1, for inputs of `size` values."""
    return min(1.0, size ** (1 / get_norm(norm).p - 0.5))


class Noisy(nn.Module):
    """The model behind Gaussian noise of deviation `sigma`, which is not clipped. Fixed features get none."""

    def __init__(self, model: nn.Module, sigma: float, constraints: Constraints | None) -> None:
        super().__init__()
        self.model, self.sigma, self.constraints = model, sigma, constraints

    def forward(self, x: Tensor) -> Any:
        noise = torch.randn_like(x)
        if self.constraints:
            noise *= ~self.constraints.layout(x).fixed.view(x.shape[1:])
        return self.model(x.add(noise, alpha=self.sigma))


class SmoothingCertifier:
    """Bounds the share of draws that give the predicted class, on draws that did not choose it.

    It looks at the count after more and more draws, and stops once every eps is settled. The looks are fixed in
    advance and share alpha, so the bounds hold at all of them together.
    """

    complete = in_closed_form = False

    def __init__(self, model: Target, protocol: Protocol, sigma: float) -> None:
        self.vote, self.protocol, self.sigma = Vote(model, protocol.draws), protocol, sigma
        self.findings, self.known = list[AuditWarning](), dict[str, Tensor]()
        self.most = protocol.draws or MOST_DRAWS
        steps = range(math.ceil(math.log(self.most / _FIRST_LOOK, _GROWTH)))
        early = [draws for step in steps if (draws := int(_FIRST_LOOK * _GROWTH**step)) < self.most]
        self.looks = {draws: SMOOTHING_ALPHA * (1 - _LAST_SHARE) / len(early) for draws in early}
        self.looks[self.most] = SMOOTHING_ALPHA - sum(self.looks.values())
        #: Which examples [N] of the latest block have no class that is shown to get most of the draws.
        self.abstained = torch.zeros(0, dtype=torch.bool)

    def before_attacks(self, referee: Referee, advance: Callable[[float], None]) -> dict[str, Tensor]:
        x, correct = referee.x, referee.correct.cpu().numpy()
        within = {norm: l2_share(norm, x[0].numel()) for norm in self.protocol.norms}
        asked = [eps / within[norm] for norm, grid in self.protocol.budgets.items() for eps in grid]
        hits, radius = np.zeros(len(x)), np.full(len(x), -math.inf)
        rows, drawn = np.arange(len(x)), 0
        for draws, alpha in self.looks.items():
            chosen = torch.from_numpy(rows).to(x.device)
            counts = self.vote.count(x[chosen], draws - drawn).gather(1, referee.prediction[chosen, None])
            hits[rows], drawn = hits[rows] + counts[:, 0].cpu().numpy(), draws
            radius[rows] = np.maximum(radius[rows], self._radius(hits[rows], draws, alpha))
            found, hoped = radius[rows], self._hoped(hits[rows], draws)
            unsettled = (found <= 0) & (hoped > 0)
            for eps in asked:
                unsettled |= correct[rows] & (found <= eps) & (hoped > eps)
            if self.protocol.margins:
                unsettled |= correct[rows] & (hoped > 0) & (found < _TIGHT * hoped)
            if not len(rows := rows[unsettled]):
                break
        self.abstained = torch.from_numpy(radius <= 0)
        proved = torch.from_numpy(radius.clip(0) * correct).to(x.device)
        return {norm: proved * share for norm, share in within.items()}

    def after_attacks(self, referee: Referee, lower: dict[str, Tensor]) -> dict[str, Tensor]:
        """Both a radius and a vote can be wrong by chance. Where they contradict each other, the radius gives way."""
        return {norm: radii.minimum(referee.distance[norm]) for norm, radii in lower.items()}

    def _radius(self, hits: np.ndarray, draws: int, alpha: float) -> np.ndarray:
        """The L2 radius that Clopper and Pearson's lower bound gives. It is not positive where that is half or less."""
        share = special.betaincinv(np.maximum(hits, 1e-9), draws - hits + 1, alpha)
        return self.sigma * special.ndtri(share)

    def _hoped(self, hits: np.ndarray, draws: int) -> np.ndarray:
        """The radius at the last look, if the draws to come are as good as these still allow."""
        hopeless = np.interp(math.sqrt(draws / self.most), (0, 1), _HOPELESS)
        best = special.betaincinv(hits + 0.5, draws - hits + 0.5, 1 - hopeless)
        return self._radius(hits + best * (self.most - draws), self.most, self.looks[self.most])
