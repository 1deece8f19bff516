"""What a solver is asked about some rows, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from robustbench_lm.threat import Norm

#: The relative error of a distance in float64. The referee allows as much to whole steps that add up to eps.
LEEWAY = 4e-9


@dataclass(frozen=True)
class Question:
    """Which of the `rows` have a point within each of the `budgets` that does not get its label in `y` [N]?

    With `margins`, the closest such point is wanted too.
    """

    rows: np.ndarray
    y: np.ndarray
    norm: Norm
    budgets: tuple[float, ...]
    margins: bool
    #: The time limit for one row at one budget, or for its margin.
    seconds: float
    #: The real model's classes [M] at some points [M, F]. It decides the ties.
    predict: Callable[[np.ndarray], np.ndarray]
    #: It is told of each number of rows that are done.
    advance: Callable[[float], None]

    @property
    def radii(self) -> list[float]:
        """The budgets with their `LEEWAY`, largest first."""
        return [eps * (1 + LEEWAY) + 1e-30 for eps in sorted(set(self.budgets), reverse=True)]


@dataclass(frozen=True)
class Answer:
    """No point closer than `lower` [R] is misclassified, and `points` [R, F] are, where they are not the rows."""

    lower: np.ndarray
    points: np.ndarray
    #: How far [R] the model's rounding alone keeps `lower` below those points.
    rounding: np.ndarray | float = 0.0


class Solver(Protocol):
    """Answers questions on the rows that it was made for. Making one checks the form against the real model."""

    def clear_cases(self) -> tuple[np.ndarray, np.ndarray]:
        """Points [M, F] from all over the columns' ranges, and the classes [M] that the form clearly gives them."""

    def solve(self, question: Question) -> Answer: ...
