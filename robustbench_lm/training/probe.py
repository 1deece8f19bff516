"""Try a loss on a model that is then thrown away, to learn how it uses the model."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.models import head_of, mode
from robustbench_lm.models.loss_hooks import LossHooks
from robustbench_lm.training.margins import LogitTap

#: Several tries, since a loss may mix its examples only sometimes.
_TRIES = 6
Layer = Literal["model", "head"]


@dataclass(frozen=True)
class Usage:
    """How a loss uses its model."""

    #: The layer whose output, in the loss's first call, is the model's logits on the batch. None if there is none.
    logits_at: Layer | None = None
    #: Whether the model's own output is left untrained, so that only what `finish` makes of it is a classifier.
    needs_finish: bool = False
    #: What looks like a mistake, each as the rest of a sentence about the method.
    remarks: tuple[str, ...] = ()

    def tap(self, model: nn.Module) -> LogitTap | None:
        return LogitTap(model, _layers(model)[self.logits_at]) if self.logits_at else None


def probe(model: nn.Module, hooks: LossHooks, x: Tensor, y: Tensor) -> Usage:
    """Call a prepared loss on the batch at several moments of a training, and watch the model."""
    with suppress(Exception):  # it may need a larger batch, and the training meets any real fault itself
        return _watch(model, hooks, x, y)
    return Usage(needs_finish="finish" in hooks.hooks)


def _watch(model: nn.Module, hooks: LossHooks, x: Tensor, y: Tensor) -> Usage:
    trained, layers = {*model.parameters(), *getattr(hooks.loss, "parameters", tuple)()}, _layers(model)
    taps = {name: LogitTap(model, layer) for name, layer in layers.items()}
    outputs: list[Any] = []
    reached: set[Any] = set()
    with mode(model, training=False), model.register_forward_hook(lambda _, __, z: outputs.append(z.grad_fn)):
        for attempt in range(_TRIES):
            with torch.no_grad():
                logits = model(x)
            with _attached(taps, batch := x.clone()):
                index = torch.arange(len(y), device=y.device)
                values = hooks.values(model, batch, y, progress=0.99 * attempt / (_TRIES - 1), index=index)
            taps = {name: tap for name, tap in taps.items() if _caught(tap, logits)}
            reached |= _graph(values)
    weights = {
        weight for node in reached if isinstance(weight := getattr(node, "variable", None), nn.Parameter)
    }
    needs_finish, remarks = "finish" in hooks.hooks and reached.isdisjoint(outputs), []
    own, given = hooks.self_trained(), {weight for weight in model.parameters() if weight.grad is not None}
    if not own.isdisjoint(model.parameters()):
        remarks.append("steps weights of the model with an optimiser of its own, whatever `train` says")
    elif given and weights:
        remarks.append(
            "leaves gradients in the model, which are added to those of its values. If they come from an attack, "
            "call model.zero_grad() after it"
        )
    if weights - trained - own:
        remarks.append(
            "has weights that get a gradient and are never trained. To train them, make the loss a "
            "torch.nn.Module that holds them by the end of prepare"
        )
    head = {weight for weight in layers.get("head", nn.Module()).parameters() if weight.requires_grad}
    if head and head.isdisjoint(weights | given | own) and "finish" not in hooks.hooks:
        remarks.append("never trains the model's head, which is scored. Return a head of its own from finish")
    return Usage(None if needs_finish else next(iter(taps), None), needs_finish, tuple(remarks))


def _layers(model: nn.Module) -> dict[Layer, nn.Module]:
    with suppress(InputError):
        return {"model": model, "head": head_of(model)}
    return {"model": model}


def _attached(taps: dict[Layer, LogitTap], batch: Tensor) -> ExitStack:
    stack = ExitStack()
    for tap in taps.values():
        stack.enter_context(tap.attached())
        tap.expect(batch)
    return stack


def _caught(tap: LogitTap, logits: Tensor) -> bool:
    found = tap.logits
    return bool(tap.clean and found is not None and found.shape == logits.shape and _close(found, logits))


def _close(found: Tensor, logits: Tensor) -> bool:
    return bool((found - logits).abs().max() <= 1e-4 * logits.abs().max())


def _graph(values: Tensor) -> set[Any]:
    """The nodes of autograd's graph that the gradient of `values` passes."""
    nodes, stack = set(), [values.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in nodes:
            nodes.add(node)
            stack += [earlier for earlier, _ in node.next_functions]
    return nodes
