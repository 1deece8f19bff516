"""The models that the evaluation is measured on: five that others trained, two trained here, and four of `quick`."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import published
import torch
import trained
from torch import Tensor, nn

from robustbench_lm.data.builtin import mnist_5k
from robustbench_lm.models.checkpoint import load_checkpoint

T = TypeVar("T")

#: Linf is the budget that each model was published or trained with. L2 budgets are round numbers that break some
#: examples and not all.
PUBLISHED = {
    "mnist_mlp_plain": {"linf": 0.03, "l2": 0.5},
    "mnist_mlp_pgd": {"linf": 0.03, "l2": 1.0},
    "mnist_mlp_lpd": {"linf": 0.1, "l2": 1.0},
    "mnist_cnn_wk17a": {"linf": 0.1, "l2": 1.0},
    "cifar10_cnn_pgd": {"linf": 2 / 255, "l2": 0.5},
}
TRAINED = {
    "cifar10_resnet20": {"linf": 2 / 255, "l2": 0.5},
    "mnist_gelu": {"linf": 0.1, "l2": 1.5},
}
QUICK = ("cross-entropy", "l-softmax", "large-margin", "large-margin-exact")
NAMES = (*PUBLISHED, *TRAINED, *QUICK)


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    x: Tensor
    y: Tensor
    eps: dict[str, float]


def chosen_subjects(description: str | None) -> Iterator[Subject]:
    """The models that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--quick", type=Path, default=Path("reports/quick"), help="`quick`'s run folder")
    options = parser.parse_args()
    examples, quick_folder = options.examples, options.quick
    for name in options.models:
        if name in PUBLISHED:
            x, y = published.examples(name)
            yield Subject(name, published.load(name), x[:examples], y[:examples], PUBLISHED[name])
        elif name in TRAINED:
            x, y = published.examples(name)
            yield Subject(name, trained.load(name), x[:examples], y[:examples], TRAINED[name])
        else:
            test = mnist_5k().test
            rows = test.sample(examples)
            model = load_checkpoint(
                quick_folder / "checkpoints" / f"mnist-5k_cnn-small_{name}_clean_n4000_seed0.safetensors"
            )
            yield Subject(name, model, test.inputs(rows), test.y[rows], {"linf": 0.1, "l2": 1.5})


def timed(work: Callable[..., T], *args: object, **options: object) -> tuple[T, float]:
    """The result, and the processor seconds that it took on one thread."""
    torch.set_num_threads(1)
    started = time.process_time()
    return work(*args, **options), time.process_time() - started
