"""The intervals cover the truth when both the seeds and the test examples are drawn again."""

import numpy as np
import pytest
from scipy.stats import norm

from robustbench_lm import stats
from robustbench_lm.results.compare import compare
from robustbench_lm.results.trials import ExampleResults, Measure, TrialResults

SEEDS, EXAMPLES, GAIN, STUDIES = 3, 200, 0.3, 100
#: Standard deviations of a margin between examples, between examples for one method, seeds, and the rest.
SPREADS = (1.0, 0.5, 0.02, 0.1)


def draw(random, metric):
    """Two methods on the same examples. Their margins are normal, with means of 5 + GAIN and 5."""
    shared, samples = random.normal(0, SPREADS[0], EXAMPLES), []
    for mean in (5 + GAIN, 5):
        sizes = (EXAMPLES, (SEEDS, 1), (SEEDS, EXAMPLES))
        margins = (
            mean + shared + sum(random.normal(0, s, size) for s, size in zip(SPREADS[1:], sizes, strict=True))
        )
        eps = None if metric == "median_margin" else 5.0
        values = [stats.quantile(row, 0.5) if eps is None else (row > eps).mean() for row in margins]
        measure, same = Measure(metric, None, "l2", eps), np.zeros(EXAMPLES)
        trials = [
            TrialResults(
                {measure: [{"value": value, "n": EXAMPLES}]},
                {}
                if metric == "clean_accuracy"
                else {"l2": ExampleResults(np.arange(EXAMPLES), same, same, row)},
            )
            for value, row in zip(values, margins, strict=True)
        ]
        samples.append(dict(enumerate(trials)))
    return compare(*samples, measure)


@pytest.mark.parametrize("metric", ["robust_accuracy", "clean_accuracy", "median_margin"])
def test_coverage(metric):
    random, covered = np.random.default_rng(0), []
    truths = (5, GAIN) if metric == "median_margin" else (0.5, norm.cdf(GAIN / np.linalg.norm(SPREADS)) - 0.5)
    for _ in range(STUDIES):
        found = draw(random, metric)
        over_seeds = found.second.over_seeds, found.over_seeds
        both = stats.combined(found.second.over_seeds, found.second.over_examples), found.over_both
        covered.append([e.low <= t <= e.high for e, t in zip((*over_seeds, *both), 2 * truths, strict=True)])
    rates = np.mean(covered, axis=0)
    assert max(rates[:2]) < 0.85 and min(rates[2:]) >= 0.92


def test_pairing_the_examples_narrows_a_difference():
    paired, unpaired = (
        draw(np.random.default_rng(0), metric).over_examples
        for metric in ("robust_accuracy", "clean_accuracy")
    )
    assert paired.mean == pytest.approx(unpaired.mean)
    assert paired.high - paired.low < 0.8 * (unpaired.high - unpaired.low)
