"""Exact answers for linear models and trees, against Veritas and a plain program for each row.

Veritas comes from `pip install dtai-veritas`. Our seconds are the whole of `evaluate`, probes and referee included.
"""

import numpy as np
import pandas as pd
import veritas
from published import folder
from scipy.optimize import milp
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from subjects import timed
from xgboost import XGBClassifier

from robustbench_lm import evaluate, measure_margins

BUDGETS = 0.05, 0.1


def boxes(x: pd.DataFrame, spans: pd.Series, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Each row's least and largest numbers. None is ever negative in these tables, and whole ones stay whole."""
    reach = (eps * spans).where(x[spans.index].dtypes == np.float64, np.floor(eps * spans))
    return (x[spans.index] - reach).clip(0).to_numpy(), (x[spans.index] + reach).to_numpy()


def by_programs(model, x: pd.DataFrame, y: np.ndarray, spans: pd.Series) -> list[int]:
    """How many rows keep their class at the corner that HiGHS finds. No category can change at these budgets."""
    first = x[:1].astype(dict.fromkeys(spans.index, float))
    nudged = pd.concat([first, *(first.assign(**{name: first[name] + 1}) for name in spans.index)])
    slopes, counts = model.decision_function(nudged)[1:] - model.decision_function(first), []
    for eps in BUDGETS:
        low, high = np.nan_to_num(boxes(x, spans, eps))
        signs = np.where(y == model.classes_[1], 1, -1)
        corners = [milp(sign * slopes, bounds=ends).x for sign, *ends in zip(signs, low, high, strict=True)]
        worst = x.assign(**pd.DataFrame(corners, x.index, spans.index).where(x[spans.index].notna()))
        counts.append(int((model.predict(worst) == y).sum()))
    return counts


def by_veritas(model, x: pd.DataFrame, y: np.ndarray, spans: pd.Series) -> list[int]:
    """How many rows have no point in their box with a positive score for the other class."""
    trees = veritas.get_addtree(model, silent=True)
    towards, counts = [trees, trees.negate_leaf_values()], []
    config = veritas.Config(veritas.HeuristicType.MAX_OUTPUT)
    config.ignore_state_when_worse_than, config.stop_when_num_solutions_exceeds = 0.0, 1
    config.focal_eps, config.max_focal_size, config.max_memory = (
        0.2,
        1000,
        2**28,
    )  # as its own robustness search has
    for eps in BUDGETS:
        counts.append(0)
        for label, low, high in zip(y, *boxes(x, spans, eps), strict=True):
            search = config.get_search(towards[label], list(map(veritas.Interval, low, high)))
            stopped = search.step_for(10.0, 100)
            counts[-1] += stopped == veritas.StopReason.NO_MORE_OPEN and not search.num_solutions()
    return counts


def main() -> None:
    cancer = load_breast_cancer(as_frame=True)
    x, test, y, labels = train_test_split(cancer.data, cancer.target, test_size=169, random_state=0)
    churn = pd.read_csv(folder() / "tables/telco-churn.csv", na_values=" ").drop(columns="customerID")
    left, numbers = churn.pop("Churn"), list(churn.select_dtypes("number"))
    scaled = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((scaled, numbers), remainder=OneHotEncoder())
    telco = make_pipeline(columns, LogisticRegression()).fit(churn[400:], left[400:])
    cases = {
        "logistic regression": (make_pipeline(StandardScaler(), LogisticRegression()), by_programs),
        "100 boosted trees": (GradientBoostingClassifier(random_state=0), by_veritas),
        "XGBoost": (XGBClassifier(n_jobs=1), by_veritas),
        "forest of 100": (RandomForestClassifier(random_state=0), by_veritas),
    }
    rows = {name: (model.fit(x, y), peer, test, labels, x) for name, (model, peer) in cases.items()}
    rows["Telco, logistic pipeline"] = telco, by_programs, churn, left, churn[400:]
    evaluate(telco, churn[:2], left[:2], eps=0.1, train_data=churn)  # the imports

    print(
        "| model | rows | robust | certified | peer | seconds | peer | ten times the rows | L2 margins, a row |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name, (model, peer, x, y, train) in rows.items():
        spans = train.select_dtypes("number").apply(lambda column: column.max() - column.min())
        found, seconds = timed(evaluate, model, x, y, eps=BUDGETS, train_data=train)
        theirs, their_seconds = timed(peer, model, x, y.to_numpy(), spans)
        longer = timed(
            evaluate, model, pd.concat([x] * 10), pd.concat([y] * 10), eps=BUDGETS, train_data=train
        )[1]
        few = len(x) if peer is by_programs else 4
        margins = timed(measure_margins, model, x[:few], y[:few], train_data=train)[1] / few
        counts = (
            ", ".join(map(str, each))
            for each in (found.robust.sum(1).tolist(), found.certified.sum(1).tolist(), theirs)
        )
        times = f"{seconds:.1f} | {their_seconds:.1f} | {longer:.1f} | {margins:.2g}"
        print(f"| {name} | {len(x)} | {' | '.join(counts)} | {times} |", flush=True)


if __name__ == "__main__":
    main()
