"""Tables with declared columns, from the file to the report."""

from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from robustbench_lm import InputError, check
from robustbench_lm.results.folder import read_run

DECLARED = ["--fixed=income", "--integer=age", "--categorical=region"]


@pytest.fixture
def loans(run_bench):
    """Loans are given from the age of 40, and in the south from 30."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"=L{row}" for row in range(41)], "age": np.arange(20, 61)})
    frame["region"], frame["income"] = (
        random.choice(["north", "south", "<b>west"], 41),
        random.uniform(1, 9, 41),
    )
    frame["label"] = (frame["age"] + 10 * (frame["region"] == "south") >= 40).astype(int)
    frame.to_csv("loans.csv", index=False)
    return frame


@pytest.fixture
def rule(linear_file):
    return linear_file([[1, 0, 0, 10, 0]], [-39.5])


@pytest.mark.parametrize("file", ["loans.csv", "loans.parquet"])
def test_margins_are_whole_years_and_the_report_shows_them(run_bench, loans, rule, file):
    if file.endswith("parquet"):
        pytest.importorskip("pyarrow")
        loans.astype({"region": "category"}).set_index("id").to_parquet(file)
    result = run_bench("eval", rule, "--data", file, "--eps=0.1", "--margins", *DECLARED, "--out=out")
    assert result.exit_code == 0 and "--integer" not in result.output, result.output
    score = loans["age"] + 10 * (loans["region"] == "south")
    years = np.where(score >= 40, score - 39, 40 - score)
    examples = read_run("out").examples
    assert examples["name"].tolist() == loans["id"].tolist()
    assert (40 * examples["margin_upper"]).tolist() == pytest.approx(years.tolist())
    assert read_run("out").results["value"].iloc[-3] == np.mean(years > 4)
    page = Path("out/report.html").read_text()
    assert ("→ 40</li>" in page or "→ 39</li>" in page) and "<li>age: " in page and "<b>west" not in page


def test_a_pipeline_gets_its_own_columns_back(run_bench, without_report, loans):
    columns = make_column_transformer((OneHotEncoder(), ["region"]), (StandardScaler(), ["income", "age"]))
    fit = make_pipeline(columns, LogisticRegression(C=100))
    joblib.dump(fit.fit(loans[["income", "region", "age"]], loans["label"]), "model.joblib")
    options = ["--eps=0.1", "--examples=8", "--suite=row-search", *DECLARED, "--out=out"]
    result = run_bench("eval", "model.joblib", "--data=loans.csv", *options)
    assert result.exit_code == 0, result.output
    examples = read_run("out").examples
    rows = loans.iloc[examples["index"]]
    ends = [fit.predict(rows.assign(age=rows["age"] + step)) == rows["label"] for step in (-4, 4)]
    assert (examples["margin_upper"] > 0.1).tolist() == (ends[0] & ends[1]).tolist()


def test_types_need_no_declaring_and_other_constraints_do_not_compare(run_bench, without_report, loans, rule):
    coded = pd.get_dummies(loans, columns=["region"], prefix="in").iloc[:, [1, 4, 5, 6, 2, 3]]
    coded.to_csv("coded.csv", index=False)
    common = ["eval", rule, "--data=coded.csv", "--eps=0.1", "--suite=fgsm"]
    said = run_bench(*common, "--out=a").output
    assert "age ±4." in said and "in_<b>west and its one-hot group (3)" in said
    run_bench(*common, "--integer=age", "--categorical=in_<b>west,in_north,in_south", "--out=b")
    assert read_run("a").manifest.datasets["coded"].table == read_run("b").manifest.datasets["coded"].table
    run_bench(*common, "--continuous=age", "--out=c")
    assert "age (whole against continuous)" in str(check("a", "c"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fixed=incme", "--categorical=region"], "Did you mean 'income'"),
        (["--categorical=regoin"], "Did you mean 'region'"),
        (
            ["--integer=income", "--categorical=region"],
            "line 2: the feature income is declared whole-numbered",
        ),
        (["--categorical=region", "--categorical=age,income"], "declared one-hot"),
        (["--continuous=region"], "line 2: the column 'region' is declared continuous"),
        (["--continuous=age", "--integer=age"], "both whole-numbered and continuous"),
        (["--ignore=age"], "the model fails on 4 columns (region (one-hot, 3), income)"),
    ],
)
def test_bad_declarations_are_refused(run_bench, loans, rule, options, message):
    result = run_bench("eval", rule, "--data=loans.csv", "--eps=0.1", *options)
    assert result.exit_code == 2 and message in result.output, result.output


def test_a_study_and_its_checkpoint_keep_the_categories(train, assess, loans):
    dataset = {"path": "loans.csv", "fixed": "income", "integer": ["age"], "categorical": "region"}
    attack = {"suite": "fast", "threats": {"l1": 2.1}, "margins": "l1", "transfer": True}
    trained, checkpoint = train(dataset, evaluate=attack)
    table, arrays = trained.manifest.datasets["loans"].table, trained.samples[0].arrays
    assert (arrays["l1/clean"] != arrays["l1/witness"]).any()
    for clean, changed in zip(arrays["l1/clean"], arrays["l1/witness"], strict=True):
        assert {name for name, *_ in table.changes(clean, changed)} <= {"age", "region"}
        assert table.columns[1].span * changed[0] == pytest.approx(
            round(table.columns[1].span * changed[0]), abs=1e-4
        )
        assert sorted(changed[1:4]) == [0, 0, 1]
    assert trained.examples["name"].str.startswith("=L").all()
    assert assess(checkpoint, "loans.csv").results["value"][0] == trained.results["value"][0]


def test_a_table_of_image_paths(assess, colours, colour_model):
    folder = colours()
    paths = sorted(path.relative_to(folder.parent) for path in folder.glob("*/*.png"))
    frame = pd.DataFrame(
        {"file": [str(p).replace("/", "\\") for p in paths], "label": [p.parent.name for p in paths]}
    )
    frame.to_csv("list.csv")
    listed, direct = (
        assess(colour_model, data, classes="red,green,blue").examples for data in ("list.csv", folder)
    )
    assert listed["content"].equals(direct["content"]) and listed["margin_upper"].equals(
        direct["margin_upper"]
    )
    assert listed["name"].tolist() == list(map(str, paths))


def test_a_list_of_images_has_parts_and_loses_no_features(assess, colours, colour_model, linear_file):
    paths = sorted(path.relative_to(Path.cwd()) for path in colours().glob("*/*.png"))
    frame = pd.DataFrame({"file": paths, "label": [path.parent.name for path in paths]})
    frame.assign(split=["train", "train", "test"] * 5).to_csv("list.csv", index=False)
    names = assess(colour_model, "list.csv", classes="red,green,blue").examples["name"]
    assert sorted(names) == list(map(str, paths[2::3]))

    frame.assign(size=np.arange(15) / 2).to_csv("both.csv", index=False)
    with pytest.raises(InputError, match="lists images, and there are features beside it: size"):
        assess(colour_model, "both.csv", classes="red,green,blue")
    frame.assign(size=np.arange(15) / 2, file=[f"{n}.jpg" for n in range(15)]).to_csv("rows.csv", index=False)
    run = assess(linear_file([[0], [1], [2]]), "rows.csv", classes="red,green,blue")
    assert run.manifest.datasets["rows"].input_shape == [1] and "3.jpg" in set(run.examples["name"])
