"""Every built-in loss, in a user's own loop, on the models that users have."""

import copy
import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn

from robustbench_lm import InputError, losses
from robustbench_lm.models import layer_names
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks
from robustbench_lm.registry import component, components
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import NORMS

LOSSES = [(name, {}) for name, found in components("loss").items() if found.built_in]
LOSSES += [("large-margin", {"denominator": "exact", "layers": "hidden", "scores": "logits"})]
every_loss = pytest.mark.parametrize(("name", "settings"), LOSSES, ids=str)
ATTACKING = ["adversarial", "trades", "mma", "n-fgsm", "box-margin"]
X = torch.rand(
    6, 6, 4, generator=torch.Generator().manual_seed(0)
)  # as many steps as examples, to hide a wrong axis
Y = torch.arange(6) % 3


def mlp():
    with seeded(0, "test"):
        hidden = nn.Linear(24, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(8, 3))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recurrent(nn.Module):
    def __init__(self, batch_first, from_state):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5, batch_first=batch_first), nn.Linear(5, 3)
        self.from_state = from_state

    def forward(self, x):
        outputs, (state, _) = self.lstm(x if self.lstm.batch_first else x.transpose(0, 1))
        return self.head(state[0] if self.from_state else outputs.select(int(self.lstm.batch_first), -1))


def transformer(batch_first):
    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=batch_first)
    swap = Apply(lambda h: h if batch_first else h.transpose(0, 1))
    return nn.Sequential(nn.Linear(4, 8), swap, block, swap, nn.Flatten(), nn.Linear(48, 3))


def step(name, settings, model, x=X, steps=1):
    """The loss's values in the last of so many backward passes."""
    found = component("loss", name)
    few = {"steps": 2} if "steps" in found.schema.model_fields else {}
    with seeded(0, "test"):
        hooks = LossHooks(found.resolve(few | settings).build())
        hooks.prepare(model, LabelCounts.of(Y, 3, 0.3))
        for _ in range(steps):
            values = hooks.values(model, x.clone(), Y, progress=0.5, index=torch.arange(6))
            values.mean().backward()
    assert values.isfinite().all()
    return values.detach()


def gradient(model):
    return torch.cat([weight.grad.flatten().float() for weight in model.parameters() if weight.ndim > 1])


@pytest.fixture(scope="module")
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "DistributedDataParallel": nn.parallel.DistributedDataParallel,
    "compiled": lambda net: torch.compile(net, backend="aot_eager"),
    "behind a normalisation": lambda net: nn.Sequential(
        Apply(lambda x: 2 * x - 1), Apply(lambda x: (x + 1) / 2), net
    ),
    "in place": lambda net: nn.Sequential(Apply(lambda x: x.mul_(2)), Apply(lambda x: x / 2), net),
}


@every_loss
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_changes_neither_values_nor_gradients(name, settings, wrapper, process_group):
    plain, inner = mlp(), mlp()
    expected, found = (step(name, settings, net, steps=2) for net in (plain, WRAPPERS[wrapper](inner)))
    assert found.allclose(expected, rtol=1e-3, atol=1e-5)
    assert gradient(inner).allclose(gradient(plain), rtol=1e-2, atol=1e-4) and gradient(inner).any()


@every_loss
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_another_precision_gives_nearly_the_same_values(name, settings, dtype):
    model = mlp().to(dtype)
    found = step(name, settings, model, X.to(dtype))
    assert gradient(model).isfinite().all() and found.dtype == torch.promote_types(dtype, torch.float32)
    if name != "co-teaching" and not (
        name in ATTACKING and dtype == torch.float64
    ):  # they draw other numbers
        assert found.mean().item() == pytest.approx(
            step(name, settings, mlp()).mean().item(), rel=0.1, abs=0.02
        )


@every_loss
def test_an_lstm_gives_the_same_whichever_axis_and_output_it_uses(name, settings):
    found = []
    for layout in ((True, False), (False, False), (False, True)):
        with seeded(0, "test"):
            found.append(step(name, settings, model := Recurrent(*layout)))
        assert gradient(model).any()
    assert found[1].allclose(found[0], atol=1e-5) and found[2].allclose(found[0], atol=1e-5)


@every_loss
def test_fused_attention_trains_alike_whichever_axis_holds_the_examples(name, settings):
    found = []
    for batch_first in (True, False):
        with seeded(0, "test"):
            found.append(step(name, settings, model := transformer(batch_first)))
        assert model[2].self_attn.in_proj_weight.grad.any()
    assert found[1].allclose(found[0], atol=1e-4)


def test_every_loss_is_exported_and_documented():
    for name, _ in LOSSES:
        assert inspect.getdoc(getattr(losses, name.replace("-", "_")))


def test_hidden_layers_are_those_beneath_the_wrappers():
    net = mlp()
    assert layer_names(nn.DataParallel(net)) == layer_names(net) == ["input", "1", "2", "4"]
    assert layer_names(nn.Sequential(nn.BatchNorm1d(6), net)) == ["input", "1.1", "1.2", "1.4"]
    hidden, at_input = (losses.large_margin(layers=layers)(net, X, Y) for layers in ("hidden", "input"))
    assert not hidden.allclose(at_input)
    assert losses.large_margin(layers="module.4")(nn.DataParallel(net), X, Y).equal(
        losses.large_margin(layers="4")(nn.DataParallel(net), X, Y)
    )


def test_hidden_layers_that_cannot_be_found_are_an_error():
    model = Apply(lambda x: (x.flatten(1) @ model.first).relu() @ model.second)
    model.first, model.second = nn.Parameter(torch.ones(24, 5)), nn.Parameter(torch.ones(5, 3))
    with pytest.raises(InputError, match="found no hidden layer"):
        losses.large_margin(layers="hidden")(model, X, Y)


@pytest.mark.parametrize(
    "tail", [Apply(lambda z: z.mul_(7)), Apply(lambda z: z + torch.arange(3.0)), nn.BatchNorm1d(3)]
)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 0.02)])
def test_l_softmax_without_a_margin_is_cross_entropy_whatever_follows_the_head(tail, dtype, error):
    model, x = nn.Sequential(mlp(), copy.deepcopy(tail)).to(dtype), X.to(dtype)
    assert losses.l_softmax(m=1)(model, x, Y).allclose(losses.cross_entropy()(model, x, Y), atol=error)


def test_a_cosine_loss_refuses_a_model_that_reorders_its_heads_classes():
    with pytest.raises(InputError, match="order of the classes"):
        losses.cosface()(nn.Sequential(mlp(), Apply(torch.neg)), X, Y)


@pytest.mark.parametrize("name", ATTACKING)
@pytest.mark.parametrize("norm", NORMS)
def test_bounds_give_normalised_inputs_the_same_adversary(name, norm):
    budget = "d_max" if name == "mma" else "eps"
    net = mlp().eval()
    behind = nn.Sequential(Apply(lambda z: 0.25 * z + 0.5), copy.deepcopy(net))
    expected = step(name, {"norm": norm, budget: 0.2}, net)
    assert step(name, {"norm": norm, budget: 0.8, "bounds": (-2, 2)}, behind, 4 * X - 2).allclose(
        expected, atol=1e-4
    )
    with pytest.raises(InputError, match=r"range from -2 to 1\.99, outside"):
        step(name, {}, behind, 4 * X - 2)
    step(name, {}, net, X.round() - 3e-8)
