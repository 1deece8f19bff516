"""The metrics that the gate checks, and the tolerances and floors that apply to each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.results.schema import TEST_SET, ProtocolMetadata
from robustbench_lm.results.trials import BALANCED, WORST_CASE, Measure
from robustbench_lm.threat import NORMS, format_eps, parse_number, threat_and_norm

METRICS = ("clean_accuracy", "robust_accuracy", "median_margin", "certified_accuracy", *BALANCED, TEST_SET)


@dataclass(frozen=True)
class Metric:
    """An accuracy, clean or at one level of a threat, or the median margin in one norm.

    The threat may be given as either `norm` or `threat`. `norm` then holds it only if it is one.
    """

    metric: str
    norm: str | None = None
    eps: float | None = None
    threat: str | None = None

    def __post_init__(self) -> None:
        vars(self).update(threat_and_norm(self.threat or self.norm))

    @property
    def is_attacked(self) -> bool:
        return bool(self.threat) and self.metric != TEST_SET

    @property
    def is_margin(self) -> bool:
        """Whether this is a margin, whose drop is a share of the baseline's value and not a difference."""
        return self.metric == "median_margin"

    @property
    def is_certified(self) -> bool:
        return self.metric == "certified_accuracy"

    @property
    def is_balanced(self) -> bool:
        return self.metric in BALANCED

    @property
    def unbalanced(self) -> "Metric":
        return replace(self, metric=BALANCED.get(self.metric, self.metric))

    @property
    def large_drop(self) -> float:
        """The drop that a check must rule out to exit 0, and the most that luck with the seed is taken to explain."""
        return 0.25 if self.is_margin else 0.10

    @property
    def measure(self) -> Measure:
        """As results.csv has it."""
        attack = WORST_CASE if self.metric.endswith("robust_accuracy") else None
        return Measure(self.metric, attack, self.threat, self.eps)

    @property
    def pattern(self) -> str:
        """As the options spell it."""
        return ":".join(
            filter(None, (self.metric, self.threat, None if self.eps is None else format_eps(self.eps)))
        )

    def __str__(self) -> str:
        name = self.metric.replace("_", " ")
        if self.eps is not None:
            return f"{name} at {self.threat} {format_eps(self.eps)}"
        return f"{name} {'on' if self.metric == TEST_SET else 'in'} {self.threat}" if self.threat else name

    def format_value(self, value: float) -> str:
        return f"{value:.4g}" if self.is_margin else f"{value:.2%}"

    def format_change(self, change: float, *, sign: str = "", unit: bool = True) -> str:
        number = f"{100 * change + 0.0:{sign}.2f}"  # adding 0.0 turns -0.0 into 0.0
        return number + ("" if not unit else "%" if self.is_margin else " points")


CLEAN = Metric("clean_accuracy")
BALANCED_CLEAN = Metric("balanced_accuracy")


def promised(protocol: ProtocolMetadata, *, certified: bool = False, balanced: bool = False) -> list[Metric]:
    """Every metric that an attacked trial has under this protocol, with the certified and balanced ones on request."""

    def at_each_budget(name: str) -> list[Metric]:
        return [Metric(name, threat, eps) for threat, levels in protocol.threats.items() for eps in levels]

    found = [
        CLEAN,
        *(Metric(TEST_SET, name) for name in protocol.test_sets),
        *at_each_budget("robust_accuracy"),
    ]
    found += [metric for metric in at_each_budget("certified_accuracy") if certified and metric.norm]
    found += [Metric("median_margin", norm) for norm in protocol.margins]
    found += [BALANCED_CLEAN, *at_each_budget("balanced_robust_accuracy")] if balanced else []
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Limits:
    """Tolerances and floors. Their keys are patterns: metrics whose empty parts match anything."""

    default: float
    tolerances: Mapping[Metric, float]
    floors: Mapping[Metric, float]

    @classmethod
    def parse(cls, default: float, tolerances: Mapping[str, float], floors: Mapping[str, float]) -> "Limits":
        """Read keys of the form `METRIC[:THREAT[:LEVEL]]`, and refuse limits that no run could ever cross."""
        with located("the tolerance"):
            _check_tolerance(default)
        parsed = cls(default, tolerated := {}, least := {})
        for key, value in tolerances.items():
            with located(f"the tolerance for {key}"):
                tolerated[_pattern(key)] = _check_tolerance(value)
        for key, value in floors.items():
            with located(f"the floor for {key}"):
                pattern = _pattern(key)
                least[pattern] = _check_floor(value, pattern)
        return parsed

    @property
    def name_certified(self) -> bool:
        return any(pattern.is_certified for pattern in (*self.tolerances, *self.floors))

    @property
    def name_balanced(self) -> bool:
        return any(pattern.is_balanced for pattern in (*self.tolerances, *self.floors))

    def tolerance(self, metric: Metric) -> float:
        """A balanced accuracy that has none of its own takes that of the plain one."""
        found = (_most_specific(self.tolerances, each) for each in (metric, metric.unbalanced))
        return next((tolerance for tolerance in found if tolerance is not None), self.default)

    def floor(self, metric: Metric) -> float | None:
        return _most_specific(self.floors, metric)

    def check_all_apply(self, metrics: Sequence[Metric]) -> None:
        """Refuse a limit on a metric that was never measured, which would guard nothing."""
        for what, patterns in (("tolerance", self.tolerances), ("floor", self.floors)):
            for pattern in patterns:
                if not any(_matches(pattern, metric) for metric in metrics):
                    measured = "; ".join(map(str, metrics))
                    raise InputError(f"the {what} for {pattern} applies to nothing. Measured: {measured}.")


def _pattern(key: str) -> Metric:
    name, *rest = str(key).strip().split(":")
    if name not in METRICS:
        raise unknown("metric", name, METRICS)
    if len(rest) > 2:
        raise InputError("write METRIC, METRIC:THREAT or METRIC:THREAT:LEVEL")
    threat = (rest[0].lower() if rest[0].lower() in NORMS else rest[0]) if rest else None
    return Metric(name, threat, parse_number(rest[1]) if len(rest) == 2 else None)


def _matches(pattern: Metric, metric: Metric) -> bool:
    return (
        pattern.metric == metric.metric
        and pattern.threat in (None, metric.threat)
        and pattern.eps in (None, metric.eps)
    )


def _most_specific(limits: Mapping[Metric, float], metric: Metric) -> float | None:
    for pattern in (metric, Metric(metric.metric, metric.threat), Metric(metric.metric)):
        if pattern in limits:
            return limits[pattern]
    return None


def _check_number(value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"give a finite number of at least 0, not {value!r}")
    return float(value)


def _check_tolerance(given: object) -> float:
    if (value := _check_number(given)) >= 1:
        raise InputError(f"give a fraction below 1, not {value:g}. Did you mean {value / 100:g}?")
    return value


def _check_floor(given: object, pattern: Metric) -> float:
    if (value := _check_number(given)) > 1 and not pattern.is_margin:
        raise InputError(f"an accuracy is a fraction, not {value:g}. Did you mean {value / 100:g}?")
    return value
