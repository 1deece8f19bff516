"""Prove that a prediction holds over a region, by ever dearer bounds on what the cheaper ones leave open."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from robustbench_lm.bounds import lipschitz
from robustbench_lm.bounds.forms import Form
from robustbench_lm.bounds.graph import Graph, ReLU, sources
from robustbench_lm.bounds.propagation import Enclosure, enclose
from robustbench_lm.bounds.region import Region
from robustbench_lm.bounds.slopes import optimise
from robustbench_lm.threat import LINF, NORMS, Norm, get_norm

# Work is counted in the weights that rows pass through, for one example. The limits bound time and memory,
# and depend on the graph alone, so that a result does not depend on the machine.
_WORK_PER_LAYER = 2**23
_WORK_WITH_GRADIENTS = 2**24
_WORK_PER_BATCH = 2**23
_FEWEST_UNITS = 16
_OUTPUT_STEPS, _JOINT_STEPS = 8, 20
# Slopes are not tried on a bound that is further below zero than this many times the clean margin.
_OUTPUT_REACH, _JOINT_REACH = 2.0, 0.2


class Effort(IntEnum):
    """How much work goes into a bound. Each level includes those before it."""

    INTERVALS = 0
    LINEAR = 1
    OUTPUT_SLOPES = 2
    ALL_SLOPES = 3


class Prover:
    def __init__(self, graph: Graph, example: Tensor) -> None:
        """Plan the work for `graph`. `example` [...] is any input, on the device of the graph's weights."""
        self.graph = graph
        x = example[None].double()
        known = enclose(graph, Region(x, x.new_zeros(1), LINF, (-math.inf, math.inf)))
        self._lipschitz = lipschitz.CrossLipschitz(known) if lipschitz.applies(graph) else None
        self.has_slopes = any(isinstance(node, ReLU) for node in graph.nodes)

        def row_work(place: int) -> int:
            unit = torch.zeros(1, 1, dtype=torch.int64, device=x.device)
            return known.pull(place, Form.of_units(unit, graph.nodes[place].shape, (1.0,)), (0,)).work

        self._targets_at_once = max(1, min(graph.classes - 1, _WORK_PER_LAYER // row_work(graph.output)))
        self._work = {place: 2 * row_work(node.source) for place, node in graph.activations.items()}
        self._most_units = {
            norm: {p: self._units(p, norm) for p in self._work} for norm in map(get_norm, NORMS)
        }
        self._output_work = self._targets_at_once * row_work(graph.output)
        self.work_per_batch = _WORK_PER_BATCH
        self._size = sum(math.prod(node.shape) for node in graph.nodes)

    def _units(self, place: int, norm: Norm) -> int:
        """How many inputs of an activation get linear bounds."""
        graph, node = self.graph, self.graph.activations[place]
        first = sources(graph.nodes[node.source])
        if norm.is_box and len(first) <= 1 and graph.pixelwise.issuperset(first):
            return 0  # their intervals are exact already
        affordable = _WORK_PER_LAYER // self._work[place]
        return min(affordable, math.prod(node.shape)) if affordable >= _FEWEST_UNITS else 0

    def _hidden_work(self, norm: Norm) -> int:
        return sum(self._work[place] * units for place, units in self._most_units[norm].items())

    def target_classes(self, y: Tensor) -> Tensor:
        """List every class but `y`, as [N, K - 1], in the order of the columns of `margins`."""
        return (y[:, None] + torch.arange(1, self.graph.classes, device=y.device)) % self.graph.classes

    def enclose(self, region: Region) -> Enclosure:
        return enclose(self.graph, region, self._most_units[region.norm])

    @torch.no_grad()
    def margins(self, region: Region, y: Tensor, effort: Effort, *, settle: bool = True) -> Tensor:
        """Bound the logit of `y` minus each other class's from below, as [N, K - 1]. All positive is a proof.

        With `settle`, an example that intervals prove keeps their bounds, which may be far from the best.
        """
        margins = region.x.new_full((len(y), self.graph.classes - 1), -math.inf)

        def improve(work: int, step: Callable[[Region, Tensor, Tensor], Tensor]) -> None:
            open_rows = (margins.amin(1) <= 0).nonzero()[:, 0]
            for rows in open_rows.split(max(1, self.work_per_batch // work)) if len(open_rows) else ():
                margins[rows] = margins[rows].maximum(step(region[rows], y[rows], margins[rows]))

        if settle or effort == Effort.INTERVALS:
            improve(4 * self._size + self._targets_at_once * self.graph.classes, self._intervals)
        if effort >= Effort.LINEAR:
            work = 4 * self._size + self._output_work + self._hidden_work(region.norm)
            improve(work, partial(self._linear, effort=effort))
        return margins

    def _each_target(self, known: Enclosure, y: Tensor, bound: Callable[[Enclosure, Form], Tensor]) -> Tensor:
        parts = self.target_classes(y).split(self._targets_at_once, dim=1)
        return torch.cat(
            [bound(known, known.margin_rows(y, target_classes)) for target_classes in parts], dim=1
        )

    def _intervals(self, region: Region, y: Tensor, _margins: Tensor) -> Tensor:
        return self._each_target(enclose(self.graph, region), y, Enclosure.interval_margins)

    def _linear(self, region: Region, y: Tensor, margins: Tensor, effort: Effort) -> Tensor:
        known = self.enclose(region)
        bounds = [lambda known, rows: known.least(self.graph.output, rows)[0], Enclosure.interval_margins]
        for bound in (*bounds, *([self._lipschitz.margins] if self._lipschitz else [])):
            margins = margins.maximum(self._each_target(known, y, bound))
        if effort < Effort.OUTPUT_SLOPES or not self.has_slopes:
            return margins
        logits = self.graph(region.x)
        clean = (logits.gather(1, y[:, None]) - logits.gather(1, self.target_classes(y))).amin(1)
        margins = self._with_slopes(known, y, margins, -_OUTPUT_REACH * clean, _OUTPUT_STEPS, {})
        if effort >= Effort.ALL_SLOPES and self.graph.depth[-1] > 1:
            share = min(1.0, _WORK_WITH_GRADIENTS / max(1, self._hidden_work(region.norm)))
            units = {place: int(share * count) for place, count in self._most_units[region.norm].items()}
            margins = self._with_slopes(known, y, margins, -_JOINT_REACH * clean, _JOINT_STEPS, units)
        return margins

    def _with_slopes(
        self, known: Enclosure, y: Tensor, margins: Tensor, floor: Tensor, steps: int, units: dict[int, int]
    ) -> Tensor:
        unproved = (margins <= 0).sum(1)
        rows = ((unproved > 0) & (unproved <= self._targets_at_once) & (margins.amin(1) > floor)).nonzero()[
            :, 0
        ]
        if not len(rows):
            return margins
        worst, columns = margins[rows].topk(int(unproved[rows].max()), largest=False)
        forms = known.margin_rows(y[rows], self.target_classes(y[rows]).gather(1, columns))
        return margins.index_put((rows[:, None], columns), optimise(known[rows], forms, worst, steps, units))
