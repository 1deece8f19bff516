"""Everything about an evaluation except the model and the examples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Annotated

from robustbench_lm.attacks import Suite
from robustbench_lm.attacks.suite import keyed_suite
from robustbench_lm.config import default_batch_size
from robustbench_lm.config.settings import KEYED_IF_SET
from robustbench_lm.errors import InputError
from robustbench_lm.registry import Spec
from robustbench_lm.threat import NORMS, Bounds, Constraints, Threat, check_eps
from robustbench_lm.threat_models import (
    Space,
    ThreatModel,
    build_threat,
    keyed_threat,
    members_of,
    resolve_threats,
)

#: Raise this when a change to the referee, the cascade, the bounds or the audit can change a result.
VERSION = 4
#: Counts of votes are float32, which is exact up to 2**24.
_MOST_DRAWS = 10_000_000


@dataclass(frozen=True)
class Protocol:
    suite: Suite
    #: By threat, its levels. The members of a mean are added.
    threats: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    margins: tuple[str, ...] = ()
    bounds: Bounds = (0.0, 1.0)
    batch_size: int | None = None
    #: Whether to prove lower bounds, and the exact step's time limit per example and eps (None: no such step).
    certify: bool = False
    exact_seconds: float | None = None
    version: int = VERSION
    constraints: Annotated[Constraints | None, KEYED_IF_SET] = None
    #: Those of the threats that are no norm. Any that is missing is looked up by its name.
    specs: Annotated[tuple[Spec, ...], KEYED_IF_SET] = ()
    #: The deviation of the noise with which the model is smoothed, and how many draws a random model gets.
    smooth: Annotated[float | None, KEYED_IF_SET] = None
    draws: Annotated[int | None, KEYED_IF_SET] = None

    def __post_init__(self) -> None:
        threats, specs = resolve_threats(self.threats, self.specs)
        vars(self).update(threats=threats, specs=specs)
        if "l1" not in self.norms:  # so that its attacks stay out of the keys and fingerprints
            object.__setattr__(self, "suite", self.suite.without("l1"))
        for norm, grid in self.budgets.items():
            self.suite.require(norm)
            for eps in grid:
                # A change of category spans the range, and a table's is no limit, so there such a budget may be meant.
                spanning = self.constraints and (self.constraints.categorical or self.constraints.extent)
                check_eps(eps, norm, (-math.inf, math.inf) if spanning else self.bounds)
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"batch_size must be at least 1, not {self.batch_size}")
        if self.smooth is not None and not (_is_number(self.smooth) and 0 < self.smooth < math.inf):
            raise InputError(
                f"smooth is the noise's standard deviation, a number above 0, not {self.smooth!r}"
            )
        if self.draws is not None and not (
            _is_number(self.draws, Integral) and 0 < self.draws <= _MOST_DRAWS
        ):
            raise InputError(f"draws must be a whole number from 1 to {_MOST_DRAWS:,}, not {self.draws!r}")
        if self.exact_seconds is not None:
            self._check_exact(self.exact_seconds)
            object.__setattr__(self, "certify", True)  # the exact step is a part of certification

    def _check_exact(self, seconds: float) -> None:
        if not (_is_number(seconds) and 0 < seconds < math.inf):
            raise InputError(f"the exact step needs a time limit in seconds above 0, not {seconds!r}")

    def check_exact_step(self) -> None:
        """Refuse an exact step that could decide nothing about a network."""
        if self.exact_seconds and "linf" not in self.threats:
            raise InputError(
                "on a network the exact step decides linf budgets only, and no linf eps was given"
            )

    def fitted(self, input_shape: tuple[int, ...]) -> dict[str, ThreatModel]:
        """The threats that are no norm, built for such inputs. Refuses one that does not suit them."""
        space = Space(input_shape, self.bounds, self.constraints)
        # In the order given, so that an error names a mean and not its first member.
        return {spec.name: build_threat(spec, space, self.threats[spec.name]) for spec in self.specs}

    def members(self, threat: str) -> tuple[str, ...]:
        """The threats of which that one is the mean, if it is one."""
        return next((members_of(spec) for spec in self.specs if spec.name == threat), ())

    def keyed(self, input_shape: tuple[int, ...]) -> "Protocol":
        """The protocol with its plug-in attacks and threats keyed by what they use."""
        specs = (keyed_threat(spec, Space(input_shape), max(self.threats[spec.name])) for spec in self.specs)
        return replace(self, suite=keyed_suite(self.suite, input_shape), specs=tuple(specs))

    def without_threats(self) -> "Protocol | None":
        """What a measurement without attacks needs of it: how the classifier votes, if that is set."""
        kept = Protocol(Suite(()), constraints=self.constraints, smooth=self.smooth, draws=self.draws)
        return kept if self.smooth or self.draws else None

    def batch_size_for(self, input_shape: tuple[int, ...]) -> int:
        return self.batch_size or default_batch_size(input_shape)

    def threat(self, norm: str, eps: float = math.inf) -> Threat:
        return Threat(norm, eps, self.bounds, self.constraints)

    @property
    def norms(self) -> tuple[str, ...]:
        return tuple(norm for norm in NORMS if norm in self.threats or norm in self.margins)

    @property
    def budgets(self) -> dict[str, tuple[float, ...]]:
        """The threats that are norms."""
        return {name: levels for name, levels in self.threats.items() if name in NORMS}

    @property
    def attacks(self) -> bool:
        """Whether it has a threat or a margin to measure."""
        return bool(self.threats or self.margins)


def _is_number(value: object, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
