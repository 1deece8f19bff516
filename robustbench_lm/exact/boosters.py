"""Read the trees of XGBoost and LightGBM, from a booster or from the estimator around one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm.exact.forms import Tree, Trees, UnreadableError, by_class, dense, logistic
from robustbench_lm.models.boosters import stored_categories

_XGBOOST_OBJECTIVES = ("binary:logistic", "reg:logistic", "multi:softprob", "multi:softmax")
#: LightGBM takes values up to this size for zero.
_ZERO = float(np.float32(1e-35))


def _coded(features: Any, categories: Mapping[int, Sequence[Any]]) -> Any:
    """The features with each `category` column as its codes, among the `categories` given for its position."""
    if not isinstance(features, pd.DataFrame):
        return features
    features = features.copy(deep=False)
    for position in _category_positions(features):
        column = features.iloc[:, position]
        codes = column.cat.set_categories(categories.get(position) or column.cat.categories).cat.codes
        features.isetitem(position, codes.astype(np.float32).where(codes >= 0))
    return features


def _category_positions(features: Any) -> list[int]:
    types = getattr(features, "dtypes", ())
    return [position for position, dtype in enumerate(types) if isinstance(dtype, pd.CategoricalDtype)]


def _listed_features(trees: Sequence[Tree]) -> list[int]:
    return sorted({int(tree.feature[node]) for tree in trees for node in tree.members})


def read_xgboost(model: Any) -> Trees:
    import xgboost

    bare = isinstance(model, xgboost.Booster)
    booster = model if bare else model.get_booster()
    if not bare and booster.attr("best_iteration"):  # where the estimator stops, and a booster does not
        booster = booster[: model.best_iteration + 1]
    learner = json.loads(booster.save_raw("json"))["learner"]
    sizes, objective = learner["learner_model_param"], learner["objective"]["name"]
    outer = learner["gradient_booster"]
    if objective not in _XGBOOST_OBJECTIVES or outer["name"] == "gblinear" or int(sizes["num_target"]) > 1:
        raise UnreadableError(f"XGBoost's {outer['name']} with the objective {objective} is not covered")
    inner, outputs = outer.get("gbtree", outer)["model"], int(sizes["num_class"])
    weights = outer.get("weight_drop") or inner.get("weight_drop") or [1] * len(inner["trees"])
    trees = [
        _xgboost_tree(nodes, weight, k if outputs > 1 else 1)
        for nodes, weight, k in zip(inner["trees"], weights, inner["tree_info"], strict=True)
    ]
    categories = dict(enumerate(map(stored_categories, inner.get("cats", {}).get("enc", ()))))
    listed, missing = _listed_features(trees), np.nan if bare or model.missing is None else model.missing

    def values(features: Any) -> np.ndarray:
        found = dense(_coded(features, categories), np.float32)
        found[:, listed] = np.floor(found[:, listed])
        return found

    def scores(features: Any) -> np.ndarray:
        given = xgboost.DMatrix(features, enable_categorical=True) if bare else features
        return by_class(model.predict(given, output_margin=True))

    return Trees(
        trees=trees,
        classes=max(2, outputs),
        scores=scores,
        values=values,
        lead=logistic(),
        dtype=np.float32,
        blank=float(np.float32(missing)),
        sparse_is_missing=True,
    )


def _xgboost_tree(nodes: dict[str, Any], weight: float, k: int) -> Tree:
    if int(nodes["tree_param"]["size_leaf_vector"]) > 1:
        raise UnreadableError("XGBoost's trees with several outputs are not covered")
    left, right = np.array(nodes["left_children"]), np.array(nodes["right_children"])
    conditions = np.array(nodes["split_conditions"], np.float32)
    places = zip(
        nodes["categories_nodes"], nodes["categories_segments"], nodes["categories_sizes"], strict=True
    )
    members = {
        node: nodes["categories"][start : start + size] for node, start, size in places if left[node] >= 0
    }
    swapped = np.isin(np.arange(len(left)), list(members))  # XGBoost sends the members right
    return Tree(
        np.where(swapped, right, left),
        np.where(swapped, left, right),
        np.array(nodes["split_indices"]),
        np.nextafter(conditions, np.float32(-np.inf)).astype(np.float64),  # it tests with <
        np.array(nodes["default_left"], bool) != swapped,
        weight * conditions.astype(np.float64)[:, None],
        [k],
        members,
    )


def read_lightgbm(model: Any) -> Trees:
    booster = getattr(model, "booster_", model)
    dump = booster.dump_model()  # which stops at the best iteration, as predictions do
    objective, *settings = dump.get("objective", "of its own").split()
    if objective not in ("binary", "multiclass", "cross_entropy"):
        raise UnreadableError(f"LightGBM's objective {objective} is not covered")
    if hasattr(model, "get_params") and model.get_params().get("pred_early_stop"):
        raise UnreadableError("it stops its predictions early")
    outputs, nodes = (
        dump["num_tree_per_iteration"],
        [_listed(tree["tree_structure"]) for tree in dump["tree_info"]],
    )
    if any("leaf_coeff" in node for tree in nodes for node in tree):
        raise UnreadableError("its leaves are linear models")
    trees = [
        _lightgbm_tree(tree, number % outputs if outputs > 1 else 1) for number, tree in enumerate(nodes)
    ]
    slope = float(dict(setting.split(":") for setting in settings).get("sigmoid", 1))
    listed = _listed_features(trees)

    def values(features: Any) -> np.ndarray:
        categories = dict(zip(_category_positions(features), booster.pandas_categorical or (), strict=False))
        features = _coded(features, categories)
        # It keeps floats as they are, and makes an array of anything else float32.
        is_array = isinstance(features, np.ndarray) and features.dtype != np.float64
        found = dense(features, np.float32 if is_array else np.float64)
        found = np.where(abs(found) <= _ZERO, 0, found)
        found[:, listed] = np.trunc(found[:, listed]) + 1  # since the category 0 never counts as missing
        return found

    return Trees(
        trees=trees,
        classes=max(2, outputs),
        scores=lambda features: by_class(model.predict(features, raw_score=True)),
        values=values,
        lead=logistic(slope * outputs / len(trees) if dump["average_output"] else slope),
        blank=0 if any(node.get("missing_type") == "Zero" for tree in nodes for node in tree) else np.nan,
    )


def _listed(root: dict[str, Any]) -> list[dict[str, Any]]:
    """The nested nodes in a list, each with the position of its left child, which the right one follows."""
    nodes = [root]
    for node in nodes:
        if "left_child" in node:
            node["left"] = len(nodes)
            nodes += [node["left_child"], node["right_child"]]
    return nodes


def _lightgbm_tree(nodes: list[dict[str, Any]], k: int) -> Tree:
    members = {
        number: [int(code) + 1 for code in str(node["threshold"]).split("||")]
        for number, node in enumerate(nodes)
        if node.get("decision_type") == "=="
    }

    def column(name: str, default: Any) -> np.ndarray:
        return np.array([node.get(name, default) for node in nodes])

    is_number = column("decision_type", "") == "<="
    threshold = np.array(
        [node["threshold"] if number else 0.0 for node, number in zip(nodes, is_number, strict=True)]
    )
    # A split that has seen no missing value takes one for zero.
    missing_left = np.where(
        column("missing_type", "") == "None", threshold >= 0, column("default_left", False)
    )
    left = column("left", -1)
    value = column("leaf_value", 0.0)[:, None]
    return Tree(
        left, left + 1, column("split_feature", 0), threshold, missing_left & is_number, value, [k], members
    )
