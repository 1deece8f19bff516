"""Norms, budgets and the valid inputs. Only tensor methods are used, so importing this needs no torch."""

from robustbench_lm.threat.constraints import Bounds, Constraints, check_bounds
from robustbench_lm.threat.model import Threat, check_eps, format_eps, parse_number
from robustbench_lm.threat.norms import (
    L1,
    L2,
    LINF,
    NORMS,
    TINY,
    Box,
    LossNorm,
    Norm,
    NormName,
    check_norm,
    get_norm,
    in_order,
    per_example,
    threat_and_norm,
)
