"""The one training loop, and what surrounds it."""

from robustbench_lm.training.loop import Trained, Trainer, step_count
from robustbench_lm.training.memory import peak_memory

__all__ = ["Trained", "Trainer", "peak_memory", "step_count"]
