"""The categories that an estimator was fitted on keep their spelling, and attacks may choose them."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from robustbench_lm import InputError, evaluate
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.table import TableOptions, read_table
from robustbench_lm.models.adapters import Predictor
from robustbench_lm.models.table_model import known_categories
from robustbench_lm.models.user import InputSpec, UserModel


def table(cities):
    """Only the last city has class 1."""
    rows = pd.DataFrame({"size": np.linspace(0, 1, 60), "city": cities * 20})
    return rows, (rows.city == cities[-1]).astype(int)


def pipeline(column="city"):
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), [column]), remainder="passthrough"
    )
    return make_pipeline(encoder, LogisticRegression())


PADDED, CODES = [" Bern", " Oslo", " Rome"], ["01", "02", "10"]


@pytest.mark.parametrize(
    ("model", "cities", "given"),
    [
        (CalibratedClassifierCV(pipeline(), cv=2), PADDED, pd.DataFrame),
        (VotingClassifier([("a", pipeline()), ("b", pipeline())], voting="soft"), CODES, pd.DataFrame),
        (pipeline(1), PADDED, np.asarray),
    ],
)
def test_a_wrapped_or_unnamed_encoder_gets_its_own_spelling(tmp_path, model, cities, given):
    rows, y = table(cities)
    rows.assign(label=y).to_csv(tmp_path / "rows.csv", index=False)
    known = known_categories(UserModel(Predictor(model.fit(given(rows), y)), InputSpec()))
    examples, _ = read_table(tmp_path / "rows.csv", "test", TableOptions(known=known), ImageFormat())
    assert examples.rows.city.tolist() == rows.city.tolist()


@pytest.mark.parametrize("dummies", [False, True])
def test_attacks_choose_a_category_that_only_the_model_knows(dummies):
    rows, y = table(["Bern", "Oslo", "Rome"])
    model = LogisticRegression().fit(pd.get_dummies(rows), y) if dummies else pipeline().fit(rows, y)
    found = evaluate(model, rows[y == 0], y[y == 0], eps=1, fixed=["size"])
    assert (found.clean_accuracy, found.robust_accuracy) == (1, [0])
    assert set(found.adversarial.city) == {"Rome"}


def test_an_imputers_word_for_a_missing_value_is_no_category():
    rows, y = table(["Bern", "Oslo", "Rome"])
    steps = SimpleImputer(strategy="constant", fill_value="unknown"), OneHotEncoder(), LogisticRegression()
    model = make_pipeline(*steps).fit(rows[["city"]].where(y == 0), y)
    assert evaluate(model, rows[y == 0], y[y == 0], eps=1).robust_accuracy == [1]


def test_a_column_of_text_that_is_missing_in_every_tested_row_holds_no_dates():
    rows, y = table(["Bern", "Oslo", "Rome"])
    rows["city"] = rows.city.where(y == 0)
    assert evaluate(pipeline().fit(rows, y), rows[y == 1], y[y == 1], eps=0.1).robust_accuracy == [1]


@pytest.mark.parametrize("lacking", ["Bern", "Oslo", "Rome"])
def test_unnamed_dummies_of_the_right_width_by_coincidence_give_no_wrong_figure(lacking):
    rows = pd.DataFrame({"size": np.linspace(0, 1, 300), "city": ["Bern", "Oslo", "Rome"] * 100})
    y = (rows["size"] > rows.city.map({"Bern": 0.15, "Oslo": 0.85, "Rome": 0.5})).astype(int)
    features, kept = pd.get_dummies(rows, drop_first=True).to_numpy(float), rows.city != lacking
    model = LogisticRegression(C=1e4).fit(features, y)
    own = model.score(features[kept], y[kept])
    assert evaluate(model, rows[kept], y[kept], eps=0.01, train_data=rows).clean_accuracy == own
    if lacking == "Bern":  # whose dummy was dropped, so that the others are all there is
        assert evaluate(model, rows[kept], y[kept], eps=0.01).clean_accuracy == own
    else:
        with pytest.raises(InputError, match="a category that these rows lack"):
            evaluate(model, rows[kept], y[kept], eps=0.01)


def test_rows_may_hold_only_the_category_whose_dummy_was_dropped():
    rows, y = table(["Bern", "Oslo", "Rome"])
    model, kept = LogisticRegression().fit(pd.get_dummies(rows, drop_first=True), y), rows.city == "Bern"
    assert evaluate(model, rows[kept], y[kept], eps=1, fixed=["size"]).robust_accuracy == [0]


class Lookup:
    """An estimator that does not tell its categories."""

    feature_names_in_ = ("size", "city")

    def __init__(self, city):
        self.city = city

    def predict(self, rows):
        return (rows.city == self.city).to_numpy(int)


@pytest.mark.parametrize("expected", [" Rome", "Rome"])
def test_a_model_that_does_not_tell_its_categories_gets_padded_text_as_it_expects(assess, expected):
    rows, y = table(PADDED)
    rows.assign(label=y).to_csv("rows.csv", index=False)
    joblib.dump(Lookup(expected), "model.joblib")
    results = assess("model.joblib", "rows.csv", suite=("row-search",)).results
    assert results.query("metric == 'clean_accuracy'").value.tolist() == [1]
