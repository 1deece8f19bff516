"""The gate's statistics against SciPy, exact enumeration and simulation."""

import math

import numpy as np
import pytest
from gate_runs import EPS, evaluation, finding, study, with_protocol
from scipy import stats as reference

from robustbench_lm import check, stats


def paired(count, lost, gained):
    before, after = np.ones(count), np.ones(count)
    after[:lost] = 0
    before[lost : lost + gained] = 0
    return before, after


def share_drop(count, lost, gained):
    return stats.share_difference(np.subtract(*paired(count, lost, gained)), 1 / count, 1 / count)


def robust_finding(count, lost, gained):
    """Of a check whose only other metric is clean accuracy."""
    runs = (
        with_protocol(evaluation(np.where(side, 1, EPS)), margins=[]) for side in paired(count, lost, gained)
    )
    return finding(check(*runs), "robust_accuracy")


def median_drop(before, after):
    return stats.median_difference(before, after).divided_by(stats.quantile(before, 0.5))


@pytest.mark.parametrize(("lost", "gained"), [(0, 4), (1, 0), (5, 0), (12, 7), (3, 9), (400, 350)])
def test_mcnemar_is_the_exact_binomial_test(lost, gained):
    expected = reference.binomtest(lost, lost + gained).pvalue
    assert share_drop(1000, lost, gained).p == pytest.approx(expected)


@pytest.mark.parametrize(("count", "lost", "gained"), [(10, 4, 0), (60, 5, 0), (200, 3, 9)])
def test_equal_weights_give_bonett_and_prices_interval(count, lost, gained):
    first, second = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    half = 1.959964 * math.sqrt((first + second - (first - second) ** 2) / (count + 2))
    found = share_drop(count, lost, gained)
    assert (found.low, found.high) == pytest.approx((first - second - half, first - second + half), abs=1e-7)


def test_weighted_examples_get_the_sign_flip_test():
    differences, weights = (
        np.array([1, 1, 1, -1, 1, -1, 1, 1, 0, 0.0]),
        np.array([5, 5, 5, 5, 1, 1, 1, 1, 1, 1]) / 26,
    )
    expected = reference.permutation_test((differences * weights,), np.sum, permutation_type="samples").pvalue
    assert stats.share_difference(differences, weights, 0.1).p == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(("rare", "lost", "gained"), [(10, 0.22, 0), (30, 0.25, 0.03), (100, 0.3, 0.08)])
def test_a_large_drop_in_a_rare_class_is_seldom_ruled_out(rare, lost, gained):
    """The rare class of two loses 22 points, so balanced accuracy loses 11."""
    random, weights = np.random.default_rng(0), stats.class_weights(np.arange(1000) < rare)
    draws = np.pad(
        random.choice([1, -1, 0], (300, rare), p=[lost, gained, 1 - lost - gained]),
        [(0, 0), (0, 1000 - rare)],
    )
    assert (
        np.mean([stats.share_difference(d, weights, 1 / (2 * (rare + 2))).high < 0.1 for d in draws]) < 0.05
    )


@pytest.mark.parametrize(("count", "loss", "gain"), [(50, 0.021, 0), (200, 0.021, 0), (300, 0.04, 0.019)])
def test_a_drop_just_beyond_the_tolerance_is_seldom_passed(count, loss, gain):
    passing = sum(
        reference.multinomial.pmf([lost, gained, count - lost - gained], count, [loss, gain, 1 - loss - gain])
        for lost in range(24)
        for gained in range(24 if gain else 1)
        if share_drop(count, lost, gained).high <= 0.02
    )
    assert passing < 0.05


def test_the_share_interval_approaches_the_paired_t_interval():
    before, after = paired(20_000, 900, 500)
    expected = reference.ttest_rel(before, after).confidence_interval()
    found = share_drop(20_000, 900, 500)
    assert (found.mean, found.low, found.high) == pytest.approx((0.02, *expected), abs=1e-5)


@pytest.mark.parametrize("after", [[0.75, 0.79, 0.74, 0.8], [0.85, 0.8, 0.83, 0.84]])
def test_seeds_get_the_paired_t_test(after):
    before = [0.8, 0.82, 0.79, 0.81]
    runs = (with_protocol(study(side, clean=0.9, count=10_000), margins=[]) for side in (before, after))
    found = finding(check(*runs), "robust_accuracy")
    expected = stats.holm([0.5, reference.ttest_rel(before, after, alternative="greater").pvalue], [1, 4])[1]
    assert found.p == pytest.approx(expected)
    assert (found.low, found.high) == pytest.approx(reference.ttest_rel(before, after).confidence_interval())


def test_the_median_interval_covers_the_true_drop_and_the_test_keeps_its_level():
    random, covered, alarms = np.random.default_rng(0), [], []
    for _ in range(150):
        shared, noise = random.normal(size=200), 0.4 * random.normal(size=(2, 200))
        before, after = np.exp(0.5 * (shared + noise))
        found = median_drop(before, 0.9 * after)
        covered.append(found.low <= 0.1 <= found.high)
        alarms.append((same := median_drop(before, after)).p < 0.1 and same.mean > 0)
    assert np.mean(covered) >= 0.93
    assert np.mean(alarms) <= 0.07


def test_the_median_interval_is_about_as_wide_as_the_bootstraps():
    random = np.random.default_rng(1)
    before, after = np.exp(0.5 * (random.normal(size=4000) + 0.4 * random.normal(size=(2, 4000))))
    rows = random.integers(4000, size=(400, 4000))
    resampled = 1 - np.median(after[rows], axis=1) / np.median(before[rows], axis=1)
    found = median_drop(before, after)
    assert found.high - found.low == pytest.approx(np.ptp(np.quantile(resampled, [0.025, 0.975])), rel=0.3)


@pytest.mark.parametrize(("fallen", "expected"), [(0.0, 1.0), (0.5, 0.5)])
def test_a_fall_in_the_median_is_seen_through_zeros_ties_and_infinities(fallen, expected):
    before = np.array([1.0] * 90 + [math.inf] * 10)
    found = median_drop(before, np.where(np.arange(100) < 70, fallen, before))
    assert found.mean == expected
    assert found.p < 1e-10


@pytest.mark.parametrize(("lost", "gained"), [(4, 3), (9, 3)])
def test_the_examples_asked_for_do_settle_it(lost, gained):
    needed = robust_finding(200, lost, gained).pairs_needed
    counts = np.random.default_rng(0).multinomial(
        needed, np.array([lost, gained, 200 - lost - gained]) / 200, 400
    )
    found = [share_drop(needed, b, c) for b, c, _ in counts]
    settled = np.mean([d.high <= 0.02 or (d.mean > 0.02 and d.p / 2 < 0.04) for d in found])
    assert 0.7 < settled < 0.95


def test_the_seeds_asked_for_match_the_power_of_the_t_test():
    """Robust accuracy has four fifths of the level 0.04."""
    runs = (with_protocol(study(side), margins=[]) for side in ([0.8] * 3, [0.8, 0.76, 0.72]))
    needed = finding(check(*runs), "robust_accuracy").pairs_needed
    power = [
        reference.nct.sf(reference.t.ppf(1 - 0.032, n - 1), n - 1, math.sqrt(n)) for n in (needed - 1, needed)
    ]
    assert power[0] < 0.8 <= power[1]


def test_no_number_of_examples_settles_a_drop_at_the_tolerance():
    assert robust_finding(1000, 25, 5).pairs_needed is None
