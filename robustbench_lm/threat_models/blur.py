"""Blur, from a lens out of focus and from a moving camera."""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.registry import register
from robustbench_lm.threat_models.corruption import Corruption, own_number

_DIRECTIONS = 16


@register.threat("blur")
class Blur(Corruption):
    """Gaussian blur."""

    title, strengths = "Blur", (0.5, 0.7, 0.9, 1.2, 1.6)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        down, across = (_gaussian(side, strength * self.scale, images.device) for side in images.shape[2:])
        return down @ (images @ across.T)


@lru_cache(maxsize=10)
def _gaussian(side: int, deviation: float, device: torch.device) -> Tensor:
    """The matrix that blurs a line of pixels, beyond whose ends the last pixel repeats."""
    reach = math.ceil(4 * deviation)
    offsets = torch.arange(-reach, reach + 1)
    weights = (-0.5 * (offsets / deviation) ** 2).softmax(0).expand(side, -1)
    sources = (torch.arange(side)[:, None] + offsets).clamp(0, side - 1)
    return torch.zeros(side, side).scatter_add_(1, sources, weights).to(device)


@register.threat("motion-blur")
class MotionBlur(Corruption):
    """The mean along a straight line, in a direction of each image's own."""

    title, strengths = "Motion blur", (2, 3, 4.5, 6, 8)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        (height, width), length = images.shape[2:], strength * self.scale
        edge = math.ceil(length / 2)
        # Up to a multiple of 8, for which the transform is fast.
        below, right = (edge + -(side + 2 * edge) % 8 for side in (height, width))
        padded = F.pad(images, (edge, right, edge, below), mode="replicate")
        lines = _lines(length, *padded.shape[2:], images.device)[own_number(images) % _DIRECTIONS, None]
        blurred = torch.fft.irfft2(torch.fft.rfft2(padded) * lines, padded.shape[2:])
        return blurred[..., edge : edge + height, edge : edge + width]


@lru_cache(maxsize=5)
def _lines(length: float, height: int, width: int, device: torch.device) -> Tensor:
    """The spectrum [directions, H, W / 2 + 1] of a line of that length, drawn with linear interpolation."""
    angle = torch.arange(_DIRECTIONS)[:, None, None] * math.pi / _DIRECTIONS
    along = torch.linspace(-length / 2, length / 2, 8 * math.ceil(length) + 1)[:, None]
    down, across = (
        (1 - (torch.fft.fftfreq(side, 1 / side) - along * part).abs()).clamp_min(0)
        for side, part in ((height, angle.sin()), (width, angle.cos()))
    )
    return torch.fft.rfft2(down.mT @ across / len(along)).real.to(device)
