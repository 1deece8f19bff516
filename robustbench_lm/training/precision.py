"""Mixed precision that stays inside the model: its head, and every loss, work in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.models import head_of
from robustbench_lm.models.backends import true_float32


def is_mixed(precision: str, device: torch.device) -> bool:
    """Whether `train.precision` means bfloat16 there.

    GPUs without it get float32, not float16: a margin loss takes gradients of its own, which no loss scaling
    would keep from underflowing.
    """
    if device.type != "cuda":
        return precision == "bfloat16"
    native = torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "bfloat16" and not native:
        raise InputError("train.precision: this GPU has no bfloat16; use auto or float32")
    return native and precision != "float32"


@contextmanager
def arithmetic(model: nn.Module, precision: str, device: torch.device) -> Iterator[None]:
    """In the block, calls of `model` use that precision, and whatever is float32 is true float32."""
    with ExitStack() as stack:
        stack.enter_context(true_float32())
        if is_mixed(precision, device):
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
