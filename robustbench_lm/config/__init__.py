"""Validated settings, read from YAML."""

from robustbench_lm.config.files import find_shipped, read_yaml, shipped
from robustbench_lm.config.loading import LoadedConfig, load_config, with_value
from robustbench_lm.config.schema import (
    Choice,
    Config,
    EvaluateSettings,
    Method,
    Regimes,
    TuningSettings,
    ValidationSettings,
    default_batch_size,
)
from robustbench_lm.config.settings import Settings, validate
from robustbench_lm.config.training import TrainSettings
