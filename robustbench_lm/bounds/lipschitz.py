"""The Cross-Lipschitz guarantee (Hein and Andriushchenko 2017) for one hidden layer of softplus units.

A margin between two logits is v . softplus(W x + b) plus a constant, so its gradient is W^T (v * s), with s the
units' slopes. Over a ball, each slope stays within d of a middle value m. The margin therefore falls by no more
than the fixed gradient W^T (v * m) allows, plus the radius times a bound on the dual norm of W^T (v * d).
"""

import math

import torch
from torch import Tensor

from robustbench_lm.bounds.forms import Form
from robustbench_lm.bounds.graph import Affine, Graph, Lines, Softplus
from robustbench_lm.bounds.propagation import Enclosure

#: W is written out in full, so it must be small enough for that.
_MOST_WEIGHTS = 2**23


def applies(graph: Graph) -> bool:
    first, *rest = (*graph.activations.values(), None)
    if not isinstance(first, Softplus) or len(rest) != 1:
        return False
    return math.prod(first.shape) * max(map(math.prod, (first.shape, graph.nodes[0].shape))) <= _MOST_WEIGHTS


class CrossLipschitz:
    def __init__(self, example: Enclosure) -> None:
        """Prepare the bound from the enclosure of any one example, for a graph to which it `applies`."""
        ((self.place, layer),) = example.graph.activations.items()
        assert isinstance(layer, Softplus)
        self.layer = layer
        units = torch.arange(math.prod(layer.shape), device=example.region.x.device)[None]
        pulled = example.pull(layer.source, Form.of_units(units, layer.shape, (1.0,)), (0,))
        self.stretch = torch.linalg.matrix_norm(pulled.forms[0].dense().flatten(3)[0, 0], 2)

    def margins(self, known: Enclosure, rows: Form) -> Tensor:
        """Bound each of `rows` from below over the region. Returns [N, R]."""
        graph, region, layer = known.graph, known.region, self.layer
        z, low, high = graph.values(region.x)[layer.source], known.low[layer.source], known.high[layer.source]
        middle = (layer.slope(low) + layer.slope(high)) / 2
        intercept = layer(z) - middle * z
        fixed = known.least(
            graph.output, rows, lines={self.place: Lines(middle, intercept, middle, intercept)}
        )
        head = known.pull(graph.output, rows, (0, self.place)).forms.get(self.place)
        if head is None:  # the logits do not use the layer
            return fixed[0]
        varying = head.dense().abs().flatten(3)[0] * (layer.slope(high) - middle).flatten(1)[:, None]
        fall = (varying * torch.maximum(high - z, z - low).flatten(1)[:, None]).sum(2)
        if region.norm.p <= 2:
            # The units cannot all move their farthest at once: W stretches by its largest singular value at most.
            moved = self.stretch * region.radius + self._rounding(known).norm(dim=1)
            fall = fall.minimum(varying.norm(dim=2) * moved[:, None])
        return (fixed[0] - fall).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _rounding(self, known: Enclosure) -> Tensor:
        """Bound how far rounding may move the hidden units' inputs. Returns [N, units]."""
        drift = {0: torch.zeros_like(known.region.x)}
        for place, node in enumerate(known.graph.nodes[: self.place]):
            if isinstance(node, Affine):
                drift[place] = node.absolute(drift) + known.rounding.get(place, 0)
        return drift[self.layer.source].flatten(1)
