"""Read scikit-learn's linear models and trees, and find them inside pipelines and searches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from robustbench_lm.exact.boosters import read_lightgbm, read_xgboost
from robustbench_lm.exact.forms import (
    Form,
    Linear,
    OneVsOne,
    Tree,
    Trees,
    UnreadableError,
    by_class,
    dense,
    library_class,
    logistic,
)
from robustbench_lm.models.onnx_adapter import OnnxLabeller

_SEARCHES = ("GridSearchCV", "RandomizedSearchCV", "HalvingGridSearchCV", "HalvingRandomSearchCV")
_THRESHOLDED = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")
_TREES = ("DecisionTreeClassifier", "ExtraTreeClassifier")
_LOGISTIC = ("LogisticRegression", "LogisticRegressionCV", "LinearDiscriminantAnalysis")
_LINEAR = (
    *_LOGISTIC,
    *("LinearSVC", "SGDClassifier", "Perceptron", "PassiveAggressiveClassifier"),
    *("RidgeClassifier", "RidgeClassifierCV"),
)


@dataclass(frozen=True)
class Model:
    """An estimator's form, the transformers before it, and the lead at which the second of two classes wins."""

    steps: tuple[Any, ...]
    form: Form
    lead: float = 0.0


def read_model(estimator: Any, threshold: float | None) -> Model:
    """Read `estimator`, or raise `UnreadableError`. `threshold` is on its probability, or else on its score."""
    if isinstance(estimator, OnnxLabeller):
        from robustbench_lm.exact.onnx_graphs import read_onnx  # which needs the onnx extra

        if threshold is not None:
            raise UnreadableError("the probabilities of an ONNX graph cannot be read")
        transformer, form = read_onnx(estimator)
        return Model((transformer,), form)
    steps: list[Any] = []
    while (name := library_class(estimator)) not in _READERS:
        if name == "Pipeline":
            *before, estimator = (step for _, step in estimator.steps)
            steps += before
        elif name in _SEARCHES:
            estimator = estimator.best_estimator_
        elif name == "FrozenEstimator":
            estimator = estimator.estimator
        elif name in _THRESHOLDED:
            threshold = _own_threshold(estimator) if threshold is None else threshold
            estimator = getattr(estimator, "estimator_", estimator.estimator)
        else:
            raise UnreadableError(f"{name} is neither linear nor a sum of trees")
    form = _READERS[name](estimator)
    if threshold is not None and name == "OneVsOneClassifier":
        raise UnreadableError("its threshold is on a count of votes")
    if threshold is None or not (hasattr(estimator, "predict_proba") or name == "Booster"):
        return Model(tuple(steps), form, threshold or 0.0)
    if form.lead is None or not 0 < threshold < 1:
        raise UnreadableError(f"the probabilities of this {name} cannot be read")
    return Model(tuple(steps), form, form.lead(threshold))


def _own_threshold(wrapper: Any) -> float | None:
    positive = getattr(wrapper, "pos_label", None)
    if hasattr(wrapper, "_curve_scorer"):
        positive = wrapper._curve_scorer._get_pos_label()
    if wrapper.response_method == "decision_function" or positive not in (None, wrapper.classes_[1]):
        raise UnreadableError("its threshold is not on the second class's probability")
    threshold = getattr(wrapper, "best_threshold_", None) or wrapper.threshold
    return None if threshold == "auto" else float(threshold)


def _scores(estimator: Any) -> Callable[[Any], np.ndarray]:
    return lambda features: by_class(estimator.decision_function(features))


def _linear(estimator: Any) -> Linear:
    weights = np.atleast_2d(dense(estimator.coef_))
    bias = np.broadcast_to(np.float64(estimator.intercept_), len(weights))
    is_logistic = library_class(estimator) in _LOGISTIC or getattr(estimator, "loss", None) == "log_loss"
    if getattr(estimator, "multi_class", None) == "multinomial" and len(weights) == 1:
        is_logistic = False
    return Linear(
        weights=by_class(weights.T).T,
        bias=by_class(bias[None])[0],
        scores=_scores(estimator),
        lead=logistic() if is_logistic else None,
    )


def _svm(estimator: Any) -> Linear:
    if estimator.kernel != "linear":
        raise UnreadableError("the SVM's kernel is not linear")
    if len(estimator.classes_) == 2:
        return _linear(estimator)
    return OneVsOne(
        weights=dense(estimator.coef_),
        bias=estimator.intercept_,
        scores=estimator._decision_function,
        classes=len(estimator.classes_),
        by_scores=estimator.break_ties,
    )


def _combined(estimator: Any) -> Linear:
    """Read one linear model for each class, or for each pair of classes."""
    members = [read_model(member, None) for member in estimator.estimators_]
    forms = [member.form for member in members if isinstance(member.form, Linear)]
    if len(forms) < len(members) or any(member.steps or member.lead for member in members):
        raise UnreadableError("its members are not plain linear models")
    if len(estimator.classes_) == 2 and len(forms) == 1:
        return forms[0]
    weights, bias = np.stack([form.weights[1] for form in forms]), np.array([form.bias[1] for form in forms])

    def scores(features: Any) -> np.ndarray:
        return np.stack([form.scores(features)[:, 1] for form in forms], 1)

    if library_class(estimator) == "OneVsOneClassifier":
        count = len(estimator.classes_)
        return OneVsOne(
            weights=-weights, bias=-bias, scores=lambda rows: -scores(rows), classes=count, by_scores=True
        )
    if estimator.multilabel_:
        raise UnreadableError("it gives several labels at once")
    return Linear(weights=weights, bias=bias, scores=scores)


