"""Find a model's logits beneath whatever it does with them: a clamp, a vote, a mean of softmaxes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustbench_lm.models.operations import OperationMode

_WEIGHTED = {
    F.linear,
    F.conv2d,
    torch.matmul,
    Tensor.matmul,
    Tensor.__matmul__,
    torch.mm,
    torch.addmm,
    torch.einsum,
}


class _Heads(TorchFunctionMode):
    """Keeps the first tensor of `shape` that follows each layer with weights, unless another such layer reads it."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.found, self.shape, self.after_weights = list[Tensor](), shape, False
        self.passed_on: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        if func in _WEIGHTED or any(
            isinstance(arg, nn.Parameter) for arg in (*args[1:], *(kwargs or {}).values())
        ):
            self.after_weights = True
            if (
                any(arg is self.passed_on for arg in args)
                and self.passed_on is not None
                and result.shape == self.shape
            ):
                self.found.pop()
        if self.after_weights and result.shape == self.shape:
            self.found.append(result)
            # A copy goes on, which an operation in place may overwrite.
            with torch.enable_grad():
                result = self.passed_on = result if any(result is arg for arg in args) else result.clone()
            self.after_weights = False
        return result


class _ScriptedHeads(OperationMode):
    """Keeps the results of `shape` of dense layers. TorchScript calls no Python function, but torch's operators."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.found, self.shape = list[Tensor](), shape

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default) and result.shape == self.shape:
            self.found.append(result)
        return result


def is_scripted(model: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())


def head_recorder(model: nn.Module, shape: tuple[int, int]) -> _Heads | _ScriptedHeads:
    """A context whose `found` receives, in order, the outputs of `shape` of the layers that may be heads."""
    return _ScriptedHeads(shape) if is_scripted(model) else _Heads(shape)


def mixture(heads: list[Tensor], temperature: float) -> Tensor:
    """Combine heads [N, K] as the log of their mean softmax. At a high temperature no sure member hides the others."""
    if len(heads) == 1:
        return heads[0]
    return (torch.stack(heads) / temperature).log_softmax(2).logsumexp(0)


def with_decisions(logits: Tensor, scores: Tensor) -> Tensor:
    """Lift the class that `scores` predicts just above the rest of `logits`, wherever the two disagree.

    An attack on `logits` then stops when the whole model is wrong, and no sooner. The gradient is unchanged.
    """
    z, decided = logits.detach(), scores.argmax(1, keepdim=True)
    lift = z.amax(1, keepdim=True) - z.gather(1, decided) + 1e-4 * (1 + z.abs().amax(1, keepdim=True))
    return logits.scatter_add(1, decided, lift.where(z.argmax(1, keepdim=True) != decided, 0))
