"""Functions and estimators, whatever they answer with, and surrogates that lend them gradients."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from disguises import DISGUISES
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from torch import nn

from robustbench_lm import InputError, evaluate

EPS = 0.06
pytestmark = pytest.mark.filterwarnings("ignore")


def doubts(result):
    return {warning.sign for warning in result.warnings if warning.doubts_worst_case}


@pytest.fixture(scope="module")
def rows():
    random = np.random.default_rng(0)
    x = random.uniform(0.2, 0.8, (400, 6)).astype(np.float32)
    y = (x @ np.array([3, -2, 1, 0.5, -2.5, 0]) + random.normal(0, 0.2, 400) > 0).astype(int)
    return x[:32], y[:32], LogisticRegression(C=100).fit(x[100:], y[100:])


def truth(linear, x, y, threshold=0.0):
    margin = (linear.decision_function(x) - threshold) * (2 * y - 1)
    return margin > EPS * np.abs(linear.coef_).sum()


@pytest.mark.parametrize(
    "form",
    [
        lambda fit: fit,
        lambda fit: fit.predict,
        lambda fit: fit.predict_proba,
        lambda fit: fit.decision_function,
        lambda fit: lambda x: fit.predict(x),
        lambda fit: lambda x: fit.predict(x).astype(float)[:, None],
        lambda fit: lambda x: fit.decision_function(x) > 0,
        lambda fit: lambda x: fit.predict_proba(x)[:, 1],
        lambda fit: lambda x: fit.decision_function(x).tolist(),
    ],
)
def test_every_form_of_a_logistic_model_gives_the_closed_form(rows, form):
    x, y, fit = rows
    result = evaluate(form(fit), x, y, eps=EPS)
    assert result.correct.tolist() == (fit.predict(x) == y).tolist()
    assert (result.robust[0].numpy() != truth(fit, x, y)).sum() <= 1
    assert doubts(result) == (set() if form(fit) in (fit, fit.predict) else {"black-box"})


def test_a_module_that_returns_zeros_and_ones(rows, around):
    x, y, fit = rows
    linear = nn.Linear(6, 1)
    linear.load_state_dict({"weight": torch.tensor(fit.coef_), "bias": torch.tensor(fit.intercept_)})
    result = evaluate(around(linear, after=lambda z: (z > 0).float()), x, y, eps=EPS)
    assert (result.robust[0].numpy() != truth(fit, x, y)).sum() <= 1


@pytest.mark.parametrize(("names", "bare"), [(["no", "yes"], True), ([-1, 1], True), ([3, 7], False)])
def test_classes_by_name_and_columns_by_name(rows, names, bare):
    x, y, _ = rows
    named = np.array(names)[y]
    fit = LinearSVC().fit(x if bare else pd.DataFrame(x, columns=list("abcdef")), named)
    result = evaluate((lambda x: fit.predict(x)) if bare else fit, x, named, eps=EPS, suite="fast")
    assert (result.robust[0].numpy() != truth(fit, x, y)).sum() <= 1


def test_predict_decides_where_the_scores_would_not(rows):
    x, y, fit = rows
    pytest.importorskip("sklearn", "1.5")
    from sklearn.model_selection import FixedThresholdClassifier

    moved = FixedThresholdClassifier(fit, threshold=0.9).fit(x, y)
    result = evaluate(moved, x, y, eps=EPS, suite="fast")
    assert (result.robust[0].numpy() != truth(moved.estimator_, x, y, np.log(9))).sum() <= 1
    assert ((moved.predict(result.adversarial.numpy()) == y) == result.robust[0].numpy()).all()


@pytest.mark.parametrize(("name", "doubted"), [("int8", False), ("hidden, labels", True)])
def test_a_surrogate_lends_its_gradients(net, sample, name, doubted):
    x, y = sample[0][:100], sample[1][:100]
    result, bare = (
        evaluate(DISGUISES[name](net, x), x, y, eps=0.08, surrogate=net),
        evaluate(net, x, y, eps=0.08),
    )
    assert result.robust_accuracy == pytest.approx(bare.robust_accuracy, abs=0.021)
    assert result.by_attack["pgd"].sum() <= bare.by_attack["pgd"].sum() + 2
    assert bool(doubts(result)) == doubted and "black-box" not in doubts(result)


@pytest.fixture
def race_alone(tmp_path):
    """A suite that does not escalate, for tests of the audit."""
    (suite := tmp_path / "race.yaml").write_text("attacks: {race: {role: cascade}}")
    return suite


def test_a_surrogate_that_is_unlike_the_model_leaves_it_in_doubt(net, sample, race_alone):
    torch.manual_seed(0)
    x, y, other = sample[0][:40], sample[1][:40], nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    hidden = DISGUISES["hidden, scores"](net, x)
    assert "unreliable-gradients" in doubts(
        evaluate(hidden, x, y, eps=0.05, suite=race_alone, surrogate=other)
    )
    with pytest.raises(InputError, match="the surrogate: it has 3 classes, and the model has 10"):
        evaluate(hidden, x, y, eps=0.05, surrogate=nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))


def test_a_surrogate_with_the_same_gradients_and_other_boundaries_leaves_it_in_doubt(net, sample, race_alone):
    x, y, other = sample[0][:40], sample[1][:40], copy.deepcopy(net)
    other[3].bias.data[3] += 5
    result = evaluate(DISGUISES["hidden, scores"](net, x), x, y, eps=0.05, suite=race_alone, surrogate=other)
    (warning,) = (warning for warning in result.warnings if warning.sign == "unreliable-gradients")
    assert warning.doubts_worst_case and "break on the surrogate and not on the model" in warning.message


def test_what_is_no_model_is_refused(rows):
    with pytest.raises(
        InputError, match=r"must be a torch.nn.Module, a function, or an object with .* not dict"
    ):
        evaluate({}, *rows[:2], eps=EPS)
