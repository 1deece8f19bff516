"""The figures that the gate checks."""

from dataclasses import dataclass

from robustbench_lm.runfolder import ProtocolFacts
from robustbench_lm.threat import format_eps

METRICS = ("clean_accuracy", "robust_accuracy", "median_margin")


@dataclass(frozen=True)
class Figure:
    """Clean accuracy, worst-case robust accuracy at one budget, or the median margin in one norm."""

    metric: str
    norm: str | None = None
    eps: float | None = None

    @property
    def is_margin(self) -> bool:
        """A margin's drop is a share of the baseline's value; an accuracy's is a plain difference."""
        return self.metric == "median_margin"

    def __str__(self) -> str:
        name = self.metric.replace("_", " ")
        if self.eps is not None:
            return f"{name} at {self.norm} {format_eps(self.eps)}"
        return f"{name} in {self.norm}" if self.norm else name

    def format_value(self, value: float) -> str:
        return f"{value:.4g}" if self.is_margin else f"{value:.2%}"

    def format_change(self, change: float, *, sign: str = "", unit: bool = True) -> str:
        number = f"{100 * change + 0.0:{sign}.2f}"  # adding 0.0 turns -0.0 into 0.0
        return number + ("" if not unit else "%" if self.is_margin else " points")


CLEAN = Figure("clean_accuracy")


def promised(protocol: ProtocolFacts) -> list[Figure]:
    """Every figure that an attacked trial has under this protocol."""
    robust = [Figure("robust_accuracy", norm, eps) for norm, at in protocol.threats.items() for eps in at]
    margins = [Figure("median_margin", norm) for norm in protocol.margins]
    return list(dict.fromkeys([CLEAN, *robust, *margins]))
