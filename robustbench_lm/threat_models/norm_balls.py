"""The norms as threats. Their claims are points, and come from the attacks of the suite."""

from typing import ClassVar

from torch import Tensor

from robustbench_lm.registry import register
from robustbench_lm.threat import Threat
from robustbench_lm.threat_models.base import ThreatModel


class NormBall(ThreatModel):
    norm: ClassVar[str]

    def size(self, x: Tensor, claim: Tensor) -> Tensor:
        space = self.space
        return Threat(self.norm, bounds=space.bounds, constraints=space.constraints).distance(claim, x)


@register.threat("linf")
class Linf(NormBall):
    """Every value may change by eps."""

    norm = "linf"


@register.threat("l2")
class L2(NormBall):
    """The change may have a Euclidean length of eps."""

    norm = "l2"


@register.threat("l1")
class L1(NormBall):
    """The changes of all values may add up to eps."""

    norm = "l1"