def _tree(estimator: Any, value: np.ndarray, classes: Any) -> Tree:
    nodes = estimator.tree_
    return Tree(
        nodes.children_left,
        nodes.children_right,
        nodes.feature,
        nodes.threshold,
        nodes.missing_go_to_left.astype(bool),
        value,
        np.asarray(classes, int).tolist(),
    )


def _shares(estimator: Any) -> np.ndarray:
    """Each node's share [n, K] of each class."""
    if library_class(estimator) not in _TREES or estimator.n_outputs_ != 1:
        raise UnreadableError("its members are not trees for one label")
    return estimator.tree_.value[:, 0]


def _single(features: Any) -> np.ndarray:
    return dense(features, np.float32)


def _forest(estimator: Any) -> Trees:
    """Read a tree, or trees whose probabilities are averaged."""
    members, classes = getattr(estimator, "estimators_", [estimator]), len(estimator.classes_)
    if subsets := getattr(estimator, "estimators_features_", None):
        trees = [_tree(member, _shares(member), member.classes_) for member in members]
        trees = [
            replace(tree, feature=subset[tree.feature.clip(0)])
            for tree, subset in zip(trees, subsets, strict=True)
        ]
    else:
        trees = [_tree(member, _shares(member), range(classes)) for member in members]
    return Trees(
        trees=trees,
        classes=classes,
        scores=lambda features: len(trees) * estimator.predict_proba(features),
        values=_single,
        lead=lambda probability: len(trees) * (2 * probability - 1),
        votes=True,
    )


def _ada_boost(estimator: Any) -> Trees:
    classes, trees = len(estimator.classes_), []
    weights = estimator.estimator_weights_ / estimator.estimator_weights_.sum()
    for member, weight in zip(estimator.estimators_, weights, strict=False):
        wins = _shares(member).argmax(1)[:, None] == np.arange(classes)
        trees.append(_tree(member, weight * np.where(wins, 1, -1 / (classes - 1)), range(classes)))
    return Trees(trees=trees, classes=classes, scores=_scores(estimator), values=_single, lead=logistic())


def _gradient_boosting(estimator: Any) -> Trees:
    if estimator.init not in (None, "zero"):
        raise UnreadableError("it starts from another estimator")
    classes = len(estimator.classes_)
    trees = [
        _tree(member, estimator.learning_rate * member.tree_.value[:, 0], [1 if classes == 2 else k])
        for (_, k), member in np.ndenumerate(estimator.estimators_)
    ]
    lead = logistic(2 if estimator.loss == "exponential" else 1)
    return Trees(trees=trees, classes=classes, scores=_scores(estimator), values=_single, lead=lead)


def _histogram_boosting(estimator: Any) -> Trees:
    classes, order, categories = len(estimator.classes_), np.arange(estimator.n_features_in_), {}
    if estimator._preprocessor is not None:  # which encodes the categories, and puts them first
        order = np.argsort(~estimator.is_categorical_, kind="stable")
        known = estimator._preprocessor.named_transformers_["encoder"].categories_
        categories = dict(zip(order.tolist(), known, strict=False))

    def tree(predictor: Any, k: int) -> Tree:
        nodes = predictor.nodes
        bits = np.unpackbits(
            predictor.raw_left_cat_bitsets.astype("<u4").view(np.uint8), 1, bitorder="little"
        )
        listed = np.flatnonzero(nodes["is_categorical"] & ~nodes["is_leaf"].astype(bool))
        return Tree(
            np.where(nodes["is_leaf"], -1, nodes["left"].astype(int)),
            nodes["right"].astype(int),
            order[nodes["feature_idx"]],
            nodes["num_threshold"],
            nodes["missing_go_to_left"].astype(bool),
            nodes["value"][:, None],
            [1 if classes == 2 else k],
            {int(node): np.flatnonzero(bits[nodes["bitset_idx"][node]]).tolist() for node in listed},
        )

    return Trees(
        trees=[tree(predictor, k) for each in estimator._predictors for k, predictor in enumerate(each)],
        classes=classes,
        scores=_scores(estimator),
        values=lambda features: dense(estimator._preprocess_X(features, reset=False))[:, order.argsort()],
        lead=logistic(),
        categories=categories,
    )


def _booster(booster: Any) -> Trees:
    return read_xgboost(booster) if hasattr(booster, "save_raw") else read_lightgbm(booster)


_READERS: dict[str, Callable[[Any], Form]] = {
    **dict.fromkeys(_LINEAR, _linear),
    **dict.fromkeys(("SVC", "NuSVC"), _svm),
    **dict.fromkeys(("OneVsRestClassifier", "OneVsOneClassifier"), _combined),
    **dict.fromkeys(
        (*_TREES, "RandomForestClassifier", "ExtraTreesClassifier", "BaggingClassifier"), _forest
    ),
    "AdaBoostClassifier": _ada_boost,
    "GradientBoostingClassifier": _gradient_boosting,
    "HistGradientBoostingClassifier": _histogram_boosting,
    **dict.fromkeys(("XGBClassifier", "XGBRFClassifier"), read_xgboost),
    "LGBMClassifier": read_lightgbm,
    "Booster": _booster,
}
