"""The CI gate: whether a run is worse than its baseline. It reads run folders and needs no torch."""

from robustbench_lm.gate.baseline import write_baseline
from robustbench_lm.gate.checking import check
from robustbench_lm.gate.metrics import Metric
from robustbench_lm.gate.result import CheckResult, Finding

__all__ = ["CheckResult", "Finding", "Metric", "check", "write_baseline"]
