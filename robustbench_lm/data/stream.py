"""Inputs that stay where they are until a batch of them is wanted."""

import ctypes
import hashlib
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_TRIM_FROM_VALUES = 2**20


class Source(Protocol):
    """Numbered inputs of one shape."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        """Those inputs, as floats or uint8 pixels."""

    def digest(self, row: int) -> bytes:
        """Changes whenever that input does."""


@dataclass(frozen=True)
class Stream:
    """Stands in for a tensor [N, ...]. Indexing it selects rows, and only `read` fetches them."""

    source: Source
    rows: Tensor
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Tensor | slice) -> "Stream":
        return replace(self, rows=self.rows[rows.cpu() if isinstance(rows, Tensor) else rows])

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.source.shape)

    def to(self, device: torch.device) -> "Stream":
        return replace(self, device=device)

    def read(self, rows: Tensor | slice = slice(None)) -> Tensor:
        chosen = self[rows]
        if not len(chosen):
            return torch.empty(chosen.shape, device=self.device)
        # A pass in order keeps a small result from each block. Those split up glibc's free space, so that
        # the next block no longer fits in it, and the process would grow by a block each time.
        if _TRIM and isinstance(rows, slice) and math.prod(chosen.shape) >= _TRIM_FROM_VALUES:
            _TRIM(0)
        return torch.stack(self.source.read(chosen.rows.tolist())).to(self.device)

    def digest(self) -> str:
        total = hashlib.sha256()
        for row in self.rows.numpy():
            total.update(self.source.digest(int(row)))
        return total.hexdigest()
