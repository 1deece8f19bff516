import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from robustbench_lm.config import ValidationSettings
from robustbench_lm.data import Regime, Split, training_set
from robustbench_lm.registry import component

quick = settings(derandomize=True, max_examples=25, deadline=None)
# Each input is its own row number, so that a subset shows where it came from.
FULL = Split(torch.arange(1000.0)[:, None], torch.arange(1000) // 100)


def regime(name, size=1000, **settings):
    return Regime(size, name, spec=component("regime", name).resolve(settings))


def rows(split):
    return set(split.x[:, 0].long().tolist())


@quick
@given(st.integers(10, 900), st.integers(0, 99))
def test_subsets_are_balanced_nested_and_fixed_by_the_seed(size, seed):
    small, again, large, other = (
        training_set(FULL, 10, regime("symmetric", n, rate=noise), None, s)
        for n, noise, s in [(size, 0, seed), (size, 0.5, seed), (size + 50, 0, seed), (size, 0, seed + 1)]
    )
    counts = small.train.y.bincount()
    assert counts.sum() == size
    assert counts.max() - counts.min() <= 1
    assert rows(small.train) == rows(again.train) < rows(large.train)
    assert rows(small.train) != rows(other.train)


@quick
@given(st.sampled_from(["symmetric", "instance"]), st.floats(0, 1), st.integers(0, 99))
def test_noise_changes_exactly_its_share(name, rate, seed):
    given = training_set(FULL, 10, regime(name, rate=rate), None, seed)
    assert (given.train.y != FULL.y).sum() == round(rate * 1000)
    assert torch.equal(given.true_labels, FULL.y)


def test_symmetric_noise_uses_every_other_class_alike():
    shifts = (training_set(FULL, 10, regime("symmetric", rate=1), None, 0).train.y - FULL.y) % 10
    assert shifts.bincount()[1:].tolist() == pytest.approx([111] * 9, abs=35)


def test_asymmetric_noise_follows_the_map():
    noisy = training_set(
        FULL, 10, regime("asymmetric", rate=0.4, class_map=((7, 1), (2, 7))), None, 0
    ).train.y
    changed = noisy != FULL.y
    assert changed.sum() == 80
    assert set(zip(FULL.y[changed].tolist(), noisy[changed].tolist(), strict=True)) == {(7, 1), (2, 7)}


@pytest.mark.parametrize(("labels", "wrong"), [("noisy", 0.5), ("clean", 0.0)])
def test_validation_is_held_out_four_to_one(labels, wrong):
    given = training_set(FULL, 10, regime("symmetric", rate=0.5), ValidationSettings(labels=labels), 0)
    truth = FULL.y[given.validation.x[:, 0].long()]
    assert not rows(given.train) & rows(given.validation)
    assert (len(given.train), truth.bincount().tolist()) == (800, [20] * 10)
    assert (given.validation.y != truth).float().mean() == pytest.approx(wrong, abs=0.1)


def test_instance_noise_sends_like_inputs_to_like_classes_in_validation_too():
    """Each class has two kinds of input, so large that each kind has one wrong class."""
    kind, y = torch.arange(1000) % 2, FULL.y
    full = Split(1e4 * torch.cat([torch.eye(2)[kind], torch.zeros(1000, 1)], 1), y)
    full.x[:, 2] = y / 10
    given = training_set(full, 10, regime("instance", rate=1), ValidationSettings(examples=200), 0)
    both = (given.train, given.validation)
    labelled = {
        (*x.tolist(), int(label)) for split in both for x, label in zip(split.x, split.y, strict=True)
    }
    assert len(labelled) == 20
    assert len({(row[2], row[3]) for row in labelled}) > 15  # the kinds of one class seldom agree


@quick
@given(st.integers(0, 99))
def test_transition_noise_gives_each_class_its_rows_shares_to_within_one_example(seed):
    matrix = np.random.default_rng(seed).dirichlet(np.ones(10), 10) * (np.arange(10) != 4)
    matrix /= matrix.sum(1, keepdims=True)
    noisy = training_set(FULL, 10, regime("transition", matrix=matrix), None, seed).train.y
    counts = (10 * FULL.y + noisy).bincount(minlength=100).view(10, 10).numpy()
    assert abs(counts - 100 * matrix).max() < 1 and not counts[:, 4].any()


def test_imbalance_is_long_tailed_and_leaves_what_is_set_aside_whole():
    given = training_set(FULL, 10, regime("imbalance", ratio=10), None, 0)
    assert given.train.y.bincount().tolist() == [100, 77, 60, 46, 36, 28, 22, 17, 13, 10]
    assert given.train.y.equal(FULL.y[given.index]) and given.index.equal(given.train.x[:, 0].long())
    aside = training_set(FULL, 10, regime("imbalance", ratio=10), ValidationSettings(examples=200), 0)
    assert aside.validation.y.bincount().tolist() == [20] * 10
    assert aside.train.y.bincount()[[0, -1]].tolist() == [80, 8]
