"""Random noise. An input gets the same noise in every evaluation."""

from functools import lru_cache

import torch
from torch import Tensor

from robustbench_lm.registry import register
from robustbench_lm.threat import per_example
from robustbench_lm.threat_models.base import ThreatModel
from robustbench_lm.threat_models.corruption import Corruption, own_noise

#: The table of photon counts has so many brightnesses, and so many quantiles of each.
_BRIGHTNESSES, _QUANTILES = 256, 1024


@register.threat("gaussian")
class Gaussian(ThreatModel):
    """Every value gets Gaussian noise, whose standard deviation is the level."""

    title, level_format, unit = "Noise", "\N{GREEK SMALL LETTER SIGMA} = {}", "standard deviation"

    def claims(self, level: float) -> Tensor:
        return torch.tensor([level], dtype=torch.float64)

    def apply(self, x: Tensor, claim: Tensor) -> Tensor:
        return x + per_example(claim.to(x), x) * own_noise(x, "normal")


@register.threat("gaussian-noise")
class GaussianNoise(Corruption):
    """Gaussian noise, as a sensor's in dim light."""

    title, strengths = "Gaussian noise", (0.04, 0.08, 0.12, 0.18, 0.26)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        return own_noise(images, "normal").mul_(strength).add_(images)


@register.threat("shot-noise")
class ShotNoise(Corruption):
    """Poisson noise, as from counting few photons."""

    title, strengths = "Shot noise", (250, 75, 30, 14, 6)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        brightness = images.clamp(0, 1).mul_(_BRIGHTNESSES - 1).round_()
        place = own_noise(images, "uniform").mul_(_QUANTILES).floor_().add_(brightness, alpha=_QUANTILES)
        return _counted(strength, images.device).index_select(0, place.int().flatten()).view(images.shape)


@lru_cache(maxsize=5)
def _counted(photons: float, device: torch.device) -> Tensor:
    """The quantiles of the brightness that is measured, for each true one, if white is so many photons."""
    mean = torch.linspace(0, photons, _BRIGHTNESSES, dtype=torch.float64)[:, None]
    at_most = torch.special.gammaincc(torch.arange(photons, dtype=torch.float64) + 1, mean)
    shares = (torch.arange(_QUANTILES, dtype=torch.float64) + 0.5).repeat(_BRIGHTNESSES, 1) / _QUANTILES
    return (torch.searchsorted(at_most, shares) / photons).flatten().to(device)


@register.threat("impulse-noise")
class ImpulseNoise(Corruption):
    """Salt and pepper: a share of the values becomes black or white."""

    title, strengths = "Impulse noise", (0.01, 0.03, 0.06, 0.1, 0.17)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        draw = own_noise(images, "uniform").sub_(0.5).div_(0.5 - strength / 2).trunc_()
        return draw.add_(images).clamp_(0, 1)
