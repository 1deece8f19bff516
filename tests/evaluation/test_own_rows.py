"""A model gets a table's rows as its own library would give them, and an attack changes only what it says."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from robustbench_lm import InputError, evaluate, measure_margins, register
from robustbench_lm.data.columns import infer_schema
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.table import TableOptions
from robustbench_lm.threat import Threat

ROWS = 40
COUNTRIES = ["USA", "Uganda", "United Kingdom", "AA", "aa", " padded", "NA"]


def with_gaps(values, random):
    return pd.Series(values).mask(random.random(ROWS) < 0.2)


NUMBERS = {
    "float64": lambda r: r.normal(1e6, 1e-3, ROWS),
    "float32": lambda r: r.exponential(size=ROWS).astype(np.float32),
    "months": lambda r: r.integers(1, 13, ROWS),
    "int8": lambda r: r.integers(-128, 128, ROWS).astype(np.int8),
    "huge": lambda r: 2**62 + r.integers(0, 2**40, ROWS),
    "constant": lambda r: np.full(ROWS, 0.1),
    "gaps": lambda r: with_gaps(r.normal(size=ROWS), r),
    "whole gaps": lambda r: with_gaps(r.integers(0, 9, ROWS), r),
    "Int64": lambda r: with_gaps(pd.array(r.integers(0, 99, ROWS), "Int64"), r),
    "Float64": lambda r: with_gaps(pd.array(r.random(ROWS), "Float64"), r),
}
CATEGORIES = {
    "text": lambda r: r.choice(COUNTRIES, ROWS),
    "object": lambda r: with_gaps(r.choice(COUNTRIES, ROWS), r).astype(object),
    "string": lambda r: with_gaps(pd.array(r.choice(COUNTRIES, ROWS), "string"), r),
    "bool": lambda r: r.random(ROWS) < 0.5,
    "boolean": lambda r: with_gaps(pd.array(r.random(ROWS) < 0.5, "boolean"), r),
    "codes": lambda r: pd.Categorical(r.choice([30, 4, 100], ROWS), [100, 4, 30, 7], ordered=True),
    "shares": lambda r: pd.Categorical(r.choice([0.1, 0.2, 0.7], ROWS)),
    "bins": lambda r: pd.cut(r.random(ROWS), 3),
    "one category": lambda r: np.full(ROWS, "x"),
}


def random_table(seed, count):
    random, makers = np.random.default_rng(seed), NUMBERS | CATEGORIES
    names = ["float32", *random.choice([name for name in makers if name != "float32"], count, replace=False)]
    return pd.DataFrame({str(name): makers[name](random) for name in names}), random


def distances(changed, rows, p):
    """From the two frames alone: a number counts in shares of its range, and a category as two moves of 1."""
    moves = []
    for name, own in rows.items():
        assert changed[name].dtype == own.dtype and changed[name].isna().equals(own.isna())
        if name in CATEGORIES:
            moves += [(changed[name].astype(str) != own.astype(str)) & own.notna()] * 2
        else:
            new, old = (part.astype(int if name == "int8" else part.dtype) for part in (changed[name], own))
            assert (new.dropna() >= 0).all() or old.min() < 0
            assert (new.dropna() % 1 == 0).all() or (old.dropna() % 1 != 0).any()
            moves.append((new - old).fillna(0).astype(float) / (float(old.max() - old.min()) or 1e-300))
    return np.linalg.norm(np.array(moves, float), p, axis=0)


@pytest.mark.parametrize("seed", range(12))
def test_a_point_decodes_to_its_own_row_with_just_the_changes_that_it_claims(seed):
    rows, random = random_table(seed, 9)
    examples = Examples(torch.empty(ROWS, 0), torch.zeros(ROWS), ("0",), str, frame=rows)
    encoding = Encoding(infer_schema(examples, TableOptions()), rows)
    x = encoding.encode(np.arange(ROWS))
    pd.testing.assert_frame_equal(encoding.decode(x.numpy()), rows, check_exact=True)
    for norm, eps in (("linf", 0.3), ("linf", 1.5), ("l1", 2.5), ("l2", 1.6)):
        threat, touched = (
            Threat(norm, eps, constraints=encoding.constraints()),
            random.random(x.shape[1]) < 0.6,
        )
        points = threat.confine(x + torch.tensor(2 * random.normal(size=x.shape) * touched).float(), x)
        changed = encoding.decode(points.numpy())
        assert distances(changed, rows, threat.norm.p) == pytest.approx(threat.distance(points, x), abs=2e-6)
        for column, at in encoding.placed:
            same = (points == x)[:, at].all(1).numpy()
            assert changed[column.name][same].equals(rows[column.name][same])


def as_text(rows):
    return rows.astype(object).map(repr)


def as_floats(rows):
    return rows.astype(float)


@register.attack("any-valid-row")
def any_valid_row():
    return lambda model, x, y, *, threat: x + threat.eps * torch.randn_like(x)


@pytest.mark.parametrize("seed", range(6))
def test_clean_predictions_and_adversarial_rows_are_the_estimators_own(seed):
    """The encoder knows the exact value and type of every category and of the months, and fails on any other."""
    rows, random = random_table(100 + seed, 6)
    rows["months"] = np.resize(np.arange(1, 13), ROWS)
    coded = [name for name in rows if name in CATEGORIES or name in ("months", "constant")]
    coded = [name for name in coded if name != "codes"]  # which has a category that no row has
    numbers = make_pipeline(FunctionTransformer(as_floats), SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (make_pipeline(FunctionTransformer(as_text), OneHotEncoder(sparse_output=False)), coded),
        (numbers, [name for name in rows if name not in coded]),
    )
    last = [LogisticRegression(), DecisionTreeClassifier(max_depth=4), SVC(decision_function_shape="ovo")][
        seed % 3
    ]
    y = random.choice(["a", "b", "c", "d"][: 2 + seed % 3], ROWS)
    model, rows = make_pipeline(columns, last).fit(rows, y), rows.set_axis(range(500, 500 + ROWS))
    result = evaluate(model, rows, y, eps=1, suite="any-valid-row")
    assert result.correct.tolist() == (model.predict(rows) == y).tolist()
    assert result.robust[0].tolist() == (model.predict(result.adversarial) == y).tolist()
    assert (result.robust[0] != result.correct).any() and distances(
        result.adversarial, rows, np.inf
    ).max() <= 1 + 1e-6


@pytest.fixture
def trips():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"country": random.choice(COUNTRIES[:5], 120), "month": random.integers(1, 13, 120)})
    return rows, (rows["country"].isin(["USA", "aa"]) | (rows["month"] == 7)).astype(int)


@pytest.mark.parametrize("form", ["named", "array", "in place", "drop_first", "network"])
def test_a_model_behind_get_dummies(trips, form):
    rows, y = trips
    dummies = pd.get_dummies(rows, drop_first=form == "drop_first")
    dummies = dummies.iloc[:, [1, 2, 3, 4, 5, 0]] if form == "in place" else dummies
    if form == "network":
        model = nn.Sequential(nn.Linear(6, 1))
        model[0].load_state_dict({"weight": torch.tensor([[0.0, 0, 2, 0, 0, 2]]), "bias": -torch.ones(1)})
        y = rows["country"].isin(["USA", "aa"]).astype(int)
    else:
        model = DecisionTreeClassifier().fit(dummies if form == "named" else dummies.to_numpy(float), y)
    assert evaluate(model, rows, y, eps=1e-5, suite="fgsm").robust_accuracy == [1]


class Months(nn.Module):
    """July is the only month of class 1."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.eye(2)[(torch.arange(13) == 7).long()])

    def forward(self, x):
        return self.table[x[:, 0].long()]


