"""One object for each norm, with all the geometry that attacks and certificates need of it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, get_args

from robustbench_lm.errors import unknown

if TYPE_CHECKING:
    from torch import Tensor

NormName = Literal["linf", "l2", "l1"]
LossNorm = Literal["l1", "l2", "linf"]
#: The least and the largest input values: two numbers, or two tensors that broadcast over the inputs.
Box = tuple[Any, Any]

NORMS: tuple[NormName, ...] = get_args(NormName)
TINY = 1e-30


class Norm(str, ABC):
    """A norm and its geometry. Tensors are [N, ...], with one vector for each example.

    It is also its own name, so `threat.norm == "linf"` holds and it serves as a key. The methods that take a
    `slope` [..., D] solve a linear problem in a box: each coordinate may move by up to its `room`, and lowers a
    linear function by its `slope` for each unit that it moves. Neither is negative.
    """

    p: float
    #: Whether the ball is a box, in which every coordinate moves independently of the others.
    is_box = False
    #: Whether the best moves change few coordinates, and those by much.
    is_sparse = False

    @property
    def dual(self) -> Norm:
        """The norm in which a gradient's length bounds the change over a ball of this one."""
        return next(other for other in _BY_NAME.values() if 1 / self.p + 1 / other.p == 1)

    def diameter(self, bounds: tuple[float, float], size: int) -> float:
        """The distance between opposite corners of the input box, for inputs of `size` values."""
        return (bounds[1] - bounds[0]) * size ** (1 / self.p)

    def remaining(self, eps: Tensor, used: Tensor) -> Tensor:
        """What is left of the budgets `eps` for other coordinates, after a move of length `used`."""
        return eps if self.is_box else (eps**self.p - used**self.p).clamp_min(0) ** (1 / self.p)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of length 1 that descent takes for this gradient, uphill. A zero gradient gives zero."""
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

    def shortest_move(
        self, slope: Tensor, room: Tensor, fall: Tensor, iterations: int
    ) -> tuple[Tensor, Tensor]:
        """The shortest move that lowers the function by `fall` [N], or else as far as the box allows.

        It is a pace [N, D] and a time [N], and the caller stops it at the box.
        Every coordinate moves at its own pace until it meets the box. The fall is concave and piecewise linear in
        the time t, so Newton's method rises to the answer without overshooting, and needs no sort.
        """
        pace = self.direction(slope)
        rate = slope * pace
        t = fall / (rate * room.sign()).sum(1).clamp_min(TINY)
        for _ in range(iterations):
            moved = (pace * t.clamp_max(1e20)[:, None]).minimum(room)
            still_free = (room - moved).sign_().mul_(rate).sum(1)
            t = t + (fall - moved.mul_(slope).sum(1)).clamp_min(0) / still_free.clamp_min(TINY)
        return pace, t.clamp_max(1e20)

    def most_fall(self, slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        """An upper bound [...] on the fall within `eps` [...], which is differentiable in `slope`."""
        return (slope * self.best_move(slope.detach(), room, eps, iterations)).sum(-1)

    @abstractmethod
    def best_move(self, slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        """The move [..., D] of length at most `eps` [...] that lowers the function the most."""

    @abstractmethod
    def length(self, v: Tensor) -> Tensor:
        """The length [N] of each example."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """The direction of `steepest`, at any length."""

    @abstractmethod
    def project(self, points: Tensor, x: Tensor, eps: float | Tensor, bounds: Box) -> Tensor:
        """Bring `points` inside both the box `bounds` and the ball of radius `eps` (or [N] of them) around `x`."""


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

    def best_move(self, slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        return room.minimum(eps[..., None]) * slope.sign()

    def project(self, points: Tensor, x: Tensor, eps: float | Tensor, bounds: Box) -> Tensor:
        eps = eps if isinstance(eps, int | float) else per_example(eps, x)
        return points.clamp(*bounds).clamp_(x - eps, x + eps)


class _L2(Norm):
    p = 2

    def length(self, v: Tensor) -> Tensor:
        return v.flatten(1).norm(dim=1)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient

    def best_move(self, slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        return (slope * self._time(slope, room, eps, iterations)[..., None]).minimum(room)

    def most_fall(self, slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        """For any t > 0, the most of slope.d - (|d|^2 - eps^2) / 2t over the box is a bound (weak duality)."""
        t = self._time(slope.detach(), room, eps, iterations)
        move = (slope.detach() * t[..., None]).minimum(room)
        return (slope * move).sum(-1) - (move.square().sum(-1) - eps.square()) / (2 * t)

    @staticmethod
    def _time(slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        """The t at which the move min(t slope, room) has the length `eps`. The arguments are float64.

        Its squared length is concave and piecewise linear in t^2, so Newton's method rises to the answer.
        """
        budget, rate, limit = eps.square(), slope.square().mul_(room.sign()), room.square()
        square = budget / rate.sum(-1).clamp_min(1e-100)
        for _ in range(iterations):
            used = (rate * square[..., None]).minimum(limit)
            short, free = (budget - used.sum(-1)).clamp_min(0), rate.where(used < limit, 0).sum(-1)
            square = square + short / free.clamp_min(1e-100)
            if slope.is_cpu and ((short <= 1e-9 * budget) | (free == 0)).all():  # a GPU is not waited for
                break
        return square.sqrt().clamp_min(1e-100)

    def project(self, points: Tensor, x: Tensor, eps: float | Tensor, bounds: Box) -> Tensor:
        points = points.clamp(*bounds)
        return x.lerp(points, per_example((eps / self.length(points - x).clamp_min(TINY)).clamp_max(1), x))


class _L1(Norm):
    p, is_sparse = 1, True

    def length(self, v: Tensor) -> Tensor:
        return v.flatten(1).abs().sum(1)

    def direction(self, gradient: Tensor) -> Tensor:
        """Weight the largest coordinates. The truly steepest step moves one alone, which the box soon stops."""
        scaled = LINF.normalize(gradient)
        return scaled * scaled.abs().mul_(scaled.square())

    def inner_radius(self, eps: float, rounding: float, size: int) -> float:
        # No coordinate is rounded by more than it moved, and few move at all.
        return eps * (1 - 4e-6) - min(rounding * size / 4, max(4 * rounding, eps * 1e-4))

    def best_move(self, slope: Tensor, room: Tensor, eps: Tensor, iterations: int) -> Tensor:
        return self._greedy(slope, room, eps, by_fall=False)

    def shortest_move(
        self, slope: Tensor, room: Tensor, fall: Tensor, iterations: int
    ) -> tuple[Tensor, Tensor]:
        return self._greedy(slope, room, fall, by_fall=True), fall.new_ones(len(fall))

    @staticmethod
    def _greedy(slope: Tensor, room: Tensor, limit: Tensor, *, by_fall: bool) -> Tensor:
        """Move the steepest coordinates to the box in turn, until the move's length, or its fall, is `limit`."""
        slope, count = slope * room.sign(), 8 if slope.is_cpu else slope.shape[-1]  # a GPU is not waited for
        while True:
            count = min(4 * count, slope.shape[-1])
            steepest, where = slope.topk(count)
            whole = room.expand_as(slope).gather(-1, where) * steepest.sign()
            cost = whole * steepest if by_fall else whole
            left = limit[..., None] - cost.cumsum(-1)
            if count == slope.shape[-1] or ((left[..., -1] <= 0) | (steepest[..., -1] == 0)).all():
                return (slope * 0).scatter_(-1, where, whole * (1 + left / cost.clamp_min(TINY)).clamp(0, 1))

    def project(self, points: Tensor, x: Tensor, eps: float | Tensor, bounds: Box) -> Tensor:
        """Take one amount off every coordinate's move, and then cut it by the box (Croce and Hein 2021)."""
        allowed = (points.clamp(*bounds) - x).flatten(1)
        move, room = (points - x).flatten(1).abs(), allowed.abs()
        low, high = move[:, 0] * 0, move.amax(1)
        at_low, at_high = room.sum(1), low
        budget = at_low.clamp_max(eps)
        # The length is piecewise linear in the amount, so bisection can end early, with an interpolation.
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            length = (move - middle[:, None]).clamp_min_(0).clamp_max_(room).sum(1)
            over = length >= budget
            low, at_low = middle.where(over, low), length.where(over, at_low)
            high, at_high = high.where(over, middle), at_high.where(over, length)
        longer, shorter = ((move - end[:, None]).clamp_min_(0).clamp_max_(room) for end in (low, high))
        share = ((at_low - budget) / (at_low - at_high).clamp_min(TINY)).clamp(0, 1)
        return (x + longer.lerp_(shorter, share[:, None]).mul_(allowed.sign()).view_as(x)).clamp_(*bounds)


