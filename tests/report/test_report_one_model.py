"""The report of one model tells an engineer where it is weak, and what to do."""

import base64
import gzip
import io
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from report_fixtures import EXAMPLES, edited, make_run, with_values
from scipy.stats import fisher_exact
from sklearn.linear_model import LogisticRegression

from robustbench_lm import read_run, stats
from robustbench_lm.report import breakdown, terminal
from robustbench_lm.report.next_steps import next_steps
from robustbench_lm.report.opening import opening
from robustbench_lm.report.view import RunView
from robustbench_lm.report.wording import TIMES
from robustbench_lm.study.dry_run import dry_run


@pytest.fixture(scope="module")
def run():
    """Every cat is broken, 5 without an attack and 15 into birds. All other examples hold."""
    run = make_run(["net"], kind="eval", seeds=[0], threats={"l2": [1.0]})
    run.manifest.datasets["digits"].classes[3:6] = ["cat", "dog", "bird"]
    index = run.examples["index"].to_numpy(int)
    cat = index % 10 == 3
    margins = np.where(cat, (index > 50) * (300 - index) / 1000, 2.0)
    columns = {
        "prediction": np.where(margins == 0, 4, index % 10),
        "adversarial_prediction": np.where(cat, 5, 0),
    }
    examples = run.examples.assign(margin_upper=margins, name=[f"{i}.png" for i in index], **columns)
    return with_values(replace(run, examples=examples), "attack == 'worst_case'", net=0.9)


def steps(run):
    return {step.topic: step.text for step in next_steps(RunView(run))}


def test_the_answer_has_an_exact_interval_over_examples(run):
    exact, text = stats.share_interval(180, EXAMPLES), terminal.render(run)
    assert "and 90.0% under the strongest attack found at L2 ε = 1." in text
    assert f"90.0% ({100 * exact.low:.1f} to {100 * exact.high:.1f})" in text
    assert "Weakest class: cat: 0 of 20 withstand the attack." in text


def test_classes_come_weakest_first_with_what_they_are_confused_with(run):
    view = RunView(run)
    (found,) = breakdown.class_tables(view, view.scopes[0].main, "net")
    rows = [[line.name, *(entry.text for entry in line.entries)] for line in found.lines]
    assert rows[0] == ["cat", "0.0", "75.0", "20", f"dog {TIMES}5", f"bird {TIMES}15"]
    assert rows[1] == ["class 0", "100.0", "100.0", "20", "none", "none"]


def test_the_weakest_examples_have_their_names(run):
    view = RunView(run)
    weakest, wrong = breakdown.example_listings(view, view.scopes[0].main, "net")
    assert weakest.rows[:2] == (("193.png", "cat", "bird", "0.107"), ("183.png", "cat", "bird", "0.117"))
    assert wrong.rows[0] == ("3.png", "cat", "dog") and len(wrong.rows) == 5


def test_an_older_run_has_neither_names_nor_the_classes_that_attacks_reached(run):
    view = RunView(replace(run, examples=run.examples.assign(name=None, adversarial_prediction=None)))
    cell = view.scopes[0].main
    assert breakdown.class_tables(view, cell, "net")[0].columns[-1].name == "Mistaken for"
    assert breakdown.example_listings(view, cell, "net")[0].rows[0] == ("test example 193", "cat", "0.107")


def test_the_advice_follows_the_results(run):
    assert "cat." in steps(run)["Look at weak classes"] and "Train for this threat" not in steps(run)
    assert "Train for this threat" in steps(with_values(run, "attack == 'worst_case'", net=0.1))
    assert list(steps(with_values(run, "metric == 'clean_accuracy'", net=0.11))) == ["Check the set-up"]
    trial = run.samples[0].trial | {
        "sign": "black-box",
        "message": "No gradients.",
        "norm": None,
        "eps": None,
    }
    doubted = edited(run, warnings=[trial])
    assert "--surrogate" in steps(doubted)["Settle the warning"]
    assert "A warning puts that in doubt: no gradients." in terminal.render(doubted)


