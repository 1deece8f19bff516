"""Use a caller's model for an evaluation, and hand it back as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from robustbench_lm.models import mode


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Eval mode, frozen weights and true float32, with gradients on whatever the caller had switched off."""
    with ExitStack() as stack:
        stack.enter_context(mode(model, training=False))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        # TF32 keeps ten bits of each product, and a witness found with it need not hold anywhere else.
        cudnn: Any = torch.backends.cudnn
        for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        for parameter in model.parameters():
            if parameter.requires_grad:
                stack.callback(parameter.requires_grad_, True)
                parameter.requires_grad_(False)
        yield
