"""Examples as a user's file holds them, with inputs not yet scaled, and the rules for class names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import pandas as pd
import torch
from torch import Tensor

from robustbench_lm.data.regimes import hold_out
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError, unknown
from robustbench_lm.seeds import generator

_WHOLE = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?(?:e\+?0+)?")
#: `whole` is for a file that does not divide its examples into `train` and `test`.
Part = Literal["train", "test", "whole"]
Layout = Literal["without channels", "with channels last"]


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
    notes: tuple[str, ...] = ()
    #: How an archive held `x`, if its axes were rearranged into images with their channels first.
    stored_as: Layout | None = None
    #: Gives a row's file or id, where rows have one.
    name_of: Callable[[int], str] | None = None
    #: A table's rows, in their own types. `x` is empty until they are encoded.
    frame: pd.DataFrame | None = None
    #: What is amiss with those of its columns that look like numbers, and are text.
    faults: dict[str, str] = field(default_factory=dict)
    #: For its columns of text that lost padding, which a model may expect: how the file spells each such value.
    as_written: dict[str, dict[str, str]] = field(default_factory=dict)
    #: The columns of the file by which the examples fall into a few groups, as text.
    groups: pd.DataFrame | None = None

    @property
    def rows(self) -> pd.DataFrame:
        """The `frame`, of examples that are known to be a table's."""
        assert self.frame is not None
        return self.frame

    def read(self) -> Tensor:
        return self.x if isinstance(self.x, Tensor) else self.x.read()

    def take(self, rows: Tensor) -> "Examples":
        def renumbered(describe: Callable[[int], str]) -> Callable[[int], str]:
            return lambda row: describe(int(rows[row]))

        name_of = self.name_of and renumbered(self.name_of)
        frame, groups = (
            None if f is None else f.take(rows.numpy()).reset_index(drop=True)
            for f in (self.frame, self.groups)
        )
        place = renumbered(self.place)
        return replace(
            self, x=self.x[rows], y=self.y[rows], place=place, name_of=name_of, frame=frame, groups=groups
        )

    def as_table(self) -> "Examples":
        """With the features of an array as a table's columns, which are named 0, 1, 2, ..."""
        if self.frame is not None:
            return self
        if len(self.x.shape) != 2:
            raise InputError(
                "fixed, integer, continuous and categorical name columns, and this data has none"
            )
        return replace(self, frame=pd.DataFrame(self.read().numpy()).rename(columns=str))

    def four_to_one(self) -> tuple["Examples", "Examples"]:
        """Split into fixed training and test parts, 4:1 in each class."""
        train, test = map(self.take, four_to_one(self.y))
        note = f"A fixed fifth of each class, {len(test.y):,} examples in all, is held out for testing."
        return train, replace(test, notes=(*self.notes, note))

    def first_of(self, name: str) -> str:
        """Where that class first appears."""
        return self.place(int((self.y == self.names.index(name)).nonzero()[0]))


def four_to_one(y: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the fixed training and test parts."""
    return hold_out(y, 0.2, generator(0, "test split"))


def numbered(labels: Sequence[str]) -> tuple[Tensor, tuple[str, ...]]:
    """Number text labels. Returns each label's position among the classes, and the classes."""
    names = in_order(labels)
    by_key = {class_key(name): position for position, name in enumerate(names)}
    by_label = {label: by_key[class_key(label)] for label in set(labels)}
    return torch.tensor([by_label[label] for label in labels]), names


def merged_spellings(labels: Iterable[str]) -> tuple[str, ...]:
    """A note if labels that differ as text count as one class. They may be meant as two, as `a` and `A` can be."""
    spellings = defaultdict(list)
    for label in sorted(set(labels)):
        spellings[class_key(label)].append(repr(label))
    merged = [
        " and ".join(found) for key, found in spellings.items() if len(found) > 1 and not is_number(key)
    ]
    note = (
        f"Labels that differ only in case or spacing count as one class: {'; '.join(merged[:5])}"
        f"{f' and {len(merged) - 5} more' * (len(merged) > 5)}. If they are different classes, rename or number them."
    )
    return (note,) if merged else ()


def class_number(name: object, classes: Sequence[str]) -> int:
    """Find a class by its name or its position. Where the classes are called 1, 2 and 3, a 0 is no position."""
    numbers, key = _numbers(tuple(classes)), class_key(str(name))
    if key not in numbers:
        raise unknown("class", name, classes)
    return numbers[key]


@lru_cache(maxsize=4)
def _numbers(classes: tuple[str, ...]) -> dict[str, int]:
    by_name = {class_key(name): number for number, name in enumerate(classes)}
    return by_name if all(map(is_number, by_name)) else {str(n): n for n in range(len(classes))} | by_name
