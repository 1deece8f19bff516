"""The one training loop, and what surrounds it."""

from robustbench_lm.training.loop import Trained, Trainer, step_count
from robustbench_lm.training.memory import peak_memory
from robustbench_lm.training.state import Saver
