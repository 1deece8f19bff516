"""Record the operations that a model runs as a graph, which gives the same outputs for a batch of any size."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves

from robustbench_lm.models.operations import BATCH_NORMS, Escapes, OperationMode

aten = torch.ops.aten
#: The examples of the recorded batch. A first axis that is a multiple of this grows with the batch.
_EXAMPLES = 3
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
#: What a graph may hold besides views and pointwise operations. These check their arguments' sizes, which the
#: kernels of an LSTM, for one, do not: with a constant that has the recorded batch's size, those would corrupt memory.
_CHECKED = re.compile(
    r"_?convolution|(add|b|baddb)?mm|native_layer_norm|(quantized_|adaptive_)?max_pool\dd.*|(_adaptive_)?avg_pool\dd"
    r"|mean|sum|amax|linalg_vector_norm|_(log_|safe_)?softmax|cat|stack|flip|clone|_to_copy|_unsafe_view"
    r"|(constant_pad_nd|(reflection|replication)_pad\dd)|upsample_\w+|quantize_per_tensor|dequantize"
    r"|(g|c|s)?elu|silu|mish|softplus|hard(tanh|swish|sigmoid)|leaky_relu|_prelu_kernel"
)


class UntraceableError(Exception):
    """Other inputs may make the model run other operations."""


class Trace(OperationMode):
    """The graph of `call`, for inputs like `x` [N, ...]. Its second input, `smoothing`, is for later use.

    Whatever does not depend on the input is a constant. Each node has the shape that it had in `meta["shape"]`.
    Writes to a view are not followed, so the graph must be checked against the model.
    """

    def __init__(self, call: Callable[[Tensor], Tensor], x: Tensor) -> None:
        super().__init__()
        self.graph, self.constants, self.repeatable = fx.Graph(), dict[str, Tensor](), True
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}  # which also keeps each id in use
        self.input, self.smoothing = self.graph.placeholder("x"), self.graph.placeholder("smoothing")
        x = x[:1].repeat_interleave(_EXAMPLES, 0)
        self._note(x, self.input)
        with torch.no_grad(), Escapes(self._escaping), self:
            out = call(x)
        if not (self.repeatable and id(out) in self._nodes):
            raise UntraceableError
        self.output = self.graph.output(self._nodes[id(out)][0])
        self._nodes.clear()

    def constant(self, value: Tensor) -> fx.Node:
        self.constants[name := f"constant{len(self.constants)}"] = value.detach()
        return self.graph.create_node("get_attr", name)

    def value_of(self, node: Any) -> Tensor | None:
        """The tensor that a node stands for, if it is a constant."""
        return self.constants[str(node.target)] if getattr(node, "op", "") == "get_attr" else None

    def module(self) -> fx.GraphModule:
        for node in reversed(self.graph.nodes):
            if not node.users and node.op not in ("placeholder", "output"):
                self.graph.erase_node(node)
        return fx.GraphModule(self.constants, self.graph)

    def _escaping(self, _: str, values: list[Any]) -> None:
        self.repeatable &= not any(id(value) in self._nodes for value in values)

    def _note(self, value: Tensor, node: fx.Node) -> None:
        self._nodes[id(value)], node.meta["shape"] = (node, value), value.shape

    def _node(self, value: Any) -> Any:
        if id(value) in self._nodes:
            return self._nodes[id(value)][0]
        return self.constant(value) if isinstance(value, Tensor) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs := kwargs or {}))
        grows = func is aten.expand.default and out.ndim > 1 and len(out) % _EXAMPLES == 0
        if not (grows or any(id(value) in self._nodes for value in tree_leaves((args, kwargs)))):
            return out
        # After a global pool, this changes the layout alone.
        if func is aten.as_strided_.default and out.shape[2:] == (1, 1):
            self.repeatable &= self._nodes[id(out)][0].meta["shape"] == out.shape
            return out
        if func._schema.is_mutable:
            plain = getattr(aten, func.overloadpacket.__name__.removesuffix("_"), None)
            func = getattr(plain, func._overloadname, None)
            self.repeatable &= bool(func) and not func._schema.is_mutable and id(args[0]) in self._nodes
        self.repeatable = self.repeatable and self._is_known(func, args, kwargs)
        if self.repeatable:
            self._record(func, map_aggregate(args, self._node), map_aggregate(kwargs, self._node), out, grows)
        return out

    def _is_known(self, func: Any, args: Any, kwargs: Any) -> bool:
        name, tags = func.overloadpacket.__name__, set(func.tags)
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            return all(
                id(leaf) in self._nodes for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)
            )
        if torch.Tag.nondeterministic_seeded in tags or name == "as_strided":
            return False
        general = func.is_view or torch.Tag.pointwise in tags or func.namespace == "quantized"
        return general or name in BATCH_NORMS or bool(_CHECKED.fullmatch(name))

    def _record(self, func: Any, args: Any, kwargs: Any, out: Any, grows: bool) -> None:
        call = self.graph.call_function
        if func in _RESHAPES:
            node = call(torch.reshape, (args[0], (-1, *out.shape[1:])))
        elif grows:
            node = call(_expand, (args[0], self.input, tuple(out.shape)))
        else:
            node = call(func, args, kwargs)
        if isinstance(out, Tensor):
            self._note(out, node)
        for place, part in enumerate(out if isinstance(out, tuple | list) else ()):
            if isinstance(part, Tensor):
                self._note(part, call(operator.getitem, (node, place)))


def _expand(values: Tensor, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return values.expand(shape[0] // _EXAMPLES * len(x), *shape[1:])
