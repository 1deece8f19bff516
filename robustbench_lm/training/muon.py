"""Muon (Jordan et al. 2024): momentum, with each weight matrix's update made nearly orthogonal.

torch's own refuses convolutions, leaves the other weights to a second optimiser, and works in bfloat16, which
most CPUs only emulate. On a matrix this one takes the same step as torch's with `match_rms_adamw`.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim.adamw import adamw

from robustbench_lm.models.layers import is_matrix

#: The odd polynomial that each Newton-Schulz step applies to the singular values.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 3
#: The root mean square of a typical AdamW update. Muon's gets the same, so one rate serves both (Liu et al. 2025).
_UPDATE_SIZE = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and with its larger singular values brought near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC), matrix, beta=_LINEAR)
    return matrix


def hidden_matrices(net: nn.Module) -> Sequence[Tensor]:
    """The weight matrices and filters of a net, less its embeddings and the last, which gives the logits."""
    layers = (layer for layer in net.modules() if not isinstance(layer, nn.Embedding))
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    return [weight for weight in weights if is_matrix(weight)][:-1]


class Muon(optim.Optimizer):
    """Muon for those of the `parameters` that are in `matrices`, and AdamW for the rest."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        matrices: Collection[Tensor],
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
    ) -> None:
        # `fused` makes torch load saved step counts onto the weights' device, where the fused AdamW needs them.
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "fused": True}
        super().__init__(parameters, settings)
        self.matrices = set(matrices)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            others = []
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if weight in self.matrices:
                    self._muon(weight, weight.grad, group)
                else:
                    others.append(weight)
            self._adamw(others, group)

    def _muon(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        mean = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        update = orthogonalised(gradient.lerp(mean, group["momentum"]).flatten(1))  # Nesterov's form
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(
            update.reshape(weight.shape), alpha=group["lr"] * _UPDATE_SIZE * math.sqrt(max(update.shape))
        )

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        for weight in (weight for weight in weights if not self.state[weight]):
            self.state[weight] = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            self.state[weight]["step"] = torch.zeros((), device=weight.device)
        means, squares, steps = (
            [self.state[weight][name] for weight in weights] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        adamw(
            weights,
            gradients,
            means,
            squares,
            [],
            steps,
            fused=group["fused"],
            amsgrad=False,
            beta1=group["momentum"],
            beta2=0.999,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )
