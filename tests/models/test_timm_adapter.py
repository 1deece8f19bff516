import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from robustbench_lm.data import Split
from robustbench_lm.errors import InputError
from robustbench_lm.models.user import load_model

timm = pytest.importorskip("timm")
PHOTOGRAPHS = {"espresso": "coffee.png", "n02124075": "chelsea.png", "analog_clock": "camera.png"}


@pytest.fixture(scope="module")
def resnet():
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"huggingface.co did not give timm/resnet18.a1_in1k: {error}")


def test_photographs_are_predicted_as_timm_predicts_them(tmp_path, resnet, assess):
    source = Path(pytest.importorskip("skimage.data").__file__).parent
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    expected = []
    for name, file in sorted(PHOTOGRAPHS.items()):
        (tmp_path / "photos" / name).mkdir(parents=True)
        shutil.copy(source / file, tmp_path / "photos" / name)
        with torch.no_grad():
            expected.append(int(resnet(transform(Image.open(source / file).convert("RGB"))[None]).argmax()))
    run = assess("timm:resnet18.a1_in1k", "photos")
    assert run.examples["prediction"].tolist() == expected
    assert run.examples["label"].tolist() == [409, 967, 285]
    assert expected[1] == 967


@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"])
def test_small_grey_arrays_pass_through_the_models_own_resizing(resnet, name):
    pixels = np.asarray(Image.radial_gradient("L").resize((32, 32)))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    data = Split(torch.tensor(pixels)[None, None], torch.zeros(1))
    model = load_model(name).fitted(data, (), (), from_files=False).eval()
    with torch.no_grad():
        theirs = resnet(transform(Image.fromarray(pixels).convert("RGB"))[None])
        torch.testing.assert_close(model(data.inputs()), theirs)


def test_fine_tuned_weights_bring_their_own_head(tmp_path):
    source = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(source.state_dict(), tmp_path / "w.pt")
    model, x = load_model("timm:test_resnet", tmp_path / "w.pt"), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(model.module.net.eval()(x), source(x))
    assert model.input_spec.outputs == ()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_backbones_train_with_the_margin_losses(colours, train, assess, name):
    methods = {"l-softmax": {"m": 2}, "large-margin": {"ce_weight": 1}}
    dataset = {"path": str(colours()), "image_size": 32}
    run, checkpoint = train(
        dataset, model=f"timm:{name}", methods=methods, train={"steps": 20, "batch_size": 6}
    )
    assert run.results.query("metric == 'clean_accuracy'")["value"].min() > 0.6
    assert len(assess(checkpoint, "colours").examples) == 3


def test_an_unknown_name_brings_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        load_model("timm:resnt18")


@pytest.mark.parametrize("name", ["levit_128s", "deit_tiny_distilled_patch16_224"])
def test_a_model_with_two_heads_takes_its_weights(tmp_path, name):
    net, x = timm.create_model(name, num_classes=3).eval(), torch.rand(1, 3, 224, 224)
    torch.save(net.state_dict(), tmp_path / "tuned.pt")
    assert load_model(f"timm:{name}", tmp_path / "tuned.pt").module.net.eval()(x).equal(net(x))
