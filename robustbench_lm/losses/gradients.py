"""Gradients of each example's score at its own input or layers, which the margin losses are made of.

They come from one backward pass over the batch's summed scores. That pass is corrected where it goes through
batch norm, and made cheaper to differentiate where it goes through a convolution.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.models import at_least_float32

BatchNormRule = Literal["per-example", "mixed"]
Gradients = tuple[Tensor | None, ...]
Hook = Callable[[Gradients, Gradients], Gradients | None]
_BATCH_NORMS = {f"{kernel}BatchNormBackward0" for kernel in ("Native", "Cudnn", "Miopen")}


@contextmanager
def per_example_gradients(
    scores: Tensor, *, differentiable: bool, batch_norm: BatchNormRule = "per-example"
) -> Iterator[None]:
    """In the block, a backward pass from `scores` holds batch norm's statistics constant, unless they are `mixed`.

    Through those statistics each example's score depends on all the others, and the gradient of the sum at one
    input would hold the whole batch's. The later backward pass of the loss itself is left as it is.
    """
    with ExitStack() as hooks:
        for node in _nodes(scores):
            hook, kind = None, type(node).__name__
            if kind in _BATCH_NORMS and batch_norm != "mixed":
                hook = _with_constant_statistics(node, differentiable)
            elif kind == "ConvolutionBackward0" and differentiable and scores.is_cpu:
                hook = _with_fast_second_derivative(node)
            if hook:
                hooks.enter_context(node.register_hook(hook))
        yield


def _nodes(output: Tensor) -> Iterator[Any]:
    """Every node of the graph that computed `output`."""
    seen, waiting = set[Any]([None]), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node


def _with_constant_statistics(node: Any, differentiable: bool) -> Hook | None:
    if not node._saved_training or len(x := node._saved_input) == 1:  # instance norm is a batch of one
        return None
    per_channel = (-1, *[1] * (x.ndim - 2))
    slope = node._saved_result2.detach()  # one over the standard deviation
    if differentiable:
        # Scaling the weights before a batch norm changes nothing, which the loss learns only from the variance.
        centred = at_least_float32(x) - node._saved_result1.detach().view(per_channel)
        variance = centred.square().mean([0, *range(2, x.ndim)])
        slope = slope * (1 + slope.square() * (variance - variance.detach())).rsqrt()
    if (weight := node._saved_weight) is not None:
        slope = slope * weight

    def hook(found: Gradients, given: Gradients) -> Gradients | None:
        if found[0] is None or given[0] is None:
            return None
        return ((given[0] * slope.view(per_channel)).to(found[0].dtype), *found[1:])

    return hook


def _with_fast_second_derivative(node: Any) -> Hook | None:
    if node._saved_transposed or (weight := node._saved_weight).ndim != 4:
        return None
    geometry = node._saved_stride, node._saved_padding, node._saved_dilation, node._saved_groups

    def hook(found: Gradients, given: Gradients) -> Gradients | None:
        if found[0] is None:
            return None
        return (_InputGradient.apply(given[0], weight, found[0].detach(), geometry), *found[1:])

    return hook


class _InputGradient(torch.autograd.Function):
    """A convolution's `gradient` at its input, as a function of its weight and of the gradient at its output.

    torch's own derivative swaps the batch with the channels, for which a CPU has no fast kernel.
    """

    @staticmethod
    def forward(ctx: Any, at_output: Tensor, weight: Tensor, gradient: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(at_output, weight)
        ctx.geometry = geometry
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> Gradients:
        (at_output, weight), (stride, padding, dilation, groups) = ctx.saved_tensors, ctx.geometry
        wanted = (False, ctx.needs_input_grad[1], False)
        at_weight = torch.ops.aten.convolution_backward(
            at_output, direction, weight, None, stride, padding, dilation, False, [0], groups, wanted
        )[1]
        return F.conv2d(direction, weight, None, *ctx.geometry), at_weight, None, None
