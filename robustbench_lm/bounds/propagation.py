"""Intervals forwards, and linear bounds backwards (CROWN, Zhang et al. 2018).

Every bound holds for a network in which each node is off by anything up to its rounding allowance.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.bounds.forms import Form
from robustbench_lm.bounds.graph import ULP, Affine, Graph, Lines, ReLU, Softplus
from robustbench_lm.bounds.region import Region

#: Gives each row its own slope beneath the ReLU at a node, in place of the shared one.
Slopes = Callable[[int, Form, Tensor], Tensor]

# Newton steps towards the box's effect on an l2 ball: few for the many hidden units, and enough for the logits.
_HIDDEN_STEPS, _OUTPUT_STEPS = 1, 30


@dataclass(frozen=True)
class Pulled:
    """Rows that are at least the sum of `forms` (by node), plus `offset`, minus `allowance` [S, N, R].

    `work` counts the weights that one row passed through.
    """

    forms: dict[int, Form]
    offset: Tensor
    allowance: Tensor
    work: int


@dataclass(frozen=True)
class Enclosure:
    """What is known of each node over a region: its interval and its rounding allowance, all [N, *shape]."""

    graph: Graph
    region: Region
    low: list[Tensor] = field(default_factory=list)
    high: list[Tensor] = field(default_factory=list)
    rounding: dict[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, rows: Tensor | slice) -> "Enclosure":
        low, high = ([values[rows] for values in side] for side in (self.low, self.high))
        rounding = {node: values[rows] for node, values in self.rounding.items()}
        return Enclosure(self.graph, self.region[rows], low, high, rounding)

    def pull(
        self,
        start: int,
        form: Form,
        stops: Collection[int],
        slopes: Slopes | None = None,
        lines: dict[int, Lines] | None = None,
    ) -> Pulled:
        """Bound rows over the node `start` from below, by rows over `stops`, which must include the input.

        `lines` replace those that an activation would choose.
        """
        nodes, pending, forms = self.graph.nodes, {start: form}, {}
        offset = allowance = form.weights.new_zeros(form.weights.shape[:3])
        work = 0
        while pending:
            place = max(pending)
            node, form = nodes[place], pending.pop(place)
            work += form.weights.shape[3:].numel()
            if place in stops:
                forms[place] = form
                continue
            if place in self.rounding:
                allowance = allowance + form.dot(self.rounding[place], form.weights.detach().abs())
            if isinstance(node, Affine):
                offset = offset if node.bias is None else offset + form.dot(node.bias)
                parts = [(source, apply.pull(form, nodes[source].shape)) for source, apply in node.terms]
            else:
                assert isinstance(node, ReLU | Softplus)
                chosen = (lines or {}).get(place) or node.lines(self.low[node.source], self.high[node.source])
                beneath, above = form.seen(chosen.low_slope), form.seen(chosen.high_slope)
                if slopes and isinstance(node, ReLU):
                    beneath = slopes(place, form, beneath)
                negative = form.weights.clamp_max(0)
                positive = form.weights - negative
                offset = offset + form.dot(chosen.high_intercept, negative)
                if chosen.low_intercept is not None:
                    offset = offset + form.dot(chosen.low_intercept, positive)
                parts = [(node.source, Form((positive * beneath).addcmul_(negative, above), form.window))]
            for source, part in parts:
                pending[source] = pending[source] + part if source in pending else part
        return Pulled(forms, offset, allowance, work)

    def least(
        self, start: int, form: Form, slopes: Slopes | None = None, lines: dict[int, Lines] | None = None
    ) -> Tensor:
        """Bound each row from below over the region. Returns [S, N, R]."""
        in_ball = not self.region.norm.is_box
        pulled = self.pull(start, form, (0,) if in_ball else self.graph.pixelwise, slopes, lines)
        total = pulled.offset - pulled.allowance
        for place, part in pulled.forms.items():
            if in_ball:
                steps = _OUTPUT_STEPS if start == self.graph.output else _HIDDEN_STEPS
                total = total + self.region.least_in_ball(part, steps)
            else:
                total = total + self.least_in_box(place, part)
        # Overflow proves nothing.
        return total.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def least_in_box(self, place: int, form: Form) -> Tensor:
        low, high = self.low[place], self.high[place]
        return form.dot(low) + form.dot(high - low, form.weights.clamp_max(0))

    def tighten(self, place: int, units: Tensor, slopes: Slopes | None = None) -> None:
        """Narrow the intervals of the flat `units` [N, R] of a node by linear bounds."""
        bounds = self.least(place, Form.of_units(units, self.graph.nodes[place].shape), slopes)
        for side, sign, bound in ((self.low, 1, bounds[0]), (self.high, -1, bounds[1])):
            flat = side[place].flatten(1)
            best = bound.detach().maximum(sign * flat.gather(1, units))
            if bound.requires_grad:  # slopes learn even while the old interval is the better one
                best = best + (bound - bound.detach()).nan_to_num(0)
            side[place] = flat.scatter(1, units, sign * best).view_as(side[place])

    def loosest(self, place: int, most: int) -> Tensor:
        """Find up to `most` units of an activation's input that its lines fit worst. Returns flat places [N, R]."""
        node = self.graph.activations[place]
        low, high = self.low[node.source].flatten(1), self.high[node.source].flatten(1)
        slack = (-low).clamp_min(0) * high.clamp_min(0) if isinstance(node, ReLU) else high - low
        return slack.topk(min(most, int((slack > 0).sum(1).max())), sorted=False).indices

    def margin_rows(self, y: Tensor, target_classes: Tensor) -> Form:
        """The logit of `y` [N] minus that of each of `target_classes` [N, R]."""
        classes = self.graph.classes
        return Form((F.one_hot(y, classes)[:, None] - F.one_hot(target_classes, classes)).double()[None])

    def interval_margins(self, rows: Form) -> Tensor:
        """Bound logit margins [N, R] by the intervals of the last activations, so that the head's rows can cancel."""
        pulled = self.pull(self.graph.output, rows, {0, *self.graph.activations})
        boxes = (self.least_in_box(place, form) for place, form in pulled.forms.items())
        return sum(boxes, pulled.offset - pulled.allowance)[0].nan_to_num(-torch.inf, -torch.inf, -torch.inf)


