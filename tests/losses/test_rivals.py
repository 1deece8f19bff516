"""MART, AWP, LDAM and logit adjustment against worked values, and every loss where gradients are switched off."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm import InputError, losses
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks
from robustbench_lm.registry import component, components
from robustbench_lm.seeds import seeded


@pytest.fixture(autouse=True)
def seed():
    with seeded(0, "test"):
        yield


def linear(rows):
    model = nn.Linear(len(rows[0]), len(rows), bias=False)
    model.weight.data = torch.tensor(rows, dtype=torch.float32)
    return model


def test_mart_by_hand():
    """The logits are (x, -x) ln 3, and the attack takes x from 1 to 0.5: p goes from 0.9 to 0.75."""
    model = linear([[math.log(3)], [-math.log(3)]])
    divergence = 0.9 * math.log(0.9 / 0.75) + 0.1 * math.log(0.1 / 0.25)
    expected = -math.log(0.75) - math.log(0.7501) + 5 * divergence * 0.1
    found = losses.mart(beta=5, eps=0.5)(model, torch.ones(1, 1), torch.tensor([0]))
    assert found.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["adversarial", "trades", "mart", "awp"])
@pytest.mark.parametrize(("step_size", "progress", "move"), [(0.002, 1, 0.002), (0.002, 0.1, 0.001)])
def test_the_attack_takes_steps_of_the_given_size(name, step_size, progress, move):
    model, seen = linear([[1.0], [-1.0]]), []
    model.register_forward_pre_hook(lambda _, x: seen.append(x[0].detach()) if x[0].requires_grad else None)
    loss = getattr(losses, name)(eps=0.3, steps=2, step_size=step_size)
    loss(model, torch.full((9, 1), 0.5), torch.zeros(9, dtype=torch.long), progress=progress)
    assert (seen[1] - seen[0]).abs().median().item() == pytest.approx(move, rel=1e-3)


def test_awp_gives_the_gradient_at_the_moved_weights_and_leaves_no_trace():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3))
    x, y, start, moved = torch.rand(8, 4), torch.arange(8) % 3, copy.deepcopy(model), copy.deepcopy(model)
    F.cross_entropy(moved(x), y).backward()
    for layer in (moved[0], moved[3]):
        layer.weight.data += 0.1 * layer.weight.data.norm() * layer.weight.grad / layer.weight.grad.norm()
    moved.zero_grad()
    (expected := F.cross_entropy(moved(x), y)).backward()

    (found := losses.awp(gamma=0.1, eps=0)(model, x, y).mean()).backward()
    assert found.item() == pytest.approx(expected.item()) and model[1].num_batches_tracked == 1
    for ours, theirs, first in zip(*(net.parameters() for net in (model, moved, start)), strict=True):
        assert ours.equal(first) and ours.grad.allclose(theirs.grad, atol=1e-6)


def test_ldam_by_hand():
    """The cosines are 0.6 and 0.8. Classes of 16 and 1 get margins of 0.25 and 0.5."""
    model, x, y = linear([[2.0, 0], [0, 3.0]]), torch.tensor([[3.0, 4]] * 2), torch.arange(2)
    loss = losses.ldam(scale=10, beta=0.5)
    with pytest.raises(InputError, match="class_counts"):
        loss(model, x, y)
    loss.prepare(model, class_counts=torch.tensor([16, 1]))
    early = F.softplus(torch.tensor([8 - 3.5, 6 - 3.0]))
    assert loss(model, x, y, progress=0.79).allclose(early)
    weights = torch.tensor([1 / (1 - 0.5**16), 2])
    assert loss(model, x, y, progress=0.8).mean().allclose(early @ weights / weights.sum())


def test_logit_adjustment_by_hand():
    loss, model = losses.logit_adjusted(tau=2), linear([[0.0], [math.log(3)]])
    loss.prepare(model, class_counts=torch.tensor([30, 10]))
    # The odds of 1 to 3 become 9 to 3.
    assert loss(model, torch.ones(2, 1), torch.arange(2)).neg().exp().tolist() == pytest.approx([0.75, 0.25])


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [name for name, found in components("loss").items() if found.built_in])
def test_a_validation_step_gets_the_same_values_without_a_graph(name, context):
    def values(context):
        with seeded(0, "test"):
            model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).eval()
            hooks = LossHooks(component("loss", name).resolve({}).build())
            hooks.prepare(model, LabelCounts((2, 2, 2)))
            with context():
                return hooks.values(
                    model, torch.rand(6, 4), torch.arange(6) % 3, progress=1, index=torch.arange(6)
                )

    found = values(context)
    assert found.allclose(values(torch.enable_grad)) and not found.requires_grad


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["l_softmax_logits", "l_softmax", "cosface", "arcface", "ldam"])
def test_zero_features_in_half_precision_give_finite_values_and_gradients(name, dtype):
    head, y = nn.Linear(4, 3).to(dtype), torch.arange(3)
    features = torch.tensor([[0.0] * 4, [1.0] * 4, [300.0] * 4], dtype=dtype, requires_grad=True)
    if name == "l_softmax_logits":
        values = losses.l_softmax_logits(features, head.weight, y, m=3)
        assert values.dtype == dtype and not values[0].any()
    else:
        (hooks := LossHooks(getattr(losses, name)())).prepare(head, LabelCounts((1, 2, 3)))
        values = hooks.values(head, features, y, progress=1, index=y)
    values.float().mean().backward()
    assert all(found.isfinite().all() for found in (values, features.grad, head.weight.grad))


@pytest.mark.parametrize(
    ("setting", "told"), [({}, None), ({"noise_rate": None}, None), ({"noise_rate": "oracle"}, 0.4)]
)
def test_a_study_tells_co_teaching_the_noise_rate_only_on_request(setting, told):
    spec = component("loss", "co-teaching").resolve(setting)
    (hooks := LossHooks(spec.build())).prepare(nn.Linear(2, 2), LabelCounts((5, 5), 0.4))
    assert (hooks.loss.noise_rate, hooks.is_told_noise_rate()) == (told, bool(told))
    assert spec.settings["noise_rate"] is not None  # the key of the trainings that were told


@pytest.mark.parametrize("rate", [0, 0.3])
def test_co_teaching_estimates_the_share_of_wrong_labels_and_leaves_it_out(rate):
    model, loss, true = linear((5 * torch.eye(4)).tolist()), losses.co_teaching(), torch.arange(200) % 4
    loss.prepare(model)
    loss.peer.load_state_dict(model.state_dict())
    wrong = torch.arange(200) < 200 * rate
    for _ in range(150):
        values = loss(model, torch.eye(4)[true] + 0.1 * torch.rand(200, 4), (true + wrong) % 4)
    assert loss.estimated_noise_rate().item() == pytest.approx(rate, abs=0.01)
    assert (values == 0).equal(wrong)
