"""Reach inside any module: its named layers, its head, and its train or eval mode."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from robustbench_lm.errors import InputError, unknown
from robustbench_lm.models.backends import is_recurrent, without_cudnn
from robustbench_lm.models.classifier import Classifier

INPUT = "input"


def at_least_float32(values: Tensor) -> Tensor:
    """Widen half-precision values, since margins are small differences of large numbers."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def is_plain(model: nn.Module) -> bool:
    """Whether the model consists of torch's standard layers and ours, with no hook: no code of a user's runs in it."""
    return all(
        type(module).__module__.startswith(("torch.nn.modules.", "robustbench_lm."))
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        for module in model.modules()
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """The module beneath DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = model._modules.get("_orig_mod")
    return model if compiled is None else unwrapped(compiled)


def eager() -> AbstractContextManager[Any]:
    """Run compiled models as Python in the block. A compiled graph calls no new hook, and goes backwards once."""
    if "torch._dynamo" in sys.modules and not torch.compiler.is_compiling():
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def head_of(model: nn.Module) -> nn.Linear:
    """The last linear layer, whose input is the feature vector."""
    heads = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not heads:
        raise InputError("the model needs a final torch.nn.Linear layer, and has none")
    return heads[-1]


def wrappers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules from `model` inwards to the network whose children are its layers, each with its path."""
    return list(_inwards(model))


def _inwards(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    path, outer = "", model.net if isinstance(model, Classifier) else model
    yield path, outer
    while not hasattr(outer, "margin_layers") or unwrapped(outer) is not outer:
        if not (inner := _wrapped(outer)):
            break
        path, outer = f"{path}{inner[0]}.", inner[1]
        yield path, outer


def _wrapped(module: nn.Module) -> tuple[str, nn.Module] | None:
    """The child that is the whole network, if the others only standardise its inputs or rescale its outputs."""
    children = list(_children(module))
    for name, child in children:
        if isinstance(child, Classifier):
            return name, child
    weighted = [(name, child) for name, child in children if any(map(is_matrix, child.parameters()))]
    if len(weighted) == 1 and any(
        is_matrix(w) for part in weighted[0][1].children() for w in part.parameters()
    ):
        return weighted[0]
    return None


def is_matrix(weight: Tensor) -> bool:
    """Whether a weight mixes features, and is not a bias or a scale for each channel."""
    return sum(size > 1 for size in weight.shape) > 1


def layer_names(model: nn.Module) -> list[str]:
    """List `input`, then the network's own `margin_layers`, or else each child with weights but the last."""
    nested = wrappers(model)
    path, net = nested[-1]
    hidden: Any = getattr(net, "margin_layers", None)
    if hidden is None:
        hidden = [name for name, child in _children(net) if next(child.parameters(), None) is not None][:-1]
    if path and any(_layer(nested, name) is not _layer(nested[-1:], name) for name in hidden):
        hidden = [path + name for name in hidden]  # a wrapper has a child of the same name
    return [INPUT, *hidden]


def _layer(nested: Iterable[tuple[str, nn.Module]], name: str) -> nn.Module | None:
    for _, module in nested:
        with suppress(AttributeError):
            return module.get_submodule(name)
    return None


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):  # containers that are never called
            yield from ((f"{name}.{inner}", part) for inner, part in _children(child))
        else:
            yield name, child


def _hooked_forward(model: nn.Module, x: Tensor) -> Tensor:
    """Call the model so that hooks see the whole batch, which DataParallel would split between its devices."""
    with eager():
        return model.module(x) if isinstance(model, nn.DataParallel) else model(x)


def forward_with_layers(
    model: nn.Module, x: Tensor, names: Sequence[str], *, examples_first: bool = False
) -> tuple[Tensor, list[Tensor]]:
    """The logits and each named layer's output, all in one graph. Any name of `named_modules` will do.

    A layer with several outputs, such as an LSTM, gives all of them as one [N, F]. With `examples_first`, so does
    one whose examples are along its second axis.
    """
    seen, count = {}, len(x)
    if INPUT in names:
        if not x.is_floating_point():
            raise InputError('the inputs are whole numbers, which have no gradient; use layers="hidden"')
        seen[INPUT] = x if x.requires_grad else x.detach().requires_grad_()
        x = seen[INPUT].clone()  # which the model may change in place

    def record(name: str, module: nn.Module, _inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or (examples_first and _batch_axis(name, module, output, count)):
            seen[name], output = _flattened(name, module, output, count)
            return output
        seen[name] = output if output.requires_grad else output.requires_grad_()
        # A copy goes on, or an in-place ReLU that follows would turn this layer into the next. A ReLU's
        # own output needs none, since autograd forbids changing it.
        return output if type(output.grad_fn).__name__ == "ReluBackward0" else output.clone()

    with ExitStack() as hooks:
        for name in set(names) - {INPUT}:
            if (module := _layer(_inwards(model), name)) is None:
                raise unknown("layer", name, layer_names(model))
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        logits = _hooked_forward(model, x)
    if unused := [name for name in names if name not in seen]:
        raise InputError(f"the model's forward pass never calls the layer {unused[0]!r}")
    return logits, [seen[name] for name in names]


def _batch_axis(name: str, module: nn.Module, output: Tensor, count: int, *, state: bool = False) -> int:
    """Find the examples' axis. It is the second in an RNN's `state`, and in sequences unless `batch_first`."""
    second = output.ndim == 3 and (
        state or not all(getattr(m, "batch_first", True) for m in module.modules())
    )
    for axis in (1, 0) if second else (0, 1):
        if output.shape[axis : axis + 1] == (count,):
            return axis
    raise InputError(
        f"the layer {name!r} gives {tuple(output.shape)} for {count} examples; name other layers"
    )


def _flattened(name: str, module: nn.Module, output: Any, count: int) -> tuple[Tensor, Any]:
    """Join the tensors of a layer's output into one [N, F], and make the output anew from that."""
    leaves, layout = tree_flatten(output)
    axes = {
        place: _batch_axis(name, module, leaf, count, state=place > 0 and isinstance(module, nn.RNNBase))
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, Tensor) and leaf.is_floating_point()
    }
    parts = [leaves[place].movedim(axis, 0) for place, axis in axes.items()]
    joined = torch.cat([part.reshape(count, -1) for part in parts], 1).requires_grad_()
    pieces = joined.split([part[0].numel() for part in parts], 1)
    for (place, axis), part, piece in zip(axes.items(), parts, pieces, strict=True):
        leaves[place] = (
            piece.reshape(part.shape).movedim(0, axis).clone(memory_format=torch.contiguous_format)
        )
    return joined, tree_unflatten(leaves, layout)


def forward_with_head(model: nn.Module, x: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The model's output when its head gives `change(features, output)`, from its own input and output."""
    shapes = []

    def hook(_head: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if output.shape[:-1] != (len(x),):
            return output
        shapes.append(output.shape)
        return change(inputs[0], output)

    with head_of(model).register_forward_hook(hook):
        logits = _hooked_forward(model, x)
    if shapes[-1:] != [logits.shape]:
        raise InputError("the model's last torch.nn.Linear layer is not the one that gives its logits")
    return logits


def forward_with_features(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The logits [N, K] and the head's input [N, F]."""
    seen = []

    def record(features: Tensor, output: Tensor) -> Tensor:
        seen.append(features)
        return output

    return forward_with_head(model, x, record), seen[-1]


def uses_head(model: nn.Module, x: Tensor) -> bool:
    """Whether the output of the last linear layer has any effect on the model's."""
    with torch.no_grad():
        return not forward_with_head(model, x, lambda _, output: 1 - output).equal(model(x))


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
