"""The report of one model tells an engineer where it is weak, and what to do."""

from dataclasses import replace

import numpy as np
import pytest
from report_fixtures import EXAMPLES, edited, make_run, with_values

from robustbench_lm import stats
from robustbench_lm.report import one_model, terminal
from robustbench_lm.report.view import RunView
from robustbench_lm.report.wording import TIMES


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
    return {step.topic: step.text for step in one_model.next_steps(RunView(run))}


def test_the_answer_has_an_exact_interval_over_examples(run):
    exact, text = stats.share_interval(180, EXAMPLES), terminal.render(run)
    assert "and 90.0% under the strongest attack found at L2 ε = 1." in text
    assert f"90.0% ({100 * exact.low:.1f} to {100 * exact.high:.1f})" in text
    assert "Weakest class: cat: 0 of 20 withstand the attack." in text


def test_classes_come_weakest_first_with_what_they_are_confused_with(run):
    view = RunView(run)
    (found,) = one_model.class_tables(view, view.scopes[0].main, "net")
    rows = [[line.name, *(entry.text for entry in line.entries)] for line in found.lines]
    assert rows[0] == ["cat", "20", "75.0", f"dog {TIMES}5", "0.0", f"bird {TIMES}15"]
    assert rows[1] == ["class 0", "20", "100.0", "none", "100.0", "none"]


def test_the_weakest_examples_have_their_names(run):
    view = RunView(run)
    weakest, wrong = one_model.example_listings(view, view.scopes[0].main, "net")
    assert weakest.rows[:2] == (("193.png", "cat", "bird", "0.107"), ("183.png", "cat", "bird", "0.117"))
    assert wrong.rows[0] == ("3.png", "cat", "dog") and len(wrong.rows) == 5


def test_an_older_run_has_neither_names_nor_the_classes_that_attacks_reached(run):
    view = RunView(replace(run, examples=run.examples.assign(name=None, adversarial_prediction=None)))
    cell = view.scopes[0].main
    assert one_model.class_tables(view, cell, "net")[0].columns[-1].name == "Worst case"
    assert one_model.example_listings(view, cell, "net")[0].rows[0] == ("test example 193", "cat", "0.107")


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
