"""Convert an ONNX graph to torch, for its gradients and for bounds, once it is in a form that `onnx2pytorch` reads."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx2pytorch import ConvertModel
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.models.exported import AnyBatch
from robustbench_lm.models.onnx_graph import Constants, keep, settings_of
from robustbench_lm.models.onnx_session import Session, dtype_of

#: The side of the images that a conversion is tried on, if it takes any size.
_TRIED_SIDE = 64
#: Attributes that `onnx2pytorch` refuses even at these values, which change nothing.
_NEWER_DEFAULTS = {"training_mode": 0, "round_mode": "up", "left_window_size": -1, "right_window_size": -1}


class _Converted(nn.Module):
    """A graph behind the layout and the type of float that it takes, with its outputs by name."""

    def __init__(self, graph: nn.Module, names: Sequence[str], session: Session) -> None:
        super().__init__()
        self.graph, self.names = graph, names
        self.flat, self.channels_last = len(session.sizes) == 1, session.channels_last
        self.dtype = torch.float64 if dtype_of(session.inputs[0]) == np.float64 else torch.float32

    def forward(self, x: Tensor) -> Any:
        x = x.flatten(1) if self.flat else x.movedim(1, 3) if self.channels_last else x
        out = self.graph(x.to(self.dtype))
        parts = [part.reshape(len(x), -1) for part in (out if isinstance(out, list) else [out])]
        return parts[0] if len(parts) == 1 else dict(zip(self.names, parts, strict=True))


def convert(model: onnx.ModelProto, names: Sequence[str], session: Session, *, as_logits: bool) -> nn.Module:
    """The part of `model` that gives the outputs `names`, or the logits beneath them. This alters `model`.

    It does not round to float16 or to whole numbers, which would leave no gradients.
    """
    _widen_floats(model.graph)
    with tempfile.TemporaryDirectory() as folder:
        Session.of(model, simplified=Path(folder, "model.onnx"))
        model = onnx.load(Path(folder, "model.onnx"))
    if session.batch:
        _free_batch(model, session.batch)
    keep(model.graph, names)
    if as_logits:
        keep(model.graph, names := _logits(model.graph) or names)
    _rewrite_nodes(model.graph)
    with warnings.catch_warnings(action="ignore"):
        converted = _Converted(ConvertModel(model), names, session).eval()
        x = torch.zeros(session.batch or 2, *(size or _TRIED_SIDE for size in session.sizes))
        if all(session.sizes) and len(names) == 1 and not converted(x.requires_grad_()).requires_grad:
            raise InputError("its output has no gradient")
        return AnyBatch(converted, x.detach()) if session.batch else converted


def _tensors(graph: onnx.GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _casts(graph: onnx.GraphProto) -> list[onnx.AttributeProto]:
    return [a for node in graph.node if node.op_type == "Cast" for a in node.attribute if a.name == "to"]


def rounds(graph: onnx.GraphProto) -> bool:
    """Whether the graph is quantised or uses float16, so that its conversion is another function."""
    types = [tensor.data_type for tensor in _tensors(graph)] + [cast.i for cast in _casts(graph)]
    return TensorProto.FLOAT16 in types or any("quantize" in node.op_type.lower() for node in graph.node)


def _widen_floats(graph: onnx.GraphProto) -> None:
    for tensor in _tensors(graph):
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(
                numpy_helper.from_array(numpy_helper.to_array(tensor).astype("float32"), tensor.name)
            )
    for cast in _casts(graph):
        if cast.i == TensorProto.FLOAT16:
            cast.i = TensorProto.FLOAT
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _free_batch(model: onnx.ModelProto, batch: int) -> None:
    """Let each reshape find its first axis by itself. Whether any batch then works is for `AnyBatch` to test."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    shapes = {
        value.name: [axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*inferred.value_info, *inferred.output)
    }
    for node in model.graph.node:
        shape = shapes.get(node.output[0])
        if node.op_type == "Reshape" and shape and all(shape) and shape[0] % batch == 0:
            node.input[1] = _constant(model.graph, np.array([-1, *shape[1:]], "int64"))


def _constant(graph: onnx.GraphProto, values: np.ndarray, name: str | None = None) -> str:
    name = name or f"added_constant_{len(graph.initializer)}"
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def _logits(graph: onnx.GraphProto) -> list[str]:
    """The input of the graph's only softmax or sigmoid, if no weights follow it."""
    kinds = [node.op_type for node in graph.node]
    places = [place for place, kind in enumerate(kinds) if kind in ("Softmax", "Sigmoid")]
    final = len(places) == 1 and not {"MatMul", "Gemm", "Conv"}.intersection(kinds[places[0] :])
    return graph.node[places[0]].input[:1] if final else []


def _rewrite_nodes(graph: onnx.GraphProto) -> None:
    constants = Constants(graph)
    nodes = [new for node in graph.node for new in _rewritten(node, graph, constants)]
    del graph.node[:]
    graph.node.extend(nodes)


def _rewritten(node: onnx.NodeProto, graph: onnx.GraphProto, constants: Constants) -> list[onnx.NodeProto]:
    """Nodes that `onnx2pytorch` knows and that do the same without rounding. Their constants join `graph`."""
    settings, given = settings_of(node), partial(constants.of, node)

    def step(kind: str, *operands: Any, **attributes: Any) -> onnx.NodeProto:
        names = [_constant(graph, np.asarray(operand, "float32")) for operand in operands]
        return helper.make_node(kind, names, [], **attributes)

    match node.op_type:
        case "Scaler":
            steps = [step("Sub", settings["offset"]), step("Mul", settings["scale"])]
        case "QuantizeLinear":
            levels = np.iinfo((zero := given(2, np.uint8(0))).dtype)
            steps = [step("Div", given(1)), step("Add", zero), step("Clip", levels.min, levels.max)]
        case "DequantizeLinear" if (weights := given(0)) is not None:
            along = [
                -1 if axis == settings.get("axis", 1) % weights.ndim else 1 for axis in range(weights.ndim)
            ]
            scale, zero = (np.reshape(values, along).astype("float32") for values in (given(1), given(2, 0)))
            _constant(graph, (weights.astype("float32") - zero) * scale, node.output[0])
            return []
        case "DequantizeLinear":
            steps = [step("Sub", given(2, 0)), step("Mul", given(1))]
        case "DynamicQuantizeLinear":
            _constant(graph, np.ones((), "float32"), node.output[1])  # its scale
            steps = [step("Identity")]
        case "MatMulInteger" | "ConvInteger" if (weights := given(1)) is not None:
            weights = weights.astype("float32") - given(3, 0)
            steps = [
                step("Sub", given(2, 0)),
                step(node.op_type.removesuffix("Integer"), weights, **settings),
            ]
        case kind:
            if kind in ("LSTM", "GRU", "RNN") and not any(
                np.any(given(p, 1)) for p in range(5, len(node.input))
            ):
                del node.input[5:]  # the first states, which are zero by default
            for attribute in [
                a
                for a in node.attribute
                if a.name in _NEWER_DEFAULTS and settings[a.name] == _NEWER_DEFAULTS[a.name]
            ]:
                node.attribute.remove(attribute)
            return [node]
    names = [node.input[0], *(f"{node.output[0]}_step_{n}" for n in range(1, len(steps))), node.output[0]]
    for new, (source, result) in zip(steps, pairwise(names), strict=True):
        new.input.insert(0, source)
        new.output.append(result)
    return steps
