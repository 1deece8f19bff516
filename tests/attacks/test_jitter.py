"""Nets that threshold their inputs, as Linf training makes them, have misleading gradients near the input."""

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import brentq
from torch import nn

from robustbench_lm import evaluate, measure_margins
from robustbench_lm.attacks import Target, load_suite
from robustbench_lm.threat import Threat

X, Y = torch.zeros(20, 200), torch.zeros(20, dtype=torch.long)


class Thresholded(nn.Module):
    """Ten features count linearly. The rest count against class 1 up to 0.12, and for it beyond."""

    def forward(self, x):
        rest = F.softplus(x[:, 10:] - 0.12, beta=200) - 0.05 * x[:, 10:]
        return torch.stack([torch.full_like(x[:, 0], 12), 3 * x[:, :10].sum(1) + rest.sum(1)], 1)


#: Each feature's term is convex and ends above its start, so the closest point in Linf moves them all alike.
DISTANCE = brentq(lambda eps: Thresholded()(torch.full((1, 200), eps)).diff().item(), 0.13, 1)


def test_attacks_without_jitter_are_misled(tmp_path):
    (suite := tmp_path / "plain.yaml").write_text(
        "attacks: {race: {role: cascade}, boundary-walk: {role: margin}}"
    )
    assert evaluate(Thresholded(), X, Y, eps=1.15 * DISTANCE, suite=suite).robust.all()
    assert measure_margins(Thresholded(), X, Y, norm="linf", suite=suite).upper.min() > 2 * DISTANCE


@pytest.mark.parametrize("suite", ["fast", "standard"])
def test_the_suites_break_it_just_past_its_true_margin(suite):
    found = evaluate(Thresholded(), X, Y, eps=[0.99 * DISTANCE, 1.15 * DISTANCE], suite=suite)
    assert found.robust_accuracy == [1, 0]


@pytest.mark.parametrize("suite", ["fgsm", "fast", "standard"])
def test_jitter_brings_margins_much_nearer_the_true_one(suite):
    ratio = measure_margins(Thresholded(), X, Y, norm="linf", suite=suite).upper / DISTANCE
    assert ratio.min() > 0.999 and ratio.median() < 1.4


def test_where_the_trial_breaks_nothing_the_rest_are_not_attacked():
    model = Target(Thresholded(), X[:2], 256)
    (entry,) = load_suite("jittered-race").select("linf", "compare")
    before = model.passes.backward
    assert entry.spec.build()(model, X, Y, threat=Threat("linf", 0.01, (0.0, 1.0))).equal(X)
    assert model.passes.backward - before <= 8 * 25
