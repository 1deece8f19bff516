import pytest
import torch
import torch.nn.functional as F

from robustbench_lm.config.training import Augmentation
from robustbench_lm.losses import l_softmax, large_margin
from robustbench_lm.models import build_classifier, layer_names
from robustbench_lm.models.parts import unfolded_conv2d
from robustbench_lm.registry import component, components
from robustbench_lm.training.recipe import augment


def build(name, shape=(3, 16, 16), **settings):
    return build_classifier(component("model", name).resolve(settings), shape, 10)


@pytest.mark.parametrize(
    ("name", "settings", "layers"),
    [
        ("linear", {}, ""),
        ("mlp", {}, "dense1 dense2"),
        ("cnn-small", {}, "conv1 conv2 dense"),
        ("cnn-fast", {}, "block1 block2 block3"),
        ("large-margin-mnist", {}, "conv1 conv2 dense"),
        ("large-margin-mnist", {"batch_norm": True}, "conv1 conv2 dense"),
        ("l-softmax-mnist", {}, "stem stage1 stage2 stage3 dense"),
        ("l-softmax-cifar", {}, "stem stage1 stage2 stage3 dense"),
        ("resnet18", {}, "stem stage1 stage2 stage3 stage4"),
        ("preact-resnet18", {"activation": "silu"}, "stem stage1 stage2 stage3 stage4 pool"),
        ("wide-resnet", {"depth": 10, "widen": 1}, "stem stage1 stage2 stage3 pool"),
    ],
)
def test_every_model_takes_both_margin_losses(name, settings, layers):
    model = build(name, **settings)
    assert layer_names(model) == ["input", *layers.split()]
    for loss in (l_softmax(), large_margin(denominator="exact")):
        model.zero_grad()
        loss(model, torch.rand(2, 3, 16, 16), torch.tensor([1, 2])).mean().backward()
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        assert all(parameter.grad.isfinite().all() for parameter in trained[:-1])


@pytest.mark.parametrize("name", [name for name, found in components("model").items() if found.built_in])
def test_every_model_with_an_activation_can_be_smooth(name):
    if "activation" in component("model", name).schema.model_fields:
        with torch.device("meta"):
            kinds = [{type(m) for m in build(name, activation=kind).modules()} for kind in ("relu", "gelu")]
        assert kinds[0] - kinds[1] == {torch.nn.ReLU} and kinds[1] - kinds[0] == {torch.nn.GELU}
    else:
        assert name in ("linear", "timm")


def test_whitening_gives_patches_of_unit_covariance():
    torch.manual_seed(0)
    model, x = build("cnn-fast"), F.avg_pool2d(torch.rand(200, 3, 18, 18), 3, stride=1)
    model.fit_normalisation(x)
    patches, negatives = model.net.whitening[0](model.standardised(x)).movedim(1, 3).flatten(0, 2).chunk(2, 1)
    assert (patches.T @ patches / len(patches)).allclose(torch.eye(12), atol=0.01)
    assert negatives.allclose(-patches, atol=1e-5)


@pytest.mark.parametrize(("name", "published"), [("resnet18", 11_173_962), ("wide-resnet", 36_479_194)])
def test_residual_nets_have_their_published_size(name, published):
    with torch.device("meta"):
        model = build(name, (3, 32, 32))
    assert sum(parameter.numel() for parameter in model.parameters()) == published


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "padding", "bias"),
    [(3, 4, 2, 1, True), (1, 4, 2, 1, False), (1, (3, 2), 1, 0, True), (2, 3, 3, 2, False)],
)
def test_the_unfolded_convolution_is_torchs(layout, channels, kernel, stride, padding, bias):
    conv = torch.nn.Conv2d(channels, 4, kernel, stride, padding, bias=bias).double().to(memory_format=layout)
    x = torch.rand(2, channels, 8, 9, dtype=torch.float64, requires_grad=True)
    ours, plain = unfolded_conv2d(x, conv.weight, conv.bias, stride, padding), conv(x)
    assert torch.allclose(ours, plain) and ours.is_contiguous(memory_format=layout)
    gradients = [torch.autograd.grad(out.square().sum(), [x, conv.weight]) for out in (ours, plain)]
    assert all(torch.allclose(a, b) for a, b in zip(*gradients, strict=True))


def test_augmentation_draws_every_shift_and_flip():
    torch.manual_seed(0)
    image = torch.rand(2, 4, 5)
    padded = F.pad(image, [1] * 4)
    crops = [padded[:, top : top + 4, left : left + 5] for top in range(3) for left in range(3)]
    expected = {tuple(view.flatten().tolist()) for crop in crops for view in (crop, crop.flip(2))}
    drawn = augment(image.expand(500, -1, -1, -1), Augmentation(shift=1, flip=True))
    assert {tuple(view.flatten().tolist()) for view in drawn} == expected
