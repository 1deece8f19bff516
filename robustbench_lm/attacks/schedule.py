"""How the step, the ReLU smoothing and the noise change over one run of projected descent."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustbench_lm.threat import Threat

#: The length in eps of the first and the last step that has noise.
_FIRST_STEP, _LAST_STEP = 0.9, 0.5
#: A run with noise ends in steps without: this share of them all, and no more than this many.
_SETTLING_SHARE, _MOST_SETTLING = 0.4, 20
#: Up to these lengths, a run has no momentum, and starts to settle with a step of a whole eps.
_NO_MOMENTUM, _SHORT_RUN = 8, 24
_ROUGH_SHARE = 0.65


@dataclass(frozen=True)
class Schedule:
    """A run of `steps` steps, whose length falls along a half cosine.

    The ReLU `smoothing` falls with it, to the power `narrowing`. With `noise`, steps follow the gradient's running
    mean and add Gaussian noise, which starts at `noise` times eps and fades. That lets a point leave a poor local
    minimum.
    """

    steps: int
    smoothing: float
    noise: float = 0.0
    narrowing: int = 2

    @property
    def fading_steps(self) -> int:
        """The steps over which the smoothing and the noise fall to zero."""
        return self.steps - (min(int(_SETTLING_SHARE * self.steps), _MOST_SETTLING) if self.noise else 0)

    @property
    def newest_weight(self) -> float:
        """The weight of the newest gradient in the running mean. A longer run can afford to average more."""
        return min(1, (_NO_MOMENTUM / self.steps) ** 0.5)

    def decay(self, step: int) -> float:
        return (1 + math.cos(math.pi * min(step, self.fading_steps) / self.fading_steps)) / 2

    def may_be_rough(self, step: int) -> bool:
        """Whether that step can do with an inexact gradient and no logits. The last steps and every fourth cannot."""
        return step < _ROUGH_SHARE * self.steps and step % 4 != 3

    def smoothing_at(self, step: int) -> float:
        return self.smoothing * self.decay(step) ** self.narrowing

    def noisy_step(self, step: int, mean: Tensor, threat: Threat) -> tuple[Tensor, float]:
        """The move uphill for `mean` [N, ...], a gradient of dual length at most 1, as a vector and its factor.

        While there is noise the move keeps the gradient's proportions, so that noise shifts the coordinates that
        matter little and not the rest. With little noise it is shorter, so that the point stays near its start.
        """
        if step >= self.fading_steps:
            left = (self.steps - step) / (self.steps - self.fading_steps)
            first = min(1, self.noise, (_SHORT_RUN / self.steps) ** 2) ** 0.5
            return threat.norm.steepest(mean), first * threat.eps * left**2
        decay, size = self.decay(step), mean[0].numel()
        each = size ** (-1 / threat.norm.p)  # a coordinate of an even vector of length 1
        length = (_LAST_STEP + (_FIRST_STEP - _LAST_STEP) * decay) * min(1, self.noise) ** 0.5
        noise = torch.randn_like(mean).mul_(self.noise * decay * each)
        return noise.add_(mean, alpha=length * size * each**2), threat.eps
