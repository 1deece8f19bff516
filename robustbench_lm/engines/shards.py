"""One of several equal parts of a study, for job arrays."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from robustbench_lm.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """Shard 0 is also shard `count`, so an array numbered from 0 and one numbered from 1 both cover a study."""

    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Shard":
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text.strip())
        if not found or int(found[1]) > int(found[2]) or not int(found[2]):
            raise InputError(f"--shard takes I/N with I from 1 to N (or from 0), as in 2/8, not {text!r}")
        return cls(int(found[1]), int(found[2]))

    def part(self, items: Sequence[T]) -> list[T]:
        """Items are dealt in turn, since neighbours cost about the same."""
        return list(items[(self.index - 1) % self.count :: self.count])

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"
