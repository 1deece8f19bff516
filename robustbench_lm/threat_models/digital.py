"""Changes of exposure, and losses from storing an image."""

import io
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from robustbench_lm.registry import register
from robustbench_lm.threat_models.corruption import Corruption

#: The side of JPEG's blocks, and the most rows that its encoder takes.
_BLOCK, _MOST_ROWS = 8, 65_000


@register.threat("brightness")
class Brightness(Corruption):
    """Every value is raised by the same amount."""

    title, strengths = "Brightness", (0.1, 0.2, 0.3, 0.4, 0.5)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        return images + strength


@register.threat("contrast")
class Contrast(Corruption):
    """Every value moves towards its channel's mean."""

    title, strengths = "Contrast", (0.7, 0.5, 0.35, 0.22, 0.12)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        return (images * strength).add_(images.mean((2, 3), keepdim=True), alpha=1 - strength)


@register.threat("pixelate")
class Pixelate(Corruption):
    """The image is made of larger pixels."""

    title, strengths = "Pixelate", (0.25, 0.5, 0.85, 1.3, 2)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        block = 1 + strength * self.scale
        down, across = (_block_means(side, block, images.device) for side in images.shape[2:])
        return down @ (images @ across.T)


@lru_cache(maxsize=10)
def _block_means(side: int, block: float, device: torch.device) -> Tensor:
    """The matrix that gives each pixel of a line the mean of its block. Blocks are about `block` pixels long."""
    blocks = ((torch.arange(side) + 0.5) * max(1, round(side / block)) / side).floor()
    return F.normalize((blocks[:, None] == blocks).float(), p=1).to(device)


@register.threat("jpeg")
class Jpeg(Corruption):
    """The image is saved as a JPEG of low quality, by Pillow on the CPU."""

    title, strengths = "JPEG", (70, 45, 25, 15, 8)

    def corrupt(self, images: Tensor, strength: float) -> Tensor:
        channels, height, width = images.shape[1:]
        planes = images if channels == 3 else images.reshape(-1, 1, height, width)
        # Blocks are coded apart, so images that end at a block's edge can share one file.
        padded = F.pad(planes, (0, 0, 0, -height % _BLOCK), mode="replicate")
        pixels = padded.mul(255).round_().clamp_(0, 255).byte().movedim(1, 3).cpu()
        saved = [_saved(part, int(strength)) for part in pixels.split(max(1, _MOST_ROWS // pixels.shape[1]))]
        return (torch.cat(saved)[:, :height].to(images.device).movedim(3, 1) / 255).reshape(images.shape)


def _saved(pixels: Tensor, quality: int) -> Tensor:
    """Write the images [N, H, W, C] one above the other as a JPEG with full colour resolution, and read them."""
    file = io.BytesIO()
    column = Image.fromarray(pixels.flatten(0, 1).squeeze(2).contiguous().numpy())
    column.save(file, "JPEG", quality=quality, subsampling=0)
    return torch.from_numpy(np.array(Image.open(file))).view(pixels.shape)
