"""The annealed race."""

import torch

from robustbench_lm import evaluate
from robustbench_lm.attacks.annealing import apportion


def test_runs_are_inversely_proportional_to_the_score():
    score = torch.tensor([0.1, 0.2, 0.4])
    assert apportion(score, torch.zeros(3), 14).bincount().tolist() == [8, 4, 2]
    assert apportion(score, torch.tensor([8.0, 0, 0]), 6).bincount().tolist() == [0, 4, 2]


def test_fast_finds_what_standard_does_with_fewer_passes(net, sample):
    fast, standard = (evaluate(net, *sample, eps=0.1, suite=suite) for suite in ("fast", "standard"))
    assert fast.robust.equal(standard.robust)
    assert fast.backward_passes < standard.backward_passes / 2
    assert (fast.by_attack, fast.warnings) == ({}, [])
