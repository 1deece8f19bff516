"""One trial: what it is, and the two jobs that do it."""

from robustbench_lm.trial.evaluate import evaluate_job
from robustbench_lm.trial.specs import Data, Measurement, PairsSource, Selection, Training, Trial
from robustbench_lm.trial.train import parameter_count, rehearse, train_job

__all__ = [
    "Data",
    "Measurement",
    "PairsSource",
    "Selection",
    "Training",
    "Trial",
    "evaluate_job",
    "parameter_count",
    "rehearse",
    "train_job",
]
