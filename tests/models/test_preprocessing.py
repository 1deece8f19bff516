"""A model of transformers or timm gets what its own library would give it, from arrays as from files."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from robustbench_lm.data import Split
from robustbench_lm.data.images import read_image
from robustbench_lm.errors import InputError
from robustbench_lm.models.hf_adapter import behind_processor
from robustbench_lm.models.preprocessing import Resized
from robustbench_lm.models.user import UserModel, load_model

transformers, timm = pytest.importorskip("transformers"), pytest.importorskip("timm")
pytestmark = pytest.mark.filterwarnings("ignore")


def processors():
    from transformers.models.auto import image_processing_auto, modeling_auto

    known = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    kinds = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.keys() & known.keys()
    # ShieldGemma is a language model that judges an image by a policy in words.
    return sorted({known[kind].get("torchvision") for kind in kinds - {"shieldgemma2"}} - {None})


#: Where the default is slow or incomplete, and settings that published models have.
SETTINGS = {
    "DonutImageProcessor": [{"size": {"height": 64, "width": 48}, "do_align_long_axis": True}],
    "TextNetImageProcessor": [{"size": {"shortest_edge": 64}}],
    "ImageGPTImageProcessor": [{"clusters": np.random.default_rng(0).uniform(-1, 1, (16, 3)), "size": 16}],
    "EfficientNetImageProcessor": [{}, {"rescale_offset": True, "resample": 0, "do_center_crop": True}],
    "ViTImageProcessor": [{}, {"do_resize": False}, {"do_rescale": False, "image_std": [1, 2, 3]}],
    "SegformerImageProcessor": [{"size": 64}],
    "CLIPImageProcessor": [{}, {"resample": 1}],
}


class Echo(nn.Module):
    """Stands in for a network, and returns all that it is given."""

    config = SimpleNamespace(id2label={0: "LABEL_0"})

    def forward(self, **inputs):
        return SimpleNamespace(logits=joined(inputs))


def joined(inputs):
    return torch.cat([inputs[name].flatten(1).float() for name in sorted(inputs)], 1)


def pixels(count, height, width):
    return torch.from_numpy(np.random.default_rng(0).integers(0, 256, (count, 3, height, width), np.uint8))


def as_pictures(x):
    return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in x]


def on_arrays(model, x):
    return model.fitted(Split(x, torch.zeros(len(x))), (), (), from_files=False).eval()


@pytest.mark.parametrize(
    ("name", "settings"), [(name, settings) for name in processors() for settings in SETTINGS.get(name, [{}])]
)
def test_every_processor_against_its_own_output(name, settings, tmp_path):
    processor = getattr(transformers, name)(**settings)
    model = UserModel(*behind_processor(Echo(), processor))
    own = model.input_spec.shape
    for x in (pixels(1, 37, 52), pixels(1, *(own or (3, 32, 32))[1:])):
        expected = joined(processor(as_pictures(x), return_tensors="pt"))
        tolerance = {"atol": 1e-6 * expected.abs().max().item(), "rtol": 0}
        floats = (x / 255).requires_grad_()
        found = on_arrays(model, x)(floats)
        torch.testing.assert_close(found, expected, **tolerance)
        if "ImageGPT" not in name:  # which takes the numbers of colours
            assert torch.autograd.grad(found.sum(), floats)[0].any()

        as_pictures(x)[0].save(tmp_path / "image.bmp")
        read = read_image(tmp_path / "image.bmp", own or x.shape[1:], model.image_format.fit)
        torch.testing.assert_close(model.module(read[None] / 255), expected, **tolerance)


def test_a_processor_that_swaps_red_and_blue(assess, colours):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=8, num_labels=3, initializer_range=1.0, **sizes)
    net = transformers.ViTForImageClassification(config).eval()
    processor = transformers.MobileViTImageProcessor(size=10, crop_size=8)
    net.save_pretrained("bgr"), processor.save_pretrained("bgr")
    files = sorted(colours(names="012").glob("*/*.png"))
    images = [Image.open(file) for file in files]
    np.savez("test.npz", x=np.stack(images), y=[int(file.parent.name) for file in files])
    expected = net(**processor(images, return_tensors="pt")).logits.argmax(1).tolist()
    unswapped = processor(images, do_flip_channel_order=False, return_tensors="pt")
    assert expected != net(**unswapped).logits.argmax(1).tolist()
    for data in ("test.npz", "colours"):
        assert assess("hf:bgr", data).examples["prediction"].tolist() == expected


@pytest.mark.parametrize("prefix", ["timm:local-dir:", "hf:"])
@pytest.mark.parametrize("size", [(32, 32), (20, 45)])
def test_timm_crops_arrays_even_at_its_own_size(tmp_path, prefix, size):
    settings = {"input_size": (3, 32, 32), "crop_pct": 0.8, "mean": (0.2, 0.4, 0.6)}
    net = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=settings).eval()
    timm.models._hub.save_for_hf(net, str(tmp_path), safe_serialization=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("model_args", None)  # which transformers cannot read
    (tmp_path / "config.json").write_text(json.dumps(config))
    transform, x = timm.data.create_transform(**timm.data.resolve_model_data_config(net)), pixels(3, *size)
    expected = net(torch.stack([transform(picture) for picture in as_pictures(x)]))
    torch.testing.assert_close(on_arrays(load_model(f"{prefix}{tmp_path}"), x)(x / 255), expected)


def test_a_step_that_treats_floats_differently_is_refused():
    def fit(image):
        return image if isinstance(image, torch.Tensor) else image.rotate(90)

    with pytest.raises(InputError, match="treats arrays and pictures differently"):
        Resized(nn.Identity(), fit, 3, pixels(2, 8, 8) / 255)


def test_a_model_that_keeps_sizes_needs_files_of_one_size(tmp_path):
    model = UserModel(*behind_processor(Echo(), transformers.ViTImageProcessor(do_resize=False)))
    as_pictures(pixels(1, 8, 9))[0].save(Path(tmp_path, "wide.png"))
    with pytest.raises(InputError, match=r"wide.png has 8 x 9 pixels, not 8 x 8"):
        read_image(tmp_path / "wide.png", (3, 8, 8), model.image_format.fit)
