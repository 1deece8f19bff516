"""Examples as a user's file holds them: inputs not yet scaled, and classes not yet numbered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from robustbench_lm.data.class_names import class_key, in_order
from robustbench_lm.data.regimes import hold_out
from robustbench_lm.data.stream import Stream
from robustbench_lm.seeds import generator

#: `whole` is for a file that does not divide its examples into `train` and `test`.
Part = Literal["train", "test", "whole"]


@dataclass(frozen=True)
class Examples:
    """`y` [N] gives positions in `names`. `place` says where a row is, for messages."""

    x: Tensor | Stream
    y: Tensor
    names: tuple[str, ...]
    place: Callable[[int], str]
    columns: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def take(self, rows: Tensor) -> "Examples":
        return replace(self, x=self.x[rows], y=self.y[rows], place=lambda row: self.place(int(rows[row])))

    def four_to_one(self) -> tuple["Examples", "Examples"]:
        """A fixed training and test split, class by class."""
        train, test = map(self.take, hold_out(self.y, 0.2, generator(0, "test split")))
        note = f"A fixed fifth of each class, {len(test.y):,} examples in all, is held out for testing."
        return train, replace(test, notes=(*self.notes, note))

    def first_of(self, name: str) -> str:
        """Where that class first appears."""
        return self.place(int((self.y == self.names.index(name)).nonzero()[0]))


def numbered(labels: Sequence[str]) -> tuple[Tensor, tuple[str, ...]]:
    """Each label's position among the classes, and the classes."""
    names = in_order(labels)
    by_key = {class_key(name): position for position, name in enumerate(names)}
    by_label = {label: by_key[class_key(label)] for label in set(labels)}
    return torch.tensor([by_label[label] for label in labels]), names
