"""The built-in optimisers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn, optim
from torch.autograd.graph import increment_version

from robustbench_lm.registry import register
from robustbench_lm.training.muon import Muon, hidden_matrices

Builder = Callable[..., optim.Optimizer]


@register.optimizer("sgd")
def sgd() -> Builder:
    """Stochastic gradient descent with momentum, which may be Nesterov's."""

    def build(
        weights: Sequence[Tensor], *, lr: float, momentum: float, weight_decay: float, nesterov: bool
    ) -> Any:
        return optim.SGD(weights, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=True)

    return build


def _adam(
    kind: Builder, weights: Sequence[Tensor], *, lr: float, momentum: float, weight_decay: float
) -> Any:
    return kind(weights, lr, betas=(momentum, 0.999), weight_decay=weight_decay, fused=True)


@register.optimizer("adam")
def adam() -> Builder:
    """Adam, with `momentum` as its first beta."""
    return partial(_adam, optim.Adam)


@register.optimizer("adamw")
def adamw() -> Builder:
    """Adam with decoupled weight decay."""
    return partial(_adam, optim.AdamW)


@register.optimizer("rmsprop")
def rmsprop() -> Builder:
    """RMSprop with momentum."""
    return partial(optim.RMSprop, foreach=True)


@register.optimizer("muon")
def muon() -> Builder:
    """Muon for the hidden layers' matrices, and AdamW for the rest."""

    def build(
        weights: Sequence[Tensor],
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
        nets: Sequence[nn.Module],
    ) -> Any:
        matrices = [weight for net in nets for weight in hidden_matrices(net)]
        return Muon(weights, matrices, lr=lr, momentum=momentum, weight_decay=weight_decay)

    return build


def exempt_from_decay(optimizer: optim.Optimizer, weights: set[nn.Parameter]) -> None:
    """Move those weights to groups that have no weight decay, and are otherwise like their own."""
    for group in list(optimizer.param_groups):
        if group.get("weight_decay") and (
            exempt := [weight for weight in group["params"] if weight in weights]
        ):
            group["params"] = [weight for weight in group["params"] if weight not in weights]
            optimizer.add_param_group(group | {"params": exempt, "weight_decay": 0.0})


def unfuse_where_unsafe(optimizer: optim.Optimizer) -> None:
    """Switch to torch's plain kernel for good, if the fused one would get the next step wrong.

    That one walks a weight, its gradient and its moments in memory order, whatever their layouts. Fused SGD also
    needs every weight to have had its first step at the same time.
    """
    for group in (group for group in optimizer.param_groups if group.get("fused")):
        states = {w: optimizer.state.get(w, {}) for w in group["params"] if w.grad is not None}
        tensors = (
            t for w, state in states.items() for t in (w, w.grad, *state.values()) if isinstance(t, Tensor)
        )
        staggered = isinstance(optimizer, optim.SGD) and len(set(map(bool, states.values()))) > 1
        if staggered or any(t.is_sparse or t.is_complex() or not t.is_contiguous() for t in tensors):
            group["fused"] = False
        increment_version(list(states))  # or autograd would go through a graph from before the step
