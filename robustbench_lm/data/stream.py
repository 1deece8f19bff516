"""Inputs that are read a batch at a time and not kept in memory, such as those of a torch Dataset."""

import ctypes
import hashlib
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from robustbench_lm.errors import InputError, describe, located

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_TRIM_FROM_VALUES = 2**20
_BATCHES_AHEAD = 2
#: Checks one example, as a batch of one, and gives back its input and label.
Check = Callable[[Any, Any], tuple[Tensor, Tensor]]


def release_freed_memory(shape: Sequence[int]) -> None:
    """Hand freed memory back to the system before work on inputs of that shape, if they are large.

    Small results split up glibc's free space, so that large tensors no longer fit in it and the process grows.
    """
    if _TRIM and math.prod(shape) >= _TRIM_FROM_VALUES:
        _TRIM(0)


class Source(Protocol):
    """Numbered inputs of one shape."""

    #: Whether another thread may read them. A user's Dataset may hold a connection that belongs to one thread.
    thread_safe: ClassVar[bool]

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        """Those inputs, as floats or uint8 pixels."""

    def digest(self, row: int) -> bytes:
        """A digest of that input."""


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
        if isinstance(rows, slice):
            release_freed_memory(chosen.shape)
        return torch.stack(self.source.read(chosen.rows.tolist())).to(self.device)

    def read_ahead(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the inputs of each batch of rows, while a thread reads the next ones. Nothing waits for a GPU."""

        def fetch(rows: Tensor) -> Tensor:
            x = torch.stack(self.source.read(self.rows[rows].tolist()))
            return x.pin_memory() if self.device.type == "cuda" and x.is_cpu else x

        fetched = _ahead(fetch, batches) if self.source.thread_safe else map(fetch, batches)
        return (x.to(self.device, non_blocking=self.device.type == "cuda") for x in fetched)

    def digest(self) -> str:
        total = hashlib.sha256()
        for row in self.rows.numpy():
            total.update(self.source.digest(int(row)))
        return total.hexdigest()


def _ahead(fetch: Callable[[Tensor], Tensor], batches: Iterable[Tensor]) -> Iterator[Tensor]:
    with ThreadPoolExecutor(1) as thread:
        pending = deque[Future[Tensor]]()
        for rows in batches:
            pending.append(thread.submit(fetch, rows))
            if len(pending) > _BATCHES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@dataclass(frozen=True)
class _Items:
    dataset: Any
    check: Check
    thread_safe: ClassVar[bool] = False

    def item(self, row: int) -> tuple[Tensor, Tensor]:
        with located(f"item {row} of the Dataset"):
            try:
                item = self.dataset[row]
            except Exception as error:
                raise InputError(describe(error)) from error
            if not (isinstance(item, tuple | list) and len(item) == 2):
                raise InputError(f"expected (input, label), not a {type(item).__name__}; or give labels as y")
            if isinstance(item[0], Image.Image):
                raise InputError(
                    "the input is a PIL image; give the Dataset a transform that ends in ToTensor"
                )
            return self.check(*item)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.item(0)[0].shape)

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        return [self.item(row)[0] for row in rows]

    def digest(self, row: int) -> bytes:
        return hashlib.sha256(self.item(row)[0].cpu().numpy().tobytes()).digest()


def stream_dataset(dataset: Any, check: Check) -> tuple[Stream, Tensor]:
    """The inputs as a stream, and the labels. Every item is read once now, so that a bad one shows at once."""
    if isinstance(dataset, DataLoader):
        raise InputError("give the DataLoader's Dataset: loader.dataset")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise InputError("a Dataset needs a length above 0 and items by number, since attacks return to them")
    items = _Items(dataset, check)
    shape, labels = items.shape, []
    for row in range(len(dataset)):
        x, y = items.item(row)
        if x.shape != shape:
            raise InputError(f"item {row} of the Dataset has shape {tuple(x.shape)}, and item 0 has {shape}")
        # One item could come out the same twice by luck, as under a random flip.
        if row < 16 and not x.equal(items.item(row)[0]):
            raise InputError(
                f"item {row} of the Dataset differs each time it is read; take the random transforms out"
            )
        labels.append(int(y))
    return Stream(items, torch.arange(len(labels))), torch.tensor(labels)
