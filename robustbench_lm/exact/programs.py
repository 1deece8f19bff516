"""Solve a mixed-integer linear program with SciPy's HiGHS."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, sparse

#: Some rows of a program: a matrix, and the least and the most that each row may come to.
Rows = tuple[Any, Any, Any]


@dataclass(frozen=True)
class Solution:
    """The best variables found, if any, and a proved lower `bound` on the objective: infinite if none can exist."""

    x: np.ndarray | None
    bound: float


def minimise(
    objective: np.ndarray,
    rows: Sequence[Rows],
    whole: np.ndarray,
    limits: tuple[Any, Any],
    deadline: float,
    gap: float,
) -> Solution:
    """Solve to within the relative `gap`, or until `time.monotonic()` reaches `deadline`."""
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        return Solution(None, -np.inf)
    matrices = [sparse.csr_array(matrix) for matrix, _, _ in rows]
    low, high = (
        np.concatenate(
            [np.broadcast_to(row[side], matrix.shape[:1]) for row, matrix in zip(rows, matrices, strict=True)]
        )
        for side in (1, 2)
    )
    result = optimize.milp(
        objective,
        integrality=whole,
        bounds=optimize.Bounds(*limits),
        constraints=optimize.LinearConstraint(sparse.vstack(matrices), low, high),
        options={"time_limit": seconds, "mip_rel_gap": gap},
    )
    # SciPy gives a malformed program the same status as an infeasible one.
    if result.status == 2 and "infeasible" in result.message.lower():
        return Solution(None, np.inf)
    bound = result.fun if result.status == 0 and result.mip_dual_bound is None else result.mip_dual_bound
    return Solution(result.x, -np.inf if bound is None or result.status > 1 else bound)
