"""On data frames, with text, missing values and continuous columns, the answers are those of trying every row."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn import ensemble, linear_model, svm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, RobustScaler, StandardScaler, TargetEncoder

from robustbench_lm import evaluate, measure_margins

xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")

ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
LANDS = ["USA", "Uganda", "Österreich", "aa", "AA"]
#: Trees test a dose only at its values and halfway between them, so a point just beside each stands for all.
#: XGBoost may also set the missing values apart at just over twice the largest.
DOSES = np.arange(0, 2.3, 0.25)
BESIDE = [*np.clip(np.add.outer(DOSES, [-2e-06, 0, 2e-06]).ravel(), 0, None).tolist(), 4.000011]


def table(seed, classes):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "dose": random.choice(DOSES[:-1:2], 400),
            "land": random.choice(LANDS, 400),
            "visits": random.integers(0, 7, 400),
            "paid": random.random(400) < 0.5,
        }
    )
    frame.loc[random.random(400) < 0.15, "dose"] = np.nan
    frame.loc[random.random(400) < 0.15, "land"] = np.nan
    features = pd.get_dummies(frame.assign(none=frame.dose.isna())).fillna(1).astype(float)
    scores = ((features - features.mean()) / features.std()).to_numpy() @ random.normal(size=(9, classes))
    return frame, (scores + random.normal(size=scores.shape)).argmax(1)


def behind(encoder, model, **options):
    numbers = make_pipeline(SimpleImputer(strategy="most_frequent", add_indicator=True), RobustScaler())
    text = make_pipeline(SimpleImputer(strategy="constant", fill_value="none"), encoder)
    columns = (text, ["land"]), (numbers, ["dose", "visits"])
    return make_pipeline(make_column_transformer(*columns, remainder="passthrough", **options), model)


def boosted(**options):
    return xgboost.XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1, enable_categorical=True, **options)


def light(**options):
    return lightgbm.LGBMClassifier(
        n_estimators=6, learning_rate=0.4, min_data_per_group=5, verbose=-1, n_jobs=1, **options
    )


MODELS = {
    "forest": lambda: behind(OneHotEncoder(), ensemble.RandomForestClassifier(6)),
    "forest with gaps": lambda: make_pipeline(
        make_column_transformer((OrdinalEncoder(), ["land"]), remainder=StandardScaler()),
        ensemble.RandomForestClassifier(5, max_depth=5),
    ),
    "boosting": lambda: behind(
        TargetEncoder(), ensemble.GradientBoostingClassifier(n_estimators=8, learning_rate=0.5)
    ),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(
        max_iter=5, learning_rate=0.5, categorical_features=["land"]
    ),
    "xgboost": lambda: boosted(max_cat_to_onehot=1),
    "xgboost dart": lambda: boosted(booster="dart", rate_drop=0.3),
    "xgboost booster": boosted,
    "xgboost sparse": lambda: make_pipeline(
        make_column_transformer((OneHotEncoder(), ["land"]), remainder="passthrough", sparse_threshold=1),
        boosted(),
    ),
    "lightgbm": light,
    "lightgbm zeros": lambda: light(zero_as_missing=True),
    "lightgbm booster": lambda: light(sigmoid=2),
    "lightgbm forest": lambda: light(boosting_type="rf", subsample=0.6, subsample_freq=1),
}


def closest_by_search(predict, x, y, norm, doses):
    """Each row's least distance to one with another class, in shares of the ranges 2 and 6."""
    grid = itertools.product([np.nan, *doses], [np.nan, *LANDS], range(9), [False, True])
    rows = pd.DataFrame(grid, columns=x.columns).astype(x.dtypes)
    classes, margins = predict(rows), []
    for (_, row), label in zip(x.iterrows(), y, strict=True):
        valid = (rows.dose.isna() == pd.isna(row.dose)) & (rows.land.isna() == pd.isna(row.land))
        changed = [rows.land.notna() & (rows.land != row.land), rows.paid != row.paid]
        moves = [(rows.dose - row.dose).fillna(0) / 2, (rows.visits - row.visits) / 6, *changed, *changed]
        distance = np.linalg.norm(np.array(moves, float), ORDERS[norm], axis=0)
        margins.append(distance[valid & (classes != label)].min(initial=np.inf))
    return np.array(margins)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(MODELS)))
def test_trees(seed, name):
    np.random.seed(seed)
    threshold, norm = (None, 0.3)[seed % 2], list(ORDERS)[seed % 3]
    frame, y = table(seed, 2 if threshold or "booster" in name else 3)
    frame = frame.astype({"land": "category"}) if "xgboost" in name or "lightgbm" in name else frame
    fit = MODELS[name]().fit(frame, y)
    model = fit if "booster" not in name else fit.get_booster() if "xgboost" in name else fit.booster_
    x, y, options = frame[:16], y[:16], {"norm": norm, "train_data": frame, "threshold": threshold}

    def predict(rows):
        return fit.predict_proba(rows)[:, 1] >= threshold if threshold else fit.predict(rows)

    truth, margins = closest_by_search(predict, x, y, norm, BESIDE), measure_margins(model, x, y, **options)
    assert margins.upper.numpy() == pytest.approx(truth, abs=1e-5) and (margins.lower <= margins.upper).all()
    assert margins.lower.numpy() == pytest.approx(truth, abs=1e-5) and not margins.warnings
    assert ((predict(margins.adversarial) != y) == (truth < np.inf)).all()
    budgets = [0.11, 0.4, 2.2]
    result = evaluate(model, x, y, eps=budgets, **options)
    assert result.robust.tolist() == result.certified.tolist() == [(truth > eps).tolist() for eps in budgets]


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize(
    ("model", "classes", "threshold"),
    [
        (linear_model.LogisticRegression(), 2, 0.3),
        (svm.LinearSVC(), 3, None),
        (svm.SVC(kernel="linear"), 3, None),
    ],
)
def test_linear_models(model, classes, threshold, norm):
    frame, y = table(classes, classes)
    fit, x, y = behind(OneHotEncoder(), model).fit(frame, y), frame[:10], y[:10]

    def predict(rows):
        return fit.predict_proba(rows)[:, 1] >= threshold if threshold else fit.predict(rows)

    truth = closest_by_search(predict, x, y, norm, np.arange(0, 4, 0.01))
    margins = measure_margins(fit, x, y, norm=norm, train_data=frame, threshold=threshold)
    assert (margins.lower.numpy() <= truth + 1e-7).all() and not margins.warnings
    assert margins.lower.numpy() == pytest.approx(margins.upper.numpy(), rel=1e-4)
    assert (predict(margins.adversarial) != y).all()
    # The search's grid is coarse, and ends a third of a range beyond the rows.
    near = margins.upper.numpy() < 1 / 3
    assert near.any() and margins.upper.numpy()[near] == pytest.approx(truth[near], abs=0.005)
