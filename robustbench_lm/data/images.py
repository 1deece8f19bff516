"""Image files of any size and mode, as uint8 tensors of one shape."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from robustbench_lm.errors import InputError, describe

MAX_PIXELS = 80_000_000
MAX_SIDE = 4096

Image.init()
# Pillow would also open formats such as EPS, for which it starts other programs.
_FORMATS: list[str] = [
    f for f in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF") if f in Image.OPEN
]
SUFFIXES = {suffix for suffix, name in Image.registered_extensions().items() if name in _FORMATS}
_GREY = ("1", "L", "LA", "I;16", "I;16B", "I;16L")


@dataclass(frozen=True)
class ImageFormat:
    """How images become inputs. What is None is chosen from the images themselves.

    `fit` is a model's own resizing and cropping. Without it an image is scaled until it covers `size`, which
    is (height, width), and cropped at the centre.
    """

    channels: int | None = None
    size: tuple[int, int] | None = None
    fit: Callable[[Image.Image], Image.Image] | None = None

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise InputError(f"images are read with 1 or 3 channels, not {self.channels}")
        if self.size and not 1 <= min(self.size) <= max(self.size) <= MAX_SIDE:
            raise InputError(f"an input's sides must be from 1 to the limit of {MAX_SIDE:,}, not {self.size}")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"the image {path} has more pixels than the limit of {MAX_PIXELS:,}")
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            if image.mode in ("I", "F"):
                raise InputError(f"the image {path} holds 32-bit values of unknown range; save it as PNG")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"cannot read the image {path}: it is damaged, or not an image") from None
    except Exception as error:  # Pillow's decoders report damage with errors of many types
        raise InputError(f"cannot read the image {path}: {describe(error)}") from None


def measure_image(path: Path, *, thorough: bool) -> tuple[int, int, int]:
    """Channels, and height and width when upright. `thorough` also looks for damage in the rest."""
    with warnings.catch_warnings(action="ignore"), _opened(path) as image:
        # The base class reads the header alone. Pillow has already turned a TIFF's size, and no other's.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        size = image.size if turned and image.format != "TIFF" else image.size[::-1]
        shape = (1 if image.mode in _GREY else 3, *size)
        if thorough and image.format == "PNG":
            image.verify()
        elif thorough:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
            image.load()
    return shape


def read_image(
    path: Path, shape: tuple[int, ...], fit: Callable[[Image.Image], Image.Image] | None = None
) -> Tensor:
    """uint8 of `shape`, turned upright. Transparency is dropped, as torchvision and timm drop it."""
    channels, height, width = shape
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = (image.convert("RGBA") if image.mode == "P" else image).convert(
            "L" if channels == 1 else "RGB"
        )
        if fit and max(image.size) / min(image.size) * height * width > MAX_PIXELS:
            raise InputError(f"the image {path} is so narrow that scaling it would pass the limit on pixels")
        image = fit(image) if fit else ImageOps.fit(image, (width, height))
        if image.size != (width, height):
            raise InputError(
                f"the model sees each image at its own size, so all must have one: {path} has "
                f"{image.height} x {image.width} pixels, not {height} x {width}"
            )
    return torch.from_numpy(np.array(image)).reshape(height, width, channels).permute(2, 0, 1).contiguous()
