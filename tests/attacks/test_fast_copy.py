"""The copy that attacks use, against the model itself; and the float network beneath a quantised one."""

import copy
import warnings
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm import evaluate, measure_margins, registry
from robustbench_lm.attacks import Target, fast_copy
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.models import build_classifier
from robustbench_lm.threat import Threat


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def copied(model, x):
    with eval_mode(model):
        target = Target(model, x[:8], 64)
        return target, fast_copy.fast_copy(target, x[:8], Threat("linf"))


def assert_agrees(model, x):
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.running_mean.normal_(std=0.2), layer.running_var.uniform_(0.5, 2)
    _, fast = copied(model.eval(), x)
    x = x.clone().requires_grad_()
    wanted, found = model(x), fast(x)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
    wanted, found = (torch.autograd.grad(out[:, 0].sum(), x)[0] for out in (wanted, found))
    assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("name", ["mlp", "cnn-small", "cnn-fast", "large-margin-mnist", "preact-resnet18"])
def test_the_copy_has_the_logits_and_gradients_of_each_kind_of_net(name):
    torch.manual_seed(0)
    model = build_classifier(registry.component("model", name).resolve({}), (3, 12, 12), 5)
    assert_agrees(model, torch.rand(11, 3, 12, 12))
    assert_agrees(model.to(memory_format=torch.channels_last), torch.rand(5, 3, 12, 12))


def test_a_first_convolution_of_any_shape_keeps_its_gradient():
    torch.manual_seed(0)
    for size, stride, padding in product((1, 2, 3, 4, 7), (1, 2, 3), (0, 1, 3)):
        model = nn.Sequential(
            nn.Conv2d(2, 5, size, stride, padding), nn.Tanh(), nn.Flatten(), nn.LazyLinear(3)
        )
        model(x := torch.rand(4, 2, 9, 12))
        assert_agrees(model, x)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_and_attention_are_copied():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(144, 3)
    assert_agrees(torch.jit.script(nn.Sequential(*layers).eval()), torch.rand(5, 1, 8, 8))
    mixing = Calling(lambda x: (x @ x.mT).softmax(-1) @ x)
    assert_agrees(nn.Sequential(nn.Linear(6, 6), mixing, nn.Flatten(), nn.Linear(24, 3)), torch.rand(5, 4, 6))


@pytest.mark.parametrize(
    "first",
    [
        lambda x: x if x.max() < 2 else -x,
        lambda x: x if x.detach().numpy().max() < 2 else -x,
        lambda x: (8 * x).round(),
        lambda x: x + 0.1 * torch.randn_like(x),
        lambda x, lstm=nn.LSTM(1, 6, batch_first=True): lstm(x[..., None])[0][:, -1],  # noqa: B008
    ],
    ids=["a branch", "a branch in NumPy", "rounding", "noise", "an LSTM"],
)
def test_a_model_that_a_graph_cannot_stand_for_is_attacked_as_it_is(first):
    torch.manual_seed(0)
    assert copied(nn.Sequential(Calling(first), nn.Linear(6, 3)), torch.rand(8, 6))[1] is None


def fitted(model, digits):
    optimizer, x, y = torch.optim.Adam(model.parameters(), 0.01), digits.train.inputs(), digits.train.y
    for rows in torch.randint(len(x), (150, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval(), digits.test.inputs(slice(100)), digits.test.y[:100]


def small_cnn():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 24), nn.ReLU(), nn.Linear(24, 10))


def test_bfloat16_in_the_early_steps_loses_nothing_and_margins_never_use_it(digits, monkeypatch):
    model, x, y = fitted(small_cnn(), digits)
    monkeypatch.setattr(fast_copy, "_WORTH_BFLOAT16", 0)
    found = {}
    for native in (False, True):
        monkeypatch.setattr(fast_copy, "has_bfloat16", lambda _, native=native: native)
        assert bool(copied(model, x)[1].rough) == native
        found[native] = evaluate(model, x, y, eps=0.06).robust, measure_margins(model, x, y).upper
    assert 0.2 < found[False][0].float().mean() < 0.8 and found[True][0].sum() <= found[False][0].sum()
    assert found[True][1].equal(found[False][1])


@pytest.mark.parametrize("kind", ["dynamic", "scripted", "static"])
def test_a_quantised_model_gains_nothing_over_its_float_self(digits, kind):
    quantization = pytest.importorskip("torch.ao.quantization")
    model, x, y = fitted(small_cnn(), digits)
    with warnings.catch_warnings(action="ignore"):
        if kind == "static":
            fused = quantization.fuse_modules(copy.deepcopy(model), [["0", "1"], ["2", "3", "4"]])
            rounded = quantization.QuantWrapper(fused)
            rounded.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
            quantization.prepare(rounded, inplace=True)(x)
            rounded = quantization.convert(rounded)
        else:
            rounded = quantization.quantize_dynamic(model)
            rounded = torch.jit.script(rounded) if kind == "scripted" else rounded
    ours, own = (evaluate(net, x, y, eps=0.06, suite="fast") for net in (rounded, model))
    assert ours.robust_accuracy[0] <= own.robust_accuracy[0] + 0.021
    assert ours.backward_passes and "black-box" not in {warning.sign for warning in ours.warnings}
