"""How a loss calls a model, whatever its wrappers, precision and layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from robustbench_lm.losses.basic import Loss
from robustbench_lm.models import at_least_float32, head_of
from robustbench_lm.models.backends import is_recurrent, without_cudnn
from robustbench_lm.models.layers import eager, forward_with_head


def taking_gradients(loss: Loss) -> Loss:
    """Let a loss take gradients of its own under `no_grad` and `inference_mode` too. Its values then have none."""

    @wraps(loss)
    def wrapped(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        wanted = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            x, y = (tensor.clone() if tensor.is_inference() else tensor for tensor in (x, y))
            values = loss(model, x, y, progress=progress)
        return values if wanted else values.detach()

    return wrapped


def logits_at(model: nn.Module, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The logits, in float32 at least. The model gets a copy of `x` in `dtype`, which it may change in place."""
    return at_least_float32(model(x.to(dtype or x.dtype, copy=True)))


def local(model: nn.Module) -> nn.Module:
    """The model beneath DistributedDataParallel, for every call in a step but the first that is trained on.

    Each call of that wrapper overwrites batch norm's statistics, which an earlier call's graph still needs.
    """
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Avoid the kernels that have no second derivative: compiled graphs, fused attention and cuDNN's RNNs."""
    with eager(), sdpa_kernel(SDPBackend.MATH), without_cudnn() if is_recurrent(model) else nullcontext():
        yield


def with_head_logits(model: nn.Module, x: Tensor, compute: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The model's output if its head gave `compute(features, weight)`. Whatever follows the head still applies.

    That is computed in float32 at least. The head's bias is added, and is not trained.
    """
    head, given = head_of(model), []

    def replace(features: Tensor, output: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            logits = compute(at_least_float32(features), at_least_float32(head.weight))
        if head.bias is not None:
            logits = logits + head.bias.detach()
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                logits = logits + 0 * head.bias  # its workers wait for a gradient of every weight
        passed = logits.to(output.dtype)
        given.append((logits, passed, None if passed.is_inference() else passed._version))
        return passed

    output = forward_with_head(model, x, replace)
    logits, passed, version = given[-1]
    # What follows the head gets the head's own precision. Where nothing does, no digits need be lost.
    untouched = output is passed and version is not None and output._version == version
    return logits if untouched else at_least_float32(output)


class InputCheck:
    """Says when to check a batch's values: always on a CPU, and once on a device, where it makes the host wait."""

    def __init__(self) -> None:
        self.done = False

    def due(self, x: Tensor) -> bool:
        due, self.done = x.is_cpu or not (self.done or x.is_meta), True
        return due
