"""A square patch that may lie anywhere and hold anything (Brown et al. 2017)."""

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.patch import patch_attack
from robustbench_lm.registry import register
from robustbench_lm.threat_models.base import ThreatModel, require_images, require_whole


@register.threat("patch")
class Patch(ThreatModel):
    """A square of so many pixels a side may lie anywhere in the image, and hold anything."""

    title, level_format, unit = "Patch", "{} px", "side in pixels"

    def check(self, level: float) -> None:
        require_images(self.space)
        require_whole(level, 0, min(self.space.image_size), "the patch's side in pixels")

    def size(self, x: Tensor, claim: Tensor) -> Tensor:
        """The side of the smallest square that holds every change."""
        changed = self.space.channels_first(claim != x).any(1)
        lines = changed.any(2), changed.any(1)
        return torch.maximum(
            *((line.cumsum(1) * line.flip(1).cumsum(1).flip(1) > 0).sum(1) for line in lines)
        )

    def attack(self, model: Target, x: Tensor, y: Tensor, level: float) -> Tensor:
        features = self.space.channels_first(torch.arange(x[0].numel(), device=x.device).view(x[:1].shape))[0]
        return patch_attack(model, x, y, int(level), features, self.space.ends(x))