def test_a_class_is_compared_with_the_others_and_not_with_a_total_that_includes_it():
    """A class of two holds so much of the total that its interval covers that."""
    assert fisher_exact([[23, 27], [41, 9]], "less").pvalue < 0.001
    assert stats.below_the_rest([23, 41], [50, 50]).tolist() == [True, False]
    assert not stats.below_the_rest([33, 41], [50, 50]).any()


@pytest.fixture
def evaluated(run_bench, colours, colour_model, monkeypatch):
    """Run `eval` on a list of images, of which the night camera's are dark. Gives the run and its page."""
    files = sorted(colours(count=12).rglob("*.png"))
    rows = pd.DataFrame({"file": files, "label": [file.parent.name for file in files]})
    rows["camera"] = ["day", "day", "=night"] * 12
    for file in rows.query("camera != 'day'")["file"]:
        Image.open(file).point(lambda value: value // 12).save(file)
    rows.to_csv("list.csv", index=False)

    def evaluated(*words):
        words = words or (
            "eval",
            colour_model,
            "--data",
            "list.csv",
            "--classes",
            "red,green,blue",
            "--eps=8/255",
            "--out",
            "out",
        )
        monkeypatch.setattr(sys, "argv", ["run-bench", *words])
        result = run_bench(*words)
        assert result.exit_code == 0, result.output
        return read_run("out"), Path("out/report.html").read_text()

    return evaluated


def test_the_page_of_one_model_lets_someone_act(evaluated):
    run, page = evaluated()
    assert "Every pixel may change by 8 of 255 levels." in page
    view = RunView(run)
    (by_camera,) = breakdown.group_tables(view, view.scopes[0].main, view.baseline)
    assert [(line.name, line.entries[0].text, line.remark) for line in by_camera.lines] == [
        ("=night", "0.0", "clearly below the rest"),
        ("day", "100.0", ""),
    ]
    commands = {step.topic: shlex.split(step.command) for step in opening(view).next_steps}
    evaluated(*commands["Guard it"][1:])
    assert b"night" not in gzip.decompress(Path("robustness-baseline/examples.csv.gz").read_bytes())
    run, page = evaluated(*commands["Measure margins"][1:])
    weakest = run.examples.nsmallest(6, "margin_upper")["name"].tolist()
    assert re.findall(r"<figcaption><b>(.*?)</b>", page) == weakest
    assert re.search(r"Median margin, L∞</dt><dd>[\d.]+/255 \([\d.]+/255 to", page)
    assert re.search(rf"Difference {TIMES}\d", page)
    whole = pd.read_csv(io.BytesIO(base64.b64decode(re.search(r'text/csv;base64,(.*?)"', page)[1])))
    assert len(whole) == 36 and whole["Example"][:6].tolist() == weakest


def test_a_weak_model_gets_a_study_that_can_be_pasted(evaluated, colour_model):
    given = (
        "--data",
        "list.csv",
        "--ignore",
        "camera",
        "--classes",
        "red,green,blue",
        "--eps",
        "0.4",
        "--out",
        "out",
    )
    (step,) = (
        s
        for s in next_steps(RunView(evaluated("eval", colour_model, *given)[0]))
        if s.topic.startswith("Train")
    )
    subprocess.run(["bash", "-ec", f"run-bench() {{ :; }}; {step.command}"], check=True)
    assert dry_run("robust-training.yaml").trials == 9


def test_a_table_has_its_own_units_and_every_changed_column(assess, with_report):
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.random((60, 15))).add_prefix("c").assign(area=np.linspace(100, 2440, 60) + 0.5)
    joblib.dump(LogisticRegression(solver="newton-cholesky").fit(rows, rows.area > 1200), "model.joblib")
    rows.assign(label=rows.area > 1200).to_csv("rows.csv", index=False)
    page = (assess("model.joblib", "rows.csv", eps=(0.05,)).folder / "report.html").read_text()
    assert "Every column may change by 5% of its range, which is 117 for area." in page
    assert "Input range" not in page and page.split("<ul")[1].count("<li>") == 16
