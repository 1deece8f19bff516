"""A torch Dataset of (input, label) pairs, read a batch at a time."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError, describe, located

#: Checks one example, as a batch of one, and gives back its input and label.
Check = Callable[[Any, Any], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Items:
    dataset: Any
    check: Check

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
