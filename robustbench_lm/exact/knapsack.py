"""Find the shortest move that lowers a sum of one term for each column by a given amount.

With continuous columns that has a closed form, as it has in Linf. Whole steps and categories make it a knapsack problem
in L1 and L2, which dynamic programming solves.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_lm.threat import Norm

#: The relative width of a bracket that counts as closed.
_PRECISION = 1e-7
#: How many partial moves of a row are kept, in each attempt.
_WIDTHS = (2, 16, 128, 1024, 8192)
_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Knapsack:
    """R problems in float64, each to make a sum fall by `need` [R].

    Each of A columns lowers it by `slope` [R, A] for each unit that it moves, up to `room`, in multiples of `step` [A]
    unless that is 0. Each of L others has `options`: their distances [R, O], and the falls that they bring. One
    is to stay. A move [R, A + L] holds the distances of the first, and then the options taken.
    """

    need: Tensor
    slope: Tensor
    room: Tensor
    step: Tensor
    options: Sequence[tuple[Tensor, Tensor]]

    def __getitem__(self, rows: Tensor) -> "Knapsack":
        options = [(distance[rows], fall[rows]) for distance, fall in self.options]
        return Knapsack(self.need[rows], self.slope[rows], self.room[rows], self.step, options)

    def within(self, radius: Tensor) -> "Knapsack":
        """The problems in which no column moves by more than `radius` [R]."""
        room = self.room.minimum(radius[:, None]) * (self.slope > 0)
        room = room.where(self.step == 0, (room / self.step + 1e-10).floor() * self.step)
        options = [(distance, fall.where(distance <= radius[:, None], 0)) for distance, fall in self.options]
        return replace(self, room=room, options=options)

    def most_fall(self) -> Tensor:
        return sum((fall.amax(1) for _, fall in self.options), (self.slope * self.room).sum(1))

    def move(self, distances: Tensor, falls: Sequence[Tensor]) -> Tensor:
        """The move by those `distances` [R, A], with the nearest options that bring those `falls` [R]."""
        each = zip(self.options, falls, strict=True)
        taken = [far.where(fall >= least[:, None], math.inf).argmin(1) for (far, fall), least in each]
        return torch.column_stack([distances, *taken])

    def length(self, move: Tensor, norm: Norm) -> Tensor:
        """The length [R] of a move, or infinity if it does not bring the fall that is needed."""
        distances, taken = move.split([len(self.step), len(self.options)], 1)
        each = list(zip(self.options, taken.long().T[..., None], strict=True))
        fall = sum((fall.gather(1, at)[:, 0] for (_, fall), at in each), (self.slope * distances).sum(1))
        lengths = torch.column_stack([fall * 0, distances, *(far.gather(1, at) for (far, _), at in each)])
        return norm.length(lengths).where(fall >= self.need * (1 - 1e-11), math.inf)

    def relaxed(self) -> tuple[Tensor, Tensor, Tensor]:
        """A slope, a room and a least step [R, A + L] for every column, which do at least as well as its options."""
        slopes, rooms, steps = [self.slope], [self.room], [self.step.expand_as(self.slope)]
        for distance, fall in self.options:
            slopes.append((fall / distance).where(fall > 0, 0).amax(1))
            rooms.append((fall.amax(1) / slopes[-1]).nan_to_num(0))
            steps.append(distance.where(fall > 0, math.inf).amin(1).nan_to_num(posinf=0))
        return torch.column_stack(slopes), torch.column_stack(rooms), torch.column_stack(steps)


def shortest(
    problem: Knapsack, norm: Norm, cutoff: Tensor, radii: Sequence[float] | None, deadline: float
) -> tuple[Tensor, Tensor, Tensor]:
    """A lower bound [R] on each shortest move, the best move found, and its length, which is infinite for none.

    Moves beyond `cutoff` [R] are of no interest. With `radii`, it is enough to tell on which side of each they lie.
    """
    problem = problem.within(cutoff)
    lower, length = cutoff.clone(), torch.full_like(cutoff, math.inf)
    move = cutoff.new_zeros(len(cutoff), len(problem.step) + len(problem.options))
    rows = (problem.most_fall() >= problem.need).nonzero()[:, 0]
    if not len(rows):
        return lower, move, length
    lower[rows], move[rows] = _in_box(problem[rows]) if norm.is_box else _rounded_up(problem[rows], norm)
    length[rows] = problem[rows].length(move[rows], norm)
    for width in () if norm.is_box else _WIDTHS:
        upper = length.minimum(cutoff)
        wanted = lower < upper * (1 - _PRECISION)
        if radii is not None:
            wanted &= (
                (lower[:, None] <= cutoff.new_tensor(radii)) & (length[:, None] > cutoff.new_tensor(radii))
            ).any(1)
        size = _VALUES_AT_ONCE // (4 * move.shape[1] ** 2 + width * (8 + move.shape[1]))
        for part in wanted.nonzero()[:, 0].split(max(1, size)) if wanted.any() else ():
            if time.monotonic() < deadline:
                bound, found = _Programme(problem[part].within(upper[part]), norm, upper[part], width).run()
                lower[part], reached = lower[part].maximum(bound), problem[part].length(found, norm)
                better = reached < length[part]
                move[part[better]], length[part[better]] = found[better], reached[better]
    return lower.minimum(cutoff), move, length


def _in_box(problem: Knapsack) -> tuple[Tensor, Tensor]:
    """In Linf every column goes as far as it may, so each radius has a known fall. Bisection finds the least."""
    farthest = [problem.room, *(distance.where(fall > 0, 0) for distance, fall in problem.options)]
    high = torch.column_stack([problem.need * 0, *farthest]).amax(1) + 1e-30
    low = torch.full_like(high, 1e-30)
    for _ in range(48):
        middle = (low * high).sqrt()
        enough = problem.within(middle).most_fall() >= problem.need
        low, high = low.where(enough, middle), middle.where(enough, high)
    box = problem.within(high)
    return low, box.move(box.room, [fall.amax(1) for _, fall in box.options])


def _continuous(slope: Tensor, room: Tensor, need: Tensor, norm: Norm) -> Tensor:
    if not slope.shape[1]:
        return room
    pace, duration = norm.shortest_move(slope, room, need.clamp_min(0), min(slope.shape[1], 24))
    return (pace * duration[:, None]).minimum(room)


def _rounded_up(problem: Knapsack, norm: Norm) -> tuple[Tensor, Tensor]:
    """The length of the shortest move if every column were continuous, and that move in whole steps and options."""
    slope, room, _ = problem.relaxed()
    free, step = _continuous(slope, room, problem.need, norm), problem.step
    distances, falls = free[:, : len(step)], (slope * free)[:, len(step) :] * (1 - 1e-12)
    distances = distances.where(step == 0, (distances / step * (1 - 1e-12)).ceil() * step)
    return norm.length(torch.column_stack([problem.need * 0, free])), problem.move(distances, falls.unbind(1))


class _Programme:
    """Decides one column after another, and keeps the partial moves that no other beats in both cost and fall.

    A cost is a length to the power p, so that costs add up. Continuous columns come last, in closed form. A partial
    move is dropped if a bound shows that it cannot end below `upper`, or else if it is not among the `width` best.
    """

    def __init__(self, problem: Knapsack, norm: Norm, upper: Tensor, width: int) -> None:
        self.problem, self.norm, self.width = problem, norm, width
        self.limit = (upper * (1 + _PRECISION))[:, None] ** norm.p
        self.slope, self.room, self.step = problem.relaxed()
        stepped = ((self.step * self.room) > 0).any(0)
        coarse = torch.cat([problem.step, upper.new_full((len(problem.options),), math.inf)])
        self.order = [j for j in coarse.argsort(descending=True, stable=True).tolist() if stepped[j]]
        #: The least cost of the moves that were dropped for want of width.
        self.dropped = self.limit[:, 0].clone()
        self._tabulate(stepped)

    def _tabulate(self, stepped: Tensor) -> None:
        """Tabulate the least cost of a fall, if the columns after each could move by any distance d.

        A column then costs d in L1, and max(d^2, step d) in L2. At a price for a unit of fall, each goes on while that
        pays. The fall is piecewise linear in the price, so the prices at its corners are enough.
        """
        slope, room, step, p = self.slope[:, None], self.room[:, None], self.step[:, None], self.norm.p
        first = step if p == 2 else torch.ones_like(step)
        corners = [first * (1 - 1e-13), first * (1 + 1e-13), *([2 * step, 2 * room] if p == 2 else [])]
        prices = (torch.cat(corners, 1) / slope).where(room > 0, 0).flatten(1)
        self.prices = torch.cat([prices[:, :1] * 0, prices], 1).sort(1).values
        offer = self.prices[..., None] * slope
        moved = (room.minimum((offer / 2).maximum(step)) if p == 2 else room) * (offer > first)
        cost = moved * (moved.maximum(step) if p == 2 else 1)
        self.falls, self.costs = (
            torch.cat([part[..., ~stepped].sum(2, keepdim=True), part[..., self.order[::-1]]], 2)
            .cumsum(2)
            .flip(2)
            for part in (moved * slope, cost)
        )

    def _rest(self, stage: int, need: Tensor) -> Tensor:
        """The least cost at which the columns from that place in `order` on bring a fall of `need` [R, ...]."""
        falls, costs, flat = self.falls[..., stage].contiguous(), self.costs[..., stage], need.flatten(1)
        after = torch.searchsorted(falls, flat).clamp(1, falls.shape[1] - 1)
        start, price = falls.gather(1, after - 1), self.prices.gather(1, after - 1)
        rise = (self.prices.gather(1, after) - price) * (flat - start) / (falls.gather(1, after) - start)
        cost = costs.gather(1, after - 1) + (flat - start) * (price + rise / 2)
        return cost.masked_fill(flat > falls[:, -1:], math.inf).masked_fill(flat <= 0, 0).view_as(need)

    def _steps(self, stage: int, cost: Tensor, need: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Distances [R, B, W] for a whole-numbered column around its best one, their falls, and the same again."""
        column = self.order[stage]
        step, slope = float(self.problem.step[column]), self.slope[:, column, None, None]
        most = (
            (self.room[:, column, None, None] / step).round().minimum((need[..., None] / slope / step).ceil())
        )
        most, count = most.nan_to_num(0), max(4, 8 * self.width // need.shape[1])

        def bound(k: Tensor) -> Tensor:
            total = (
                cost[..., None]
                + (k * step) ** self.norm.p
                + self._rest(stage + 1, need[..., None] - k * step * slope)
            )
            return total.masked_fill((k < 0) | (k > most), math.inf)

        first = most * 0
        if (
            most.max() >= count
        ):  # The bound is convex in the steps, so it only rises beyond a window around its least.
            high = most
            while (first < high).any():
                middle = ((first + high) / 2).floor()
                here, beyond = bound(torch.cat([middle, middle + 1], 2)).split(1, 2)
                falling = ((beyond < here) | here.isinf()) & (first < high)
                first, high = (middle + 1).where(falling, first), high.where(falling, middle)
            first = (first - count // 2).clamp_min(0)
            self.dropped = self.dropped.minimum(
                bound(torch.cat([first - 1, first + count], 2)).flatten(1).amin(1)
            )
        distance = (first + torch.arange(min(count, int(most.max()) + 1))).minimum(most) * step
        return distance, distance * slope, distance

    def run(self) -> tuple[Tensor, Tensor]:
        """A lower bound [R] on the length, and the best move."""
        problem, numbers = self.problem, len(self.problem.step)
        need, cost = problem.need[:, None].clamp_min(0), torch.zeros_like(self.limit)
        moves = problem.move(problem.room * 0, [problem.need * 0] * len(problem.options))[:, None]
        bound = self._rest(0, need)
        for stage, column in enumerate(self.order):
            if column < numbers:
                distance, fall, choice = self._steps(stage, cost, need)
            else:
                distance, fall = (part[:, None] for part in problem.options[column - numbers])
                choice = torch.arange(distance.shape[2]).to(cost)
            cost, need = cost[..., None] + distance**self.norm.p, (need[..., None] - fall).clamp_min(0)
            choice, options = choice.expand_as(cost).flatten(1), cost.shape[2]
            kept, bound = self._best(cost.flatten(1), need.flatten(1), stage + 1)
            cost, need = (
                cost.flatten(1).gather(1, kept).masked_fill(bound.isinf(), math.inf),
                need.flatten(1).gather(1, kept),
            )
            moves = moves.gather(1, (kept // options)[..., None].expand(-1, -1, moves.shape[2]))
            moves[..., column] = choice.gather(1, kept)
        move, free = moves[:, 0], (problem.step == 0).nonzero()[:, 0]
        move[:, free] = _continuous(problem.slope[:, free], problem.room[:, free], need[:, 0], self.norm)
        return self.dropped.minimum(bound[:, 0]) ** (1 / self.norm.p), move

    def _best(self, cost: Tensor, need: Tensor, stage: int) -> tuple[Tensor, Tensor]:
        """The places [R, B] of the partial moves to keep, best first, and their bounds."""
        by_need = need.argsort(dim=1)
        ordered = cost.gather(1, by_need)
        beaten = torch.zeros_like(cost, dtype=torch.bool)
        beaten.scatter_(1, by_need[:, 1:], ordered[:, 1:] >= ordered.cummin(1).values[:, :-1] * (1 - 1e-13))
        bound = cost + self._rest(stage, need)
        bound = bound.masked_fill(beaten | (bound > self.limit), math.inf)
        count = int(bound.isfinite().sum(1).max().clamp(1, self.width + 1))
        bound, kept = bound.topk(count, largest=False)
        if count > self.width:
            self.dropped = self.dropped.minimum(bound[:, -1])
        return kept[:, : self.width], bound[:, : self.width]
