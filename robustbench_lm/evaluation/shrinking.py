"""Carry on with smaller batches when memory runs out."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def with_smaller_batches(work: Callable[[int], T], batch_size: int) -> T:
    """`work(batch_size)`, tried again with half the size each time that it runs out of memory, down to 1."""
    while True:
        try:
            return work(batch_size)
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
            batch_size //= 2