def enclose(graph: Graph, region: Region, most_units: dict[int, int] | None = None) -> Enclosure:
    """Intervals for every node. Up to `most_units[activation]` of each one's inputs get linear bounds too."""
    found = Enclosure(graph, region, [region.box[0]], [region.box[1]])
    lows, highs = found.low, found.high
    for place, node in enumerate(graph.nodes[1:], 1):
        if isinstance(node, Affine):
            ends = {source: (lows[source], highs[source]) for source, _ in node.terms}
            middle = node({source: (low + high) / 2 for source, (low, high) in ends.items()})
            reach = node.absolute({source: (high - low) / 2 for source, (low, high) in ends.items()})
            if node.summands:
                found.rounding[place] = node.rounding(
                    {s: high.maximum(-low) for s, (low, high) in ends.items()}
                )
                reach = reach + found.rounding[place]
            low, high = middle - reach, middle + reach
            if node.maximum_of:
                low, high = (torch.maximum(*(side[i] for i in node.maximum_of)) for side in (lows, highs))
        else:
            assert isinstance(node, ReLU | Softplus)
            if most_units and (units := found.loosest(place, most_units[place])).numel():
                found.tighten(node.source, units)
            low, high = node(lows[node.source]), node(highs[node.source])
            if isinstance(node, Softplus):
                found.rounding[place] = node.rounding(high)
                low, high = low - found.rounding[place], high + found.rounding[place]
        lows.append(low)
        highs.append(high)
    if graph.squash:
        # Logits that differ by a few units in their last place can give equal probabilities.
        ties = 4 * ULP * (1 + highs[-1].maximum(-lows[-1]))
        found.rounding[graph.output] = ties
    return found
