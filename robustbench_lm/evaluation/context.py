"""The conditions under which a model is evaluated: eval mode, true float32, and batches that fit in memory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from robustbench_lm.errors import is_out_of_memory
from robustbench_lm.models import mode
from robustbench_lm.models.backends import true_float32
from robustbench_lm.models.probe import placement

T = TypeVar("T")


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return placement(model, default)[0]


def work_device(model: nn.Module, default: torch.device) -> torch.device:
    """The device for the attacks and the referee: the model's, unless that has no float64 for distances."""
    device = device_of(model, default)
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, with frozen weights, true float32 and gradients on, and restore it after."""
    with ExitStack() as stack:
        stack.enter_context(mode(model, training=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        # TF32 keeps ten bits of each product, and an adversarial example found with it need not hold anywhere else.
        stack.enter_context(true_float32())
        # A compiled or optimised graph hides its operations, and may allow only one backward pass.
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _replace_inference_tensors(model, stack)
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield


def _replace_inference_tensors(model: nn.Module, stack: ExitStack) -> None:
    """Give a model that was built under `inference_mode` ordinary copies of its tensors, which autograd accepts."""
    for module in model.modules():
        holders: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for held in holders:
            for name, tensor in list(held.items()):
                if isinstance(tensor, torch.Tensor) and tensor.is_inference():
                    stack.callback(held.__setitem__, name, tensor)
                    copy = tensor.detach().clone()
                    held[name] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy


def with_smaller_batches(work: Callable[[int], T], batch_size: int) -> T:
    """Call `work(batch_size)`, and again with half the size each time that memory runs out, down to 1."""
    while True:
        try:
            return work(batch_size)
        except (RuntimeError, MemoryError) as error:
            if batch_size == 1 or not is_out_of_memory(error):
                raise
            batch_size //= 2
