"""Classifiers that others trained, read from the folder that ROBUSTBENCH_LM_TEST_DATA names.

Each function is a model for `run-bench eval benchmarks/published.py:NAME`.

The known answers about them are in the test data's folder `exact`:

    NAME_linf0.1.csv                         each image's `status`: `broken`, `robust` or `unknown`
    mnist_cnn_madry_tiny_hard_linf0.3.csv    the `index` of 20 images that a solver breaks
    mnist_cnn_wk17a_min_linf.csv             `index`, and the `lower` and `upper` bound of the least distance
"""

import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.data import Dataset, load_dataset
from robustbench_lm.models import Classifier
from robustbench_lm.registry import component

_LAYERS = {
    "conv2d": nn.Conv2d,
    "maxpool2d": nn.MaxPool2d,
    "linear": nn.Linear,
    "relu": nn.ReLU,
    "flatten": nn.Flatten,
}


def folder() -> Path:
    if "ROBUSTBENCH_LM_TEST_DATA" not in os.environ:
        raise SystemExit("Set ROBUSTBENCH_LM_TEST_DATA to the folder of test data; see docs/performance.md.")
    return Path(os.environ["ROBUSTBENCH_LM_TEST_DATA"])


def load(name: str) -> nn.Module:
    arrays = np.load(folder() / "models" / f"{name}.npz")
    layers: list[nn.Module] = []
    normalisation = None
    for layer in json.loads((folder() / "models" / f"{name}.json").read_text())["layers"]:
        kind = layer.pop("type")
        if kind == "normalize":
            normalisation = layer
            continue
        weights = {
            key: torch.from_numpy(arrays[layer.pop(key)]) for key in ("weight", "bias") if key in layer
        }
        layers.append(_LAYERS[kind](**layer))
        layers[-1].load_state_dict(weights)
    net = nn.Sequential(*layers)
    return (Classifier(net, **normalisation) if normalisation else net).eval()


def dataset(name: str) -> Dataset:
    """The data set with whose name a model's name starts."""
    if name.startswith("cifar10"):
        spec = component("dataset", "files").resolve({"path": str(folder() / "cifar10-subset.npz")})
    else:
        spec = component("dataset", "mnist").resolve({"root": str(folder() / "mnist")})
    return load_dataset(spec)


def examples(name: str) -> tuple[Tensor, Tensor]:
    """The test images of that model's data set, in their published order."""
    test = dataset(name).test
    return test.inputs(), test.y


mnist_mlp_plain = partial(load, "mnist_mlp_plain")
mnist_mlp_pgd = partial(load, "mnist_mlp_pgd")
mnist_mlp_lpd = partial(load, "mnist_mlp_lpd")
mnist_cnn_wk17a = partial(load, "mnist_cnn_wk17a")
cifar10_cnn_pgd = partial(load, "cifar10_cnn_pgd")
mnist_cnn_trades = partial(load, "mnist_cnn_trades")
mnist_cnn_madry_tiny = partial(load, "mnist_cnn_madry_tiny")
