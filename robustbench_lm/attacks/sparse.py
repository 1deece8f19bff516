"""An attack that changes at most k pixels or columns: a choice by their gains, and then swaps.

A unit's gain is how far the logit margin falls if that unit alone takes its worst value. The k largest gains are the
worst case of a linear model. Gains come from gradients, or where there are few units from trying each.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_lm.attacks.geometry import logit_margin, top_wrong_classes
from robustbench_lm.attacks.target import Target
from robustbench_lm.threat import L2


class _Stage(NamedTuple):
    """So many of each example's best target classes get so many steps."""

    classes: int
    steps: int
    smoothing: float
    noise: float = 0.0


_TARGET_CLASSES = 9
_CHOICES = _Stage(9, 1, 0.0), _Stage(9, 4, 2.0), _Stage(2, 20, 1.5, 0.3)
_SWAPS = _Stage(3, 10, 0.7, 1.0), _Stage(1, 60, 0.7, 1.0)
_BLIND_SWAPS = _Stage(3, 10, 0.0, 1.0), _Stage(1, 60, 0.0, 1.0)
#: The weight of the earlier gradients in their running sum, and how many swaps are tried at each step.
_MOMENTUM, _TRIED = 0.9, 8
#: At first, the share of the k units that a swap moves, and the share of the clean margin that it may give back.
_SWAPPED, _SETBACK = 0.25, 0.1
#: Swaps take turns with these multiples of the smoothing, and every other one takes its gradient at a noisy point.
_WIDTHS, _JITTER = (0.3, 1, 3), 0.25
#: How many values of a column are tried, and the most queries that trying every unit may take for an example.
_VALUES, _MOST_QUERIES = 9, 4096
#: With so few units, so many rounds of so many random points cover much of what is allowed.
_NARROW, _SAMPLE_ROUNDS, _SAMPLES = 32, 16, 32


