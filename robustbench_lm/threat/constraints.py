"""The valid inputs: a range for each feature, and the features that are fixed, whole numbers or categories."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from robustbench_lm.errors import InputError
from robustbench_lm.threat.norms import Norm

if TYPE_CHECKING:
    from torch import Tensor

Bounds = tuple[float, float]
#: A step that costs exactly eps is within the budget, even where 0.1 + 0.2 > 0.3.
_LEEWAY = 1 + 1e-10


def check_bounds(bounds: Sequence[float]) -> Bounds:
    if len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise InputError(f"bounds must be two finite numbers, the lower first, not {tuple(bounds)}")
    return float(bounds[0]), float(bounds[1])


class Layout(NamedTuple):
    """`Constraints` as tensors over the F features. `members` [G, M] lists each group, padded with its first."""

    low: Tensor
    high: Tensor
    fixed: Tensor
    integer: Tensor
    one_hot: Tensor
    steps: Tensor
    members: Tensor
    missing: Tensor


@dataclass(frozen=True)
class Constraints:
    """What makes an input valid. Features are numbered by their position in the flattened input.

    A whole-numbered feature moves in steps of 1, or of 1 / `steps` where a table was scaled. A group in
    `categorical` holds one 1 and otherwise 0, so a change of category moves two features by 1.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    fixed: tuple[int, ...] = ()
    integer: tuple[int, ...] = ()
    categorical: tuple[tuple[int, ...], ...] = ()
    #: For each of `integer`, how many steps make one unit of eps.
    steps: tuple[float, ...] = ()
    #: For each feature, the value that stands for a missing one, and so cannot change. Empty if none is missing.
    missing: tuple[float, ...] = ()
    #: The range of the data itself, where `low` and `high` lie so far out that they stand for no limit.
    extent: Bounds | None = None
    _layouts: dict[Any, Layout] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layouts": {}}  # which may be on a device that another process lacks

    @property
    def discrete(self) -> bool:
        return bool(self.integer or self.categorical)

    @property
    def bounds(self) -> Bounds:
        """The least range that holds every feature's."""
        return min(self.low), max(self.high)

    @property
    def changeable(self) -> int:
        """How many columns are not fixed. A one-hot group is one."""
        later = (member for group in self.categorical for member in group[1:])
        return len(self.low) - len({*self.fixed, *later})

    def only(self, features: Sequence[int]) -> Constraints:
        """The constraints on those features alone, which include all of a group or none of it."""
        place = {feature: number for number, feature in enumerate(features)}

        def kept(positions: Sequence[int]) -> tuple[int, ...]:
            return tuple(place[position] for position in positions if position in place)

        low, high, missing = (
            part and tuple(part[f] for f in features) for part in (self.low, self.high, self.missing)
        )
        steps = tuple(
            step for position, step in zip(self.integer, self.steps, strict=False) if position in place
        )
        groups = tuple(filter(None, map(kept, self.categorical)))
        return Constraints(
            low, high, kept(self.fixed), kept(self.integer), groups, steps, missing, self.extent
        )

    def layout(self, like: Tensor) -> Layout:
        """The tensors for this device. Their floats are float64."""
        if like.device not in self._layouts:
            new = like.new_zeros(0).double().new_tensor

            def mask(positions: Sequence[int]) -> Tensor:
                return new(self.low).zero_().index_fill_(0, new(positions).long(), 1).bool()

            widest = max(map(len, self.categorical), default=1)
            members = new([group + group[:1] * (widest - len(group)) for group in self.categorical])
            steps = new(self.low).fill_(1)
            steps[list(self.integer)] = new(self.steps or [1] * len(self.integer))
            masks = mask(self.fixed), mask(self.integer), mask(sum(self.categorical, ()))
            self._layouts[like.device] = Layout(
                new(self.low),
                new(self.high),
                *masks,
                steps,
                members.long().view(-1, widest),
                new(self.missing or [math.nan] * len(self.low)),
            )
        return self._layouts[like.device]

    def box(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each feature's least and largest value, like `x` [N, ...]. A fixed or missing one has only its own."""
        layout, flat = self.layout(x), x.flatten(1)
        held = layout.fixed | (flat == layout.missing.to(x))
        low, high = flat.minimum(layout.low.to(x)), flat.maximum(layout.high.to(x))
        return flat.where(held, low).view_as(x), flat.where(held, high).view_as(x)

    def reach(self, x: Tensor, norm: Norm, eps: float | Tensor) -> tuple[Tensor, Tensor]:
        """`box` for the valid inputs `x`, less the steps and categories that cost more than `eps`, or [N] of them."""
        if not self.discrete:
            return self.box(x)
        layout, flat = self.layout(x), x.flatten(1).double()
        low, high = (end.flatten(1) for end in self.box(x.double()))
        budget = (flat[:, 0] * 0 + eps)[:, None] * _LEEWAY
        # Scaled values are rounded, which must not cost a feature the last step of its range.
        slack = ((layout.high.abs() + layout.low.abs()) * layout.steps * 2**-22).clamp_max(0.4) * (
            layout.steps != 1
        )
        frozen = layout.one_hot & (budget < 2 ** (1 / norm.p))

        def end(room: Tensor, sign: int) -> Tensor:
            steps = (room * layout.steps + slack).minimum(budget * layout.steps).floor()
            moved = (steps / layout.steps).where(layout.integer, room).masked_fill(frozen, 0)
            return (flat + sign * moved).clamp(low, high).to(x).view_as(x)

        return end(flat - low, -1), end(high - flat, 1)

    def change(self, points: Tensor, x: Tensor) -> Tensor:
        """The valid `points` less `x`, as float64 [N, F], with whole steps free of any rounding."""
        layout, change = self.layout(x), (points.double() - x.double()).flatten(1)
        return ((change * layout.steps).round() / layout.steps).where(layout.integer, change)

    def nearest(
        self, points: Tensor, x: Tensor, norm: Norm, eps: Tensor, priority: Tensor | None = None
    ) -> Tensor:
        """Turn `points` [N, ...] into valid inputs within `eps` [N] of `x`. One that is so already stays.

        Where the budget does not cover every step and category, it goes to the features in the order of
        `priority` [N, F], by default the largest change first. The other features share what is left.
        """
        layout, flat = self.layout(x), x.flatten(1).double()
        low, high = self.reach(flat, norm, eps)
        wanted, discrete = points.flatten(1).double(), layout.integer | layout.one_hot
        change = flat * 0
        if self.discrete:
            change = self._discrete_change(wanted.clamp(low, high), flat, (low, high), norm, eps, priority)
        left = norm.remaining(eps, norm.length(change)) * (1 - 1e-12)
        exact = norm.project(flat.where(discrete, wanted), flat, left, (low, high))
        # Rounded towards x, so that the point is within the budget when that is measured in float64.
        rounded = exact.to(x)
        rounded = rounded.nextafter(flat.to(x)).where((rounded - flat).abs() > (exact - flat).abs(), rounded)
        return (flat + change).clamp(low, high).to(x).where(discrete, rounded).view_as(x)

    def _discrete_change(
        self,
        wanted: Tensor,
        x: Tensor,
        box: tuple[Tensor, Tensor],
        norm: Norm,
        eps: Tensor,
        priority: Tensor | None,
    ) -> Tensor:
        layout, (low, high) = self.layout(x), box
        members = layout.members.expand(len(x), -1, -1)
        old = members.gather(2, x[:, layout.members].argmax(2, keepdim=True))[..., 0]
        best = (wanted + 1e-6 * x).masked_fill(high < 1, -1)[:, layout.members].argmax(2, keepdim=True)
        new = members.gather(2, best)[..., 0].where(low.gather(1, old) <= 0, old)
        # A change of category is counted as one step of the feature that becomes 1.
        steps = ((wanted - x) * layout.steps).round() * layout.integer
        steps.scatter_(1, new, (new != old).to(x))
        if not norm.is_box:
            cost = (1 / layout.steps).masked_fill(layout.one_hot, 2 ** (1 / norm.p))
            rows = (norm.length(steps * cost) > eps * _LEEWAY).nonzero()[:, 0]
            order = (wanted - x).abs() if priority is None else priority
            steps[rows] = _affordable(steps[rows], cost, order[rows], norm, eps[rows] * _LEEWAY)
        return (steps / layout.steps).scatter_add_(1, old, -steps.gather(1, new))


def _affordable(steps: Tensor, cost: Tensor, priority: Tensor, norm: Norm, left: Tensor) -> Tensor:
    """Grant as many of the `steps` [N, F] as the budgets `left` [N] pay for, feature by feature."""
    order = priority.masked_fill(steps == 0, -math.inf).argsort(dim=1, descending=True, stable=True)
    granted = steps * 0
    for feature in order.T[: int((steps != 0).sum(1).max()) if len(steps) else 0]:
        most = (left / cost[feature]).floor()
        taken = steps.gather(1, feature[:, None])[:, 0].clamp(-most, most)
        granted.scatter_(1, feature[:, None], taken[:, None])
        left = norm.remaining(left, taken.abs() * cost[feature])
    return granted
