"""Norms, budgets and the input box. Uses tensor methods only, so importing it needs no torch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from robustbench_lm.errors import InputError, unknown

if TYPE_CHECKING:
    from torch import Tensor

Norm = Literal["linf", "l2"]
LossNorm = Literal["l1", "l2", "linf"]
Bounds = tuple[float, float]

NORMS: tuple[Norm, ...] = get_args(Norm)
DUAL: dict[str, LossNorm] = {"l1": "linf", "l2": "l2", "linf": "l1"}


def length(v: Tensor, norm: str) -> Tensor:
    """The norm of each example: [N, ...] to [N]."""
    v = v.flatten(1)
    if norm == "l2":
        return v.norm(dim=1)
    # Spelt out because torch's own kernels for these two norms are several times slower on a CPU.
    return v.abs().amax(1) if norm == "linf" else v.abs().sum(1)


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Shape [N] values so that they broadcast over `like`, which is [N, ...]."""
    return values.view(-1, *[1] * (like.ndim - 1))


def parse_number(text: str) -> float:
    """Read `0.03`, `1e-3` or `8/255`."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{text!r} is not a number; write it like 0.03, 1e-3 or 8/255") from None


def format_eps(eps: float) -> str:
    """`8/255` for whole pixel levels that have no short decimal form, else the decimal."""
    levels = eps * 255
    if round(eps, 4) != eps and abs(levels - round(levels)) < 1e-9:
        return f"{round(levels)}/255"
    return f"{eps:g}"


def check_norm(norm: str) -> Norm:
    """The norm's canonical name, whatever its case."""
    for known in NORMS:
        if str(norm).lower() == known:
            return known
    raise unknown("norm", norm, NORMS)


def check_bounds(bounds: Sequence[float]) -> Bounds:
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"bounds must be two finite numbers, the lower first, not {tuple(bounds)}")
    return float(bounds[0]), float(bounds[1])


def check_eps(eps: float, norm: Norm, bounds: Bounds = (0.0, 1.0)) -> None:
    """Refuse a budget that is negative, not finite, or evidently in pixel levels."""
    if not 0 <= eps < math.inf:
        raise InputError(f"eps must be a finite number of at least 0, not {eps:g}")
    low, high = bounds
    if norm == "linf" and eps >= high - low:
        raise InputError(
            f"a linf eps of {eps:g} spans the whole input range [{low:g}, {high:g}]. "
            f"Did you mean {eps:g}/255?"
        )


@dataclass(frozen=True)
class Threat:
    """What an attack may do: move each input by `eps` in `norm`, inside the box `bounds`.

    `eps` is infinite for a minimum-norm attack.
    """

    norm: Norm
    eps: float = math.inf
    bounds: Bounds = (0.0, 1.0)

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        """`points` brought inside the box and the ball around `x`; both are [N, ...]."""
        points = points.clamp(*self.bounds)
        if self.norm == "linf":
            return points.clamp_(x - self.eps, x + self.eps)
        shrink = (self.eps / length(points - x, "l2").clamp_min(1e-30)).clamp_max(1)
        return x.lerp(points, per_example(shrink, x))
