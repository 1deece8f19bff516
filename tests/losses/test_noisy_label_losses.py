"""The losses for noisy labels and the cosine losses, against worked values and other libraries."""

import math

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning import losses as peers
from torch import nn

from robustbench_lm import InputError, losses
from robustbench_lm.seeds import seeded

#: A model that returns its input gives these probabilities, and the label has 0.2.
LOGITS, LABEL = torch.tensor([[0.5, 0.2, 0.3]]).log(), torch.tensor([1])
REVERSE = 0.8 * 9.210340  # (1 - p) ln 10,000


@pytest.fixture(autouse=True)
def seed():
    with seeded(0, "test"):
        yield


@pytest.mark.parametrize(
    ("loss", "value"),
    [
        (losses.gce(q=0.5), 1.105573),  # 2 (1 - root of 0.2)
        (losses.gce(q=1), 0.8),
        (losses.gce(q=1e-6), 1.609438),  # cross-entropy, in the limit
        (losses.sce(alpha=0.1, beta=2), 0.1609438 + 2 * REVERSE),
        (losses.nce_rce(alpha=2, beta=0.5), 2 * 1.609438 / 3.506558 + 0.5 * REVERSE),  # ln 0.2 over ln 0.03
    ],
)
def test_worked_values(loss, value):
    assert loss(nn.Identity(), LOGITS, LABEL).item() == pytest.approx(value, abs=1e-5)


def test_nce_rce_is_symmetric_which_is_why_it_tolerates_noise():
    logits = 5 * torch.randn(50, 4)
    total = sum(
        losses.nce_rce(alpha=1, beta=1)(nn.Identity(), logits, torch.full((50,), k)) for k in range(4)
    )
    assert total.allclose(torch.tensor(1 + 3 * math.log(1e4)))


def test_label_smoothing_is_torchs():
    logits, y = 3 * torch.randn(20, 5), torch.arange(20) % 5
    expected = F.cross_entropy(logits, y, reduction="none", label_smoothing=0.3)
    assert losses.label_smoothing(smoothing=0.3)(nn.Identity(), logits, y).allclose(expected)


def test_mixup_mixes_labels_as_it_mixes_inputs_by_a_beta_share():
    """Each input is its own one-hot label, so the mixed input is the soft label."""
    y, seen, loss = torch.arange(50), [], losses.mixup(alpha=3)

    def model(x):
        seen.append(x)
        return 4 * x

    for _ in range(200):
        assert loss(model, torch.eye(50), y).allclose(
            F.cross_entropy(4 * seen[-1], seen[-1], reduction="none")
        )
    shares = torch.stack([x.diagonal().min() for x in seen])
    assert (shares.mean().item(), shares.var().item()) == pytest.approx((1 / 2, 1 / 28), rel=0.2)


def test_elr_averages_each_examples_own_predictions():
    model, loss = nn.Linear(3, 3), losses.elr(weight=3, beta=0.7)
    model.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)})
    with pytest.raises(InputError, match="index="):
        loss(model, LOGITS, LABEL)
    loss.prepare(model, examples=4, classes=3)
    values = [loss(model, LOGITS, LABEL, index=torch.tensor([row])).item() for row in (2, 2, 0)]
    # <p, p> is 0.38, and the target is 0.3 p after one visit and 0.51 p after two.
    assert values == pytest.approx([1.609438 + 3 * math.log(1 - share * 0.38) for share in (0.3, 0.51, 0.3)])


@pytest.mark.parametrize(("progress", "kept"), [(0, 10), (0.05, 8), (0.5, 6)])
def test_each_co_teaching_net_learns_from_the_others_smallest_losses(progress, kept):
    model, loss, x, y = (
        nn.Linear(4, 3),
        losses.co_teaching(warmup=0.1),
        torch.randn(10, 4),
        torch.arange(10) % 3,
    )
    loss.prepare(model, noise_rate=0.4)
    assert not loss.peer.weight.equal(model.weight)
    loss(model, x, y, progress=progress).mean().backward()
    for net, other in ((model, loss.peer), (loss.peer, model)):
        rows = F.cross_entropy(other(x), y, reduction="none").argsort()[:kept]
        (expected,) = torch.autograd.grad(F.cross_entropy(net(x[rows]), y[rows]), net.weight)
        assert net.weight.grad.allclose(expected, atol=1e-6)


@pytest.mark.parametrize(
    ("ours", "peer", "margin"),
    [(losses.cosface, peers.CosFaceLoss, 0.35), (losses.arcface, peers.ArcFaceLoss, math.degrees(0.35))],
)
def test_cosine_losses_are_pytorch_metric_learnings(ours, peer, margin):
    """In three dimensions some angles come within the margin of pi."""
    head, y = nn.Linear(3, 4, bias=False), torch.arange(400) % 4
    x, reference = torch.randn(400, 3, requires_grad=True), peer(4, 3, margin=margin, scale=12)
    reference.W.data = head.weight.data.T.clone()
    found, expected = ours(scale=12, margin=0.35)(head, x, y).mean(), reference(x, y)
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert torch.autograd.grad(found, x)[0].allclose(torch.autograd.grad(expected, x)[0], atol=1e-5)


def test_after_its_hook_a_cosine_losss_model_predicts_the_nearest_class_by_angle():
    head, x = nn.Linear(5, 4), torch.randn(200, 5)
    head.weight.data *= torch.arange(1, 5)[:, None]
    nearest = F.cosine_similarity(x[:, None], head.weight[None], dim=2).argmax(1)
    losses.arcface().after_step(head)
    assert head(x).argmax(1).equal(nearest)
