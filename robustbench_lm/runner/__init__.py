"""The two commands that make a run folder: `run` for a benchmark, and `assess` for one given model."""

from robustbench_lm.runner.assessment import Assessment, assess
from robustbench_lm.runner.benchmark import Outlook, outlook, run

__all__ = ["Assessment", "Outlook", "assess", "outlook", "run"]
