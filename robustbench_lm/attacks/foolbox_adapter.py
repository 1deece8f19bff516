"""Foolbox's attacks: `fgsm`, `pgd`, `cw`, `ddn`, `deepfool`, and any other as `foolbox:NAME`."""

import inspect
import math
import os
import warnings
from collections.abc import Callable
from importlib.metadata import version
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from robustbench_lm.attacks.signatures import adopt_settings
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.errors import InputError, unknown
from robustbench_lm.registry import Component, Traits, add_family, register
from robustbench_lm.threat import NORMS, Bounds, Box, Threat, get_norm

_PGD = {"Linf": "LinfPGD", "L2": "L2PGD", "L1": "SparseL1DescentAttack"}
_GRADIENT_FREE = ("Noise", "Contrast", "Blur", "Boundary", "Inversion", "HopSkipJump", "Dataset", "Pointwise")


def _foolbox() -> ModuleType:
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")  # or the import fails where git is not installed
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import foolbox
    return foolbox


class _OnUnitBox(nn.Module):
    """The model on inputs in [0, 1], for which Foolbox's step sizes and first guesses are made."""

    def __init__(self, model: Target, bounds: Bounds) -> None:
        super().__init__()
        self.model, self.bounds, self.training = model, bounds, False
        self.span = bounds[1] - bounds[0]
        self.box: Box | None = None

    def to_unit(self, x: Tensor) -> Tensor:
        return x if self.bounds == (0, 1) else ((x - self.bounds[0]) / self.span).clamp(0, 1)

    def from_unit(self, x: Tensor) -> Tensor:
        return x if self.bounds == (0, 1) else x * self.span + self.bounds[0]

    def forward(self, x: Tensor) -> Tensor:
        x = self.from_unit(x)
        # Foolbox knows one range for all features, and would spend its budget on those that cannot move.
        return self.model(x.clamp(*self.box) if self.box and len(x) == len(self.box[0]) else x)


class _Sparing(_OnUnitBox):
    """For a minimum-norm attack that keeps its closest point: it skips the rows of `x` that are broken within eps."""

    def __init__(self, model: Target, threat: Threat, x: Tensor, y: Tensor) -> None:
        super().__init__(model, threat.bounds)
        self.threat, self.x, self.y = threat, x, y
        self.left = torch.arange(len(x), device=x.device)

    def forward(self, x: Tensor) -> Tensor:
        # A skipped row counts as classified rightly, so the attack keeps the point that it has.
        logits, rows = F.one_hot(self.y, self.model.classes).to(x) + 0 * x.flatten(1)[:, :1], self.left
        if not len(rows):
            return logits
        points = self.from_unit(x.index_select(0, rows))
        found = self.model(points)
        near = self.threat.norm.length(points.detach() - self.x[rows]) < 0.999 * self.threat.eps
        self.left = rows[~(near & self.model.crossed(found.detach(), self.y[rows]))]
        return logits.index_copy(0, rows, found)


def _adapt(choose: Callable[[Any, str], Any]) -> Attack:
    """Wrap the Foolbox attack that `choose(foolbox.attacks, "Linf")` makes. Its success flags are ignored."""

    def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
        foolbox, unit = _foolbox(), _OnUnitBox(model, threat.bounds)
        chosen = choose(foolbox.attacks, threat.norm.capitalize())
        if getattr(chosen, "abs_stepsize", None):  # which the user gave in the inputs' own units
            chosen.abs_stepsize /= unit.span
        fixed = isinstance(chosen, foolbox.attacks.base.FixedEpsilonAttack)
        budget = {"epsilon": threat.eps / unit.span} if fixed else {}

        def run(x: Tensor, y: Tensor) -> Tensor:
            unit.box = threat.box(x) if threat.constraints else None
            spares = not (fixed or threat.constraints or model.width) and math.isfinite(threat.eps)
            wrapped = foolbox.PyTorchModel(
                _Sparing(model, threat, x, y) if spares else unit, (0, 1), x.device
            )
            return chosen.run(wrapped, unit.to_unit(x), foolbox.Misclassification(y), **budget)

        points = model.in_batches(run, x, y)
        if not fixed:  # a search that finds nothing, such as CW's, hands back zeros
            failed = ~points.flatten(1).any(1)
            points[failed] = unit.to_unit(x[failed])
        return unit.from_unit(points)

    return attack


