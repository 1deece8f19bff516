"""Small training sets, corrupted labels and validation splits. None depends on the method."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robustbench_lm.config import ValidationSettings
from robustbench_lm.data.dataset import Split
from robustbench_lm.seeds import generator


@dataclass(frozen=True)
class Regime:
    """One cell of a study: how many labelled examples there are, and how their labels are corrupted."""

    train_size: int
    noise_type: str = "none"  # none, symmetric, asymmetric, or file:COLUMN
    label_noise: float = 0.0
    class_map: tuple[tuple[int, int], ...] = ()
    labels: np.ndarray | None = None  # from a file, for the whole training split


@dataclass(frozen=True)
class TrainingSet:
    """What one training sees, and the true labels of `train` for measuring what it memorised."""

    train: Split
    true_labels: Tensor
    validation: Split | None


def _shuffled_ranks(y: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """A random order of the rows, and each one's position within its class in that order."""
    order = torch.randperm(len(y), generator=random)
    labels, by_class = y[order].sort(stable=True)
    ranks = torch.empty_like(order)
    ranks[by_class] = torch.arange(len(y)) - torch.searchsorted(labels, labels)
    return order, ranks


def balanced_subset(y: Tensor, count: int, random: torch.Generator) -> Tensor:
    """`count` rows, dealt from the classes in turn. Smaller subsets lie within larger ones."""
    order, ranks = _shuffled_ranks(y, random)
    return order[ranks.argsort(stable=True)[:count]].sort().values


def hold_out(y: Tensor, fraction: float, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows that stay and the `fraction` that is held out, in the same proportions in every class."""
    order, ranks = _shuffled_ranks(y, random)
    order = order[((ranks + 0.5) / y.bincount()[y[order]]).argsort(stable=True)]
    count = min(max(1, round(fraction * len(y))), len(y) - 1)
    return order[count:].sort().values, order[:count].sort().values


def corrupt(y: Tensor, regime: Regime, classes: int, random: torch.Generator) -> Tensor:
    """Labels under the regime's symmetric or asymmetric noise.

    Exactly the stated share of the eligible examples changes, and always to a wrong label.
    """
    if regime.class_map:
        target = torch.arange(classes)
        for source, destination in regime.class_map:
            target[source] = destination
        wrong = target[y]
    else:
        wrong = (y + torch.randint(1, classes, y.shape, generator=random)) % classes
    order = torch.randperm(len(y), generator=random)
    eligible = order[(wrong != y)[order]]
    chosen = eligible[: round(regime.label_noise * len(eligible))]
    return y.index_put((chosen,), wrong[chosen])


def training_set(
    full: Split, classes: int, regime: Regime, validation: ValidationSettings | None, seed: int
) -> TrainingSet:
    """Draw the subset and corrupt its labels. A validation split is held out of it, or of the whole before."""

    def labelled(rows: Tensor, purpose: str) -> tuple[Split, Split]:
        """Those rows with their true labels, and with the regime's."""
        clean = full.take(rows) if len(rows) < len(full) else full
        if regime.labels is not None:
            return clean, Split(clean.x, torch.from_numpy(regime.labels)[rows])
        return clean, Split(clean.x, corrupt(clean.y, regime, classes, generator(seed, purpose)))

    pool = torch.arange(len(full))
    if validation and validation.examples:
        pool, aside = hold_out(full.y, validation.examples / len(full), generator(seed, "validation"))
    rows = pool[balanced_subset(full.y[pool], regime.train_size, generator(seed, "subset"))]
    clean, noisy = labelled(rows, "label noise")
    if validation is None:
        return TrainingSet(noisy, clean.y, None)
    as_noisy = validation.labels == "noisy"
    if validation.fraction is None:
        clean_aside, noisy_aside = labelled(aside, "validation noise")
        return TrainingSet(noisy, clean.y, noisy_aside if as_noisy else clean_aside)
    kept, held = hold_out(clean.y, validation.fraction, generator(seed, "validation"))
    return TrainingSet(noisy.take(kept), clean.y[kept], (noisy if as_noisy else clean).take(held))
