"""A library's own preprocessing of pictures, for arrays of images and with a gradient.

A `Step` takes a picture, or a batch of floats from 0 to 255. On a picture it rounds to whole levels as it resizes, and
on floats it has a gradient. The model gets the values of the first and the gradient of the second.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

from robustbench_lm.errors import InputError, describe

Step = Callable[[Any], Any]
#: How many levels a step's result on floats may differ from that on pictures, on average.
_MOST_LEVELS_APART = 4


def pictures(x: Tensor) -> list[Image.Image]:
    """The 8-bit pictures nearest to the images `x` [N, C, H, W] in [0, 1]."""
    return [to_pil_image(levels) for levels in (255 * x.detach()).round().clamp(0, 255).byte().cpu()]


def anchored(smooth: Callable[[Tensor], Tensor], x: Tensor, on_pictures: Tensor) -> Tensor:
    """`smooth(x)`, shifted so that it is exactly `on_pictures` wherever `x` is an 8-bit picture."""
    nearest = (255 * x.detach()).round().clamp(0, 255) / 255
    return on_pictures.to(x.device) + (smooth(x) - smooth(nearest))


def noise(channels: int, height: int, width: int) -> Tensor:
    """One 8-bit picture of noise [1, C, H, W], to try a step on."""
    random = torch.Generator().manual_seed(0)
    return torch.randint(256, (1, channels, height, width), generator=random) / 255


class Resized(nn.Module):
    """A model behind its library's resizing and cropping, which is checked on the images `x` [N, C, H, W]."""

    def __init__(self, model: nn.Module, fit: Step, channels: int, x: Tensor) -> None:
        super().__init__()
        self.model, self.fit, self.channels = model, fit, channels
        # Finer images have no picture to agree with, and the library would resize them as floats too.
        self.eight_bit = bool(((255 * x).round() - 255 * x).abs().max() < 1e-3)
        x = self._in_colour(x)
        try:
            apart = 255 * (self._on_floats(x) - self._on_pictures(x)).abs().mean()
        except Exception as error:
            raise InputError(
                f"the model's preprocessing fails on arrays of shape {tuple(x.shape[1:])}: {describe(error)}"
            ) from error
        if apart > _MOST_LEVELS_APART:
            raise InputError(
                f"the model's preprocessing treats arrays and pictures differently, by {apart:.0f} of 255 levels, "
                "so its gradients would mislead. Give the images as a folder."
            )

    def forward(self, x: Tensor) -> Tensor:
        x = self._in_colour(x)
        return self.model(
            anchored(self._on_floats, x, self._on_pictures(x)) if self.eight_bit else self._on_floats(x)
        )

    def _in_colour(self, x: Tensor) -> Tensor:
        return x.expand(-1, self.channels, -1, -1) if x.shape[1] == 1 else x

    def _on_floats(self, x: Tensor) -> Tensor:
        return self.fit(255 * x).clamp(0, 255) / 255

    def _on_pictures(self, x: Tensor) -> Tensor:
        return torch.stack([pil_to_tensor(self.fit(picture)) for picture in pictures(x)]) / 255


def changes(fit: Step, shape: tuple[int, ...]) -> bool:
    """Whether `fit` alters pictures of that shape. Many crop even a picture of the size that they give."""
    (picture,) = pictures(noise(*shape))
    return not pil_to_tensor(fit(picture)).equal(pil_to_tensor(picture))
