"""The float network beneath a quantised torch model, which is its best surrogate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from robustbench_lm.attacks.target import Target, attempt
from robustbench_lm.attacks.tracing import Trace
from robustbench_lm.models.probe import scores_of

_CONVERSIONS = ("quantize_per_tensor", "dequantize")


def dequantised(model: Target, x: Tensor) -> nn.Module | None:
    """The model with its quantised weights as floats and without rounding, if it has any and that can be traced."""

    def rewritten() -> nn.Module | None:
        trace = Trace(lambda given: scores_of(model.model(given.clone()), len(given)), x)
        nodes = [node for node in trace.graph.nodes if hasattr(node.target, "overloadpacket")]
        if not any(node.target.namespace == "quantized" for node in nodes):
            return None
        for node in nodes:
            with trace.graph.inserting_before(node):
                if replacement := _in_floats(trace, node):
                    node.replace_all_uses_with(replacement)
        network = _Network(trace.module())
        return network if network(x).shape == (len(x), model.description.width) else None

    found: nn.Module | None = attempt(rewritten)
    return found


class _Network(nn.Module):
    def __init__(self, graph: fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph

    def forward(self, x: Tensor) -> Any:
        return self.graph(x, None)


def _in_floats(trace: Trace, node: Any) -> fx.Node | None:
    """A node that does the same to floats, if this one is for quantised values."""
    name, (x, *others), call = node.target.overloadpacket.__name__, node.args, trace.graph.call_function
    if name in _CONVERSIONS:
        return call(torch.positive, (x,))
    if name == "quantized_max_pool2d":
        return call(torch.max_pool2d, node.args)
    if node.target.namespace != "quantized":
        return None
    kind, *fused = name.split("_")
    if kind == "add":
        out = call(torch.add, (x, others[0]))
    else:
        packed, ops = others[0], torch.ops.quantized
        weight, bias = getattr(ops, f"{kind}_unpack" + "_fp16" * ("fp16" in fused))(packed)
        constants = trace.constant(weight.dequantize()), None if bias is None else trace.constant(bias)
        settings = ("stride", "padding", "dilation", "groups") if kind == "conv2d" else ()
        out = call(
            getattr(F, kind), (x, *constants, *(getattr(ops, f"conv2d_{s}")(packed) for s in settings))
        )
    return call(torch.relu, (out,)) if "relu" in fused else out
