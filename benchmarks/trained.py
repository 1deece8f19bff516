"""Small classifiers that the benchmarks train for themselves, in a minute or two each, and then keep.

The last 1,000 training images of CIFAR-10 and 10,000 of MNIST are held out, for choosing attacks' settings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path

import published
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from robustbench_lm.models.parts import Stem
from robustbench_lm.models.resnets import BasicBlock
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Threat

#: Git ignores it. Delete a file there to train that model again.
CACHE = Path(__file__).parents[1] / "reports" / "benchmark-models"
_HELD_OUT = {"mnist": 10_000, "cifar10": 1_000}
_BATCH = 50


def _cnn(width: int, activation: type[nn.Module] = nn.ReLU) -> nn.Module:
    convolutions = [Stem(1, width), activation(), nn.Conv2d(width, 2 * width, 4, 2, 1), activation()]
    return nn.Sequential(
        *convolutions, nn.Flatten(), nn.Linear(98 * width, 64), activation(), nn.Linear(64, 10)
    )


def _pooled_cnn() -> nn.Module:
    convolutions = [Stem(1, 16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(576, 64), nn.ReLU(), nn.Linear(64, 10))


def _resnet20(width: int, first: Callable[[int, int], nn.Module]) -> nn.Module:
    widths = [width] * 4 + [2 * width] * 3 + [4 * width] * 3
    blocks = [BasicBlock(a, b, b // a) for a, b in pairwise(widths)]
    stem = [first(3, width), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))


@dataclass(frozen=True)
class Recipe:
    """An architecture, and its `steps` of PGD training at the Linf budget `eps`."""

    build: Callable[[], nn.Module]
    eps: float
    attack_steps: int
    steps: int


RECIPES = {
    "mnist_narrow_pgd": Recipe(partial(_cnn, 4), 0.3, 5, 2500),
    "mnist_pooled_pgd": Recipe(_pooled_cnn, 0.3, 5, 1500),
    "mnist_gelu": Recipe(partial(_cnn, 8, nn.GELU), 0.1, 1, 1000),
    "cifar10_resnet20": Recipe(partial(_resnet20, 8, Stem), 2 / 255, 1, 700),
    "cifar10_full_resnet20": Recipe(
        partial(_resnet20, 16, partial(nn.Conv2d, kernel_size=3, padding=1)), 0, 0, 600
    ),
}


def load(name: str) -> nn.Module:
    """The model of that name, trained now if it is not in the cache."""
    path = CACHE / f"{name}.safetensors"
    with seeded(0, name):
        model = RECIPES[name].build()
        if not path.exists():
            _train(model, RECIPES[name], *_split(name)[0])
            CACHE.mkdir(parents=True, exist_ok=True)
            save_file(model.state_dict(), path)
    model.load_state_dict(load_file(path))
    return model.eval()


def held_out(name: str) -> tuple[Tensor, Tensor]:
    """The training images that the model has not seen."""
    return _split(name)[1]


def _split(name: str) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    train, cut = published.dataset(name).train, -_HELD_OUT[name.partition("_")[0]]
    x, y = train.inputs(), train.y
    return (x[:cut], y[:cut]), (x[cut:], y[cut:])


def _train(model: nn.Module, recipe: Recipe, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=recipe.steps)
    for step in range(recipe.steps):
        rows = torch.randint(len(x), (_BATCH,))
        # A narrow net that meets the whole budget at once settles on one class.
        threat = Threat("linf", recipe.eps * min(1, 2.5 * step / recipe.steps))
        points = _pgd(model, x[rows], y[rows], threat, recipe.attack_steps)
        optimizer.zero_grad()
        F.cross_entropy(model(points), y[rows]).backward()
        optimizer.step()
        schedule.step()


def _pgd(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, steps: int) -> Tensor:
    points, length = threat.random_point(x), threat.eps * 2.5 / max(2, steps)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(points.requires_grad_()), y), points)
        points = threat.project(points.detach() + length * threat.norm.steepest(gradient), x)
    return points
