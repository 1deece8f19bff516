"""The memory that a piece of work needs, counted in tensors so that it is the same on any device."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, Tensor) and not value.is_sparse:
                self.live[value.untyped_storage()] = value.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_memory(work: Callable[[], object]) -> float:
    """The most megabytes of tensors made by `work` that were alive at once. Kernels' workspace is not seen."""
    with _LiveBytes() as counter:
        work()
    return counter.peak / 1e6
