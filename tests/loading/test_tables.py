"""`eval` on tables: boosters' own files, baselines that fix the ranges, and checkpoints that know their examples."""

import gzip
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from robustbench_lm import InputError, check
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.gate import write_baseline


@pytest.fixture
def shops(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"sales tax": random.uniform(1, 9, 200), "month": random.integers(1, 13, 200)})
    rows["land"] = random.choice(["USA", "Uganda", " Chad", "NA"], 200)
    rows.loc[::9, "sales tax"] = np.nan
    y = ((rows["month"] == 7) | rows["land"].isin([" Chad", "NA"]) ^ (rows["sales tax"] > 5)).astype(int)
    rows.assign(label=y).to_csv(tmp_path / "shops.csv", index=False)
    return rows, y


def predictions(run):
    return run.examples.sort_values("index")["prediction"].tolist()


@pytest.mark.parametrize("file", ["booster.json", "classifier.ubj", "booster.txt", "lightgbm.joblib"])
def test_boosters_get_their_categories(assess, shops, file):
    xgboost, lightgbm = (pytest.importorskip(name) for name in ("xgboost", "lightgbm"))
    rows, y = shops[0].astype({"month": "category", "land": "category"}), shops[1]
    if file.endswith(("json", "ubj")):
        model = xgboost.XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1).fit(rows, y)
        (model.get_booster() if file == "booster.json" else model).save_model(file)
    else:
        model = lightgbm.LGBMClassifier(n_estimators=5, min_data_per_group=2, verbose=-1, n_jobs=1).fit(
            rows, y
        )
        model.booster_.save_model(file) if file == "booster.txt" else joblib.dump(model, file)
    assert predictions(assess(file, "shops.csv")) == model.predict(rows).tolist()
    expected = model.predict_proba(rows)[:, 1] >= 0.4
    assert (
        predictions(assess(file, "shops.csv", threshold=0.4))
        == expected.tolist()
        != model.predict(rows).tolist()
    )


@pytest.mark.parametrize("content", [b"", b"tree\nversion=v4\n", b'{"learner": {', b"[1, 2]"])
def test_a_damaged_booster_is_refused(assess, shops, content):
    pytest.importorskip("xgboost")
    Path("model.json").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.json"):
        assess("model.json", "shops.csv")


def test_an_encoder_gets_the_spelling_and_the_months_that_it_knows(assess, shops):
    rows, y = shops
    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["month", "land"])), LogisticRegression())
    joblib.dump(model.fit(rows, y), "model.joblib")
    Path("short.yaml").write_text("attacks: {row-search: {rounds: 2, proposals: 8}}")
    run = assess("model.joblib", "shops.csv", eps=(0.1,), suite=("short.yaml",), examples=30)
    tested = rows.iloc[run.examples["index"]]
    months = [model.predict(tested.assign(month=(tested["month"] + step).clip(1, 12))) for step in (-1, 0, 1)]
    assert run.examples["prediction"].tolist() == months[1].tolist()
    assert (run.examples["margin_upper"] > 0.1).tolist() == (months == y[tested.index].to_numpy()).all(
        0
    ).tolist()


def test_a_baseline_fixes_the_ranges_and_holds_no_values(assess, shops, linear_file):
    rows = shops[0].fillna(4.25).assign(label=shops[0]["month"] > 6).astype({"label": int})
    rows.to_csv("rows.csv", index=False)
    model, options = linear_file([[0, 1, 0, 0, 0]], [-6.5]), {"eps": (0.1,), "suite": ("fgsm",)}
    write_baseline(assess(model, "rows.csv", **options).folder, "baseline")
    stored = [
        gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes()
        for f in Path("baseline").iterdir()
    ]
    assert not any(
        value.encode() in file for value in ("Uganda", str(rows["sales tax"].min())) for file in stored
    )

    new = pd.DataFrame({"sales tax": [-50], "month": [99.5], "land": ["USA"], "label": [1]})
    pd.concat([new, rows[::-1]]).to_csv("rows.csv", index=False)
    assert not check("baseline", assess(model, "rows.csv", **options)).passed
    run = assess(model, "rows.csv", like=Path("baseline"), **options)
    assert len(run.examples) == 200 and check("baseline", run).passed
    assert run.results["value"].iloc[-1] == (abs(rows["month"] - 6.5) > 1).mean()


def test_a_checkpoint_knows_the_rows_that_it_was_trained_on(train, assess, shops):
    rows = shops[0].dropna().assign(id=lambda rows: rows.index, label=shops[1])
    rows.to_csv("rows.csv", index=False)
    run, checkpoint = train({"path": "rows.csv"})
    held, trained = set(run.examples["name"]), rows[~rows["id"].astype(str).isin(run.examples["name"])]

    def tested(changed):
        changed.to_csv("changed.csv")
        return set(assess(checkpoint, "changed.csv").examples["name"])

    new = rows[:1].assign(id=999, month=40)
    assert tested(pd.concat([new, rows]).sample(frac=1, random_state=0).iloc[:, ::-1]) == {*held, "999"}
    assert tested(rows.drop(trained.index[:9])) == held
    assert tested(rows.assign(month=rows["month"].mask(rows.index.isin(trained.index[:50]), 13))) == held
    assert len(tested(rows.assign(month=rows["month"] + 20))) == len(rows)


def test_a_checkpoint_knows_its_images(train, assess, colours):
    folder = colours()
    run, checkpoint = train({"path": "colours"}, model="mlp")
    assert run.training_examples["source"].str.fullmatch(r"(red|green|blue)/\d\.png").all()
    colours("more", 1).joinpath("red/0.png").rename(folder / "red/00.png")
    assert set(assess(checkpoint, folder).examples["name"]) == {*run.examples["name"], "red/00.png"}

    x, y = np.random.default_rng(0).random((21, 1, 4, 4)), np.arange(21) % 2
    np.savez("colours.npz", x=x[:20], y=y[:20])
    np.savez("more.npz", x=x[::-1], y=y[::-1])
    run, checkpoint = train({"path": "colours.npz"}, model="mlp")
    assert set(run.examples["content"]) < set(found := assess(checkpoint, "more.npz").examples["content"])
    assert len(found) == 5


def test_only_the_attacked_rows_are_encoded(assess, linear_file, monkeypatch):
    rows = pd.DataFrame({"shop": [f"s{n % 1000}" for n in range(5000)], "a": np.arange(5000) / 7, "label": 0})
    rows.to_csv("wide.csv", index=False)
    encoded, unscaled = set(), Encoding.unscaled
    monkeypatch.setattr(Encoding, "unscaled", lambda self, rows: encoded.update(rows) or unscaled(self, rows))
    assess(linear_file([[0] * 1001], [-1]), "wide.csv", examples=5)
    assert 5 <= len(encoded) < 500
