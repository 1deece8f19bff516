import math

import numpy as np
import pytest
import scipy.stats

from robustbench_lm import stats


def test_the_interval_is_scipys_t_test():
    values = np.random.default_rng(0).normal(0.3, 1, 7)
    ours, peer = stats.mean_interval(values), scipy.stats.ttest_1samp(values, 0)
    assert (ours.p, ours.low, ours.high) == pytest.approx((peer.pvalue, *peer.confidence_interval()))


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_the_share_interval_is_scipys_exact_one(hits):
    ours = stats.share_interval(hits, 20)
    assert (ours.low, ours.high) == pytest.approx(tuple(scipy.stats.binomtest(hits, 20).proportion_ci()))


def test_holm_by_hand():
    assert stats.holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert stats.holm([math.nan, 0.01]) == pytest.approx([math.nan, 0.02], nan_ok=True)


def test_weighted_holm_by_hand_and_with_equal_weights():
    p = [0.03, math.nan, 0.02, 0.5]
    # In order of p / weight: 0.03 / 4 x 7, then 0.02 x 3, then 0.5 x 2.
    assert stats.holm(p, [4, 1, 1, 1]) == pytest.approx([0.0525, math.nan, 0.06, 1], nan_ok=True)
    assert stats.holm(p, [2] * 4) == pytest.approx(stats.holm(p), nan_ok=True)


def test_infinite_margins_stay_in_the_median():
    assert stats.quantile([0, 1, math.inf, math.inf, math.inf], 0.5) == math.inf
    assert stats.quantile([0, 1, 2, math.inf, math.inf], 0.5) == 2
