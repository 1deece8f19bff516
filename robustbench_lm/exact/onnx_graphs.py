"""Read the linear model or the trees that decide an ONNX file's label, as skl2onnx and onnxmltools write them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from onnx import ModelProto, helper, numpy_helper

from robustbench_lm.exact.forms import Form, Linear, Tree, Trees, UnreadableError, by_class
from robustbench_lm.exact.pipelines import Feature, Shape, Transformer, shaped, stepped
from robustbench_lm.models.onnx_adapter import OnnxFunction, OnnxLabeller
from robustbench_lm.models.onnx_graph import Constants, Lineage, keep, lineages, settings_of
from robustbench_lm.models.onnx_session import Session, dtype_of


class _Preprocessing(Transformer):
    """The part of `model` that makes the tensor `name`, in float32 unless it is float64 and may stay `wide`."""

    def __init__(self, model: ModelProto, name: str, *, wide: bool = False) -> None:
        model.graph.node.append(helper.make_node("Identity", [name], outputs := [f"{name}_as_output"]))
        keep(model.graph, outputs)
        self.graph, self.name, self.run = model.graph, name, OnnxFunction(Session.of(model), outputs)
        self.dtype = np.dtype(
            "float64" if wide and dtype_of(self.run.session.outputs[0]) == "float64" else "float32"
        )

    def transform(self, given: Any) -> np.ndarray:
        return self.run(given).astype(self.dtype)

    def follow(self, features: Sequence[Feature]) -> list[Feature]:
        inputs = [given.name for given in self.run.session.inputs]
        found = lineages(self.graph, inputs, len(features) // len(inputs))
        if self.name not in found:
            raise UnreadableError("its graph does more to the columns than scale, fill and encode them")
        return [_after(value, features[value.position]) for value in found[self.name]]


def _after(value: Lineage, feature: Feature) -> Feature:
    for step in value.steps:
        if step.kind == "encoding":
            feature = stepped(feature, step.categories, strict=step.strict)
        else:
            feature = shaped(feature, Shape.AFFINE if step.kind == "scaling" else Shape.RISING)
    return feature


def read_onnx(estimator: OnnxLabeller) -> tuple[Transformer, Form]:
    """What the graph does to the columns, and the form that follows."""
    model = ModelProto.FromString(estimator.session.content.tobytes())
    makers, constants = {node.output[0]: node for node in model.graph.node}, Constants(model.graph)
    node = makers[estimator.label]
    while node.op_type in ("Identity", "Cast", "Reshape", "ArrayFeatureExtractor"):
        node = makers[
            node.input[1 if node.op_type == "ArrayFeatureExtractor" else 0]
        ]  # which looks up a name
    settings = settings_of(node)
    if node.op_type == "TreeEnsembleClassifier":
        before = _Preprocessing(model, node.input[0], wide=True)
        return before, _trees(settings, len(estimator.classes_), model, before.dtype)
    if node.op_type == "LinearClassifier":
        return _Preprocessing(model, node.input[0]), _linear(settings["coefficients"], settings["intercepts"])
    # In float64 a linear model is written out.
    if node.op_type == "ArgMax" and (added := makers[node.input[0]]).op_type == "Add":
        product, bias = makers.get(added.input[0]), constants.of(added, 1)
        if product and product.op_type == "MatMul" and bias is not None:
            return _Preprocessing(model, product.input[0]), _linear(constants.of(product, 1).T, bias)
    raise UnreadableError("its graph is neither linear nor a sum of trees")


def _linear(coefficients: Any, intercepts: Any) -> Linear:
    bias = np.ravel(intercepts)
    weights, bias = by_class(np.reshape(coefficients, (len(bias), -1)).T).T, by_class(bias[None])[0]
    return Linear(weights=weights, bias=bias, scores=lambda features: features @ weights.T + bias)


def _trees(settings: dict[str, Any], classes: int, model: ModelProto, dtype: np.dtype) -> Trees:
    def table(prefix: str) -> pd.DataFrame:
        names = (name for name in settings if name.startswith(prefix) and len(settings[name]))
        return pd.DataFrame({n.removeprefix(prefix).removesuffix("_as_tensor"): settings[n] for n in names})

    nodes, leaves = table("nodes_"), table("class_")
    if not nodes["modes"].isin(["LEAF", "BRANCH_LEQ", "BRANCH_LT"]).all():
        raise UnreadableError("its trees test more than thresholds")
    if classes == 2 and leaves["ids"].nunique() > 1:
        raise UnreadableError("its trees score each of two classes")
    # ONNX Runtime compares the one score of two classes with 0, or with a half if no leaf is negative.
    even = 0.5 if classes == 2 and (leaves["weights"] >= 0).all() else 0.0
    if classes == 2:
        leaves["ids"] = 1
    below = np.nextafter(nodes["values"].to_numpy(dtype), dtype.type(-np.inf))
    nodes["values"] = nodes["values"].where(nodes["modes"] == "BRANCH_LEQ", below)
    votes = dict(list(leaves.groupby("treeids")))
    sums = _sums(settings, classes, model, dtype)
    return Trees(
        trees=[_tree(rows, votes[number]) for number, rows in nodes.groupby("treeids")],
        classes=classes,
        scores=lambda features: by_class(sums(features) - even),
        dtype=np.float32,
    )


def _tree(nodes: pd.DataFrame, leaves: pd.DataFrame) -> Tree:
    place = pd.Index(nodes["nodeids"]).get_indexer
    classes, columns = np.unique(leaves["ids"], return_inverse=True)
    value = np.zeros((len(nodes), len(classes)))
    np.add.at(value, (place(leaves["nodeids"]), columns), leaves["weights"])
    return Tree(
        np.where(nodes["modes"] == "LEAF", -1, place(nodes["truenodeids"])),
        place(nodes["falsenodeids"]),
        nodes["featureids"].to_numpy(),
        nodes["values"].to_numpy(np.float64),
        np.broadcast_to(nodes.get("missing_value_tracks_true", 0), len(nodes)).astype(bool),
        value,
        classes.tolist(),
    )


def _sums(settings: dict[str, Any], classes: int, model: ModelProto, dtype: np.dtype) -> OnnxFunction:
    """The same trees as a regressor, through which ONNX Runtime gives their sums as they are."""
    kept = ("nodes_", "class_", "base_")
    renamed = {name.replace("class_", "target_"): v for name, v in settings.items() if name.startswith(kept)}
    if classes == 2:
        renamed |= {name: values[-1:] for name, values in renamed.items() if name.startswith("base_")}
        renamed["target_ids"] = [0] * len(renamed["target_ids"])
    attributes = {
        name: numpy_helper.from_array(values) if isinstance(values, np.ndarray) else values
        for name, values in renamed.items()
        if len(values)
    }
    targets = classes if classes > 2 else 1
    node = helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=targets, **attributes
    )
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(dtype), [None, None])
    graph = helper.make_graph([node], "sums", [given], [helper.make_empty_tensor_value_info("y")])
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    return OnnxFunction(Session.of(alone), ["y"])
