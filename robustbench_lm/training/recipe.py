"""Make the optimiser, the schedule, dropout and augmentation from the `train` settings."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from robustbench_lm.config.training import Augmentation, TrainSettings, name_and_settings
from robustbench_lm.errors import InputError, located, unknown, user_code
from robustbench_lm.hooks import Hook
from robustbench_lm.models import head_of
from robustbench_lm.registry import Kind, Spec, component, components
from robustbench_lm.training import optimizers, schedules  # noqa: F401  (they register the built-ins)

#: For each kind of part: its first argument, the `train` settings that it may name, and its other keywords.
_ARGUMENTS = {
    "optimizer": ("parameters", ("lr", "momentum", "weight_decay", "nesterov"), ("model", "nets")),
    "schedule": ("progress", ("milestones",), ()),
    "augmentation": ("x", (), ("y", "progress")),
}
_DEFAULTS = TrainSettings()


class Part:
    """A built optimiser factory, schedule or augmentation, which is given the settings that it names."""

    def __init__(self, spec: Spec, built: Any, settings: TrainSettings) -> None:
        first, own, others = _ARGUMENTS[spec.kind]
        self.what = f"the {spec.kind} {spec.name!r}"
        unnamed = [name for name in own if name != "nesterov" or settings.nesterov]
        self.hook = Hook(built, self.what, (*own, *others), positional=(first,), unnamed=unnamed)
        fixed = getattr(built, "keywords", {})  # by functools.partial
        self.hook.keywords = [name for name in self.hook.keywords if name not in fixed]
        self.settings = {name: getattr(settings, name) for name in own}
        for name, value in self.settings.items():
            if name not in self.hook.keywords and value != getattr(_DEFAULTS, name):
                raise InputError(f"train.{name} does not apply to {self.what}")

    def optimizer(self, parameters: Sequence[Tensor], nets: Sequence[nn.Module]) -> optim.Optimizer:
        """The optimiser of those weights. `nets` are the model and any copies of it that are trained."""
        with user_code(self.what):
            made = self.hook(list(parameters), **self.settings, model=nets[0], nets=nets)
        if not isinstance(made, optim.Optimizer):
            raise InputError(f"{self.what} must give a torch.optim.Optimizer, not {type(made).__name__}")
        return made

    def share(self, progress: float) -> float:
        """The share of the learning rate that a schedule gives."""
        share = self.hook(progress, **self.settings)
        if not (hasattr(share, "__float__") and 0 <= share < math.inf):
            raise InputError(
                f"{self.what} must give a number of at least 0, and at {progress:g} gives {share}"
            )
        return float(share)

    def augmented(self, x: Tensor, y: Tensor, progress: float) -> Tensor:
        changed = self.hook(x.contiguous(), y=y, progress=progress)
        if not (isinstance(changed, Tensor) and (changed.shape, changed.dtype) == (x.shape, x.dtype)):
            raise InputError(f"{self.what} must give one tensor with the batch's shape and dtype")
        return changed


class Recipe:
    """The parts that the settings name, built for one training."""

    def __init__(self, settings: TrainSettings) -> None:
        self.settings, specs = settings.without_length(), _specs(settings)
        parts = [Part(spec, spec.build(), self.settings) for spec in specs]
        self.optimizer, self.schedule, *self.augmentations = parts
        self.plug_ins = [p.hook.function for p, spec in zip(parts, specs, strict=True) if _is_plug_in(spec)]

    def set_rate(self, optimizer: optim.Optimizer, progress: float) -> None:
        """Scale each group's own first learning rate by the schedule."""
        share = self.schedule.share(progress)
        for group in (group for group in optimizer.param_groups if "lr" in group):
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * share

    def augmented(self, x: Tensor, y: Tensor, progress: float) -> Tensor:
        x = augment(x, self.settings.augment)
        for part in self.augmentations:
            x = part.augmented(x, y, progress)
        return x


def _specs(settings: TrainSettings) -> list[Spec]:
    """The optimiser, the schedule, and then each registered augmentation."""
    named: list[tuple[Kind, str, dict[str, Any]]] = [
        ("optimizer", *name_and_settings(settings.optimizer)),
        ("schedule", *name_and_settings(settings.schedule)),
    ]
    for name, own in settings.augment.registered.items():
        if name not in (known := components("augmentation")):
            raise unknown("train.augment key", name, ["shift", "flip", *known])
        named.append(("augmentation", name, own))
    specs = []
    for kind, name, own in named:
        with located(f"train.augment.{name}" if kind == "augmentation" else f"train.{kind}"):
            specs.append(component(kind, name).resolve(own))
    return specs


def _is_plug_in(spec: Spec) -> bool:
    return not component(spec.kind, spec.name).built_in


def specs_of(settings: TrainSettings) -> list[Spec]:
    """The plug-ins that the settings name. A setting that does not apply to a built-in part is refused."""
    specs = _specs(settings)
    for spec in (spec for spec in specs if not _is_plug_in(spec)):
        Part(spec, spec.build(), settings)
    return list(filter(_is_plug_in, specs))


def try_out(spec: Spec, built: Any, net: Callable[[], nn.Module], x: Tensor, y: Tensor) -> Iterator[Tensor]:
    """Use a part briefly, and yield what it computes. `net` gives an untrained model."""
    part, moments = Part(spec, built, _DEFAULTS), [step / 20 for step in range(20)]
    if spec.kind == "schedule":
        yield torch.tensor(list(map(part.share, moments)))
    elif spec.kind == "augmentation":
        yield from (part.augmented(x.clone(), y, progress) for progress in moments[::6])
    else:
        yield _step_sizes(part, net().eval(), x, y)


def _step_sizes(part: Part, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """How far two steps of the optimiser move each weight tensor."""
    weights = list(model.parameters())
    optimizer, start = part.optimizer(weights, [model]), [weight.detach().clone() for weight in weights]

    def gradients() -> Any:
        model.zero_grad()
        (mean := F.cross_entropy(model(x), y)).backward()
        return mean

    for _ in range(2):
        gradients()
        optimizer.step(*([gradients] if needs_closure(optimizer) else []))
    return torch.stack(
        [(weight.detach() - first).norm() for weight, first in zip(weights, start, strict=True)]
    )


def needs_closure(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` must be given a function that computes the gradients again, as that of L-BFGS must."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def feature_dropout(model: nn.Module, rate: float) -> AbstractContextManager[Any]:
    """In the block, drop that share of the head's inputs whenever the model is in train mode."""

    def drop(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return F.dropout(inputs[0], rate, head.training)

    return head_of(model).register_forward_pre_hook(drop) if rate else nullcontext()


def augment(x: Tensor, settings: Augmentation) -> Tensor:
    """Shift and flip each image of [N, C, H, W] on its own, on the device. Shifts bring in black."""
    if not (settings.shift or settings.flip):
        return x
    if x.ndim != 4:
        raise InputError("train.augment needs images")
    count, _, height, width = x.shape
    top, left = torch.randint(2 * settings.shift + 1, (2, count, 1), device=x.device)
    rows, columns = top + torch.arange(height, device=x.device), left + torch.arange(width, device=x.device)
    if settings.flip:
        columns = columns.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1))
    images = torch.arange(count, device=x.device)[:, None, None]
    return F.pad(x, [settings.shift] * 4)[images, :, rows[:, :, None], columns[:, None, :]].movedim(3, 1)
