"""The gate's statistics against SciPy, exact enumeration and simulation."""

import math

import numpy as np
import pytest
from scipy import stats as reference

from robustbench_lm.gate import drops


def paired(count, lost, gained):
    before, after = np.ones(count, bool), np.ones(count, bool)
    after[:lost] = False
    before[lost : lost + gained] = False
    return before, after


@pytest.mark.parametrize(("lost", "gained"), [(0, 4), (1, 0), (5, 0), (12, 7), (3, 9), (400, 350)])
def test_mcnemar_is_the_exact_binomial_test(lost, gained):
    expected = reference.binomtest(lost, lost + gained, alternative="greater").pvalue
    assert drops.share_drop(*paired(1000, lost, gained)).p == pytest.approx(expected)


@pytest.mark.parametrize(("count", "loss", "gain"), [(50, 0.021, 0), (200, 0.021, 0), (300, 0.04, 0.019)])
def test_a_drop_just_beyond_the_tolerance_is_seldom_passed(count, loss, gain):
    passing = sum(
        reference.multinomial.pmf([lost, gained, count - lost - gained], count, [loss, gain, 1 - loss - gain])
        for lost in range(24)
        for gained in range(24 if gain else 1)
        if drops.share_drop(*paired(count, lost, gained)).high <= 0.02
    )
    assert passing < 0.05


def test_the_share_interval_approaches_the_paired_t_interval():
    before, after = paired(20_000, 900, 500)
    expected = reference.ttest_rel(before.astype(float), after.astype(float)).confidence_interval()
    found = drops.share_drop(before, after)
    assert (found.estimate, found.low, found.high) == pytest.approx((0.02, *expected), abs=1e-5)


@pytest.mark.parametrize("after", [[0.75, 0.79, 0.74, 0.8], [0.85, 0.8, 0.83, 0.84]])
def test_seeds_get_the_paired_t_test(after):
    before = [0.8, 0.82, 0.79, 0.81]
    found = drops.mean_drop(drops.seed_drops(before, after, relative=False), resolution=0)
    assert found.p == pytest.approx(reference.ttest_rel(before, after, alternative="greater").pvalue)
    assert (found.low, found.high) == pytest.approx(reference.ttest_rel(before, after).confidence_interval())


def test_the_median_interval_covers_the_true_drop_and_the_test_keeps_its_level():
    random, covered, alarms = np.random.default_rng(0), [], []
    for _ in range(150):
        shared, noise = random.normal(size=200), 0.4 * random.normal(size=(2, 200))
        before, after = np.exp(0.5 * (shared + noise))
        found = drops.median_drop(before, 0.9 * after)
        covered.append(found.low <= 0.1 <= found.high)
        alarms.append(drops.median_drop(before, after).p < 0.05)
    assert np.mean(covered) >= 0.93
    assert np.mean(alarms) <= 0.07


def test_the_median_interval_is_about_as_wide_as_the_bootstraps():
    random = np.random.default_rng(1)
    before, after = np.exp(0.5 * (random.normal(size=4000) + 0.4 * random.normal(size=(2, 4000))))
    rows = random.integers(4000, size=(400, 4000))
    resampled = 1 - np.median(after[rows], axis=1) / np.median(before[rows], axis=1)
    found = drops.median_drop(before, after)
    assert found.high - found.low == pytest.approx(np.ptp(np.quantile(resampled, [0.025, 0.975])), rel=0.3)


@pytest.mark.parametrize(("fallen", "expected"), [(0.0, 1.0), (0.5, 0.5)])
def test_a_fall_in_the_median_is_seen_through_zeros_ties_and_infinities(fallen, expected):
    before = np.array([1.0] * 90 + [math.inf] * 10)
    found = drops.median_drop(before, np.where(np.arange(100) < 70, fallen, before))
    assert found.estimate == expected
    assert found.p < 1e-10


@pytest.mark.parametrize(("lost", "gained"), [(4, 3), (9, 3)])
def test_the_examples_asked_for_do_settle_it(lost, gained):
    needed = drops.pairs_needed(drops.share_drop(*paired(200, lost, gained)), 0.02, alpha=0.05, by_seed=False)
    counts = np.random.default_rng(0).multinomial(
        needed, np.array([lost, gained, 200 - lost - gained]) / 200, 400
    )
    found = [drops.share_drop(*paired(needed, b, c)) for b, c, _ in counts]
    settled = np.mean([d.high <= 0.02 or (d.estimate > 0.02 and d.p < 0.05) for d in found])
    assert 0.7 < settled < 0.95


def test_the_seeds_asked_for_match_the_power_of_the_t_test():
    drop = drops.mean_drop(np.array([0.0, 0.04, 0.08]), resolution=0)
    needed = drops.pairs_needed(drop, 0.02, alpha=0.05, by_seed=True)
    power = [
        reference.nct.sf(reference.t.ppf(0.95, n - 1), n - 1, math.sqrt(n)) for n in (needed - 1, needed)
    ]
    assert power[0] < 0.8 <= power[1]


def test_no_number_of_examples_settles_a_drop_at_the_tolerance():
    assert drops.pairs_needed(drops.share_drop(*paired(1000, 25, 5)), 0.02, alpha=0.05, by_seed=False) is None
