"""Tolerances and floors, and the figures to which each applies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.gate.figures import METRICS, Figure
from robustbench_lm.threat import check_norm, parse_number


@dataclass(frozen=True)
class Limits:
    """The keys are patterns: a figure whose empty parts match anything."""

    default: float
    tolerances: Mapping[Figure, float]
    floors: Mapping[Figure, float]

    @classmethod
    def parse(cls, default: float, tolerances: Mapping[str, float], floors: Mapping[str, float]) -> "Limits":
        """Read keys of the form `METRIC[:NORM[:EPS]]`, and refuse limits that no run could ever cross."""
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

    def tolerance(self, figure: Figure) -> float:
        found = _most_specific(self.tolerances, figure)
        return self.default if found is None else found

    def floor(self, figure: Figure) -> float | None:
        return _most_specific(self.floors, figure)

    def check_all_apply(self, figures: Sequence[Figure]) -> None:
        """A limit on a figure that was never measured would guard nothing while seeming to."""
        for what, patterns in (("tolerance", self.tolerances), ("floor", self.floors)):
            for pattern in patterns:
                if not any(_matches(pattern, figure) for figure in figures):
                    measured = "; ".join(map(str, figures))
                    raise InputError(f"the {what} for {pattern} applies to nothing. Measured: {measured}.")


def _pattern(key: str) -> Figure:
    metric, *rest = str(key).strip().split(":")
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    if len(rest) > 2:
        raise InputError("write METRIC, METRIC:NORM or METRIC:NORM:EPS")
    norm = check_norm(rest[0]) if rest else None
    return Figure(metric, norm, parse_number(rest[1]) if len(rest) == 2 else None)


def _matches(pattern: Figure, figure: Figure) -> bool:
    return (
        pattern.metric == figure.metric
        and pattern.norm in (None, figure.norm)
        and pattern.eps in (None, figure.eps)
    )


def _most_specific(limits: Mapping[Figure, float], figure: Figure) -> float | None:
    for pattern in (figure, Figure(figure.metric, figure.norm), Figure(figure.metric)):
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


def _check_floor(given: object, pattern: Figure) -> float:
    if (value := _check_number(given)) > 1 and not pattern.is_margin:
        raise InputError(f"an accuracy is a fraction, not {value:g}. Did you mean {value / 100:g}?")
    return value