@register.attack("fgsm")
def fgsm() -> Attack:
    """One step on the cross-entropy (Goodfellow et al. 2015), from Foolbox."""
    return _adapt(lambda attacks, norm: getattr(attacks, f"{norm}FastGradientAttack")())


@register.attack("pgd")
def pgd(
    *, steps: PositiveInt = 20, step_size: PositiveFloat | None = None, random_start: bool = True
) -> Attack:
    """Projected descent on the cross-entropy (Madry et al. 2018), from Foolbox.

    `step_size` is a share of eps, by default 2.5 / steps. In L1 each step moves the steepest 1% of the
    coordinates (Tramer and Boneh 2019).
    """
    settings = {"steps": steps, "rel_stepsize": step_size or 2.5 / steps, "random_start": random_start}
    return _adapt(lambda attacks, norm: getattr(attacks, _PGD[norm])(**settings))


@register.attack("cw", norms=["l2"], minimum_norm=True)
def cw(
    *,
    steps: PositiveInt = 100,
    searches: PositiveInt = 5,
    step_size: PositiveFloat = 0.2,
    initial_c: PositiveFloat = 1.0,
    confidence: NonNegativeFloat = 0.0,
) -> Attack:
    """Carlini and Wagner 2017, from Foolbox: `searches` values of c, with `steps` Adam steps for each.

    Pixels at 0 or 1 start far out in tanh space, so a short run needs a large `step_size` to move them.
    """
    return _adapt(
        lambda attacks, _: attacks.L2CarliniWagnerAttack(
            searches, steps, step_size, confidence, initial_c, abort_early=False
        )
    )


@register.attack("ddn", norms=["l2"], minimum_norm=True)
def ddn(*, steps: PositiveInt = 100) -> Attack:
    """Decoupled direction and norm (Rony et al. 2019), from Foolbox."""
    return _adapt(lambda attacks, _: attacks.DDNAttack(steps=steps))


@register.attack("deepfool", norms=["linf", "l2"], minimum_norm=True)
def deepfool(*, steps: PositiveInt = 50) -> Attack:
    """DeepFool (Moosavi-Dezfooli et al. 2016), from Foolbox."""
    return _adapt(lambda attacks, norm: getattr(attacks, f"{norm}DeepFoolAttack")(steps=steps))


def _find(name: str) -> Component:
    foolbox = _foolbox()
    bases = foolbox.attacks.base
    known = {
        title: found
        for title, found in inspect.getmembers(foolbox.attacks, inspect.isclass)
        if issubclass(found, bases.FixedEpsilonAttack | bases.MinimizationAttack)
    }
    if name not in known:
        raise unknown("Foolbox attack", name, known)
    attack: Any = known[name]
    p = getattr(attack.distance, "p", None)
    if p is None and issubclass(attack, bases.FixedEpsilonAttack):
        p = 2 if "L2" in attack.__name__ else None
    minimum_norm = issubclass(attack, bases.MinimizationAttack)
    norms = tuple(norm for norm in NORMS if get_norm(norm).p == p)
    if not (norms or minimum_norm):
        raise InputError(f"foolbox:{name} has its budget in a norm other than {', '.join(NORMS)}")

    def factory(**settings: Any) -> Attack:
        return _adapt(lambda *_: attack(**settings))

    adopt_settings(factory, attack)
    traits = Traits(norms or NORMS, minimum_norm, any(word in name for word in _GRADIENT_FREE))
    return Component("attack", f"foolbox:{name}", factory, version("foolbox"), traits)


add_family("attack", "foolbox", _find)
