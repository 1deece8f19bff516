"""Mixed precision that stays inside the model: its head, and every loss, work in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.models import head_of
from robustbench_lm.models.backends import has_bfloat16, true_float32

#: A CPU gains from bfloat16 where convolutions do the work, on batches of at least so many input values.
_WORTH_BFLOAT16 = 2**15


def chosen_precision(precision: str, model: nn.Module, values: int, device: torch.device) -> str:
    """What `train.precision` means on that device, for batches of so many `values`.

    GPUs without bfloat16 get float32, not float16: a margin loss takes gradients of its own, which no loss scaling
    would keep from underflowing.
    """
    if precision == "bfloat16" and device.type == "cuda" and not has_bfloat16(device):
        raise InputError("train.precision: this GPU has no bfloat16; use auto or float32")
    if precision != "auto":
        return precision
    convolves = any(isinstance(layer, nn.Conv2d) for layer in model.modules())
    pays = device.type == "cuda" or (convolves and values >= _WORTH_BFLOAT16)
    return "bfloat16" if pays and has_bfloat16(device) else "float32"


@contextmanager
def arithmetic(model: nn.Module, precision: str, device: torch.device) -> Iterator[None]:
    """In the block, calls of `model` use that precision, and whatever is float32 is true float32."""
    with ExitStack() as stack:
        stack.enter_context(true_float32())
        if precision == "bfloat16":
            stack.enter_context(_autocasting(model, device, enabled=True))
            # A margin is a small difference of logits, and bfloat16 has under three digits.
            with suppress(InputError):
                stack.enter_context(_autocasting(head_of(model), device, enabled=False))
        yield


@contextmanager
def _autocasting(module: nn.Module, device: torch.device, *, enabled: bool) -> Iterator[None]:
    """Switch autocast for each call of `module`, which takes and gives float32.

    Hooks leave the model as it is, so losses still find its layers by name.
    """
    calls: list[torch.autocast] = []

    def enter(called: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        if called is not module:  # a loss's copy of the model, which outlives the block
            return inputs
        calls.append(torch.autocast(device.type, torch.bfloat16, enabled=enabled))
        calls[-1].__enter__()
        return tuple(map(_widened, inputs))

    def leave(called: nn.Module, _inputs: Any, output: Any) -> Any:
        if calls and called is module:
            calls.pop().__exit__(None, None, None)
        return _widened(output)

    with module.register_forward_pre_hook(enter), module.register_forward_hook(leave, always_call=True):
        try:
            yield
        finally:
            while calls:  # torch calls no hook on Ctrl-C
                calls.pop().__exit__(None, None, None)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
