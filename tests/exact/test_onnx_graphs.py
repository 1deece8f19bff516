"""An exported linear model or sum of trees has the margins of the estimator that it was made from."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, OneHotEncoder, StandardScaler

onnx, skl2onnx = pytest.importorskip("onnx"), pytest.importorskip("skl2onnx")
pytestmark = pytest.mark.filterwarnings("ignore")


def export(numbers, last, dtype, classes):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(150, 2)).round(3).astype(dtype), columns=["width", "depth"])
    table = table.assign(land=random.choice(["USA", "Uganda"], 150), month=random.integers(1, 4, 150))
    signal = table["width"] - table["depth"] / 2 + (table["land"] == "USA") + (table["month"] == 2)
    y = pd.qcut(signal, classes, labels=list("bca")[:classes]).astype(str)
    if isinstance(numbers, SimpleImputer):
        table.loc[3, "width"] = np.nan
    columns = (
        (numbers, ["depth", "width"]),
        (OneHotEncoder(), ["land"]),
        (OneHotEncoder(drop="first"), ["month"]),
    )
    pipeline = make_pipeline(make_column_transformer(*columns), last).fit(table, y)
    joblib.dump(pipeline, "model.joblib")
    onnx.save(skl2onnx.to_onnx(pipeline, table[:1]), "model.onnx")
    table.assign(label=y)[:10].to_csv("test.csv", index=False)


@pytest.mark.parametrize(
    "recipe",
    [
        (StandardScaler(), LogisticRegression(), "float32", 2),
        (StandardScaler(), LogisticRegression(), "float64", 3),
        (SimpleImputer(), RandomForestClassifier(3, max_depth=4, random_state=0), "float32", 2),
        (StandardScaler(), GradientBoostingClassifier(n_estimators=4, random_state=0), "float32", 3),
    ],
)
def test_the_margins_are_the_estimators(assess, recipe):
    export(*recipe)
    source, exported = (
        assess(name, "test.csv", margins=True).examples for name in ("model.joblib", "model.onnx")
    )
    for bound in ("margin_lower", "margin_upper"):
        np.testing.assert_allclose(exported[bound], source["margin_upper"], atol=1e-4)


def test_a_graph_that_mixes_columns_is_not_certified(assess):
    export(Normalizer(), LogisticRegression(), "float32", 2)
    run = assess("model.onnx", "test.csv")
    assert "certified_accuracy" not in run.results["metric"].tolist()
    assert any("does more to the columns" in warning["message"] for warning in run.manifest.warnings)
