"""Any attack of torchattacks, as `torchattacks:NAME`."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.attacks.signatures import adopt_settings
from robustbench_lm.attacks.target import Attack, Target
from robustbench_lm.errors import missing_extra, unknown
from robustbench_lm.registry import Component, Traits, add_family
from robustbench_lm.threat import NormName, Threat

_SUPPLIED = ("model", "eps", "norm", "seed", "n_classes", "verbose")
_L2_ONLY = ("CW", "DeepFool", "PGDL2", "PGDRSL2")
_ALSO_L1 = ("FAB", "EADL1", "EADEN")
_GRADIENT_FREE = ("Square", "SPSA", "GN", "OnePixel", "Pixle")


class _UnitImages(nn.Module):
    """The model on images in [0, 1], which is all that torchattacks knows. Other inputs fill a padded square."""

    def __init__(self, model: Target, like: Tensor, threat: Threat) -> None:
        super().__init__()
        self.model, self.shape, self.training = model, like.shape[1:], False
        self.low, self.span = threat.bounds[0], threat.bounds[1] - threat.bounds[0]
        # The library takes its device from the first parameter, and a model need not have one.
        self.anchor = nn.Parameter(like.new_zeros(()), requires_grad=False)

    def to_images(self, x: Tensor) -> Tensor:
        x = ((x - self.low) / self.span).contiguous()
        if x.ndim == 4:
            return x
        side = max(6, math.ceil(math.sqrt(self.shape.numel())))
        return F.pad(x.flatten(1), (0, side**2 - self.shape.numel()), value=0.5).view(-1, 1, side, side)

    def from_images(self, images: Tensor) -> Tensor:
        if len(self.shape) != 3:
            images = images.flatten(1)[:, : self.shape.numel()].reshape(-1, *self.shape)
        return images if (self.low, self.span) == (0, 1) else images * self.span + self.low

    def forward(self, images: Tensor) -> Tensor:
        return self.model(self.from_images(images))


def _make(library: Any, name: str, settings: dict[str, Any], model: _UnitImages, threat: Threat) -> Any:
    classes = model.model.classes
    if name == "APGDT" and classes < 4:  # targeted DLR needs four classes
        name, settings = "APGD", {**settings, "loss": "dlr"}
    if settings.get("loss") == "dlr" and classes < 3:
        settings = {**settings, "loss": "ce"}
    eps = threat.eps / model.span
    supplied = {
        "eps": eps,
        "norm": threat.norm.capitalize(),
        "seed": int(torch.randint(2**31, ())),
        "n_classes": min(classes, 10),  # the label and nine targets
    }
    accepted = inspect.signature(getattr(library, name)).parameters
    if "alpha" in settings and settings["alpha"] is None:
        settings = {
            **settings,
            "alpha": (min(1, 2.5 / settings["steps"]) if "steps" in settings else 1.25) * eps,
        }
    if "max_epsilon" in settings:  # PIFGSM's name for eps
        settings = {**settings, "max_epsilon": settings["max_epsilon"] or eps}
    return getattr(library, name)(model, **settings, **{k: v for k, v in supplied.items() if k in accepted})


def _find(name: str) -> Component:
    try:
        import torchattacks
    except ImportError:
        raise missing_extra(f"torchattacks:{name}", "torchattacks", "torchattacks==3.5.1") from None
    known = dict(inspect.getmembers(torchattacks, inspect.isclass))
    if name not in known:
        raise unknown("torchattacks attack", name, known)
    accepted = inspect.signature(known[name]).parameters

    def factory(**settings: Any) -> Attack:
        def attack(model: Target, x: Tensor, y: Tensor, *, threat: Threat) -> Tensor:
            unit = _UnitImages(model, x, threat)
            chosen = _make(torchattacks, name, settings, unit, threat)
            return model.in_batches(lambda x, y: unit.from_images(chosen(unit.to_images(x), y)), x, y)

        return attack

    # The library's default step ignores eps, so an unset `alpha` is derived from it.
    derived = ["alpha"] if {"alpha", "eps"} <= set(accepted) else []
    derived += ["max_epsilon"] * ("max_epsilon" in accepted)
    adopt_settings(factory, known[name], supplied=_SUPPLIED, optional=derived)
    minimum_norm = not {"eps", "max_epsilon"} & set(accepted)
    either = "norm" in accepted or (minimum_norm and name not in _L2_ONLY)
    norms: tuple[NormName, ...] = ("linf", "l2") if either else ("l2",) if name in _L2_ONLY else ("linf",)
    traits = Traits((*norms, "l1") if name in _ALSO_L1 else norms, minimum_norm, name in _GRADIENT_FREE)
    return Component("attack", f"torchattacks:{name}", factory, torchattacks.__version__, traits)


add_family("attack", "torchattacks", _find)
