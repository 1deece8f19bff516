"""Nothing that leaves a model's decisions alone may change its robust accuracy."""

import pytest
import torch
import torch.nn.functional as F
from disguises import DISGUISES
from torch import nn

from robustbench_lm import evaluate, measure_margins

THREATS = [("linf", 0.1), ("l2", 0.5)]
SATURATED = {"masked-gradients", "zero-gradients"}


def signs(result):
    return {warning.sign for warning in result.warnings}


def handwritten_softmax(z):
    weights = (z - z.amax(1, keepdim=True)).exp()
    return weights / weights.sum(1, keepdim=True)


@pytest.fixture(scope="module")
def honest(net, sample):
    return {norm: evaluate(net, *sample, norm=norm, eps=eps) for norm, eps in THREATS}


def test_an_honest_model_draws_no_warning(honest):
    for result in honest.values():
        assert 0.2 < result.robust_accuracy[0] < 0.8  # so that the tests below have room both ways
        assert result.warnings == []


@pytest.mark.parametrize(("norm", "eps"), THREATS)
@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda z: z * 1000, SATURATED),
        (lambda z: z * 0.001, {"masked-gradients"}),  # PGD then climbs towards all other classes alike
        (lambda z: z + 1000, set()),
        (lambda z: z - 100, set()),
        (lambda z: z.softmax(1), {"probability-output"}),
        (lambda z: F.log_softmax(z, 1), {"probability-output"}),
        (lambda z: (z * 1000).softmax(1), {"probability-output", *SATURATED}),
        (lambda z: (z * 100).softmax(1).log(), {"probability-output", *SATURATED}),
        (handwritten_softmax, {"probability-output"}),
    ],
)
def test_changing_the_outputs_changes_nothing(net, sample, around, honest, norm, eps, after, expected):
    result = evaluate(around(net, after=after), *sample, norm=norm, eps=eps)
    assert result.robust_accuracy == pytest.approx(honest[norm].robust_accuracy, abs=0.01)
    assert signs(result) == expected


@pytest.mark.parametrize(("norm", "eps"), THREATS)
@pytest.mark.parametrize(
    "before",
    [
        lambda x: torch.round(x * 255) / 255,
        lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255,
        lambda x: torch.from_numpy((x.detach().numpy() * 255).round() / 255),
        lambda x: x.mul_(255).round_().div_(255),
    ],
)
def test_rounding_the_inputs_gains_little_and_is_flagged(net, sample, around, honest, norm, eps, before):
    result = evaluate(around(net, before=before), *sample, norm=norm, eps=eps)
    assert result.robust_accuracy == pytest.approx(honest[norm].robust_accuracy, abs=0.03)
    assert signs(result) == SATURATED


def test_rounding_the_inputs_hardly_moves_the_margins(net, sample, around):
    rounded = around(net, before=lambda x: (x * 255).round() / 255)
    assert (
        measure_margins(rounded, *sample).upper.median() < 1.03 * measure_margins(net, *sample).upper.median()
    )


@pytest.mark.parametrize(("norm", "eps"), THREATS)
def test_with_no_gradients_at_all_the_search_takes_over(net, sample, around, honest, norm, eps):
    result = evaluate(DISGUISES["hidden, scores"](net, None), *sample, norm=norm, eps=eps)
    assert result.robust_accuracy == pytest.approx(honest[norm].robust_accuracy, abs=0.02)
    assert "black-box" in signs(result)


@pytest.mark.parametrize(
    "before",
    [lambda x: x + 1e-4 * torch.sin(1e6 * x), lambda x: x.detach() + (x - x.detach()).flip(2, 3)],
    ids=["shattered", "decoy"],
)
def test_gradients_that_mislead_are_noticed(net, sample, around, honest, before):
    result = evaluate(around(net, before=before), *sample, eps=0.1)
    assert result.robust_accuracy == pytest.approx(honest["linf"].robust_accuracy, abs=0.01)
    assert "masked-gradients" in signs(result)


def test_with_no_gradients_at_all_margins_still_have_adversarial_examples(net, sample, around):
    margins = measure_margins(DISGUISES["hidden, scores"](net, None), *sample)
    assert (net(margins.adversarial).argmax(1) != sample[1]).all()
    assert "zero-gradients" in signs(margins)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(1, 8, 2, stride=2), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.head = nn.BatchNorm2d(8), nn.Linear(32, 10)

    def forward(self, x):
        h = F.relu(self.stem(x))
        h = h + self.norm(self.conv(h))
        h.relu_()
        return self.head(F.max_pool2d(h, 2).view(len(x), -1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(128, 10)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.embed(x[:, 0])).flatten(1))


@pytest.mark.parametrize("make", [Residual, Transformer])
def test_other_architectures_lose_more_than_to_a_long_pgd(fit, sample, tmp_path, make):
    model, suite = fit(make, steps=150), tmp_path / "long.yaml"
    suite.write_text("attacks: {pgd: {steps: 100}}")
    ours, peer = (evaluate(model, *sample, eps=0.05, suite=name) for name in ("standard", suite))
    assert not (ours.robust & ~peer.robust).any()
    assert ours.robust_accuracy[0] > 0.1
    assert ours.warnings == []