def test_a_network_can_use_a_whole_number_as_an_index(trips):
    rows = trips[0][["month"]]
    result = evaluate(Months(), rows, (rows["month"] == 7).astype(int), eps=0.2, suite="row-search")
    assert result.clean_accuracy == 1 and result.robust[0].tolist() == (abs(rows["month"] - 7) > 2).tolist()
    assert "month" in result.notes[-2] and "month ±2" in result.notes[-1]


def test_the_range_is_no_limit_but_zero_is_for_a_column_that_is_never_negative():
    model, rows = nn.Linear(2, 1), pd.DataFrame({"a": [0.5, 1.5, 2.5], "b": [-0.5, 0.5, 1.5]})
    for weight, bias, margins in (([1.0, 0], -10, [4.75, 4.25, 3.75]), ([-1.0, -1], -2, [0.75, 1.25, 1.75])):
        model.load_state_dict({"weight": torch.tensor([weight]), "bias": torch.tensor([bias])})
        found = measure_margins(model, rows, [0, 0, 0], norm="linf", certify=True)
        assert found.upper.tolist() == pytest.approx(margins, rel=2e-3)
        assert found.lower.tolist() == pytest.approx(margins, rel=2e-2) and (found.lower <= found.upper).all()


def test_a_missing_value_stays_missing():
    rows = pd.DataFrame({"a": [np.nan, 0.0, 0.4, 0.6, 1.0] * 8})
    y = rows["a"].isna() | (rows["a"] > 0.5)
    model = HistGradientBoostingClassifier(min_samples_leaf=1, max_iter=5).fit(rows, y)
    result = evaluate(model, rows[:5], y[:5], eps=0.9, suite="row-search")
    assert result.robust[0].tolist() == [True] + [False] * 4 and result.adversarial["a"].isna().sum() == 1
    with pytest.raises(InputError, match="example 0: the model fails on this row, whose a is missing"):
        evaluate(
            LogisticRegression().fit(rows.dropna(), y[rows["a"].notna()]),
            rows[:21],
            y[:21],
            eps=0.1,
        )


