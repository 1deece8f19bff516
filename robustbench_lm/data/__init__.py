"""Data sets as tensors in [0, 1], and the regimes that shrink them or corrupt their labels."""

from robustbench_lm.data import builtin, builtin_regimes, files
from robustbench_lm.data.dataset import Dataset, load_dataset
from robustbench_lm.data.regimes import Regime, TrainingSet, training_set
from robustbench_lm.data.split import Split, as_labels
