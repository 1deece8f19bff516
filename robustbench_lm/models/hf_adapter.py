"""An image classifier from the Hugging Face hub or a folder, as `hf:NAME`."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from robustbench_lm.data.class_map import Outputs, imagenet_outputs
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.errors import InputError, describe, missing_extra
from robustbench_lm.models.classifier import Classifier, InputSpec

PREFIX = "hf:"


@dataclass(frozen=True, repr=False)
class _Fit:
    """The processor's resizing and cropping alone, for a picture or for a batch of floats."""

    processor: Any

    def __call__(self, image: Any) -> Any:
        pixels = self.processor(image, do_rescale=False, do_normalize=False, return_tensors="pt")[
            "pixel_values"
        ]
        if isinstance(image, Tensor):
            return pixels
        return Image.fromarray(
            pixels[0].float().round().clamp(0, 255).byte().movedim(0, 2).squeeze(2).numpy()
        )

    def __repr__(self) -> str:
        """Name the settings that decide the pixels, since this is a part of each image's fingerprint."""
        keys = ("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct")
        return repr([type(self.processor).__name__, *(self.processor.to_dict().get(key) for key in keys)])


class _Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(pixel_values=x).logits


def load_hf(name: str) -> tuple[Classifier, InputSpec]:
    """Load the classifier behind its own normalisation. Code in its repository is never run."""
    try:
        import transformers
    except ImportError:
        raise missing_extra(PREFIX + name, "hf", "transformers") from None
    try:
        net, loaded = transformers.AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"cannot load {PREFIX}{name} as an image classifier: {describe(error)}") from None
    if missing := sorted(key for key in loaded["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise InputError(f"{PREFIX}{name} has no weights for {missing[0]}, so it is no trained classifier")
    channels, fit = getattr(net.config, "num_channels", 3), _Fit(processor)
    sizes = {fit(_noise(channels, *size)).size for size in ((300, 400), (500, 350))}
    if len(sizes) > 1:
        raise InputError(f"the preprocessing of {PREFIX}{name} gives images of several sizes; give it a crop")
    width, height = sizes.pop()
    mean, std = _normalisation(processor, channels)
    outputs: Outputs = tuple(
        (*str(label).split(", "), str(label)) for _, label in sorted(net.config.id2label.items())
    )
    image_format = ImageFormat(channels, (height, width), fit)
    return Classifier(_Logits(net), mean, std), InputSpec(
        _named(outputs), (channels, height, width), image_format
    )


def _noise(channels: int, height: int, width: int) -> Image.Image:
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, channels), dtype=np.uint8)
    return Image.fromarray(pixels.squeeze())


def _normalisation(processor: Any, channels: int) -> tuple[list[float], list[float]]:
    """Read the mean and deviation off what the processor makes of black and of white, whatever its settings."""
    mode = "L" if channels == 1 else "RGB"
    black, white = (
        processor(Image.new(mode, (256, 256), colour), return_tensors="pt")["pixel_values"][0]
        .double()
        .mean((1, 2))
        for colour in ("black", "white")
    )
    return (-black / (white - black)).tolist(), (1 / (white - black)).tolist()


def _named(outputs: Outputs) -> Outputs:
    """Drop placeholder names, and add ImageNet's WordNet ids, by which its folders are named, if timm has them."""
    if all(names[0] == f"LABEL_{number}" for number, names in enumerate(outputs)):
        return ()
    if len(outputs) == 1000 and outputs[0][0] == "tench" and find_spec("timm"):
        return tuple(own + more for own, more in zip(outputs, imagenet_outputs("imagenet-1k"), strict=True))
    return outputs
