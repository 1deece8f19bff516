"""Get the model to be scored, and score it, without disturbing the training."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustbench_lm.errors import is_device_fault
from robustbench_lm.models.layers import is_plain
from robustbench_lm.models.loss_hooks import LossHooks
from robustbench_lm.seeds import seeded
from robustbench_lm.training import loss_state


def finished_copy(
    model: nn.Module, hooks: LossHooks, seed: int, device: torch.device, averaged: Mapping[Tensor, Tensor]
) -> nn.Module:
    """What the loss's `finish` makes of the model now, with the `averaged` weights in place of the trained ones.

    It is given copies, since it may change them.
    """
    swapped: dict[int, Any] = {id(live): _copy(live) for live in averaged}
    for live, mean in averaged.items():
        swapped[id(live)].detach().copy_(mean)
    if "finish" not in hooks.hooks:
        return _copy(model, swapped | {id(hooks.loss): hooks.loss}) if averaged else model
    model_copy, loss_copy = _copy((model, hooks.loss), swapped)
    # A function is not copied. What its closure holds is put back, after the result has been copied out of it.
    shared = loss_copy is hooks.loss
    with loss_state.restoring(hooks.loss if shared else None, model), seeded(seed, "finish", device=device):
        finished = LossHooks(loss_copy).finish(model_copy)
        return (_copy(finished) if shared else finished).to(device)


@contextmanager
def tolerating_unfinished(hooks: LossHooks, *, early: bool) -> Iterator[None]:
    """Ignore errors while scoring what an `early` call of `finish` gave. An average may not have begun by then."""
    try:
        yield
    except Exception as error:
        if not (early and "finish" in hooks.hooks) or is_device_fault(error):
            raise


def leaving_no_trace(model: nn.Module, loss: Any) -> AbstractContextManager[None]:
    """Undo what passes in eval mode do to a model that observes its inputs, or through hooks to the loss."""
    if is_plain(model):
        return nullcontext()
    return loss_state.restoring([model, loss], nn.ParameterList(model.parameters()))


def _copy(value: Any, replaced: dict[int, Any] | None = None) -> Any:
    with _WithoutGraphs():
        return copy.deepcopy(value, replaced)


class _WithoutGraphs(TorchFunctionMode):
    """Lets `deepcopy` copy a tensor that is part of a graph, such as the last batch's loss."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
