"""Examples as a user's file holds them, with inputs not yet scaled, and the rules for class names."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from robustbench_lm.data.regimes import hold_out
from robustbench_lm.data.stream import Stream
from robustbench_lm.seeds import generator

_WHOLE = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?(?:e\+?0+)?")
#: `whole` is for a file that does not divide its examples into `train` and `test`.
Part = Literal["train", "test", "whole"]


def class_key(name: str) -> str:
    """Normalise a class name, so that `Tabby_cat` equals `tabby cat`, and `1` equals `01` and `1.0`."""
    text = " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()
    whole = _WHOLE.fullmatch(text)
    return str(int(whole[1])) if whole else text


def is_number(name: str) -> bool:
    return _WHOLE.fullmatch(name) is not None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sort the distinct classes: by value if all are numbers, else alphabetically."""
    spelt = {class_key(name): name for name in sorted(set(names))}
    if all(map(is_number, spelt)):
        return tuple(sorted(spelt, key=int))
    return tuple(spelt[key] for key in sorted(spelt))


@dataclass(frozen=True)
class Examples:
    """Examples from a file. `y` [N] gives positions in `names`, and `place` says where a row is, for messages."""

    x: Tensor | Stream
    y: Tensor
    names: tuple[str, ...]
    place: Callable[[int], str]
    columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def take(self, rows: Tensor) -> "Examples":
        return replace(self, x=self.x[rows], y=self.y[rows], place=lambda row: self.place(int(rows[row])))

    def four_to_one(self) -> tuple["Examples", "Examples"]:
        """Split into fixed training and test parts, 4:1 in each class."""
        train, test = map(self.take, hold_out(self.y, 0.2, generator(0, "test split")))
        note = f"A fixed fifth of each class, {len(test.y):,} examples in all, is held out for testing."
        return train, replace(test, notes=(*self.notes, note))

    def first_of(self, name: str) -> str:
        """Where that class first appears."""
        return self.place(int((self.y == self.names.index(name)).nonzero()[0]))


def numbered(labels: Sequence[str]) -> tuple[Tensor, tuple[str, ...]]:
    """Number text labels. Returns each label's position among the classes, and the classes."""
    names = in_order(labels)
    by_key = {class_key(name): position for position, name in enumerate(names)}
    by_label = {label: by_key[class_key(label)] for label in set(labels)}
    return torch.tensor([by_label[label] for label in labels]), names
