"""On small tables, margins and verdicts equal those of a search through every valid row."""

import itertools

import numpy as np
import pytest
import torch
from sklearn import ensemble, linear_model, multiclass, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    KBinsDiscretizer,
    MinMaxScaler,
    OneHotEncoder,
    QuantileTransformer,
    StandardScaler,
)

from robustbench_lm import evaluate, measure_margins

# A fixed flag, three counts, and one-hot groups of three and four.
SIZES = 2, 9, 6, 5, 3, 4
CODES = np.array(list(itertools.product(*map(range, SIZES))))
ROWS = np.hstack([CODES[:, :4], np.eye(3)[CODES[:, 4]], np.eye(4)[CODES[:, 5]]]).astype(np.float32)
VALID = {
    "bounds": (ROWS.min(0), ROWS.max(0)),
    "fixed": [0],
    "integer": [1, 2, 3],
    "categorical": [[4, 5, 6], [7, 8, 9, 10]],
}
BUDGETS = {"linf": [0.9, 1, 2], "l2": [1, 1.5, 2, 2.5], "l1": [1, 2, 3, 4.5]}
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}


def library(name):
    return pytest.importorskip(name)


def encoded(encoder, model, **options):
    return make_pipeline(
        make_column_transformer((encoder, [2]), remainder=StandardScaler(), **options), model
    )


MODELS = {
    "logistic": lambda: make_pipeline(StandardScaler(), linear_model.LogisticRegression()),
    "perceptron": linear_model.Perceptron,  # whose weights are whole, so that it has ties
    "projected": lambda: make_pipeline(MinMaxScaler(), PCA(6), LinearDiscriminantAnalysis()),
    "one-hot": lambda: encoded(OneHotEncoder(drop="first"), linear_model.RidgeClassifier()),
    "binned": lambda: encoded(KBinsDiscretizer(3, strategy="uniform"), svm.LinearSVC()),
    "one-vs-rest": lambda: multiclass.OneVsRestClassifier(linear_model.LogisticRegression()),
    "svm": lambda: svm.SVC(kernel="linear", C=0.0713),
    "one-vs-one": lambda: multiclass.OneVsOneClassifier(linear_model.LogisticRegression()),
    "tree": lambda: GridSearchCV(tree.DecisionTreeClassifier(), {"max_depth": [7]}, cv=2),
    "forest": lambda: ensemble.RandomForestClassifier(4, max_leaf_nodes=40),  # with ties
    "extra-trees": lambda: make_pipeline(
        QuantileTransformer(n_quantiles=20), ensemble.ExtraTreesClassifier(3, max_depth=4)
    ),
    "bagging": lambda: ensemble.BaggingClassifier(n_estimators=2, max_features=0.8, max_samples=0.3),
    "ada-boost": lambda: ensemble.AdaBoostClassifier(n_estimators=12),
    "boosting": lambda: encoded(
        OneHotEncoder(), ensemble.GradientBoostingClassifier(n_estimators=6, learning_rate=0.5)
    ),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(
        max_iter=4, learning_rate=0.5, categorical_features=[3]
    ),
    "xgboost": lambda: library("xgboost").XGBClassifier(n_estimators=5, max_depth=3, n_jobs=1),
    "xgboost-zeros": lambda: library("xgboost").XGBClassifier(
        n_estimators=5, max_depth=3, n_jobs=1, missing=2
    ),
    "lightgbm": lambda: library("lightgbm").LGBMClassifier(
        n_estimators=4, learning_rate=0.5, verbose=-1, n_jobs=1
    ),
}


def fitted(model, classes, seed):
    """The model, fitted to noisy labels, and some other rows with their labels."""
    random = np.random.default_rng(seed)
    np.random.seed(seed)  # which estimators draw from
    x = ROWS[random.permutation(len(ROWS))[:400]]
    features = np.column_stack([x, abs(x[:, 3] - 2), x[:, 0] * x[:, 5]])
    scores = (features - features.mean(0)) / features.std(0) @ random.normal(size=(13, classes))
    y = (scores + random.normal(size=scores.shape)).argmax(1)
    return model.fit(x[40:], y[40:]), x[:12], y[:12]


def assert_exact(model, x, y, norm):
    allowed = (x[:, :1] == ROWS[:, 0]) & (model.predict(ROWS) != y[:, None])
    truth = np.where(
        allowed, np.linalg.norm(np.float64(x[:, None] - ROWS), ORDERS[norm], axis=2), np.inf
    ).min(1)
    margins = measure_margins(model, x, y, norm=norm, **VALID)
    assert margins.upper.numpy() == pytest.approx(truth)
    assert margins.lower.numpy() == pytest.approx(truth, rel=1e-4) and (margins.lower <= margins.upper).all()
    result = evaluate(model, x, y, norm=norm, eps=BUDGETS[norm], suite="fast", **VALID)
    robust = torch.tensor(truth > np.array(BUDGETS[norm])[:, None])
    assert result.robust.equal(robust) and result.certified.equal(robust)
    one_class = len(set(model.predict(x))) == 1
    assert {warning.sign for warning in result.warnings} <= ({"collapsed"} if one_class else set())


@pytest.mark.parametrize(("seed", "name"), list(enumerate(MODELS)))
def test_each_kind_of_model(seed, name):
    for turn, classes in enumerate([2, 3 + seed % 2]):
        assert_exact(*fitted(MODELS[name](), classes, seed), list(BUDGETS)[(seed + turn) % 3])


@pytest.mark.parametrize("name", ["logistic", "forest", "boosting", "xgboost"])
@pytest.mark.parametrize("threshold", [0.25, 0.9])
def test_a_threshold_of_the_estimator(name, threshold):
    assert_exact(*fitted(FixedThresholdClassifier(MODELS[name](), threshold=threshold), 2, 0), "l1")
