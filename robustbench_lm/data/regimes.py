"""Small training sets, corrupted labels and validation splits. None depends on the method."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from robustbench_lm.config import ValidationSettings
from robustbench_lm.data.split import Split, as_tensor
from robustbench_lm.errors import InputError, user_code
from robustbench_lm.hooks import Hook
from robustbench_lm.registry import Spec
from robustbench_lm.seeds import generator, seeded

#: The label that a regime gives to an example that is not to be trained on.
LEFT_OUT = -1


@dataclass(frozen=True)
class Regime:
    """One condition of a study: how many examples are drawn, and the registered regime that then labels them."""

    train_size: int
    noise_type: str = "none"
    label_noise: float = 0.0
    spec: Spec | None = None


@dataclass(frozen=True)
class TrainingSet:
    """What one training sees. `true_labels` are those of `train`, and `index` its rows in the training split."""

    train: Split
    true_labels: Tensor
    validation: Split | None
    index: Tensor


class Labelled(NamedTuple):
    """Rows of the training split, and the labels that they are given."""

    rows: Tensor
    labels: Tensor

    def take(self, positions: Tensor) -> "Labelled":
        return Labelled(self.rows[positions], self.labels[positions])


def shuffled_ranks(y: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """A random order of the rows, and each one's position within its class in that order."""
    order = torch.randperm(len(y), generator=random)
    labels, by_class = y[order].sort(stable=True)
    ranks = torch.empty_like(order)
    ranks[by_class] = torch.arange(len(y)) - torch.searchsorted(labels, labels)
    return order, ranks


def balanced_subset(y: Tensor, count: int, random: torch.Generator) -> Tensor:
    """`count` rows, dealt from the classes in turn. Smaller subsets lie within larger ones."""
    order, ranks = shuffled_ranks(y, random)
    return order[ranks.argsort(stable=True)[:count]].sort().values


def hold_out(y: Tensor, fraction: float, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows that stay and the `fraction` that is held out, in the same proportions in every class."""
    order, ranks = shuffled_ranks(y, random)
    order = order[((ranks + 0.5) / y.bincount()[y[order]]).argsort(stable=True)]
    count = min(max(1, round(fraction * len(y))), len(y) - 1)
    return order[count:].sort().values, order[:count].sort().values


def relabelled(spec: Spec, full: Split, rows: Tensor, classes: int, seed: int, purpose: str) -> Tensor:
    """The labels that a regime gives to those rows, with `LEFT_OUT` for any that it drops."""
    offered = {
        "x": lambda: full.inputs(rows),
        "y": lambda: full.y[rows],
        "inputs": lambda: lambda positions: full.inputs(rows[positions]),
        "index": rows.clone,
        "classes": lambda: classes,
        "generator": lambda: generator(seed, purpose),
        "seed": lambda: seed,
    }
    with user_code(f"regime {spec.name}"), seeded(seed, "regime", purpose):
        given = as_tensor(Hook(spec.build(), "it", offered).call_lazily(offered), "its result").cpu()
        if given.shape != rows.shape or given.is_floating_point() or given.dtype == torch.bool:
            raise InputError(
                f"expected a whole number for each of the {len(rows):,} labels, "
                f"not {given.dtype} of shape {tuple(given.shape)}"
            )
        if len(bad := (given := given.long())[(given < LEFT_OUT) | (given >= classes)]):
            raise InputError(
                f"the label {int(bad[0])} is not from 0 to {classes - 1}, nor {LEFT_OUT} for left out"
            )
    return given


def draw(
    full: Split, classes: int, regime: Regime, validation: ValidationSettings | None, seed: int
) -> tuple[Labelled, Labelled | None]:
    """Draw the subset and label it. A validation part is held out of it, or of the whole before."""

    def labelled(rows: Tensor, purpose: str) -> Labelled:
        spec = regime.spec
        return Labelled(rows, relabelled(spec, full, rows, classes, seed, purpose) if spec else full.y[rows])

    pool = torch.arange(len(full))
    if validation and validation.examples:
        pool, aside = hold_out(full.y, validation.examples / len(full), generator(seed, "validation"))
    train = labelled(
        pool[balanced_subset(full.y[pool], regime.train_size, generator(seed, "subset"))], "label noise"
    )
    train = train.take(train.labels != LEFT_OUT)
    if validation is None:
        return train, None
    if validation.fraction is None:
        held = labelled(aside, "validation noise")
    else:
        train, held = map(
            train.take, hold_out(full.y[train.rows], validation.fraction, generator(seed, "validation"))
        )
    # What was set aside stays whole, and keeps its true label where the regime would leave it out.
    noisy = (held.labels != LEFT_OUT) & (validation.labels == "noisy")
    return train, Labelled(held.rows, held.labels.where(noisy, full.y[held.rows]))


def training_set(
    full: Split, classes: int, regime: Regime, validation: ValidationSettings | None, seed: int
) -> TrainingSet:
    def split(part: Labelled) -> Split:
        return Split(full.x[part.rows] if len(part.rows) < len(full) else full.x, part.labels)

    train, held = draw(full, classes, regime, validation, seed)
    return TrainingSet(split(train), full.y[train.rows], split(held) if held else None, train.rows)