_BISECTIONS = 10
LINF, L2, L1 = _Linf("linf"), _L2("l2"), _L1("l1")
_BY_NAME: dict[str, Norm] = {norm: norm for norm in (LINF, L2, L1)}


def get_norm(name: str) -> Norm:
    """The norm of that name, whatever its case."""
    return _BY_NAME[check_norm(name)]


def check_norm(norm: str) -> NormName:
    """The canonical name of a norm, whatever its case."""
    for known in NORMS:
        if str(norm).lower() == known:
            return known
    raise unknown("norm", norm, NORMS)


def in_order(threats: Iterable[str]) -> list[str]:
    """The norms in their usual order, and then the other threats by name."""
    places: dict[str, int] = {norm: place for place, norm in enumerate(NORMS)}
    return sorted(threats, key=lambda name: (places.get(name, len(places)), name))


def threat_and_norm(threat: str | None) -> dict[str, str | None]:
    """The two columns that name a threat. `norm` is filled for the three norms only."""
    return {"threat": threat, "norm": threat if threat in NORMS else None}


def _uniform(like: Tensor) -> Tensor:
    return like.detach().clone().uniform_().mul_(2).sub_(1)


def per_example(values: Tensor, like: Tensor) -> Tensor:
    """Reshape [N] values so that they broadcast over `like`, which is [N, ...]."""
    return values.view(-1, *[1] * (like.ndim - 1))
