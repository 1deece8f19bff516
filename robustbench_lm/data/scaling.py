"""Features brought to [0, 1], so that one eps means the same in every column."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Scale:
    """Each feature's least value and range in the training split. A constant feature has the range 1."""

    low: tuple[float, ...]
    span: tuple[float, ...]
    #: The features' names and the label's, where the data was a table.
    columns: tuple[str, ...] = ()
    label: str | None = None

    @classmethod
    def fit(
        cls,
        x: Tensor,
        columns: tuple[str, ...] = (),
        label: str | None = None,
        one_hot: Sequence[Sequence[int]] = (),
    ) -> "Scale":
        """The scale of the rows `x` [N, F]. It leaves the groups of `one_hot` features as they are."""
        low, high = x.double().aminmax(dim=0)
        low[[position for group in one_hot for position in group]] = 0
        return cls(tuple(low.tolist()), tuple((high - low).where(high > low, 1).tolist()), columns, label)

    def apply(self, x: Tensor) -> Tensor:
        """[N, F] in units of the range. Rows outside the training split may fall outside [0, 1]."""
        low, span = torch.tensor([self.low, self.span], dtype=torch.float64)
        return ((x.double() - low) / span).float()


def clipped(x: Tensor) -> tuple[Tensor, tuple[str, ...]]:
    """Scaled test features within [0, 1], and a note if that changed any."""
    outside = int(((x < 0) | (x > 1)).sum())
    note = f"{outside:,} of {x.numel():,} test values lay outside the training range and were clipped to it."
    return x.clamp(0, 1), (note,) if outside else ()


def range_unit(rows: str) -> str:
    return f"shares of each feature's range (largest less least value) in {rows}"
