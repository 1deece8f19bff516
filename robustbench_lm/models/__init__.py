"""Classifiers: the built-in architectures, and access to any module's layers and head."""

from robustbench_lm.models import fast, papers, resnets, small, timm_adapter
from robustbench_lm.models.classifier import Classifier, build_classifier
from robustbench_lm.models.layers import (
    at_least_float32,
    forward_with_features,
    forward_with_layers,
    head_of,
    layer_names,
    mode,
)

__all__ = [
    "Classifier",
    "at_least_float32",
    "build_classifier",
    "forward_with_features",
    "forward_with_layers",
    "head_of",
    "layer_names",
    "mode",
]
