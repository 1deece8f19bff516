"""Rotations of an image, searched on a grid (Engstrom et al. 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.errors import InputError
from robustbench_lm.registry import register
from robustbench_lm.threat_models.base import ImageThreat

#: The grid's step, in degrees.
_STEP = 0.25


@register.threat("rotation")
class Rotation(ImageThreat):
    """The image may turn about its centre by up to so many degrees, either way. The fill is black."""

    title, level_format, unit = "Rotation", "{}°", "angle in degrees"

    def check(self, level: float) -> None:
        super().check(level)
        if level > 180:
            raise InputError(f"its level is the largest angle in degrees, at most 180, not {level:g}")

    def claims(self, level: float) -> Tensor:
        angles = torch.arange(1, level // _STEP + 2, dtype=torch.float64).mul(_STEP).clamp_max(level).unique()
        return torch.stack([angles, -angles], 1).flatten()

    def change(self, images: Tensor, claim: Tensor) -> Tensor:
        (height, width), angle = images.shape[2:], claim.deg2rad()
        cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
        turn = torch.stack([cos, -sin * height / width, zero, sin * width / height, cos, zero], 1)
        grid = F.affine_grid(turn.view(-1, 2, 3).to(images), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)
