"""Reach inside any module: its named layers, its head, and its train or eval mode."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.errors import InputError, unknown
from robustbench_lm.models.backends import is_recurrent, without_cudnn
from robustbench_lm.models.classifier import Classifier

INPUT = "input"


def at_least_float32(values: Tensor) -> Tensor:
    """Widen half-precision values, since margins are small differences of large numbers."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _net(model: nn.Module) -> nn.Module:
    return model.net if isinstance(model, Classifier) else model


def head_of(model: nn.Module) -> nn.Linear:
    """The last linear layer, whose input is the feature vector."""
    heads = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not heads:
        raise InputError("the model needs a final torch.nn.Linear layer, and has none")
    return heads[-1]


def layer_names(model: nn.Module) -> list[str]:
    """List `input`, then the model's own `margin_layers`, or else each child with weights but the last."""
    net = _net(model)
    hidden: Any = getattr(net, "margin_layers", None)
    if hidden is None:
        hidden = [name for name, child in _children(net) if next(child.parameters(), None) is not None][:-1]
    return [INPUT, *hidden]


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # containers that are never called
            yield from ((f"{name}.{inner}", part) for inner, part in _children(child))
        else:
            yield name, child


def forward_with_layers(model: nn.Module, x: Tensor, names: Sequence[str]) -> tuple[Tensor, list[Tensor]]:
    """The logits and each named layer's output, all in one graph. Any name of `named_modules` will do."""
    seen = {}
    if INPUT in names:
        x = seen[INPUT] = x if x.requires_grad else x.detach().requires_grad_()

    def recorder(name: str) -> Any:
        def record(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
            seen[name] = output if output.requires_grad else output.requires_grad_()
            # A copy goes on, or an in-place ReLU that follows would turn this layer into the next. A ReLU's
            # own output needs none, since autograd forbids changing it.
            return output if type(output.grad_fn).__name__ == "ReluBackward0" else output.clone()

        return record

    with ExitStack() as hooks:
        for name in set(names) - {INPUT}:
            try:
                module = _net(model).get_submodule(name)
            except AttributeError:
                raise unknown("layer", name, layer_names(model)) from None
            hooks.enter_context(module.register_forward_hook(recorder(name)))
        logits = model(x)
    if unused := [name for name in names if name not in seen]:
        raise InputError(f"the model's forward pass never calls the layer {unused[0]!r}")
    return logits, [seen[name] for name in names]


def forward_with_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [N, K] and the head's input [N, F]."""
    seen: list[tuple[Tensor, Tensor]] = []
    with head_of(model).register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output))):
        logits = model(x)
    if not seen or seen[-1][1].shape != logits.shape:
        raise InputError("the model's last torch.nn.Linear layer is not the one that gives its logits")
    return logits, seen[-1][0]


def _switch(model: nn.Module, training: bool) -> None:
    """Set the mode through `train`, which a module may override to do more than set its flag."""
    with suppress(NotImplementedError):  # an exported program is fixed in the mode that it was exported in
        model.train(training)


@contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch mode for the block. Each module gets its own flag back, so frozen batch norm stays frozen."""
    flags = [(module, module.training) for module in model.modules()]
    was_training = model.training
    _switch(model, training)
    try:
        # cuDNN refuses to go backwards through a recurrent layer in eval mode, as every attack must.
        with without_cudnn() if not training and is_recurrent(model) else nullcontext():
            yield
    finally:
        _switch(model, was_training)
        for module, flag in flags:
            module.training = flag
