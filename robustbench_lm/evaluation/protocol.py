"""Everything about an evaluation except the model and the examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

from robustbench_lm.attacks import Suite
from robustbench_lm.config import default_batch_size
from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.errors import InputError
from robustbench_lm.threat import NORMS, Bounds, Constraints, Threat, check_eps

#: Raise this when a change to the referee, the cascade, the bounds or the audit can change a result.
VERSION = 3


@dataclass(frozen=True)
class Protocol:
    suite: Suite
    threats: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    margins: tuple[str, ...] = ()
    bounds: Bounds = (0.0, 1.0)
    batch_size: int | None = None
    #: Whether to prove lower bounds, and the exact step's time limit per example and eps (None: no such step).
    certify: bool = False
    exact_seconds: float | None = None
    version: int = VERSION
    constraints: Annotated[Constraints | None, KEYED_IF_SET] = None

    def __post_init__(self) -> None:
        if "l1" not in self.norms:  # so that its attacks stay out of the keys and fingerprints
            object.__setattr__(self, "suite", self.suite.without("l1"))
        for norm, grid in self.threats.items():
            self.suite.require(norm)
            for eps in grid:
                # A change of category spans the range, and a table's is no limit, so there such a budget may be meant.
                spanning = self.constraints and (self.constraints.categorical or self.constraints.extent)
                check_eps(eps, norm, (-math.inf, math.inf) if spanning else self.bounds)
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {self.batch_size}")
        if self.exact_seconds is not None:
            self._check_exact(self.exact_seconds)
            object.__setattr__(self, "certify", True)  # the exact step is a part of certification

    def _check_exact(self, seconds: float) -> None:
        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise InputError(f"the exact step needs a time limit in seconds above 0, not {seconds!r}")

    def check_exact_step(self) -> None:
        """Refuse an exact step that could decide nothing about a network."""
        if self.exact_seconds and "linf" not in self.threats:
            raise InputError(
                "on a network the exact step decides linf budgets only, and no linf eps was given"
            )

    def batch_size_for(self, input_shape: tuple[int, ...]) -> int:
        return self.batch_size or default_batch_size(input_shape)

    def threat(self, norm: str, eps: float = math.inf) -> Threat:
        return Threat(norm, eps, self.bounds, self.constraints)

    @property
    def norms(self) -> tuple[str, ...]:
        return tuple(norm for norm in NORMS if norm in self.threats or norm in self.margins)
