"""The largest radius that the bounds can prove. Every radius returned was itself proved, never interpolated."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from robustbench_lm.bounds.prover import Effort, Prover
from robustbench_lm.bounds.region import Region

# The search's relative precision and most steps. A linear model's bound is exact, and is cheap.
_LINEAR, _OTHERWISE = (1e-6, 40), (0.01, 12)
#: Optimised slopes then try for these gains in turn, each on the examples that made the last.
_GAINS = (1.02, 1.03, 1.05, 1.08)


def largest_radius(prover: Prover, region: Region, y: Tensor) -> Tensor:
    """Find the largest radius that can be proved, from `region.radius` up: float64 [N], infinite for the box."""
    box = region.constraints.bounds if region.constraints else region.bounds
    whole = region.norm.diameter(box, region.x[0].numel())
    radius = _search(prover, region, y, whole).maximum(region.radius)
    rows = ((radius > 0) & (radius < whole)).nonzero()[:, 0]
    for gain in _GAINS if prover.has_slopes else ():
        trial = replace(region[rows], radius=radius[rows] * gain)
        rows = rows[prover.margins(trial, y[rows], Effort.OUTPUT_SLOPES).amin(1) > 0]
        radius[rows] *= gain
    return radius.where(radius < whole, math.inf)


def _search(prover: Prover, region: Region, y: Tensor, whole: float) -> Tensor:
    """Search for the radius at which the linear bound reaches zero, by the secant method with bisection.

    It runs on logarithms, since the share of the logit margin that is lost is nearly a power of the radius.
    """

    def bound(rows: Tensor, radius: Tensor) -> Tensor:
        trial = replace(region[rows], radius=radius)
        return prover.margins(trial, y[rows], Effort.LINEAR, settle=False).amin(1)

    precision, steps = _OTHERWISE if prover.graph.activations else _LINEAR
    proved = torch.zeros_like(region.radius)
    clean = bound(torch.arange(len(y), device=y.device), proved)
    rows = (clean > 0).nonzero()[:, 0]
    radius = region.radius[rows].clamp(region.norm.diameter(region.bounds, region.x[0].numel()) * 2e-3, whole)
    failed, before = torch.full_like(radius, math.inf), None
    for _ in range(steps):
        margin = bound(rows, radius)
        proved[rows] = radius.where(margin > 0, proved[rows])
        low, failed = proved[rows], failed.where(margin > 0, radius)
        point = torch.stack([radius.log(), (1 - margin / clean[rows]).clamp_min(1e-12).log()])
        power = 1.5 if before is None else (point[1] - before[1]) / (point[0] - before[0])
        root = (point[0] - point[1] / power).exp()
        found = (root >= low) & (root <= low * (1 + precision)) & (before is not None)
        going = ~found & (failed > low * (1 + precision)) & (low < whole)
        aim = (root * (1 - precision / 2)).minimum(radius * 30)
        middle = torch.where(low > 0, (low * failed).sqrt(), failed / 8).where(failed.isfinite(), 4 * low)
        radius = aim.where((aim > low) & (aim < failed), middle).clamp_max(whole)
        rows, radius, failed, before = rows[going], radius[going], failed[going], point[:, going]
        if not len(rows):
            break
    return proved
