"""What an ONNX graph says of its classes and columns, and how to take a part of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def settings_of(node: NodeProto) -> dict[str, Any]:
    """A node's attributes, with tensors as arrays and text as `str`."""

    def plain(value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], bytes):
            return [text.decode() for text in value]
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return {attribute.name: plain(helper.get_attribute_value(attribute)) for attribute in node.attribute}


class Constants:
    """A graph's initialisers, each of which is decoded only when it is asked for."""

    def __init__(self, graph: GraphProto) -> None:
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}

    def of(self, node: NodeProto, place: int, default: Any = None) -> Any:
        """The node's input at that place if it is a constant, else `default`."""
        name = node.input[place] if place < len(node.input) else ""
        return numpy_helper.to_array(self._tensors[name]) if name in self._tensors else default


def keep(graph: GraphProto, names: Sequence[str]) -> None:
    """Make `names` the outputs, and drop the nodes that they do not need."""
    if names == [output.name for output in graph.output]:
        return
    del graph.output[:]
    graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    needed = set(names)
    for place in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[place].output):
            del graph.node[place]
        else:
            needed.update(graph.node[place].input)


def unzip(graph: GraphProto) -> None:
    """Make each ZipMap give its scores as a tensor, and not as a dictionary for each row."""
    for node in graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
            for value in (*graph.output, *graph.value_info):
                if value.name == node.output[0]:
                    value.ClearField("type")


def classes_of(graph: GraphProto) -> list[Any]:
    """The classes' names in the order of the scores, from the last node that lists them."""
    constants = Constants(graph)
    for node in (node for node in reversed(graph.node) if node.domain == "ai.onnx.ml"):
        names = _listed(settings_of(node), "classlabels_")
        if node.op_type == "ArrayFeatureExtractor":
            names = np.ravel(constants.of(node, 0, [])).tolist()
        if names and len(set(names)) == len(names):
            return names
    return []


def _listed(settings: dict[str, Any], prefix: str) -> list[Any]:
    """The one list among attributes that differ by its type, as `cats_strings` and `cats_int64s` do."""
    return next(
        (list(values) for name, values in settings.items() if name.startswith(prefix) and len(values)), []
    )


def is_pairwise(graph: GraphProto) -> bool:
    """Whether the scores are an SVM's own: one for each pair of classes."""
    last = next((n for n in reversed(graph.node) if n.op_type not in ("Cast", "Identity", "ZipMap")), None)
    return bool(last and last.op_type == "SVMClassifier" and "prob_a" not in settings_of(last))


@dataclass(frozen=True)
class Step:
    """A function of one value. An `encoding` tells its `categories` apart, and if `strict` fails on any other."""

    kind: Literal["scaling", "truncation", "encoding"]
    categories: tuple[Any, ...] = ()
    strict: bool = False


@dataclass(frozen=True)
class Lineage:
    """A value that the `steps` make of the model's input at that `position`."""

    position: int
    steps: tuple[Step, ...] = ()

    def then(self, step: Step) -> "Lineage":
        return replace(self, steps=(*self.steps, step))


def lineages(graph: GraphProto, inputs: Sequence[str], width: int) -> dict[str, list[Lineage]]:
    """Trace the values in one row of each tensor to the `inputs`, which have `width` columns each.

    Tensors that mix columns, or that are made in any other way than by scaling, filling and encoding, are left out.
    """
    found = {name: [Lineage(n * width + at) for at in range(width)] for n, name in enumerate(inputs)}
    floats = {given.name for given in graph.input if given.type.tensor_type.elem_type in _FLOATS}
    fractional = {value.position for name in floats & found.keys() for value in found[name]}
    constants = Constants(graph)
    for node in graph.node:
        sources = [found.get(name, []) for name in node.input]
        if not (sources and (values := sources[0])):
            continue
        settings, operand = settings_of(node), constants.of(node, 1)
        match node.op_type:
            case "Identity" | "Reshape" | "Flatten":
                pass
            case "Cast" if settings["to"] in _FLOATS:
                pass
            case "Cast" if settings["to"] == TensorProto.INT64:
                values = [
                    v.then(Step("truncation")) if v.steps or v.position in fractional else v for v in values
                ]
            case "Imputer" if np.isnan(settings.get("replaced_value_float", 0)):
                pass
            case "Concat" if all(sources) and settings["axis"] != 0:
                values = [value for source in sources for value in source]
            case "Gather" | "ArrayFeatureExtractor" if _picks_columns(node, operand, len(values)):
                values = [values[at] for at in operand.ravel()]
            case "Scaler" | "Add" | "Sub" | "Mul" | "Div" if _rises(node, operand):
                values = [value.then(Step("scaling")) for value in values]
            case "OneHotEncoder" if len(values) == 1:
                step = Step("encoding", tuple(_listed(settings, "cats_")), not settings.get("zeros", 1))
                values = [values[0].then(step)] * len(step.categories)
            case "LabelEncoder":
                values = [value.then(Step("encoding", tuple(_listed(settings, "keys_")))) for value in values]
            case _:
                continue
        found[node.output[0]] = values
    return found


def _picks_columns(node: NodeProto, places: np.ndarray | None, width: int) -> bool:
    along_rows = node.op_type == "ArrayFeatureExtractor" or settings_of(node).get("axis") in (1, -1)
    return along_rows and places is not None and bool((abs(places) < width).all())


def _rises(node: NodeProto, operand: np.ndarray | None) -> bool:
    """Whether the arithmetic is on floats and with constants, and keeps the order of values."""
    if node.op_type == "Scaler":
        return min(settings_of(node)["scale"]) > 0
    if operand is None or operand.dtype.kind != "f":
        return False
    return node.op_type in ("Add", "Sub") or operand.min() > 0


def categories_of(graph: GraphProto, inputs: Sequence[str]) -> list[tuple[Any, ...]]:
    """For each of the `inputs`, which are columns, the categories that an encoder of it knows."""
    values = (value for tensor in lineages(graph, inputs, 1).values() for value in tensor)
    known = {value.position: value.steps[0].categories for value in values if value.steps}
    return [known.get(position, ()) for position in range(len(inputs))]
