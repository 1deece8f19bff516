"""An image classifier from the Hugging Face hub or a folder, as `hf:NAME`.

Its processor is taken apart by what it does, not by its settings: into resizing and cropping, which gives a picture,
and a map of colours. One that does anything else stays whole, as the model's first layer.
"""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.data.class_map import Outputs, imagenet_outputs
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.errors import InputError, describe, missing_extra
from robustbench_lm.models.classifier import Classifier, InputSpec
from robustbench_lm.models.preprocessing import anchored, noise, pictures
from robustbench_lm.models.timm_adapter import behind_preprocessing

PREFIX = "hf:"
#: How far from whole levels a processor's output may lie once its map of colours is undone.
_ROUNDING = 0.01


@dataclass(frozen=True, repr=False)
class _Fit:
    """The processor's resizing and cropping alone: all that it does, with its map of colours undone.

    `order` gives the picture's channel for each of the model's. `mean` and `std` are in the picture's order.
    """

    processor: Any
    order: list[int]
    mean: list[float]
    std: list[float]

    @classmethod
    def of(cls, processor: Any, channels: int) -> "_Fit":
        """Read the map of colours off what the processor makes of black, of white and of each primary colour."""
        colours = torch.cat([torch.zeros(1, channels), torch.ones(1, channels), torch.eye(channels)])
        plain = pictures(colours[:, :, None, None].expand(-1, -1, 256, 256))
        black, white, *primaries = _pixel_values(processor, plain).double().flatten(2).median(2).values
        order = (torch.stack(primaries) - black).abs().argmax(0)
        black, white = black[order.argsort()], white[order.argsort()]
        return cls(
            processor, order.tolist(), (black / (black - white)).tolist(), (1 / (white - black)).tolist()
        )

    def __call__(self, image: Any) -> Any:
        values = _pixel_values(self.processor, image)
        values = values[:, [self.order.index(channel) for channel in range(len(self.order))]]
        mean, std = (values.new_tensor(numbers)[:, None, None] for numbers in (self.mean, self.std))
        levels = 255 * (values * std + mean)
        if isinstance(image, Tensor):
            return levels
        if not (levels - levels.round().clamp(0, 255)).abs().max() < _ROUNDING:
            raise InputError("the model's processor does more to an image than resize it and map its colours")
        return pictures(levels / 255)[0]

    def __repr__(self) -> str:
        """Name the settings that decide the pixels, since this is a part of each image's fingerprint."""
        keys = ("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct")
        return repr([type(self.processor).__name__, *(self.processor.to_dict().get(key) for key in keys)])


@dataclass(frozen=True)
class _Unchanged:
    def __call__(self, image: Any) -> Any:
        return image


def _pixel_values(processor: Any, images: Any) -> Tensor:
    return processor(images, return_tensors="pt")["pixel_values"]


class _Logits(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        return self.net(pixel_values=x).logits


class _Reordered(nn.Module):
    def __init__(self, order: list[int]) -> None:
        super().__init__()
        self.order = order

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.order]


class _WithProcessor(nn.Module):
    """A network behind a processor that gives patches, tokens or pictures of several sizes."""

    def __init__(self, net: nn.Module, processor: Any, channels: int) -> None:
        super().__init__()
        self.net, self.processor, self.channels = net, processor, channels

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(-1, self.channels, -1, -1)
        inputs = self.processor(pictures(x), return_tensors="pt").to(x.device)
        if "pixel_values" in inputs:
            smooth = partial(_pixel_values, self.processor)
            inputs["pixel_values"] = anchored(lambda x: smooth(255 * x), x, inputs["pixel_values"])
        return self.net(**inputs).logits


def load_hf(name: str) -> tuple[nn.Module, InputSpec]:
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
    return behind_processor(net, processor)


def behind_processor(net: Any, processor: Any) -> tuple[nn.Module, InputSpec]:
    """A network of transformers as a model of images in [0, 1], and what it takes."""
    outputs = _outputs(net.config.id2label)
    if hasattr(processor, "data_config"):  # a model of timm's
        return behind_preprocessing(_Logits(net), processor.data_config, outputs)
    channels = getattr(net.config, "num_channels", 3)
    try:
        fit = _Fit.of(processor, channels)
        ((width, height),) = {
            fit(*pictures(noise(channels, *size))).size for size in ((300, 400), (500, 350))
        }
    except (InputError, LookupError, RuntimeError, ValueError):
        image_format = ImageFormat(channels, fit=_Unchanged())
        return _WithProcessor(net, processor, channels), InputSpec(outputs, None, image_format)
    model: nn.Module = _Logits(net)
    if fit.order != sorted(fit.order):
        model = nn.Sequential(_Reordered(fit.order), model)
    image_format = ImageFormat(channels, (height, width), fit)
    return Classifier(model, fit.mean, fit.std), InputSpec(outputs, (channels, height, width), image_format)


def _outputs(labels: dict[int, str]) -> Outputs:
    """The names of each output, without placeholders, and with the WordNet ids that name ImageNet's folders."""
    outputs = tuple((*str(label).split(", "), str(label)) for _, label in sorted(labels.items()))
    if all(names[0] == f"LABEL_{number}" for number, names in enumerate(outputs)):
        return ()
    if len(outputs) == 1000 and outputs[0][0] == "tench" and find_spec("timm"):
        return tuple(own + more for own, more in zip(outputs, imagenet_outputs("imagenet-1k"), strict=True))
    return outputs
