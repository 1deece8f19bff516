"""Convert an ONNX graph to torch, for its gradients and for bounds. The graph is first put in a form that
`onnx2pytorch` reads."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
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
from robustbench_lm.models.onnx_session import Session, dtype_of

#: The side of the images that a conversion is tried on, if it takes any size.
_TRIED_SIDE = 64
#: Attributes that `onnx2pytorch` refuses even at these values, which change nothing.
_NEWER_DEFAULTS = [
    ("training_mode", 0),
    ("round_mode", b"up"),
    ("left_window_size", -1),
    ("right_window_size", -1),
]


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
        return out.reshape(len(x), -1) if len(self.names) == 1 else dict(zip(self.names, out, strict=True))


def convert(model: onnx.ModelProto, names: Sequence[str], session: Session) -> nn.Module:
    """The part of `model` that gives the outputs `names`, in float32 or float64. This alters `model`."""
    _widen_floats(model.graph)
    with tempfile.TemporaryDirectory() as folder:
        Session.of(model, simplified=Path(folder, "model.onnx"))
        model = onnx.load(Path(folder, "model.onnx"))
    if session.batch:
        _free_batch(model, session.batch)
    _keep(model.graph, names)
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


def uses_float16(graph: onnx.GraphProto) -> bool:
    types = [tensor.data_type for tensor in _tensors(graph)] + [cast.i for cast in _casts(graph)]
    return TensorProto.FLOAT16 in types


def _widen_floats(graph: onnx.GraphProto) -> None:
    """Put float32 in the place of float16, in which gradients underflow."""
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
            node.input[1] = _constant(
                model.graph, f"{node.output[0]}_shape", np.array([-1, *shape[1:]], "int64")
            )


def _constant(graph: onnx.GraphProto, name: str, values: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(values, name))
    return name


def _keep(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Drop the other outputs, and the nodes that only they need."""
    if len(names) == len(graph.output):
        return
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    needed = set(names)
    for place in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[place].output):
            del graph.node[place]
        else:
            needed.update(graph.node[place].input)


def _rewrite_nodes(graph: onnx.GraphProto) -> None:
    """Say in plainer terms what `onnx2pytorch` does not know."""
    constants, nodes = {tensor.name: tensor for tensor in graph.initializer}, []
    for node in graph.node:
        settings = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        first, result = node.input[:1], node.output[0]
        if node.op_type == "Scaler":
            offset, scale = (
                _constant(graph, f"{result}_{name}", np.array(settings[name], "float32"))
                for name in ("offset", "scale")
            )
            nodes.append(helper.make_node("Sub", [*first, offset], [f"{result}_centred"]))
            node = helper.make_node("Mul", [f"{result}_centred", scale], [result])
        elif node.op_type in ("LSTM", "GRU", "RNN") and all(
            name in constants and not numpy_helper.to_array(constants[name]).any() for name in node.input[5:]
        ):
            del node.input[5:]  # the first states, which are zero by default
        for attribute in [a for a in node.attribute if (a.name, settings[a.name]) in _NEWER_DEFAULTS]:
            node.attribute.remove(attribute)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
