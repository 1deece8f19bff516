"""Attacks on tables: a local search among the valid rows, which uses gradients where the model has any."""

import math
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, room_downhill, top_wrong_classes
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.registry import register
from robustbench_lm.threat import LINF, Constraints, Threat

_TARGET_CLASSES = 4


def _log_uniform(count: int, least: float, most: float, like: Tensor) -> Tensor:
    return (
        torch.empty(count, dtype=torch.float64, device=like.device)
        .uniform_(*map(math.log, (least, most)))
        .exp()
    )


class _Search:
    """Keeps, for each example, the valid row with the least logit margin, and the closest misclassified one.

    Its points hold only the features that the budget lets move, which leaves out a thousand categories at no cost.
    """

    def __init__(self, model: Target, x: Tensor, y: Tensor, threat: Threat, proposals: int) -> None:
        self.model, self.inputs, self.y, self.proposals, size = model, x, y, proposals, x[0].numel()
        valid = threat.constraints or Constraints(threat.bounds[:1] * size, threat.bounds[1:] * size)
        low, high = valid.reach(x.flatten(1), threat.norm, threat.eps)
        free = (low < high).any(0)
        for members in map(list, valid.categorical):
            free[members] = free[members].any()
        self.movable = bool(free.any())
        self.free = (free if self.movable else ~free).nonzero()[:, 0]
        self.x, self.valid = x.flatten(1)[:, self.free], valid.only(self.free.tolist())
        self.threat, self.layout = replace(threat, constraints=self.valid), self.valid.layout(x)
        # A random number to this power gives a whole group the chance of one feature to have the largest.
        self.group_size = torch.ones_like(self.layout.low)
        for group in self.valid.categorical:
            self.group_size[list(group)] = len(group)
        self.point, self.found = self.x.clone(), self.x.clone()
        self.margin = torch.full_like(y, math.inf, dtype=x.dtype)
        self.distance = torch.full_like(y, math.inf, dtype=torch.float64)

    def whole(self, points: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The inputs `rows`, with the features of `points`."""
        inputs = self.inputs[rows]
        return inputs.flatten(1).index_copy(1, self.free, points).view_as(inputs)

    def within(self, eps: float, rounds: int) -> None:
        """Search within `eps` until each example is broken."""
        for _ in range(rounds):
            rows = (self.distance > eps).nonzero()[:, 0]
            if len(rows):
                self._round(rows, self.distance.new_full((len(rows) * self.proposals,), eps))

    def closer(self, rounds: int, enough: float = 0.0) -> None:
        """Search a little or a lot inside the closest distance so far, until that is at most `enough`."""
        low, high = self.valid.box(self.x.double())
        across = self.threat.norm.length(
            (high - low).clamp_max(self.threat.bounds[1] - self.threat.bounds[0])
        )
        for _ in range(rounds):
            rows = (self.distance > enough).nonzero()[:, 0]
            if len(rows):
                each = rows.repeat_interleave(self.proposals)
                inside = self.distance[each] * (1 - _log_uniform(len(each), 1e-4, 0.7, each))
                self._round(
                    rows,
                    inside.where(inside.isfinite(), across[each] * _log_uniform(len(each), 1e-3, 2, each)),
                )

    def _round(self, rows: Tensor, eps: Tensor) -> None:
        each, first = (
            rows.repeat_interleave(self.proposals),
            self.proposals * torch.arange(len(rows)).to(rows),
        )
        x, y = self.x[each], self.y[each]
        from_found = self.distance[each].isfinite() & (torch.rand_like(eps) < 0.5)
        parents = self.found[each].where(from_found[:, None], self.point[each])
        downhill = self._downhill(rows).repeat_interleave(self.proposals, 0)
        # Without a gradient, the way that the parent has come is the best guess.
        downhill = downhill.where(downhill.any(1, keepdim=True), parents - x)
        points = self._propose(parents.double(), x, LINF.normalize(downhill.double()), eps)

        logits = self.model.logits(self.whole(points, each))
        margin, wrong = logit_margin(logits, y), self.model.crossed(logits, y)
        least, at = margin.masked_fill(wrong, math.inf).view(len(rows), -1).min(1)
        better = least <= self.margin[rows]  # a tie is taken too, to cross plateaus
        self.point[rows[better]], self.margin[rows[better]] = points[(first + at)[better]], least[better]
        least, at = self.threat.distance(points, x).masked_fill(~wrong, math.inf).view(len(rows), -1).min(1)
        closer = least < self.distance[rows]
        self.found[rows[closer]], self.distance[rows[closer]] = points[(first + at)[closer]], least[closer]
        self.margin[self.threat.distance(self.point, self.x) >= self.distance] = math.inf

    def _downhill(self, rows: Tensor) -> Tensor:
        """The negative gradient at each current row, towards one of the likeliest wrong classes."""
        point, y = self.whole(self.point[rows], rows), self.y[rows]
        if not self.model.has_gradients:
            return torch.zeros_like(self.x[rows])
        classes = top_wrong_classes(self.model.logits(point), y, _TARGET_CLASSES)
        rank = (torch.rand_like(y, dtype=point.dtype).square() * classes.shape[1]).long()
        return -self.model.margin_gradient(point, y, classes.gather(1, rank[:, None])[:, 0])[1].flatten(1)[
            :, self.free
        ]

    def _propose(self, parents: Tensor, x: Tensor, downhill: Tensor, eps: Tensor) -> Tensor:
        """Change a few features of each parent at random, and often move the others as a linear model would."""
        layout, norm, count = self.layout, self.threat.norm, len(x)
        low, high = self.valid.reach(x.double(), norm, eps)
        noise = _log_uniform(count, 0.02, 2, x)[:, None]
        downhill = downhill * (noise * torch.randn_like(low)).exp() + noise.square() / 4 * torch.randn_like(
            low
        )
        priority = (torch.rand_like(low) ** self.group_size).masked_fill_(low == high, -1)
        wanted, changed = self._mutate(parents, x.double(), (low, high), downhill, priority, eps)
        priority += 2 * changed

        def refitted(point: Tensor, free: Tensor) -> Tensor:
            held = x.double().where(free, point.double())
            left = norm.remaining(eps, norm.length(self.valid.change(held, x)))
            room = room_downhill(x.double(), -downhill.sign(), (low, high)) * free
            return held + downhill.sign() * norm.best_move(downhill.abs(), room, left, 4)

        how = torch.rand(count, 1, device=x.device)
        wanted = self.valid.nearest(wanted, x, norm, eps, priority)
        wanted = self.valid.nearest(
            refitted(wanted, ~changed & ~layout.one_hot & (how < 0.3)), x, norm, eps, priority
        )
        if (continuous := ~layout.one_hot & ~layout.integer).any():
            return self.valid.nearest(refitted(wanted, ~changed & continuous & (how < 0.7)), x, norm, eps)
        return wanted

    def _mutate(
        self,
        parents: Tensor,
        x: Tensor,
        box: tuple[Tensor, Tensor],
        downhill: Tensor,
        priority: Tensor,
        eps: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Give new values to the features with the highest `priority`: mostly 0 to 3 of them, and at times all."""
        layout, size = self.layout, x.shape[1]
        low, high = box[0].maximum(x - eps[:, None]), box[1].minimum(x + eps[:, None])
        how_many = torch.randint(4, (len(x), 1), device=x.device)
        how_many.masked_fill_(torch.rand_like(eps)[:, None] < 0.1, size)
        changed = priority.argsort(dim=1, descending=True).argsort(dim=1) < how_many
        way = torch.where(torch.rand_like(x) < 0.7, downhill, torch.randn_like(x)).sign()
        step = (1 / layout.steps).where(layout.integer, (high - low) * torch.rand_like(x) ** 4)
        choices = [
            x,
            parents + way * step,
            parents + way * step,
            low.lerp(high, torch.rand_like(x)),
            high.where(way > 0, low),
        ]
        values = torch.stack(choices).gather(0, torch.randint(len(choices), (1, *x.shape), device=x.device))[
            0
        ]
        wanted = values.where(changed & ~layout.one_hot, parents)
        # A chosen member of a group becomes its category, or sends the group back to its own.
        touched, members = changed[:, layout.members], layout.members.flatten()
        back = torch.rand(*touched.shape[:2], 1, device=x.device) < 0.25
        scores = x[:, layout.members].where(back, touched * (0.6 + 0.4 * priority[:, layout.members]))
        wanted[:, members] = scores.where(touched.any(2, keepdim=True), parents[:, layout.members]).flatten(1)
        changed[:, members] = touched.any(2, keepdim=True).expand_as(touched).flatten(1)
        return wanted, changed


@register.attack("row-search")
def row_search(*, rounds: PositiveInt = 40, proposals: PositiveInt = 32) -> Attack:
    """Search a table's valid rows within the budget. Each of `rounds` tries `proposals` changes to the best so far.

    A model without gradients may be flat throughout the budget, so its search then closes in from outside.
    """

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        search = _Search(model, x, y, threat, proposals)
        if not search.movable:
            return x
        search.within(threat.eps, rounds)
        nearest = search.point.clone()
        if not model.has_gradients:
            search.closer(2 * rounds, threat.eps)
        return search.whole(search.found.where((search.distance <= threat.eps)[:, None], nearest))

    return attack


@register.attack("closest-row", minimum_norm=True)
def closest_row(*, rounds: PositiveInt = 80, proposals: PositiveInt = 32) -> Attack:
    """Find a table's closest misclassified valid row, by the search of `row-search` in a shrinking budget."""

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        search = _Search(model, x, y, threat, proposals)
        search.closer(rounds)
        return search.whole(search.found)

    return attack
