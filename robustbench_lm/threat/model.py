"""The threat model: how far an attack may move an input, and how that budget is written."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from robustbench_lm.errors import InputError
from robustbench_lm.threat.constraints import Bounds, Constraints
from robustbench_lm.threat.norms import Box, Norm, get_norm

if TYPE_CHECKING:
    from torch import Tensor


def parse_number(text: str) -> float:
    """Read `0.03`, `1e-3` or `8/255`."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{text!r} is not a number; write it like 0.03, 1e-3 or 8/255") from None


def format_eps(eps: float) -> str:
    """`8/255` or `0.5/255` for pixel levels that have no short decimal form, else the decimal."""
    levels = round(eps * 255, 2)
    if levels and round(eps, 4) != eps and abs(eps * 255 - levels) < 1e-9:
        return f"{levels:g}/255"
    return f"{eps:g}"


def check_eps(eps: float, norm: str, bounds: Bounds = (0.0, 1.0)) -> None:
    """Refuse a budget that is negative, not finite, or evidently in pixel levels."""
    if not 0 <= eps < math.inf:
        raise InputError(f"eps must be a finite number of at least 0, not {eps:g}")
    low, high = bounds
    if get_norm(norm).is_box and eps >= high - low:
        raise InputError(
            f"a linf eps of {eps:g} spans the whole input range [{low:g}, {high:g}]. "
            f"Did you mean {eps:g}/255?"
        )


@dataclass(frozen=True, init=False)
class Threat:
    """What an attack may do: move each input by `eps` in `norm`, inside the box `bounds`, to a valid input.

    `eps` is infinite for a minimum-norm attack. Tensors are [N, ...], and `x` holds the clean inputs.
    """

    norm: Norm
    eps: float
    bounds: Bounds
    constraints: Constraints | None

    def __init__(
        self,
        norm: str,
        eps: float = math.inf,
        bounds: Bounds = (0.0, 1.0),
        constraints: Constraints | None = None,
    ) -> None:
        if constraints and constraints.extent:  # attacks take the size of their steps from `bounds`
            (low, high), room = constraints.extent, eps if math.isfinite(eps) else 1
            bounds = low - room, high + room
        vars(self).update(norm=get_norm(norm), eps=eps, bounds=bounds, constraints=constraints)

    @property
    def discrete(self) -> bool:
        """Whether some features are whole numbers or categories."""
        return self.constraints is not None and self.constraints.discrete

    def box(self, x: Tensor) -> Box:
        """Each feature's least and largest value, whatever the budget: `bounds`, or two tensors like `x`."""
        return self.constraints.box(x) if self.constraints else self.bounds

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        """Bring `points` inside the box and the ball around `x`. Whole numbers and categories are not rounded."""
        box = self.constraints.reach(x, self.norm, self.eps) if self.constraints else self.bounds
        return self.norm.project(points, x, self.eps, box)

    def confine(self, points: Tensor, x: Tensor) -> Tensor:
        """Turn `points` into valid inputs whose `distance` from `x` is at most eps."""
        if self.constraints:
            return self.constraints.nearest(points, x, self.norm, x.new_zeros(len(x)).double() + self.eps)
        rounding = max(map(abs, self.bounds)) * 2**-23
        eps = max(0.0, self.norm.inner_radius(self.eps, rounding, x.shape[1:].numel()))
        return replace(self, eps=eps).project(points, x)

    def distance(self, points: Tensor, x: Tensor) -> Tensor:
        """The distance [N] of valid `points` from `x`, in float64."""
        if self.constraints and self.discrete:  # whose steps may add up to eps, give or take the last digit
            return self.norm.length(self.constraints.change(points, x)) * (1 - 1e-9)
        return self.norm.length(points.double() - x.double())

    def random_point(self, x: Tensor) -> Tensor:
        """A random point of the ball and the box, for each example of `x`."""
        return self.project(x + self.eps * self.norm.random_step(x), x)

    def jitter(self, x: Tensor, share: float) -> Tensor:
        """Move each feature of `x` at random, by up to that share of its range."""
        low, high = self.box(x)
        width = (high - low).clamp_max(1) if self.constraints and self.constraints.extent else high - low
        return (x + share * width * get_norm("linf").random_step(x)).clamp_(low, high)
