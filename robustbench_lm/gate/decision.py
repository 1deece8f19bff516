"""From measured drops to verdicts, with the reason for each."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from robustbench_lm import stats
from robustbench_lm.gate import drops
from robustbench_lm.gate.metrics import Limits
from robustbench_lm.gate.pairing import PairedMetric
from robustbench_lm.gate.result import Finding, MetricVerdict, chance

#: The most that luck with the seed is assumed to move an accuracy, and a margin as a share of itself.
SEED_NOISE = 0.10
MARGIN_SEED_NOISE = 0.25
#: The level of the whole check. Seeds leave one point of the 5% to the collapse rule's false alarms.
LEVEL = {"examples": 0.05, "seeds": 0.04}
#: Equally good models disagree far more under attack than on clean inputs, so robust accuracy is the
#: noisiest metric as well as the main one. A method's robust accuracies together weigh at least this.
ROBUST_WEIGHT = 4


def decide(measurements: Sequence[PairedMetric], limits: Limits) -> tuple[Finding, ...]:
    """Give each metric its verdict. Holm's correction spans them all, for at most 5% false alarms.

    The intervals need no correction: the check passes only if every one of them does.
    """
    findings, weights = [], _weights(measurements)
    corrected = stats.holm([found.drop.p for found in measurements], weights)
    for found, p, weight in zip(measurements, corrected, weights, strict=True):
        tolerance, floor, drop = limits.tolerance(found.metric), limits.floor(found.metric), found.drop
        verdict, reason = _judge(found, p, tolerance, floor)
        needed = None
        if verdict == "inconclusive" and not math.isnan(drop.estimate):
            needed, advice = _advise(found, tolerance, LEVEL[found.paired_by] * weight / sum(weights))
            reason += f"; {advice}"
            if (passable := drops.passable_tolerance(drop)) < 1:
                reason += f", and this sample can settle --tolerance {found.metric.pattern}={passable:g}"
        findings.append(
            replace(as_finding(found, verdict, reason, p, tolerance), floor=floor, pairs_needed=needed)
        )
    return tuple(findings)


def as_finding(
    found: PairedMetric, verdict: MetricVerdict, reason: str, p: float, tolerance: float
) -> Finding:
    return Finding(
        subject=found.subject,
        figure=found.metric,
        verdict=verdict,
        reason=reason,
        baseline=found.baseline,
        value=found.value,
        drop=found.drop.estimate,
        low=found.drop.low,
        high=found.drop.high,
        p=float(p),
        tolerance=tolerance,
        floor=None,
        paired_by=found.paired_by,
        pairs=found.drop.count,
        pairs_needed=None,
        newly_broken=found.newly_broken,
        newly_broken_names=found.names,
    )


def _weights(measurements: Sequence[PairedMetric]) -> list[float]:
    budgets = Counter(found.subject for found in measurements if found.metric.eps is not None)
    return [
        1 if found.metric.eps is None else max(1, ROBUST_WEIGHT / budgets[found.subject])
        for found in measurements
    ]


def _judge(found: PairedMetric, p: float, tolerance: float, floor: float | None) -> tuple[MetricVerdict, str]:
    metric, drop = found.metric, found.drop
    allowed = f"the tolerance of {metric.format_change(tolerance)}"
    if floor is not None and round(found.value if found.whole is None else found.whole, 12) < floor:
        return "regression", f"it is below the floor of {metric.format_value(floor)}"
    if found.certain:
        return "passed", found.certain
    if math.isnan(drop.estimate):
        return "inconclusive", "a median margin is infinite: the attacks broke too few examples to measure it"
    if drop.estimate <= tolerance:
        if drop.high <= tolerance:
            return "passed", f"any drop is within {allowed}"
        return "inconclusive", f"a drop beyond {allowed} cannot be ruled out"
    if p < LEVEL[found.paired_by]:
        return "regression", f"the drop is beyond {allowed} and statistically supported ({chance(p)})"
    noise = MARGIN_SEED_NOISE if metric.is_margin else SEED_NOISE
    if found.each_seed and drops.is_collapse(
        np.array(found.each_seed), tolerance=tolerance, seed_noise=noise, sampling_error=found.sampling_error
    ):
        excess = metric.format_change(noise)
        return "regression", f"the drop is over {excess} beyond {allowed}, too far to put down to the seeds"
    return "inconclusive", f"the drop is beyond {allowed}, but could be chance"


def _advise(found: PairedMetric, tolerance: float, alpha: float) -> tuple[int | None, str]:
    by_seed = found.paired_by == "seeds"
    if math.isnan(found.drop.spread):
        least = 3 if by_seed else max(100, 4 * found.drop.count)
        return least, f"it takes at least {least:,} {found.paired_by} on both sides to tell"
    needed = drops.pairs_needed(found.drop, tolerance, alpha=alpha, by_seed=by_seed)
    if needed is None:
        return None, f"it is so near the tolerance that no practical number of {found.paired_by} would tell"
    return needed, f"about {needed:,} {found.paired_by} on both sides would settle it"