def test_an_estimator_gets_an_array_in_its_own_type():
    x, y = np.array([[0.1], [0.2], [0.7]] * 2), [0, 1, 0] * 2
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), DecisionTreeClassifier()).fit(x, y)
    result = evaluate(model, x, y, eps=0.01, fixed=[0], suite="fgsm")
    assert result.robust_accuracy == [1] and result.adversarial.tolist() == x.tolist()


@pytest.mark.parametrize("form", ["estimator", "function", "logit", "sigmoid", "softmax"])
def test_a_threshold(form):
    x, y = torch.linspace(0.02, 0.98, 25)[:, None], [1] * 25
    estimator = LogisticRegression().fit([[0], [1]], [0, 1])
    estimator.coef_, estimator.intercept_ = np.array([[40.0]]), np.array([-20.0])
    logit, logits = nn.Linear(1, 1), nn.Linear(1, 2)
    logit.load_state_dict({"weight": torch.tensor([[40.0]]), "bias": torch.tensor([-20.0])})
    logits.load_state_dict({"weight": torch.tensor([[-40.0], [0]]), "bias": torch.tensor([25.0, 5])})
    model = {
        "estimator": estimator,
        "function": lambda rows: estimator.predict_proba(rows)[:, 1],
        "logit": logit,
        "sigmoid": nn.Sequential(logit, nn.Sigmoid()),
        "softmax": nn.Sequential(logits, nn.Softmax(1)),
    }[form]
    result = evaluate(
        model, x, [0, *y[1:]], eps=0.25, threshold=0.1, suite="fast", certify=isinstance(model, nn.Module)
    )
    boundary = 0.5 + np.log(1 / 9) / 40
    assert result.correct[1:].tolist() == (x[1:, 0] >= boundary).tolist()
    assert result.robust[0, 1:].tolist() == (x[1:, 0] - 0.25 >= boundary).tolist()
    assert not isinstance(model, nn.Module) or result.certified.equal(result.robust)
