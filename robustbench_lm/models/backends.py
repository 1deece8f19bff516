"""torch's global switches that decide how a model's arithmetic is done."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import fx, nn

_RECURRENT = ("lstm", "gru", "rnn")
_usual = ContextVar[tuple[bool, bool] | None]("the usual convolutions", default=None)


@contextmanager
def true_float32() -> Iterator[None]:
    """Switch off TF32 and mkldnn's reduced precision for the block.

    torch has an old and a new set of flags, and refuses to read the old ones, as `cudnn.flags` does, unless
    the two agree. So both are set.
    """
    b: Any = torch.backends
    owners = [
        b,
        b.cudnn,
        b.cuda.matmul,
        b.cudnn.conv,
        b.cudnn.rnn,
        b.mkldnn.matmul,
        b.mkldnn.conv,
        b.mkldnn.rnn,
    ]
    with ExitStack() as stack:
        for owner in reversed(owners):
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with suppress(RuntimeError):  # the caller has set the new flags alone
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        try:
            stack.callback(setattr, b.cudnn, "allow_tf32", b.cudnn.allow_tf32)
        except RuntimeError:
            stack.callback(setattr, b.cudnn, "allow_tf32", True)
        torch.set_float32_matmul_precision("highest")
        b.cudnn.allow_tf32 = False
        for owner in owners:
            owner.fp32_precision = "ieee"
        yield


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch off cuDNN for the block, and leave its other flags as they are."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


@contextmanager
def training_kernels(*, deterministic: bool) -> Iterator[None]:
    """In the block, use kernels that give the same bits every time, or else those that cuDNN times as fastest."""
    cudnn, warn_only = torch.backends.cudnn, torch.is_deterministic_algorithms_warn_only_enabled()
    wanted_already = torch.are_deterministic_algorithms_enabled()
    with ExitStack() as stack:
        stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        # Every batch has one shape, so the search pays. But its winner differs from run to run.
        cudnn.benchmark = not (deterministic or wanted_already)
        if deterministic:
            stack.callback(torch.use_deterministic_algorithms, wanted_already, warn_only=warn_only)
            torch.use_deterministic_algorithms(True)
        yield


@contextmanager
def direct_convolutions() -> Iterator[None]:
    """Compute convolutions as plain sums of products. cuDNN and NNPACK may choose Winograd's method or an FFT."""
    token = _usual.set((torch.backends.cudnn.enabled, torch._C._get_nnpack_enabled()))
    try:
        with _convolutions(cudnn=False, nnpack=False):
            yield
    finally:
        _usual.reset(token)


def usual_convolutions() -> AbstractContextManager[None]:
    """Within `direct_convolutions`, go back to the kernels from before it: for attacks, which only propose."""
    usual = _usual.get()
    return _convolutions(cudnn=usual[0], nnpack=usual[1]) if usual else nullcontext()


@contextmanager
def _convolutions(*, cudnn: bool, nnpack: bool) -> Iterator[None]:
    with without_cudnn(), torch.backends.nnpack.flags(enabled=nnpack):
        torch.backends.cudnn.enabled = cudnn
        yield


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 in hardware. Elsewhere that type is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def is_recurrent(model: nn.Module) -> bool:
    """Whether the model has an LSTM, GRU or RNN, also in TorchScript or in an exported graph."""

    def recurrent(module: nn.Module) -> bool:
        if isinstance(module, fx.GraphModule):
            return any(f"aten.{name}" in module.code for name in _RECURRENT)
        return isinstance(module, nn.RNNBase) or getattr(module, "original_name", "").lower() in _RECURRENT

    return any(map(recurrent, model.modules()))
