"""Call a loss and its hooks on a model, and check what they return."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.hooks import Hook
from robustbench_lm.models.classifier import Classifier

_KEYWORDS = {
    "prepare": ("examples", "classes", "class_counts", "noise_rate"),
    "after_step": ("progress",),
    "finish": (),
}


@dataclass(frozen=True)
class LabelCounts:
    """What `prepare` may be told of a training set: each class's count of labels, and the share that is wrong."""

    class_counts: tuple[int, ...]
    noise_rate: float = 0.0

    @classmethod
    def of(cls, y: Tensor, classes: int = 0, noise_rate: float = 0.0) -> "LabelCounts":
        return cls(tuple(y.bincount(minlength=classes).tolist()), noise_rate)


class LossHooks:
    """A loss, which is a function or a module, with whichever of `prepare`, `after_step` and `finish` it has."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss
        self.forward = Hook(
            loss, "the loss", ("progress", "index"), positional=("model", "x", "y"), unnamed=("progress",)
        )
        self.hooks = {
            name: Hook(function, f"the loss's {name}", offered, positional=("model",))
            for name, offered in _KEYWORDS.items()
            if (function := getattr(loss, name, None)) is not None
        }

    def asks_for(self, keyword: str) -> bool:
        return any(keyword in hook.keywords for hook in (self.forward, *self.hooks.values()))

    def is_told_noise_rate(self) -> bool:
        """Whether `prepare` gets the true share of wrong labels. A loss that names it can still decline."""
        return self.asks_for("noise_rate") and getattr(self.loss, "wants_true_noise_rate", True)

    def parameters(self) -> list[nn.Parameter]:
        """The loss's weights that the loop trains now: those of a module, but for the `self_trained`."""
        held, own = self.loss.parameters() if isinstance(self.loss, nn.Module) else (), self.self_trained()
        return [weight for weight in held if weight.requires_grad and weight not in own]

    def self_trained(self) -> set[Tensor]:
        """The weights for which the loss holds an optimiser of its own, however deep in its attributes or closures."""
        optimizers = (held for held in _held_by(self.loss) if issubclass(type(held), torch.optim.Optimizer))
        return {weight for own in optimizers for group in own.param_groups for weight in group["params"]}

    def is_built_in(self) -> bool:
        """Whether no code of a user's runs in the loss or in its hooks."""
        functions = [
            getattr(hook.function, "forward", hook.function) for hook in (self.forward, *self.hooks.values())
        ]
        modules = [getattr(function, "__globals__", {}).get("__name__", "") for function in functions]
        modules += [type(self.loss).__module__] if isinstance(self.loss, nn.Module) else []
        return all(module.startswith("robustbench_lm.") for module in modules)

    def prepare(self, model: nn.Module, labels: LabelCounts) -> None:
        counts = labels.class_counts
        rate = labels.noise_rate if self.is_told_noise_rate() else None
        told = {"examples": sum(counts), "classes": len(counts), "noise_rate": rate}
        self._in_place("prepare", model, class_counts=torch.tensor(counts), **told)

    def values(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float, index: Tensor) -> Tensor:
        return one_per_example(self.forward(model, x, y, progress=progress, index=index), y)

    def after_step(self, model: nn.Module, *, progress: float) -> None:
        self._in_place("after_step", model, progress=progress)

    def finish(self, model: nn.Module) -> nn.Module:
        """The model to be scored and saved."""
        if "finish" not in self.hooks:
            return model
        finished = self.hooks["finish"](model)
        if not isinstance(finished, nn.Module):
            raise InputError(
                f"the loss's finish must return the model to be scored, not {type(finished).__name__}"
            )
        if isinstance(model, Classifier) and _lacks_normalisation(finished, model):
            raise InputError(
                "the loss's finish returned the network without its input normalisation. "
                "Change model.net and return the model, or return a module that calls the model."
            )
        return finished

    @torch.enable_grad()
    def rehearse(self, model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
        """Go through a training's first and last step without an optimiser, and return the finished model.

        What a loss makes on first use then exists. It must have been prepared.
        """
        for before, after in ((0.0, 0.01), (0.99, 1.0)):
            index = torch.arange(len(y), device=y.device)
            model.zero_grad()
            if (values := self.values(model, x.clone(), y, progress=before, index=index)).requires_grad:
                values.mean().backward()
            self.after_step(model, progress=after)
        model.zero_grad()
        return self.finish(model)

    def _in_place(self, name: str, model: nn.Module, **keywords: Any) -> None:
        result = self.hooks[name](model, **keywords) if name in self.hooks else None
        if isinstance(result, nn.Module) and result not in (model, self.loss) and model in result.modules():
            raise InputError(
                f"the loss's {name} returned a new model, which only finish can do; change the model in place"
            )


def _held_by(root: Any) -> Iterator[Any]:
    """Every object that `root` refers to, directly or not, short of classes and modules' globals."""
    seen, waiting = {}, [root]
    while waiting:
        if id(held := waiting.pop()) in seen or issubclass(
            type(held), type | ModuleType | FrameType | Tensor
        ):
            continue
        seen[id(held)] = held
        yield held
        waiting += [held.__closure__, vars(held)] if type(held) is FunctionType else gc.get_referents(held)


def one_per_example(values: Any, y: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != y.shape:
        raise InputError('a loss must return one value per example; use reduction="none"')
    return values


def structure(model: nn.Module) -> list[Any]:
    """A model's layers and the shapes of its weights. Types go by name, since a plug-in may define them anew."""
    layers = [(name, type(module).__qualname__) for name, module in model.named_modules()]
    return [*layers, *((name, value.shape) for name, value in model.state_dict().items())]


def _lacks_normalisation(finished: nn.Module, model: Classifier) -> bool:
    """Whether it is made of the model's network, or is a copy of that, and would give it raw inputs."""
    if any(
        kept.shape == model.std.shape and kept.to(model.std).allclose(model.std)
        for kept in finished.buffers()
    ):
        return False
    shared = set(finished.parameters()) & set(model.net.parameters())
    return bool(shared) or any(structure(part) == structure(model.net) for part in finished.modules())
