"""Muon, against torch's own."""

import copy

import pytest
import torch
from torch import nn

from robustbench_lm.config import TrainSettings
from robustbench_lm.seeds import seeded
from robustbench_lm.training.muon import NEWTON_SCHULZ_STEPS, hidden_matrices, orthogonalised
from robustbench_lm.training.recipe import Recipe

SETTINGS = TrainSettings(optimizer="muon", lr=0.05, momentum=0.6, weight_decay=0.1)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_hidden_matrices_get_torchs_muon_and_the_rest_its_adamw():
    with seeded(0, "test"):
        net = nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 5), nn.Linear(5, 3))
        peer, start = copy.deepcopy(net), copy.deepcopy(net)
        rest = [*(layer.bias for layer in peer), peer[2].weight]
        optimizers = [
            Recipe(SETTINGS).optimizer.optimizer(list(net.parameters()), [net]),
            torch.optim.Muon(
                [peer[0].weight, peer[1].weight],
                lr=0.05,
                momentum=0.6,
                weight_decay=0.1,
                ns_steps=NEWTON_SCHULZ_STEPS,
                adjust_lr_fn="match_rms_adamw",
            ),
            torch.optim.AdamW(rest, 0.05, betas=(0.6, 0.999), weight_decay=0.1),
        ]
        for _ in range(4):
            for ours, theirs in zip(net.parameters(), peer.parameters(), strict=True):
                ours.grad = torch.randn_like(ours)
                theirs.grad = ours.grad.clone()
            for optimizer in optimizers:
                optimizer.step()
    for ours, theirs, first in zip(net.parameters(), peer.parameters(), start.parameters(), strict=True):
        assert (ours - theirs).norm() < 0.03 * (theirs - first).norm()  # torch's works in bfloat16


@pytest.mark.parametrize("shape", [(4, 9), (9, 4)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_the_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    found = left.T @ orthogonalised(left * torch.tensor([10.0, 5, 2, 1]) @ right) @ right.T
    assert found.allclose(found.diag().diag(), atol=1e-4)
    assert found.diag().min() > 0.65 and found.diag().max() < 1.25
    assert not orthogonalised(torch.zeros(shape)).any()


def test_embeddings_scales_and_the_head_are_not_hidden_matrices():
    net = nn.Sequential(nn.Embedding(5, 4), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.Linear(4, 3))
    assert list(map(id, hidden_matrices(net))) == [id(net[1].weight)]
