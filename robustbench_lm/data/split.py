"""Examples with labels, as the rest of the package sees them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from robustbench_lm.data.stream import Stream, stream_dataset
from robustbench_lm.errors import InputError
from robustbench_lm.seeds import generator
from robustbench_lm.store import content_key
from robustbench_lm.threat import Bounds

_RESCALE = (
    "A study takes inputs in [0, 1]: save them as (x - low) / (high - low), which is then the unit of eps."
)


def as_floats(x: Tensor) -> Tensor:
    return x / 255 if x.dtype == torch.uint8 else x


@dataclass(frozen=True)
class Split:
    """Inputs `x` [N, ...], floats or uint8 pixels, and int64 labels `y` [N].

    `x` may be a stream, which is not in memory: reach the inputs through `inputs`, a batch at a time.
    """

    x: Tensor | Stream
    y: Tensor

    def __len__(self) -> int:
        return len(self.y)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape[1:])

    @cached_property
    def fingerprint(self) -> str:
        x = self.x.digest() if isinstance(self.x, Stream) else self.x.cpu().numpy()
        return content_key(x, self.y.cpu().numpy())

    def inputs(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Those rows as floats. Pixels stay uint8 until here, which quarters their memory."""
        return as_floats(self.x.read(rows) if isinstance(self.x, Stream) else self.x[rows])

    def take(self, rows: Tensor) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def to(self, device: torch.device) -> "Split":
        return Split(self.x.to(device), self.y.to(device))

    def digests(self) -> list[str]:
        """A short digest of each input, by which an example is recognised in another test set."""
        batches = (self.inputs(slice(start, start + 64)).float().cpu() for start in range(0, len(self), 64))
        return [hashlib.sha256(x.numpy().tobytes()).hexdigest()[:12] for batch in batches for x in batch]

    def sample(self, count: int | None) -> Tensor:
        """A fixed sample of row numbers, shuffled. A larger sample starts with every smaller one."""
        return torch.randperm(len(self), generator=generator(0, "test sample"))[:count]


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.array(values, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers, not {values!r:.60}") from None


def as_labels(y: Any, count: int) -> Tensor:
    """Class numbers as int64 [count]."""
    y = as_tensor(y, "the labels")
    y = y.squeeze(1) if y.ndim == 2 else y
    if y.ndim != 1:
        raise InputError(f"expected one class number per example, not labels of shape {tuple(y.shape)}")
    if len(y) != count:
        raise InputError(f"there are {count} inputs and {len(y)} labels")
    bad = (y.cpu().double() % 1 != 0) | (y.cpu().double() < 0)
    if bad.any():
        row = int(bad.nonzero()[0])
        raise InputError(f"the label of example {row} is {y[row].item():g}; labels are 0, 1, 2, ...")
    return y.long()


def as_split(x: Any, y: Any, bounds: Bounds = (0.0, 1.0), *, advice: str = _RESCALE) -> Split:
    """Check inputs and labels as a user hands them over. uint8 inputs are pixels, and stand for x / 255.

    `x` may be a torch Dataset of (input, label) pairs, with `y` None. `advice` says how this caller's users
    can mend inputs that lie outside `bounds`.
    """
    if isinstance(x, torch_data.Dataset | torch_data.DataLoader):
        if y is not None:
            raise InputError("a Dataset holds its own labels, so leave y out")
        return Split(*stream_dataset(x, partial(_checked_item, bounds=bounds, advice=advice)))
    if y is None:
        raise InputError("the labels y are missing; only a torch Dataset holds its own")
    if isinstance(x, Stream):
        return Split(x, as_labels(y, len(x)))
    x = as_tensor(x, "the inputs")
    if x.ndim < 2 or x.numel() == 0:
        raise InputError(f"expected inputs of shape [examples, ...] and got {tuple(x.shape)}")
    y = as_labels(y, len(x)).to(x.device)
    low, high = bounds
    if x.dtype == torch.uint8:
        if (low, high) == (0, 1):
            if x.max() == 1:
                raise InputError("uint8 inputs are divided by 255, but these are all 0 or 1: give floats")
            return Split(x, y)
        if (low, high) != (0, 255):
            raise InputError(f"uint8 pixels go with bounds (0, 1) or (0, 255), not ({low:g}, {high:g})")
    x = x.float()
    least, most = (value.item() for value in x.aminmax())
    if not np.isfinite([least, most]).all():
        row = int((~x.flatten(1).isfinite().all(1)).nonzero()[0])
        raise InputError(f"example {row} holds NaN or infinity")
    slack = 1e-6 * (high - low)
    if least < low - slack or most > high + slack:
        pixels = "Divide pixels by 255. " * (least >= 0 and 30 < most <= 255)
        raise InputError(
            f"the inputs range from {least:.3g} to {most:.3g}, outside [{low:g}, {high:g}]. {pixels}{advice}"
        )
    return Split(x if low <= least and most <= high else x.clamp(low, high), y)


def _checked_item(x: Any, y: Any, bounds: Bounds, advice: str) -> tuple[Tensor, Tensor]:
    x = as_tensor(x, "the input")
    if x.dtype == torch.uint8 and bounds == (0, 1):
        x = x / 255  # here, since one dark image says nothing about the range of the rest
    one = as_split(x[None], as_tensor(y, "the label")[None], bounds, advice=advice)
    return one.inputs()[0], one.y[0]
