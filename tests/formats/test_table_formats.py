"""Baselines and checkpoints of tables, as format 1 stored them."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from robustbench_lm import check, read_run
from robustbench_lm.migration.tables import comparable_schema, schema_as_today
from robustbench_lm.threat.columns import Column, Schema, compare_schemas

STORED = Path(__file__).parent / "1-0d75add"


@pytest.fixture
def evaluated(assess, tmp_path):
    for name in ("loans.py", "loans.csv"):
        shutil.copy(STORED / name, tmp_path)

    def evaluated(model, ignore=("children", "region"), **options):
        options |= {"label": "repaid", "ignore": ignore, "eps": (0.05,), "suite": ("fast",)}
        return assess(model, "loans.csv", **options)

    return evaluated


def append_a_row():
    with Path("loans.csv").open("a") as file:
        file.write("customer-new,500.5,1.5,0,north,1\n")


def test_a_baseline_still_gates_also_after_a_new_row(evaluated, linear_file):
    baseline = STORED / "table-baseline"
    assert check(baseline, evaluated("loans.py:build")).passed
    append_a_row()
    assert "--like BASELINE" in str(check(baseline, evaluated("loans.py:build")))
    assert check(baseline, evaluated("loans.py:build", like=baseline)).passed
    worse = check(baseline, evaluated(linear_file([[0.1, -0.2]], [-3]), like=baseline))
    assert worse.exit_code == 1


def test_a_baseline_with_fractions_of_children_is_called_wrong(evaluated):
    baseline = STORED / "table-baseline-undeclared"
    result = check(baseline, evaluated("loans.py:with_children", ("region",)))
    assert result.exit_code == 3 and "were wrong" in str(result) and "Renew the baseline" in str(result)
    assert check(baseline, evaluated("loans.py:with_children", ("region",), continuous=("children",))).passed


def test_a_checkpoint_is_tested_on_the_rows_that_it_was_not_trained_on(evaluated, assess):
    run, checkpoint = read_run(STORED / "table-run"), next(STORED.glob("table-run/checkpoints/*.safetensors"))
    again = assess(checkpoint, "loans.csv").examples
    assert again[["name", "prediction"]].equals(run.examples[["name", "prediction"]])
    pd.get_dummies(pd.read_csv("loans.csv"), columns=["region"], prefix_sep="=").to_csv(
        "coded.csv", index=False
    )
    assert assess(checkpoint, "coded.csv").examples["prediction"].equals(again["prediction"])
    append_a_row()
    assert set(assess(checkpoint, "loans.csv").examples["name"]) == {*run.examples["name"], "customer-new"}


def compared(stored, new):
    return compare_schemas(comparable_schema(Schema(**schema_as_today(stored)), new, 0), new)


def test_rows_that_format_1_did_not_give_back_are_in_doubt():
    names = ["month", "land=Uganda", "land=USA"]
    old = {"columns": names, "low": [1, 0, 0], "span": [11, 1, 1], "fixed": [0], "categorical": [[1, 2]]}
    month = Column(name="month", kind="whole", span=11, fixed=True)
    new = Schema(columns=(month, Column(name="land", kind="category")))
    found = compared(old, new)
    assert not found.different and ["month" in found.doubts[0], "land" in found.doubts[1]] == [True, True]
    declared = old | {"integer": [0], "columns": ["month", "land=Chad", "land=Peru"]}
    assert not compared(declared, new).doubts


def test_a_training_on_a_table_is_reused_and_its_study_still_gates(run_bench, without_report, monkeypatch):
    shutil.copytree(STORED, "stored")
    monkeypatch.setattr("robustbench_lm.training.loop.Trainer.step", lambda *_: pytest.fail("trained again"))
    result = run_bench("stored/table.yaml", "--store=stored/store", "--out=again", "--workers=1")
    assert result.exit_code == 0, result.output
    assert check("stored/table-run", "again").passed
