"""Referee, robust accuracy, margins and audit."""

from robustbench_lm.evaluation.api import Evaluation, Margins, evaluate, measure_margins
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.evaluation.evaluator import Results, measure_model
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.transfer import Transfer
