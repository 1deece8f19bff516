import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from robustbench_lm import InputError
from robustbench_lm.losses import boundary_distances, large_margin

WEIGHT = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]], dtype=torch.float64)
X, Y = torch.tensor([[2.0, 1.0]], dtype=torch.float64), torch.tensor([0])
WORKED = {
    ("l1", "logits"): [1.0, 2.5],
    ("l2", "logits"): [0.707107, 2.236068],
    ("linf", "logits"): [0.5, 1.666667],
    ("l1", "probabilities"): [1.163598, 3.436499],
    ("l2", "probabilities"): [0.829857, 2.580428],
    ("linf", "probabilities"): [0.586820, 1.828382],
}


def linear():
    model = nn.Linear(2, 3, bias=False, dtype=torch.float64)
    model.weight.data = WEIGHT.clone()
    return model


def small_net(activation=nn.Tanh):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 5), activation(), nn.Linear(5, 4), activation(), nn.Linear(4, 4))
    return net.double(), torch.rand(6, 3, dtype=torch.float64), torch.randint(4, (6,))


@pytest.mark.parametrize(("norm", "scores"), WORKED)
def test_worked_values(norm, scores):
    near, far = WORKED[norm, scores]
    x = X.clone().requires_grad_()
    values = x @ WEIGHT.T if scores == "logits" else (x @ WEIGHT.T).softmax(1)
    distances = boundary_distances(values, [x], Y, norm=norm, top_k=2, epsilon=0)
    assert distances.flatten().tolist() == pytest.approx([near, far], abs=1e-6)
    settings = {"norm": norm, "scores": scores, "gamma": 5, "top_k": 2, "epsilon": 0, "ce_weight": 0}
    assert large_margin(**settings)(linear(), X, Y).item() == pytest.approx(5 - near, abs=1e-6)
    total = large_margin(**settings, aggregate="sum")(linear(), X, Y)
    assert total.item() == pytest.approx(10 - near - far, abs=1e-5)


def test_every_layer_agrees_with_an_example_by_example_version():
    net, x, y = small_net(lambda: nn.ReLU(inplace=True))
    ours = large_margin(gamma=2, alpha=None, top_k=3, aggregate="sum", scores="logits", ce_weight=0.5)(
        net, x, y
    )
    for example, label, value in zip(x, y, ours, strict=True):
        slow = 0.5 * F.cross_entropy(net(example), label)
        for cut in (0, 1, 3):  # the input, and the output of each hidden linear layer
            h = net[:cut](example).detach()
            jacobian = torch.autograd.functional.jacobian(lambda h, cut=cut: net[cut:](h.clone()), h)
            logits = net[cut:](h.clone())
            for rival in set(range(4)) - {int(label)}:
                distance = (logits[label] - logits[rival]) / (
                    1e-6 + (jacobian[label] - jacobian[rival]).norm()
                )
                slow = slow + (2 - distance).clamp_min(0) / 3
        assert value.item() == pytest.approx(slow.item(), rel=1e-9)


class Wrapped(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x, y):
        return self.loss(self.net, x, y)


def passes_gradcheck(**settings):
    net, x, y = small_net()
    wrapped = Wrapped(net, large_margin(gamma=50, ce_weight=0, top_k=2, aggregate="sum", **settings))
    names, weights = zip(*wrapped.named_parameters(), strict=True)
    return torch.autograd.gradcheck(
        lambda *values: functional_call(wrapped, dict(zip(names, values, strict=True)), (x, y)),
        weights,
        raise_exception=False,
        fast_mode=True,
    )


@pytest.mark.parametrize(("norm", "scores"), WORKED)
def test_only_the_exact_denominator_passes_gradcheck(norm, scores):
    assert passes_gradcheck(norm=norm, scores=scores, denominator="exact")
    assert not passes_gradcheck(norm=norm, scores=scores, denominator="constant")


def test_constant_denominator_only_scales_the_gap_gradient():
    model = linear()
    large_margin(scores="logits", gamma=5, epsilon=0, ce_weight=0)(model, X, Y).sum().backward()
    assert torch.allclose(model.weight.grad, torch.cat([-X, X, 0 * X]) / 2**0.5)


@pytest.mark.parametrize(("label", "value"), [(0, 0.0), (2, 1.0)])
def test_a_term_outside_the_clamp_has_no_gradient(label, value):
    model = linear()
    loss = large_margin(scores="logits", gamma=0.5, alpha=2, ce_weight=0)(model, X, torch.tensor([label]))
    loss.sum().backward()
    assert loss.item() == pytest.approx(value)
    assert not model.weight.grad.any()


def test_scale_by_size_multiplies_the_distance():
    loss = large_margin(norm="linf", scores="logits", gamma=5, scale_by_size=True, epsilon=0, ce_weight=0)
    assert loss(linear(), X, Y).item() == pytest.approx(5 - 2 * 0.5)


@pytest.mark.parametrize("denominator", ["constant", "exact"])
@pytest.mark.parametrize(("norm", "scores"), WORKED)
def test_finite_at_zero_features(norm, scores, denominator):
    net, x, y = small_net(nn.ReLU)
    net[2].bias.data.fill_(-100)
    values = large_margin(norm=norm, scores=scores, denominator=denominator, alpha=None)(
        net.float(), x.float(), y
    )
    values.sum().backward()
    assert values.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


def test_an_unknown_layer_is_named():
    net, x, y = small_net()
    with pytest.raises(InputError, match=r"unknown layer 'inptu'.*Did you mean 'input'"):
        large_margin(layers=["inptu"])(net, x, y)
