"""Shifts of an image by whole pixels, all of which are tried."""

import torch
from torch import Tensor

from robustbench_lm.registry import register
from robustbench_lm.threat_models.base import ImageThreat, require_whole


@register.threat("shift")
class Shift(ImageThreat):
    """The image may move by up to so many whole pixels, up or down and sideways. The fill is black."""

    title, level_format, unit = "Shift", "{} px", "distance in pixels"
    exhaustive = True

    def check(self, level: float) -> None:
        super().check(level)
        require_whole(level, 0, max(self.space.image_size) - 1, "the most pixels in each direction")

    def claims(self, level: float) -> Tensor:
        steps = torch.arange(-int(level), int(level) + 1)
        return torch.cartesian_prod(steps, steps)

    def change(self, images: Tensor, claim: Tensor) -> Tensor:
        for axis, moves in zip((2, 3), claim.long().T, strict=True):
            length = images.shape[axis]
            source = torch.arange(length, device=images.device) - moves[:, None]
            source = source[:, None, :, None] if axis == 2 else source[:, None, None, :]
            inside = (source >= 0) & (source < length)
            images = images.gather(axis, source.clamp(0, length - 1).expand_as(images)) * inside
        return images
