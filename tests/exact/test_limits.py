"""Nothing is proved of a model that cannot be read with certainty, and a time limit gives a bracket."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, Normalizer, QuantileTransformer, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from robustbench_lm import evaluate, measure_margins
from robustbench_lm.exact import estimators

X, Y = make_classification(200, 6, n_informative=4, random_state=0)
X = np.float32((X - X.min(0)) / np.ptp(X, axis=0))


class WithAnException(LogisticRegression):
    def predict(self, rows):
        return super().predict(rows) ^ (abs(rows[:, 0] - 0.5) < 1e-3)


def altered():
    model = LogisticRegression()
    model.predict = lambda rows: LogisticRegression.predict(model, rows)
    return model


def attacked(model):
    return evaluate(model.fit(X, Y), X[:8], Y[:8], eps=0.05, suite="fgsm")


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (WithAnException(), "WithAnException is not from scikit-learn"),
        (altered(), "or was altered"),
        (GaussianNB(), "neither linear nor a sum of trees"),
        (SVC(), "kernel is not linear"),
        (make_pipeline(Normalizer(), LogisticRegression()), "Normalizer is not covered"),
        (make_pipeline(FunctionTransformer(np.sin), DecisionTreeClassifier()), "a function of its own"),
        (make_pipeline(QuantileTransformer(n_quantiles=9), LogisticRegression()), "not linear"),
        (GradientBoostingClassifier(n_estimators=2, init=LogisticRegression()), "another estimator"),
    ],
)
def test_other_estimators_are_attacked(model, reason):
    result = attacked(model)
    messages = {warning.sign: warning.message for warning in result.warnings}
    assert result.certified is None and reason in messages["not-certified"]
    assert "surrogate" not in messages["black-box"]


@pytest.mark.parametrize("model", [LogisticRegression(), RandomForestClassifier(3, random_state=0)])
def test_a_misreading_is_noticed(model, monkeypatch):
    def misread(features, dtype=np.float64):
        return np.float64(features) * 1.02

    monkeypatch.setattr(estimators, "dense", misread)
    result = attacked(model)
    assert result.certified is None and "do not give the model's scores" in str(result.warnings)


def test_a_time_limit_gives_the_bracket():
    model = RandomForestClassifier(20, random_state=0).fit(X[30:], Y[30:])
    truth = evaluate(model, X[:30], Y[:30], eps=0.08, suite="fgsm")
    stopped = evaluate(model, X[:30], Y[:30], eps=0.08, suite="fgsm", exact_seconds=1e-9)
    assert truth.certified.equal(truth.robust) and stopped.certified.sum() < truth.certified.sum()
    assert (stopped.certified <= truth.robust).all() and (truth.robust <= stopped.robust).all()
    (warning,) = stopped.warnings
    bracket = f"between {stopped.certified_accuracy[0]:.1%} and {stopped.robust_accuracy[0]:.1%}"
    assert warning.doubts_worst_case and bracket in warning.message


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2), ("l1", np.inf)])
def test_a_linear_models_margin_is_its_score_over_the_dual_norm(norm, dual):
    frame = pd.DataFrame(np.float64(X) * [1, 10, 1e4, 1e-3, 5, 2] - 1e4).add_prefix("x")
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(frame, Y)
    slopes = model[1].coef_[0] / model[0].scale_ * np.ptp(frame.to_numpy(), axis=0)
    truth = (model.decision_function(frame) * (2 * Y - 1)).clip(0) / np.linalg.norm(slopes, dual)
    margins = measure_margins(model, frame, Y, norm=norm)
    assert [*margins.lower, *margins.upper] == pytest.approx([*truth, *truth], abs=2e-6)


def test_the_rounding_of_a_wide_model_in_float32_is_no_doubt():
    x = np.random.default_rng(0).random((40, 3000), np.float32)
    margins = measure_margins(LogisticRegression().fit(x, Y[:40]), x, Y[:40])
    assert not margins.warnings and margins.lower.tolist() == pytest.approx(margins.upper.tolist(), rel=5e-3)


@pytest.mark.parametrize("library", ["sklearn", "xgboost", "lightgbm"])
def test_a_budget_that_ends_at_a_threshold(library):
    """A stump splits somewhere from 0.25 to 0.75. Each library has its own side for a value on its threshold."""
    x, y = np.float32([[0.25], [0.75]] * 30), np.array([0, 1] * 30)
    module = pytest.importorskip(library)
    kinds = {"xgboost": "XGBClassifier", "lightgbm": "LGBMClassifier"}
    model = (
        getattr(module, kinds[library])(n_estimators=1) if library in kinds else DecisionTreeClassifier()
    ).fit(x, y)
    budgets = [2**-24, 0.25 - 2**-24, 0.25, 0.25 + 2**-24, 0.5 - 2**-24, 0.5]
    result = evaluate(model, x[:2], y[:2], eps=budgets)
    truth = torch.tensor(
        np.array([model.predict(np.float32([[0.25 + e], [0.75 - e]])) == y[:2] for e in budgets])
    )
    assert result.robust.equal(truth) and result.certified.equal(truth)
