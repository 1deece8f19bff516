import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from robustbench_lm.config import ValidationSettings
from robustbench_lm.data import Regime, Split, training_set

quick = settings(derandomize=True, max_examples=25, deadline=None)
# Each input is its own row number, so that a subset shows where it came from.
FULL = Split(torch.arange(1000.0)[:, None], torch.arange(1000) // 100)


def rows(split):
    return set(split.x[:, 0].long().tolist())


@quick
@given(st.integers(10, 900), st.integers(0, 99))
def test_subsets_are_balanced_nested_and_fixed_by_the_seed(size, seed):
    small, again, large, other = (
        training_set(FULL, 10, Regime(n, "symmetric", noise), None, s)
        for n, noise, s in [(size, 0, seed), (size, 0.5, seed), (size + 50, 0, seed), (size, 0, seed + 1)]
    )
    counts = small.train.y.bincount()
    assert counts.sum() == size
    assert counts.max() - counts.min() <= 1
    assert rows(small.train) == rows(again.train) < rows(large.train)
    assert rows(small.train) != rows(other.train)


@quick
@given(st.floats(0, 1), st.integers(0, 99))
def test_symmetric_noise_changes_exactly_its_share(rate, seed):
    given = training_set(FULL, 10, Regime(1000, "symmetric", rate), None, seed)
    assert (given.train.y != FULL.y).sum() == round(rate * 1000)
    assert torch.equal(given.true_labels, FULL.y)


def test_symmetric_noise_uses_every_other_class_alike():
    shifts = (training_set(FULL, 10, Regime(1000, "symmetric", 1.0), None, 0).train.y - FULL.y) % 10
    assert shifts.bincount()[1:].tolist() == pytest.approx([111] * 9, abs=35)


def test_asymmetric_noise_follows_the_map():
    noisy = training_set(FULL, 10, Regime(1000, "asymmetric", 0.4, ((7, 1), (2, 7))), None, 0).train.y
    changed = noisy != FULL.y
    assert changed.sum() == 80
    assert set(zip(FULL.y[changed].tolist(), noisy[changed].tolist(), strict=True)) == {(7, 1), (2, 7)}


@pytest.mark.parametrize(("labels", "wrong"), [("noisy", 0.5), ("clean", 0.0)])
def test_validation_is_held_out_four_to_one(labels, wrong):
    given = training_set(FULL, 10, Regime(1000, "symmetric", 0.5), ValidationSettings(labels=labels), 0)
    truth = FULL.y[given.validation.x[:, 0].long()]
    assert not rows(given.train) & rows(given.validation)
    assert (len(given.train), truth.bincount().tolist()) == (800, [20] * 10)
    assert (given.validation.y != truth).float().mean() == pytest.approx(wrong, abs=0.1)
