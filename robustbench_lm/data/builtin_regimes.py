"""The built-in regimes. Each changes exactly the share of labels that it states, or leaves examples out."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import BeforeValidator, Field
from torch import Generator, Tensor

from robustbench_lm import seeds
from robustbench_lm.config import default_batch_size
from robustbench_lm.config.schema import Rate
from robustbench_lm.data.regimes import LEFT_OUT, shuffled_ranks
from robustbench_lm.errors import InputError
from robustbench_lm.registry import register

Relabel = Callable[..., Tensor]
#: A row of a matrix may miss 1 by this much, as one that was rounded to two decimals does.
_ROUNDING = 0.021


def _change(y: Tensor, wrong: Tensor, rate: float, generator: Generator) -> Tensor:
    """Give its `wrong` label to exactly that share of the examples for which it differs."""
    order = torch.randperm(len(y), generator=generator)
    eligible = order[(wrong != y)[order]]
    chosen = eligible[: round(rate * len(eligible))]
    return y.index_put((chosen,), wrong[chosen])


@register.regime("symmetric")
def symmetric(*, rate: Rate) -> Relabel:
    """That share of the labels becomes a random other class. In a config: label_noise."""

    def relabel(y: Tensor, classes: int, generator: Generator) -> Tensor:
        wrong = (y + torch.randint(1, classes, y.shape, generator=generator)) % classes
        return _change(y, wrong, rate, generator)

    return relabel


@register.regime("asymmetric")
def asymmetric(*, rate: Rate, class_map: tuple[tuple[int, int], ...]) -> Relabel:
    """That share of some classes gets the class that each is paired with. In a config: asymmetric_noise."""

    def relabel(y: Tensor, classes: int, generator: Generator) -> Tensor:
        target = torch.arange(classes)
        for source, destination in class_map:
            target[source] = destination
        return _change(y, target[y], rate, generator)

    return relabel


@register.regime("file")
def file(*, labels: np.ndarray) -> Relabel:
    """Labels that are given for the whole training split. In a config: label_file."""
    return lambda index: torch.from_numpy(labels)[index]


@register.regime("instance")
def instance(*, rate: Rate) -> Relabel:
    """That share gets a wrong class that depends on the input (Xia et al. 2020). In a config: instance_noise.

    The class is drawn from softmax(x W) over the other classes, where each true class has a standard normal W.
    """

    def relabel(
        y: Tensor, inputs: Callable[[Tensor], Tensor], classes: int, generator: Generator, seed: int
    ) -> Tensor:
        shape, wrong = inputs(torch.arange(1)).shape[1:], torch.empty_like(y)
        for label in y.unique().tolist():
            weight = torch.randn(
                shape.numel(), classes, generator=seeds.generator(seed, "instance noise", label)
            )
            for rows in (y == label).nonzero()[:, 0].split(default_batch_size(shape)):
                scores = inputs(rows).flatten(1).double() @ weight.double()
                scores[:, label] = -torch.inf
                wrong[rows] = scores.softmax(1).multinomial(1, generator=generator)[:, 0]
        return _change(y, wrong, rate, generator)

    return relabel


def _as_matrix(rows: Any) -> np.ndarray:
    """Check that each row holds the shares of one class's labels, and scale away what rounding left."""
    try:
        matrix = np.array(rows, dtype=float)
    except (TypeError, ValueError):
        raise InputError("expected rows of numbers, all of one length") from None
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        raise InputError(f"expected a square matrix, not one of shape {matrix.shape}")
    if not (matrix >= 0).all():
        row, column = np.argwhere(~(matrix >= 0))[0]
        raise InputError(f"row {row + 1}, column {column + 1} is {matrix[row, column]:g}, which is no share")
    if (off := abs(matrix.sum(1) - 1) > _ROUNDING).any():
        transposed = (abs(matrix.sum(0) - 1) <= _ROUNDING).all()
        raise InputError(
            f"row {off.argmax() + 1} adds up to {matrix[off.argmax()].sum():g}, not 1. A row is a true class, "
            "and holds the share of it that gets each label. "
            + (
                "The columns add up to 1: transpose the matrix."
                if transposed
                else "Divide counts by their row's sum."
            )
        )
    return matrix / matrix.sum(1, keepdims=True)


@register.regime("transition")
def transition(*, matrix: Annotated[np.ndarray, BeforeValidator(_as_matrix)]) -> Relabel:
    """The share matrix[i][j] of class i gets the label j. In a config: transition_noise."""

    def relabel(y: Tensor, classes: int, generator: Generator) -> Tensor:
        if len(matrix) != classes:
            raise InputError(f"the matrix has {len(matrix)} rows, and there are {classes} classes")
        (order, ranks), given = shuffled_ranks(y, generator), y.clone()
        for label, shares in enumerate(torch.tensor(matrix)):
            members = y[order] == label
            # Evenly spaced points from a random start: each count is within one of its share, and right on average.
            start = torch.rand((), generator=generator, dtype=torch.float64)
            points = (ranks[members] + start) / members.sum()
            given[order[members]] = torch.searchsorted(shares.cumsum(0)[:-1], points, right=True)
        return given

    return relabel


@register.regime("imbalance")
def imbalance(*, ratio: Annotated[float, Field(gt=1)]) -> Relabel:
    """Long-tailed classes: sizes fall geometrically, and the first class is `ratio` times the last."""

    def relabel(y: Tensor, classes: int, generator: Generator) -> Tensor:
        shares = ratio ** -torch.linspace(0, 1, classes, dtype=torch.float64)
        sizes = (y.bincount(minlength=classes) / shares).min() * shares
        sizes = sizes.round().where(
            sizes > 1 - 1e-9, 0
        )  # less than one example is none, or the ratio would be off
        order, ranks = shuffled_ranks(y, generator)
        return y.index_fill(0, order[ranks >= sizes[y[order]]], LEFT_OUT)

    return relabel
