"""Corruptions at five severities, in the manner of Hendrycks and Dietterich 2019, and their mean."""

from functools import lru_cache
from typing import ClassVar, Literal

import torch
from torch import Tensor

from robustbench_lm.registry import register
from robustbench_lm.seeds import generator
from robustbench_lm.threat_models.base import ImageThreat, require_whole

SEVERITIES = 5
#: How many different runs of random numbers there are for an input to get. It is a prime.
_RUNS = 1_048_573


class Corruption(ImageThreat):
    """A claim is a severity, and `strengths` has the setting that `corrupt` gets at each."""

    level_format, unit, scored_alone = "severity {}", "severity", True
    strengths: ClassVar[tuple[float, ...]]

    def check(self, level: float) -> None:
        super().check(level)
        require_whole(level, 1, SEVERITIES, "a severity")

    def claims(self, level: float) -> Tensor | None:
        return None if self.members else torch.arange(1, int(level) + 1)

    def change(self, images: Tensor, claim: Tensor) -> Tensor:
        severities = claim.unique().tolist()
        if len(severities) == 1:
            return self.corrupt(images, self.strengths[severities[0] - 1])
        changed = torch.empty_like(images)
        for severity in severities:
            changed[claim == severity] = self.corrupt(images[claim == severity], self.strengths[severity - 1])
        return changed

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        raise NotImplementedError

    @property
    def scale(self) -> float:
        """The factor on a length that is set for 32 pixels. It grows more slowly than the image does."""
        return (min(self.space.image_size) / 32) ** 0.75


@register.threat("corruptions")
class Corruptions(Corruption):
    """All nine corruptions, and their mean."""

    title = "Corruptions"
    members = (
        *("gaussian-noise", "shot-noise", "impulse-noise", "blur", "motion-blur"),
        *("brightness", "contrast", "pixelate", "jpeg"),
    )


def own_number(x: Tensor) -> Tensor:
    """A whole number [N] that depends on each input's content, and not on its batch, its place or the device."""
    bits = x.float().flatten(1).contiguous().view(torch.int32)
    odd = _numbers("whole", bits.shape[1], x.device)[: bits.shape[1]]
    return ((bits * odd) >> 7).sum(1, dtype=torch.int32).long() % _RUNS


def own_noise(x: Tensor, kind: Literal["normal", "uniform"]) -> Tensor:
    """Random numbers like `x`. Each input gets those that start at its `own_number` in one fixed sequence."""
    size = x.shape[1:].numel()
    return _numbers(kind, size, x.device).unfold(0, size, 1).index_select(0, own_number(x)).view(x.shape)


@lru_cache(maxsize=3)
def _numbers(kind: str, size: int, device: torch.device) -> Tensor:
    random = generator(0, "corruption", kind)
    if kind == "whole":
        return (torch.randint(2**31, (size,), generator=random, dtype=torch.int32) | 1).to(device)
    return (torch.randn if kind == "normal" else torch.rand)(_RUNS + size, generator=random).to(device)
