"""Changes to a few pixels, or to a few columns of a table, of any size."""

import math

import torch
from torch import Tensor

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.sparse import Units, can_try_each, sparse_attack
from robustbench_lm.registry import register
from robustbench_lm.threat_models.base import ThreatModel, require_whole


@register.threat("l0")
class L0(ThreatModel):
    """Any valid value may replace so many of the columns, or of the pixels with all their channels."""

    title, level_format, unit = "L0", "k = {}", "pixels or columns changed"

    @property
    def exact_if_linear(self) -> bool:  # type: ignore[override]
        return can_try_each(int(self._owners().max()) + 1)

    def check(self, level: float) -> None:
        what = "pixels" if self.space.has_images else "columns"
        require_whole(level, 0, int(self._owners().max()) + 1, f"a count of {what}")

    def size(self, x: Tensor, claim: Tensor) -> Tensor:
        return Units(self._owners().to(x.device)).changed(claim, x).sum(1)

    def attack(self, model: Target, x: Tensor, y: Tensor, level: float) -> Tensor:
        valid = self.space.constraints
        one_hot = valid.layout(x).one_hot if valid and valid.categorical else None
        units = Units(self._owners().to(x.device), one_hot)

        def of_batch(x: Tensor, y: Tensor) -> Tensor:
            ends = self.space.ends(x)
            return sparse_attack(model, x, y, int(level), units, ends, self.space.valid if valid else None)

        return model.in_batches(of_batch, x, y)

    def _owners(self) -> Tensor:
        """The number [F] of the pixel or column to which each feature belongs."""
        space, owners = self.space, torch.arange(math.prod(self.space.shape))
        if space.has_images:
            pixels = torch.arange(math.prod(space.image_size)).view(space.image_size)
            space.channels_first(owners.view(1, *space.shape))[:] = pixels
        for group in space.constraints.categorical if space.constraints else ():
            owners[list(group)] = group[0]
        return owners.unique(return_inverse=True)[1]
