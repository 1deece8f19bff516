"""`evaluate` and `measure_margins`: the evaluation as two Python calls."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.attacks import load_suite
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation.arguments import checked
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.evaluation.classifier import switched_off
from robustbench_lm.evaluation.evaluator import measure_model
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.smoothing import l2_share
from robustbench_lm.stats import SMOOTHING_ALPHA
from robustbench_lm.threat import Box, NormName, check_norm, parse_number, threat_and_norm
from robustbench_lm.threat_models import threat_name

SuiteNames = str | Path | Iterable[str | Path]
#: Features by their positions, or a data frame's columns by their names.
Columns = Iterable[int | str]


@dataclass(frozen=True)
class Evaluation:
    """What the attacks found on N examples. Tensors are on the device of `x`."""

    threat: str
    #: The threat's levels.
    eps: tuple[float, ...]
    #: bool [len(eps), N]: classified correctly, and no attack succeeded. For a mean of threats, the share of them.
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
    #: What was done to the model, and for a data frame what each column was taken for and how far it may move.
    notes: tuple[str, ...] = field(default=(), repr=False)
    #: For a mean of threats, each one's `robust`.
    by_threat: dict[str, Tensor] = field(default_factory=dict, repr=False)
    #: For corruptions: the accuracy at each severity alone, whatever happens at milder ones.
    corrupted_accuracy: list[float] | None = field(default=None, repr=False)
    #: For a random model, whose other figures are those of its vote.
    single_draw_accuracy: float | None = field(default=None, repr=False)
    #: For a smoothed classifier's certificates: bool [N], where it abstains; each L2 radius [N]; and their confidence.
    abstained: Tensor | None = field(default=None, repr=False)
    radius: Tensor | None = field(default=None, repr=False)
    confidence: float | None = field(default=None, repr=False)

    @property
    def norm(self) -> str | None:
        """The threat, if it is a norm."""
        return threat_and_norm(self.threat)["norm"]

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
    threat: str | None = None,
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
    draws: int | None = None,
    smooth: float | None = None,
) -> Evaluation:
    """Attack `model` on the inputs `x` [N, ...], which lie within `bounds`, with labels `y` [N].

    `threat` names any registered threat, and `eps` then holds its levels. By default it is the `norm`.

    A model that is random is scored by its majority vote, which starts with `draws` draws. With `smooth`, the model is
    put behind Gaussian noise of that deviation, and `certify` then gives Cohen et al.'s certificate.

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
    name, grid = threat_name(threat) if threat else check_norm(norm), _budgets(eps)
    if check_norm(norm) not in ("linf", name):
        raise InputError(f"give a norm or a threat, not both {norm} and {threat}")
    columns = {"fixed": fixed, "integer": integer, "continuous": continuous, "categorical": categorical}
    notes = switched_off(model) if isinstance(model, nn.Module) else []
    model, description, given = checked(
        model, x, y, bounds, columns, train_data, threshold, surrogate, batch_size
    )
    data, box, constraints = given.data, given.bounds, given.constraints
    voting: dict[str, Any] = {"constraints": constraints, "draws": draws, "smooth": smooth}
    protocol = Protocol(
        load_suite(suite), {name: grid}, (), box, batch_size, certify, exact_seconds, **voting
    )
    found = measure_model(model, data, protocol, seed=seed, description=description)
    device, levels = data.x.device, torch.tensor(grid, dtype=torch.float64)[:, None]
    each = {member: (distance > levels).to(device) for member, distance in found.distance.items()}
    robust = each[name] if name in each else torch.stack(list(each.values())).double().mean(0)
    least, source = torch.stack(list(found.distance.values())).min(0)
    adversarial = data.inputs().clone()
    for number, points in enumerate(found.adversarial.values()):
        chosen = (source == number) & (least <= max(grid))
        adversarial[chosen.to(device)] = points[chosen].to(device)
    certified = (found.lower[name] > levels).to(device) if found.lower else None
    fitted = protocol.fitted(data.input_shape).get(name)
    if fitted and fitted.exhaustive and found.single_draw_accuracy is None:
        certified = robust
    evaluation = Evaluation(
        threat=name,
        eps=grid,
        robust=robust,
        adversarial=given.like_x(adversarial),
        correct=found.prediction.to(device) == data.y,
        by_attack={attack: (distance > levels).to(device) for (attack, _), distance in found.alone.items()},
        warnings=[*found.warnings, *given.advice],
        forward_passes=found.forwards,
        backward_passes=found.backwards,
        certified=certified,
        notes=(*notes, *given.notes({name: grid})),
        by_threat={} if name in each else each,
        corrupted_accuracy=[
            fmean(found.at_level[member, level].double().mean() for member in each) for level in grid
        ]
        if found.at_level
        else None,
        single_draw_accuracy=found.single_draw_accuracy,
    )
    if found.abstained is None:
        return evaluation
    radius = found.lower[name] / l2_share(name, math.prod(data.input_shape))
    return replace(
        evaluation,
        abstained=found.abstained.to(device),
        radius=radius.to(device),
        confidence=1 - SMOOTHING_ALPHA,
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
    draws: int | None = None,
    smooth: float | None = None,
) -> Margins:
    """Find each example's closest misclassified point. The arguments are those of `evaluate`."""
    known, notes = check_norm(norm), switched_off(model) if isinstance(model, nn.Module) else []
    columns = {"fixed": fixed, "integer": integer, "continuous": continuous, "categorical": categorical}
    model, description, given = checked(
        model, x, y, bounds, columns, train_data, threshold, surrogate, batch_size
    )
    data, box, constraints = given.data, given.bounds, given.constraints
    voting: dict[str, Any] = {"constraints": constraints, "draws": draws, "smooth": smooth}
    protocol = Protocol(load_suite(suite), {}, (known,), box, batch_size, certify, exact_seconds, **voting)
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
        notes=(*notes, *given.notes({known: ()})),
    )


def _budgets(eps: Any) -> tuple[float, ...]:
    values = [eps] if isinstance(eps, str) or np.ndim(eps) == 0 else list(eps)
    if not values:
        raise InputError("eps needs at least one value")
    return tuple(float(value) if isinstance(value, Tensor) else parse_number(str(value)) for value in values)
