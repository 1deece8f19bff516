"""Data sets as tensors in [0, 1], and the regimes that shrink them or corrupt their labels."""

from robustbench_lm.data import builtin, builtin_regimes, files
from robustbench_lm.data.dataset import Dataset, Split, as_labels, load_dataset
from robustbench_lm.data.regimes import Regime, TrainingSet, training_set