@dataclass(frozen=True)
class Units:
    """The pixels or columns. `owners` [F] numbers each feature's, and `one_hot` [F] marks those of categories."""

    owners: Tensor
    one_hot: Tensor | None = None

    @cached_property
    def count(self) -> int:
        return int(self.owners.max()) + 1

    @cached_property
    def _planes(self) -> int:
        """How many whole copies of the units the features are, if they are laid out so, as channels are. Else 0."""
        planes, plain = len(self.owners) // self.count, torch.arange(self.count, device=self.owners.device)
        return planes * self.owners.equal(plain.repeat(planes))

    def total(self, values: Tensor) -> Tensor:
        """The sum [N, U] of `values` [N, F] over each unit."""
        if self._planes:
            return values if self._planes == 1 else values.view(len(values), self._planes, -1).sum(1)
        return values.new_zeros(len(values), self.count).index_add_(1, self.owners, values)

    def spread(self, values: Tensor) -> Tensor:
        """Give each feature [N, F] its unit's value."""
        return values.repeat(1, self._planes) if self._planes else values[:, self.owners]

    def changed(self, points: Tensor, x: Tensor) -> Tensor:
        return self.total((points != x).flatten(1).float()) > 0

    def lowest(self, slope: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """The values [N, F] at which a linear function is lowest. A column of categories takes just one."""
        ends = high.where(slope < 0, low)
        if self.one_hot is None:
            return ends
        # Ties go to the first, and a category that cannot be taken goes last.
        place = slope.masked_fill(high < 1, math.inf).argsort(dim=1, stable=True).argsort(1)
        owners = self.owners.expand_as(place)
        first = place.new_zeros(len(place), self.count).scatter_reduce_(
            1, owners, place, "amin", include_self=False
        )
        return (place == self.spread(first)).to(ends).where(self.one_hot & (low < high), ends)


def can_try_each(units: int) -> bool:
    """Whether so many units are few enough to try both ends of each."""
    return 2 * units <= _MOST_QUERIES


def sparse_attack(
    model: Target,
    x: Tensor,
    y: Tensor,
    k: int,
    units: Units,
    ends: tuple[Tensor, Tensor],
    valid: Callable[[Tensor, Tensor], Tensor] | None,
) -> Tensor:
    """One point for each example. Features lie within `ends`, and `valid(points, x)` rounds those of a table."""
    search = _Search(model, x, y, k, units, ends, valid)
    if model.has_gradients:
        for stage in _CHOICES:
            search.choose(stage)
        for stage in _SWAPS:
            search.swap(stage, measured=None)
    if not model.has_gradients or x.ndim == 2:
        measured = search.measure()
        for stage in _BLIND_SWAPS if measured or not model.has_gradients else ():
            search.swap(stage, measured or search.no_gains())
        if k > 1 and units.count <= _NARROW:
            search.sample()
    return search.best_points().view_as(x)


class _Search:
    """Keeps the best point of each (target class, example) pair. Pairs are numbered class by class."""

    def __init__(
        self,
        model: Target,
        x: Tensor,
        y: Tensor,
        k: int,
        units: Units,
        ends: tuple[Tensor, Tensor],
        valid: Callable[[Tensor, Tensor], Tensor] | None,
    ) -> None:
        self.model, self.shape, self.y, self.k, self.units, self.valid = (
            model,
            x.shape[1:],
            y,
            k,
            units,
            valid,
        )
        self.x, self.low, self.high = (values.flatten(1) for values in (x, *ends))
        self.clean = model.logits(x)
        self.classes = top_wrong_classes(self.clean, y, _TARGET_CLASSES).T
        self.example, self.target = (
            torch.arange(len(x), device=x.device).repeat(len(self.classes)),
            self.classes.flatten(),
        )
        self.points = self.x[self.example]
        self.margin = logit_margin(self.clean[self.example], y[self.example], self.target)
        self.clean_margin = self.margin.abs()

    def best_points(self) -> Tensor:
        return self.points[self._pairs(1, unbroken=False)]

    def _pairs(self, classes: int, *, unbroken: bool = True) -> Tensor:
        """The pairs with the lowest margins, of the examples that are still unbroken."""
        least, rank = self.margin.view_as(self.classes).topk(
            min(classes, len(self.classes)), 0, largest=False
        )
        pairs = rank * len(self.x) + torch.arange(len(self.x), device=rank.device)
        return (pairs[:, least[0] > -math.inf] if unbroken else pairs).flatten()

    def _unbroken(self, pairs: Tensor) -> Tensor:
        """The positions in `pairs` whose example is still unbroken."""
        return (self.margin.view_as(self.classes).amin(0) > -math.inf)[self.example[pairs]].nonzero()[:, 0]

    def _margins(self, pairs: Tensor, logits: Tensor) -> Tensor:
        y = self.y[self.example[pairs]]
        margin = logit_margin(logits, y, self.target[pairs]).nan_to_num(math.inf)
        return margin.masked_fill_(self.model.crossed(logits, y), -math.inf)

    def _keep(self, pairs: Tensor, points: Tensor, margin: Tensor) -> None:
        better = (margin <= self.margin[pairs]).nonzero()[:, 0]  # a tie is taken too, to cross plateaus
        self.points[pairs[better]], self.margin[pairs[better]] = points[better], margin[better]

    def _logits(self, points: Tensor) -> Tensor:
        return self.model.logits(points.view(-1, *self.shape))

    def _gradient(self, pairs: Tensor, points: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
        y, target = self.y[self.example[pairs]], self.target[pairs]
        logits, slope = self.model.margin_gradient(
            points.view(-1, *self.shape), y, target, smoothing=smoothing
        )
        return logits, slope.flatten(1)

    def _worst(self, rows: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
        """Each feature's worst value under those slopes, and each unit's gain."""
        x = self.x[rows]
        values = self._rounded(self.units.lowest(slope, self.low[rows], self.high[rows]), x)
        return values, self.units.total((x - values).mul_(slope))

    def _rounded(self, values: Tensor, x: Tensor) -> Tensor:
        return (
            self.valid(values.view(-1, *self.shape), x.view(-1, *self.shape)).flatten(1)
            if self.valid
            else values
        )

    def _with_top(self, rows: Tensor, values: Tensor, gain: Tensor) -> Tensor:
        return self._with_units(self.x[rows], values, gain.topk(self.k, sorted=False).indices)

    def _with_units(self, points: Tensor, values: Tensor, units: Tensor) -> Tensor:
        """The points, with those of their units [N, M] at `values`."""
        chosen = units.new_zeros(len(units), self.units.count, dtype=torch.bool).scatter_(1, units, True)
        return values.where(self.units.spread(chosen), points)

    def choose(self, stage: _Stage) -> None:
        """Take the k largest gains under a running sum of gradients, again and again, starting from the input."""
        pairs = self._pairs(stage.classes)
        points, slope = self.x[self.example[pairs]], torch.zeros_like(self.x[:1])
        for step in range(stage.steps):
            if not len(pairs):
                return
            left = 1 - step / stage.steps
            logits, gradient = self._gradient(pairs, points, stage.smoothing * left)
            self._keep(pairs, points, self._margins(pairs, logits))
            slope, alive = L2.normalize(gradient).add_(slope, alpha=_MOMENTUM), self._unbroken(pairs)
            pairs, slope = pairs[alive], slope[alive]
            if len(pairs):
                values, gain = self._worst(self.example[pairs], slope)
                gain = (
                    gain.addcmul(gain, torch.randn_like(gain), value=stage.noise * left)
                    if stage.noise
                    else gain
                )
                points = self._with_top(self.example[pairs], values, gain)
        if len(pairs):
            self._keep(pairs, points, self._margins(pairs, self._logits(points)))

    def no_gains(self) -> tuple[Tensor, Tensor]:
        return self.points, self.points.new_zeros(len(self.points), self.units.count)

    def measure(self) -> tuple[Tensor, Tensor] | None:
        """Each pair's worst values and gains, from changing one unit at a time, unless there are too many."""
        units, one_hot = self.units, self.units.one_hot
        widest = 0 if one_hot is None else int(units.total(one_hot[None].float()).max())
        grid = _VALUES if units.count * _VALUES <= _MOST_QUERIES and len(self.shape) == 1 else 2
        if not can_try_each(units.count):
            return None
        values, gain = self.x[self.example], self.no_gains()[1]
        rows = self._pairs(1) % len(self.x)
        for number in range(max(widest, grid)) if len(rows) else ():
            setting = self._setting(rows, number, grid)
            fall = self._falls(rows, setting)
            pairs = (
                torch.arange(len(self.classes), device=rows.device)[:, None] * len(self.x) + rows
            ).flatten()
            better = units.spread(fall > gain[pairs])
            values[pairs] = setting.repeat(len(self.classes), 1).where(better, values[pairs])
            gain[pairs] = gain[pairs].maximum(fall)
        if len(pairs := self._pairs(_TARGET_CLASSES)):
            points = self._with_top(self.example[pairs], values[pairs], gain[pairs])
            self._keep(pairs, points, self._margins(pairs, self._logits(points)))
        return values, gain

    def _setting(self, rows: Tensor, number: int, points: int) -> Tensor:
        """Each number at that one of so many `points` of its range, and each column of categories at that category."""
        x, low, high, units = self.x[rows], self.low[rows], self.high[rows], self.units
        values = low.lerp(high, number / (points - 1)) if number < points else x
        if units.one_hot is not None:
            order = units.owners.argsort(stable=True)
            place = order.argsort() - torch.searchsorted(units.owners[order], units.owners)
            taken = (place == number) & (high >= 1) & (low < high)
            values = (
                taken.to(x).where(units.spread(units.total(taken.to(x)) > 0), x).where(units.one_hot, values)
            )
        return self._rounded(values, x)

    def _falls(self, rows: Tensor, setting: Tensor) -> Tensor:
        """How far each pair's margin falls [classes * rows, U] if one unit takes its value in `setting`."""
        fall = setting.new_zeros(len(self.classes), len(rows), self.units.count)
        for moves in self.units.changed(setting, self.x[rows]).nonzero().split(self.model.batch_size):
            if len(moves):
                (at, unit), example = moves.T, rows[moves[:, 0]]
                change = self._logits(setting[at].where(self.units.owners == unit[:, None], self.x[example]))
                change = change - self.clean[example]
                own = change.gather(1, self.y[example, None])
                fall[:, at, unit] = (change.gather(1, self.classes[:, example].T) - own).T.nan_to_num(0)
        return fall.flatten(0, 1)

    def swap(self, stage: _Stage, measured: tuple[Tensor, Tensor] | None) -> None:
        """Put some changed units back, change as many others in several ways, and go on from the best of those."""
        pairs = self._pairs(stage.classes)
        points, now = self.points[pairs], self.margin[pairs]
        for step in range(stage.steps):
            if not len(alive := self._unbroken(pairs)):
                return
            pairs, points, now, left = pairs[alive], points[alive], now[alive], 1 - step / stage.steps
            rows, count = self.example[pairs], math.ceil(self.k * _SWAPPED * left**2)
            changed = self.units.changed(points, self.x[rows])
            shuffled = (torch.rand(changed.shape, device=rows.device) + changed).topk(self.k).indices
            staying = torch.zeros_like(changed).scatter_(1, shuffled[:, count:], True) & changed
            base = points.where(self.units.spread(staying), self.x[rows])
            if measured:
                values, gain = self._varied(rows, measured[0][pairs], measured[1][pairs], step)
            else:
                near = base.lerp(self._anywhere(rows), _JITTER) if step % 2 else base
                smoothing = stage.smoothing * _WIDTHS[step % len(_WIDTHS)]
                values, gain = self._worst(rows, self._gradient(pairs, near, smoothing)[1])
            added = self._additions(gain.masked_fill_(staying, -1), count, stage.noise, listed=not measured)
            best, margin = self._best_of(pairs, map(partial(self._with_units, base, values), added))
            taken = (margin <= now + _SETBACK * left * self.clean_margin[pairs]).nonzero()[:, 0]
            points[taken], now[taken] = best[taken], margin[taken]
            self._keep(pairs, points, now)

    def sample(self) -> None:
        """Change k units at random, again and again, since in a tree two may matter only together."""
        for _ in range(_SAMPLE_ROUNDS):
            if not len(pairs := self._pairs(1)):
                return
            rows = self.example[pairs].repeat(_SAMPLES)
            ends = self._worst(rows, torch.randn_like(self.x[rows]))[0]
            draws = torch.rand(2, len(rows), self.units.count, device=rows.device)
            values = ends.where(self.units.spread(draws[0] < 0.75), self._anywhere(rows))
            trials = self._with_top(rows, values, draws[1] * self.units.changed(values, self.x[rows]))
            self._keep(pairs, *self._best_of(pairs, trials.split(len(pairs))))

    def _best_of(self, pairs: Tensor, trials: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Each pair's best point among `trials`, and its margin. Small trials share a batch."""
        best, least, trials = self.points[pairs], torch.full_like(self.margin[pairs], math.inf), iter(trials)
        while group := list(islice(trials, max(1, self.model.batch_size // len(pairs)))):
            margins = self._margins(pairs.repeat(len(group)), self._logits(torch.cat(group)))
            for trial, margin in zip(group, margins.split(len(pairs)), strict=True):
                best, least = trial.where((margin <= least)[:, None], best), least.minimum(margin)
        return best, least

    def _additions(self, gain: Tensor, count: int, noise: float, *, listed: bool) -> tuple[Tensor, ...]:
        """Several choices [N, count] of units with a large gain. If `listed`, they come from a short list."""
        gain, units = gain.topk(min(gain.shape[1], 4 * count * _TRIED) if listed else gain.shape[1])
        noisy = (
            gain * torch.randn(_TRIED if count > 1 else 1, *gain.shape, device=gain.device).mul_(noise).exp_()
        )
        places = (
            noisy.topk(count).indices
            if count > 1
            else noisy[0].topk(min(_TRIED, gain.shape[1])).indices.T[..., None]
        )
        return units.expand(len(places), -1, -1).gather(2, places).unbind()

    def _varied(self, rows: Tensor, values: Tensor, gain: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """Measured values and gains, with random ones mixed in, since units act otherwise together than alone."""
        other = self._anywhere(rows) if step % 4 == 3 else self._worst(rows, torch.randn_like(values))[0]
        replaced = (torch.rand_like(gain) < step % 2 / 2) | (gain <= 0)
        floor = gain.mean(1, keepdim=True).clamp_min(1e-6) * (1 + step % 3) ** 2 / 2
        return other.where(self.units.spread(replaced), values), gain + floor

    def _anywhere(self, rows: Tensor) -> Tensor:
        low, high = self.low[rows], self.high[rows]
        return self._rounded(low.lerp(high, torch.rand_like(low)), self.x[rows])
