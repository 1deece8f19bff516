"""The traced graph is the model's own function, or the trace says which layer stopped it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from bounds_nets import NETS, Apply, build, dense, headed, inputs
from torch import nn

from robustbench_lm.bounds import UnsupportedError, trace
from robustbench_lm.models.classifier import build_classifier
from robustbench_lm.registry import component


@pytest.mark.parametrize("name", NETS)
def test_the_graph_gives_the_models_outputs_on_other_inputs(name):
    net = build(name)
    x = inputs(9).to(next(net.parameters()).dtype)
    graph = trace(net, x[0])
    logits, expected = graph(x[1:]), net(x[1:]).double().reshape(8, -1)
    squashed = {None: logits, "log_softmax": logits.log_softmax(1)}.get(graph.squash, logits.softmax(1))
    torch.testing.assert_close(squashed[:, -expected.shape[1] :], expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "name", ["linear", "mlp", "cnn-small", "large-margin-mnist", "l-softmax-mnist", "resnet18"]
)
def test_built_in_models_trace(name):
    net = build_classifier(component("model", name).resolve({}), (1, 8, 8), 10).eval()
    x = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(trace(net, x[0])(x).float(), net(x), atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_exported_and_scripted_models_trace():
    net, x = build("dense"), inputs(4)
    exported = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
    for form in (exported, torch.jit.script(net)):
        torch.testing.assert_close(trace(form, x[0])(x).float(), net(x))


def _swallows_the_refusal(x):
    with contextlib.suppress(Exception):
        return x.tanh()
    return x


def _swaps_data(x):
    out = torch.zeros_like(x)
    out.data = x
    return out


def _uses_the_indices(x):
    pooled, where = F.max_pool2d(x, 2, return_indices=True)
    return pooled + 0 * where


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (nn.GELU(), r"layer 0 \(GELU\) uses `gelu`"),
        (nn.LayerNorm(6), r"\(LayerNorm\) uses `layer_norm`"),
        (nn.Sigmoid(), r"\(Sigmoid\) uses `sigmoid`"),
        (nn.ReLU6(), r"\(ReLU6\)"),
        (nn.ConvTranspose2d(2, 2, 2), "transposed"),
        (nn.BatchNorm2d(2, track_running_stats=False), "statistics of its input"),
        (nn.Sequential(nn.Flatten(), nn.Softmax(1)), r"\(Softmax\) uses `softmax`.*last step"),
        (Apply(lambda x: x * x), "multiplies two values"),
        (Apply(lambda x: x - x.mean(0)), "mixes the examples"),
        (Apply(lambda x: x + x.roll(1, 0)), "mixes the examples"),
        (Apply(lambda x: x + torch.arange(len(x)).view(-1, 1, 1, 1)), "differently"),
        (Apply(lambda x: x if x[0, 0, 0, 0].item() < 2 else -x), "`item`"),
        (Apply(lambda x: x if x.tolist()[0][0][0][0] < 2 else -x), "`tolist`"),
        (Apply(lambda x: x + torch.from_numpy(x.numpy() > 2)), "`numpy`"),
        (Apply(lambda x: x.half().float()), "float16"),
        (Apply(lambda x: x.view(torch.int32).float()), "`view`"),
        (Apply(lambda x: x + 1e-9 * torch.randn(6)), "is random"),
        (Apply(_swallows_the_refusal), "`tanh`"),
        (Apply(_swaps_data), "`data =`"),
        (Apply(_uses_the_indices), "indices"),
    ],
)
def test_what_is_not_covered_is_named(layer, words):
    with pytest.raises(UnsupportedError, match=words):
        trace(headed(layer).eval(), inputs(1)[0])


def test_a_hook_that_is_not_covered_is_blamed_on_its_layer_and_no_hook_is_left_behind():
    net = dense()
    net[2].register_forward_hook(lambda _module, _inputs, out: out.square())
    with pytest.raises(UnsupportedError, match=r"layer 2 \(ReLU\) uses `pow`"):
        trace(net, inputs(1)[0])
    assert sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in net.modules()) == 1


def test_half_precision_is_refused():
    with pytest.raises(UnsupportedError, match="bfloat16"):
        trace(dense().bfloat16(), inputs(1)[0].bfloat16())
