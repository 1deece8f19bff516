"""`evaluate` and `measure_margins`: the evaluation as two Python calls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.attacks import load_suite
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation.arguments import checked
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.evaluation.evaluator import measure_model
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.threat import Box, NormName, check_norm, parse_number

SuiteNames = str | Path | Iterable[str | Path]
#: Features by their positions, or a data frame's columns by their names.
Columns = Iterable[int | str]


@dataclass(frozen=True)
class Evaluation:
    """What the attacks found on N examples. Tensors are on the device of `x`."""

    norm: NormName
    eps: tuple[float, ...]
    #: bool [len(eps), N]: classified correctly, and no attack succeeded.
    robust: Tensor = field(repr=False)
    #: Like x: the closest adversarial example found within the largest eps, else the clean input.
    adversarial: Any = field(repr=False)
    #: bool [N]: the clean input is classified correctly.
    correct: Tensor = field(repr=False)
    #: `robust` as each compared attack, such as `fgsm` and `pgd`, would have it alone.
    by_attack: dict[str, Tensor] = field(repr=False)
    warnings: list[AuditWarning]
    #: Examples that went forwards and backwards through the model.
    forward_passes: int
    backward_passes: int
    #: bool [len(eps), N]: proved robust. None where nothing was proved, as for a network without `certify`.
    certified: Tensor | None = field(default=None, repr=False)
    #: For a data frame: what each column was taken for, and how far eps lets it move.
    notes: tuple[str, ...] = field(default=(), repr=False)

    @property
    def clean_accuracy(self) -> float:
        return self.correct.cpu().double().mean().item()

    @property
    def robust_accuracy(self) -> list[float]:
        """The worst case, for each eps."""
        return self.robust.cpu().double().mean(1).tolist()

    @property
    def certified_accuracy(self) -> list[float] | None:
        """For each eps. The true robust accuracy lies between this and `robust_accuracy`."""
        return None if self.certified is None else self.certified.cpu().double().mean(1).tolist()


@dataclass(frozen=True)
class Margins:
    """Each example's distance to the decision boundary [N]. A misclassified example has margin 0."""

    norm: NormName
    #: The distance to `adversarial`; infinite where no misclassified point was found.
    upper: Tensor = field(repr=False)
    #: The first-order estimate, which is neither bound.
    estimate: Tensor = field(repr=False)
    #: The largest radius proved safe. Where nothing was proved it is 0, or NaN if `certify` asked for a proof.
    lower: Tensor = field(repr=False)
    adversarial: Any = field(repr=False)
    warnings: list[AuditWarning]
    forward_passes: int
    backward_passes: int
    notes: tuple[str, ...] = field(default=(), repr=False)


def evaluate(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    norm: str = "linf",
    eps: float | str | Iterable[float | str],
    suite: SuiteNames = "standard",
    seed: int = 0,
    bounds: Box | None = None,
    batch_size: int | None = None,
    certify: bool = False,
    exact_seconds: float | None = None,
    fixed: Columns = (),
    integer: Columns = (),
    continuous: Columns = (),
    categorical: Iterable[Columns] = (),
    train_data: Any = None,
    threshold: float | None = None,
    surrogate: nn.Module | None = None,
) -> Evaluation:
    """Attack `model` on the inputs `x` [N, ...], which lie within `bounds`, with labels `y` [N].

    `x` may instead be a torch Dataset of (input, label) pairs, with `y` left out. `certify` also proves what it
    can. `exact_seconds` implies it, and gives a solver that long for each example and eps left open. Linear
    models and trees are always solved exactly, and this only changes their time limit.

    `model` may also be a function of NumPy arrays, or an estimator in the style of scikit-learn. `surrogate` is a
    similar network, whose gradients serve a model without any.

    `bounds` are two numbers, by default 0 and 1, or two tensors shaped like one input. `fixed` and `integer` list the
    positions of the features that cannot change and of those that are whole numbers, and `categorical` those of each
    one-hot group. With a `threshold`, a model of two classes answers the second from that probability on.

    A data frame `x` is treated as `eval` treats a table. Its values tell the columns' types, which these lists and
    `continuous` override by name. Without `bounds`, eps is a share of each column's range in `train_data`, or in `x`.

    It runs on the model's device. The model, its gradients and the global random state are left as they were.
    """
    known, grid = check_norm(norm), _budgets(eps)
    columns = {"fixed": fixed, "integer": integer, "continuous": continuous, "categorical": categorical}
    model, description, given = checked(
        model, x, y, bounds, columns, train_data, threshold, surrogate, batch_size
    )
    data, box, constraints = given.data, given.bounds, given.constraints
    protocol = Protocol(
        load_suite(suite), {known: grid}, (), box, batch_size, certify, exact_seconds, constraints=constraints
    )
    found = measure_model(model, data, protocol, seed=seed, description=description)
    device, budgets = data.x.device, torch.tensor(grid, dtype=torch.float64)[:, None]
    beyond = (found.distance[known] > max(grid)).to(device)
    adversarial = found.adversarial[known].to(device).clone()
    adversarial[beyond] = data.inputs(beyond)
    return Evaluation(
        norm=known,
        eps=grid,
        robust=(found.distance[known] > budgets).to(device),
        adversarial=given.like_x(adversarial),
        correct=found.prediction.to(device) == data.y,
        by_attack={name: (distance > budgets).to(device) for (name, _), distance in found.alone.items()},
        warnings=[*found.warnings, *given.advice],
        forward_passes=found.forwards,
        backward_passes=found.backwards,
        certified=(found.lower[known] > budgets).to(device) if found.lower else None,
        notes=given.notes({known: grid}),
    )


def measure_margins(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    norm: str = "l2",
    suite: SuiteNames = "standard",
    seed: int = 0,
    bounds: Box | None = None,
    batch_size: int | None = None,
    certify: bool = False,
    exact_seconds: float | None = None,
    fixed: Columns = (),
    integer: Columns = (),
    continuous: Columns = (),
    categorical: Iterable[Columns] = (),
    train_data: Any = None,
    threshold: float | None = None,
    surrogate: nn.Module | None = None,
) -> Margins:
    """Find each example's closest misclassified point. The arguments are those of `evaluate`."""
    known = check_norm(norm)
    columns = {"fixed": fixed, "integer": integer, "continuous": continuous, "categorical": categorical}
    model, description, given = checked(
        model, x, y, bounds, columns, train_data, threshold, surrogate, batch_size
    )
    data, box, constraints = given.data, given.bounds, given.constraints
    protocol = Protocol(
        load_suite(suite), {}, (known,), box, batch_size, certify, exact_seconds, constraints=constraints
    )
    found, device = measure_model(model, data, protocol, seed=seed, description=description), data.x.device
    upper = found.distance[known].float().to(device)
    return Margins(
        norm=known,
        upper=upper,
        estimate=found.estimate[known].to(device),
        lower=found.lower[known].float().to(device)
        if found.lower
        else torch.full_like(upper, math.nan if certify else 0),
        adversarial=given.like_x(found.adversarial[known].to(device)),
        warnings=[*found.warnings, *given.advice],
        forward_passes=found.forwards,
        backward_passes=found.backwards,
        notes=given.notes({known: ()}),
    )


def _budgets(eps: Any) -> tuple[float, ...]:
    values = [eps] if isinstance(eps, str) or np.ndim(eps) == 0 else list(eps)
    if not values:
        raise InputError("eps needs at least one value")
    return tuple(float(value) if isinstance(value, Tensor) else parse_number(str(value)) for value in values)
