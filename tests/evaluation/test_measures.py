import math

import pytest
import scipy.stats
import torch
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.data import Split
from robustbench_lm.evaluation import measures
from robustbench_lm.evaluation.measures import layer_margins
from robustbench_lm.training import peak_memory

CPU = torch.device("cpu")


def directions(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float64).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def test_geometry_by_hand():
    measured = measures.geometry(
        directions(-10, 10, 80, 100, 90), torch.tensor([0, 0, 1, 1, 1]), 3 * directions(0, 90)
    )
    assert measured == pytest.approx(
        {"angular_margin": 90, "intra_class_angle": 8, "inter_class_angle": 90}, abs=1e-4
    )


def test_sampled_pairs_are_balanced_and_truthful():
    y = torch.tensor([3, 0, 0, 7, 3, 3, 1])
    pairs = measures.sample_pairs(y)
    assert torch.equal(y[pairs.first] == y[pairs.second], pairs.same)
    assert pairs.same.float().mean() == 0.5
    assert (pairs.first != pairs.second).all()


def test_verification_is_perfect_on_clusters_and_chance_on_noise():
    torch.manual_seed(0)
    y = torch.arange(2000) % 4
    noise, pairs = nn.functional.normalize(torch.randn(2000, 4)), measures.sample_pairs(y)
    clusters = nn.functional.normalize(torch.eye(4)[y] + 0.1 * noise)
    assert list(measures.verification(clusters, pairs).values()) == [1, 1]
    assert list(measures.verification(noise, pairs).values()) == pytest.approx([0.5, 0.5], abs=0.03)


def test_layer_margins_in_closed_form():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).requires_grad_(False), torch.rand(50, 3)
    y, slope = model(x).argmax(1), model[1].weight.diff(dim=0)
    found = layer_margins(model, Split(x, y), CPU, batch_size=16)
    for name, h, gradient in [("input", x, slope @ model[0].weight), ("0", model[0](x), slope)]:
        raw = model(x).diff()[:, 0].abs() / gradient.norm()
        assert torch.allclose(found[name][0], raw, rtol=1e-4)
        assert torch.allclose(found[name][1], raw / h.var(0, correction=0).sum().sqrt(), rtol=1e-4)


def test_accuracy_under_gaussian_noise_is_the_normal_integral():
    model = nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.tensor([[0.0, 0], [1, 0]]), "bias": torch.tensor([0.5, 0.0])})
    x, y = torch.stack([torch.full((20000,), 0.6), torch.linspace(0, 1, 20000)], 1), torch.ones(20000)
    found = evaluate(model, x, y, threat="gaussian", eps=0.1, batch_size=4096)
    assert found.robust_accuracy[0] == pytest.approx(scipy.stats.norm.cdf(1), abs=3 / math.sqrt(80000))


def test_peak_memory_counts_what_is_alive_at_once():
    def work():
        for _ in range(5):
            torch.zeros(250_000).view(-1).add(1)

    assert peak_memory(work) == 2.0
