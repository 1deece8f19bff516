"""Optimised slopes (Xu et al. 2021): any slope from 0 to 1 lies beneath a ReLU, so each row may pick its best.

Every step's bound is a proof in itself, so the optimiser needs no trust.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robustbench_lm.bounds.forms import Form
from robustbench_lm.bounds.propagation import Enclosure

_RATE, _DECAY = 0.5, 0.9
_MOMENTUM, _MEMORY = 0.5, 0.9
#: An example is given up once its pace over this many steps would not reach zero in the steps left.
_PATIENCE = 3


class _Adam:
    """Slopes [S, N, R, ...] by (bounded node, ReLU), each stacked with its two moments."""

    def __init__(self) -> None:
        self.state: dict[tuple[int, int], Tensor] = {}
        self._in_use: dict[tuple[int, int], Tensor] = {}

    def slopes(self, start: int, place: int, form: Form, shared: Tensor) -> Tensor:
        if (start, place) not in self.state:
            self.state[start, place] = form.weights.new_zeros(3, *form.weights.shape)
            self.state[start, place][0] = shared
        slopes = self._in_use[start, place] = self.state[start, place][0].clone().requires_grad_()
        return slopes

    def climb(self, objective: Tensor, step: int) -> None:
        gradients = torch.autograd.grad(objective, list(self._in_use.values()), materialize_grads=True)
        rate = _RATE * _DECAY**step * (1 - _MEMORY ** (step + 1)) ** 0.5 / (1 - _MOMENTUM ** (step + 1))
        for key, gradient in zip(self._in_use, gradients, strict=True):
            slopes, mean, square = self.state[key]
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.lerp_(gradient.square(), 1 - _MEMORY)
            slopes.addcdiv_(mean, square.sqrt().add_(1e-12), value=rate).nan_to_num_(0).clamp_(0, 1)
        self._in_use = {}

    def keep(self, rows: Tensor) -> None:
        self.state = {key: values[:, :, rows] for key, values in self.state.items()}


def optimise(known: Enclosure, rows: Form, margins: Tensor, steps: int, most_units: dict[int, int]) -> Tensor:
    """Raise the bounds `margins` [N, R] on `rows` until they are positive.

    The intervals of up to `most_units[activation]` hidden units are narrowed in the same climb.
    """
    graph, adam, best = known.graph, _Adam(), margins.clone()
    units = {
        graph.activations[place].source: known.loosest(place, most) for place, most in most_units.items()
    }
    units = {node: chosen for node, chosen in sorted(units.items()) if chosen.numel() and graph.depth[node]}
    live, history = torch.arange(len(margins), device=margins.device), []
    for step in range(steps):
        with torch.enable_grad():
            trial = replace(known, low=list(known.low), high=list(known.high))
            for node, chosen in units.items():
                trial.tighten(node, chosen[live], partial(adam.slopes, node))
            bounds = trial.least(
                graph.output, Form(rows.weights[:, live]), partial(adam.slopes, graph.output)
            )[0]
            best[live] = best[live].maximum(bounds.detach())
            history.append(best.amin(1))
            now = history[-1][live]
            going = now <= 0
            if step >= _PATIENCE:
                going &= now + (now - history[-1 - _PATIENCE][live]) / _PATIENCE * (steps - 1 - step) > 0
            if step == steps - 1 or not going.any() or not bounds.requires_grad:
                break
            adam.climb(bounds[best[live] <= 0].sum(), step)
        if not going.all():
            live, known = live[going], known[going]
            adam.keep(going)
    return best
