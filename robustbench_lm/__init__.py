"""Compare losses for robustness, with attacks that margin losses cannot fool."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from robustbench_lm.errors import BenchError, EvaluationError, InputError
    from robustbench_lm.evaluation import AuditWarning, Evaluation, Margins, evaluate, measure_margins
    from robustbench_lm.gate import CheckResult, check
    from robustbench_lm.models.checkpoint import load_checkpoint
    from robustbench_lm.registry import register
    from robustbench_lm.report import write_report
    from robustbench_lm.results.folder import Run, read_run
    from robustbench_lm.study.run import run
    from robustbench_lm.threat_models import ThreatModel

__version__ = "0.2.0"
__all__ = [
    "AuditWarning",
    "BenchError",
    "CheckResult",
    "Evaluation",
    "EvaluationError",
    "InputError",
    "Margins",
    "Run",
    "ThreatModel",
    "check",
    "evaluate",
    "load_checkpoint",
    "measure_margins",
    "read_run",
    "register",
    "run",
    "write_report",
]

# Names load on first use, so that `run-bench --help` and `run-bench check` never wait for torch.
_HOMES = {
    "errors": ("BenchError", "EvaluationError", "InputError"),
    "evaluation": ("AuditWarning", "Evaluation", "Margins", "evaluate", "measure_margins"),
    "gate": ("CheckResult", "check"),
    "models.checkpoint": ("load_checkpoint",),
    "registry": ("register",),
    "report": ("write_report",),
    "results.folder": ("Run", "read_run"),
    "study.run": ("run",),
    "threat_models": ("ThreatModel",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
