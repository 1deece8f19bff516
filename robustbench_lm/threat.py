"""Norms, budgets and the input box. Uses tensor methods only, so importing it needs no torch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from robustbench_lm.errors import InputError, unknown

if TYPE_CHECKING:
    from torch import Tensor

#: The norms in which robustness is measured, and those in which the large-margin loss trains.
NormName = Literal["linf", "l2"]
LossNorm = Literal["l1", "l2", "linf"]
Bounds = tuple[float, float]

NORMS: tuple[NormName, ...] = get_args(NormName)
TINY = 1e-30


class Norm(str, ABC):
    """A norm and its geometry. Tensors are [N, ...], with one vector for each example.

    It is also its own name, so `threat.norm == "linf"` holds and it serves as a key.
    """

    p: float
    #: Whether the ball is a box, in which every coordinate moves independently of the others.
    is_box = False

    @property
    def dual(self) -> Norm:
        """The norm in which a gradient's length bounds the change over a ball of this one."""
        return next(other for other in _BY_NAME.values() if 1 / self.p + 1 / other.p == 1)

    def diameter(self, bounds: Bounds, size: int) -> float:
        """The distance between opposite corners of the input box, for inputs of `size` values."""
        return (bounds[1] - bounds[0]) * size ** (1 / self.p)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that raises a linear function the most. A zero gradient gives zero."""
        return self.normalize(self.direction(gradient))

    def normalize(self, v: Tensor) -> Tensor:
        """Scale each example to length 1. Zero stays zero."""
        return v / per_example(self.length(v).clamp_min(TINY), v)

    def random_step(self, like: Tensor) -> Tensor:
        """A random vector of length at most 1, from torch's global generator."""
        return self.normalize(_uniform(like))

    def inner_radius(self, eps: float, rounding: float, size: int) -> float:
        """A radius so much smaller than `eps` that rounding each coordinate keeps a point within `eps`."""
        return eps * (1 - 4e-6) - rounding * size ** (1 / self.p) / 4

    @abstractmethod
    def length(self, v: Tensor) -> Tensor:
        """The length [N] of each example."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The direction of the steepest step, at any length."""

    @abstractmethod
    def project(self, points: Tensor, x: Tensor, eps: float, bounds: Bounds) -> Tensor:
        """Bring `points` inside both the box `bounds` and the ball of radius `eps` around `x`."""


# Two lengths are spelt out because torch's own kernels for them are several times slower on a CPU.
class _Linf(Norm):
    p, is_box = math.inf, True

    def length(self, v: Tensor) -> Tensor:
        return v.flatten(1).abs().amax(1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    steepest = direction

    def random_step(self, like: Tensor) -> Tensor:
        return _uniform(like)

    def inner_radius(self, eps: float, rounding: float, size: int) -> float:
        return eps * (1 - 2**-23) - rounding

    def project(self, points: Tensor, x: Tensor, eps: float, bounds: Bounds) -> Tensor:
        return points.clamp(*bounds).clamp_(x - eps, x + eps)


class _L2(Norm):
    p = 2

    def length(self, v: Tensor) -> Tensor:
        return v.flatten(1).norm(dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient

    def project(self, points: Tensor, x: Tensor, eps: float, bounds: Bounds) -> Tensor:
        points = points.clamp(*bounds)
        return x.lerp(points, per_example((eps / self.length(points - x).clamp_min(TINY)).clamp_max(1), x))


class _L1(Norm):
    p = 1

    def length(self, v: Tensor) -> Tensor:
        return v.flatten(1).abs().sum(1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign() * (gradient.abs() == per_example(LINF.length(gradient), gradient))

    def project(self, points: Tensor, x: Tensor, eps: float, bounds: Bounds) -> Tensor:
        """Take one amount, found by bisection, off every coordinate's move (Croce and Hein 2021)."""
        move, allowed = (points - x).abs(), points.clamp(*bounds) - x

        def shortened(amount: Tensor) -> Tensor:
            return (move - per_example(amount, x)).clamp_min(0).minimum(allowed.abs())

        enough = LINF.length(move) * (self.length(allowed) > eps)
        too_little = enough * 0
        for _ in range(50):
            middle = (too_little + enough) / 2
            fits = self.length(shortened(middle)) <= eps
            enough, too_little = middle.where(fits, enough), too_little.where(fits, middle)
        return (x + allowed.sign() * shortened(enough)).clamp_(*bounds)


LINF, L2, L1 = _Linf("linf"), _L2("l2"), _L1("l1")
_BY_NAME: dict[str, Norm] = {norm: norm for norm in (LINF, L2, L1)}


def get_norm(name: str) -> Norm:
    """The norm of that name, whatever its case."""
    if str(name).lower() not in _BY_NAME:
        raise unknown("norm", name, _BY_NAME)
    return _BY_NAME[str(name).lower()]


def _uniform(like: Tensor) -> Tensor:
    return like.detach().clone().uniform_().mul_(2).sub_(1)


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshape [N] values so that they broadcast over `like`, which is [N, ...]."""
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


def check_norm(norm: str) -> NormName:
    """The canonical name of a norm in which robustness can be measured, whatever its case."""
    for known in NORMS:
        if str(norm).lower() == known:
            return known
    raise unknown("norm", norm, NORMS)


def check_bounds(bounds: Sequence[float]) -> Bounds:
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"bounds must be two finite numbers, the lower first, not {tuple(bounds)}")
    return float(bounds[0]), float(bounds[1])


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
    """What an attack may do: move each input by `eps` in `norm`, inside the box `bounds`.

    `eps` is infinite for a minimum-norm attack.
    """

    norm: Norm
    eps: float
    bounds: Bounds

    def __init__(self, norm: str, eps: float = math.inf, bounds: Bounds = (0.0, 1.0)) -> None:
        vars(self).update(norm=get_norm(norm), eps=eps, bounds=bounds)

    def project(self, points: Tensor, x: Tensor) -> Tensor:
        """Bring `points` inside the box and the ball around `x`. Both are [N, ...]."""
        return self.norm.project(points, x, self.eps, self.bounds)

    def random_point(self, x: Tensor) -> Tensor:
        """A random point that the threat allows, for each example of `x` [N, ...]."""
        return self.project(x + self.eps * self.norm.random_step(x), x)
