"""The sentences and tables say what the data say. Nothing here draws."""

import math
from dataclasses import replace

import pytest
from report_fixtures import EXAMPLES, METHODS, make_run

from robustbench_lm import stats
from robustbench_lm.report import boards, headline, incidents, wording
from robustbench_lm.report.answer import answers
from robustbench_lm.report.caveats import caveats
from robustbench_lm.report.view import RunView
from robustbench_lm.results.schema import table


def said(run):
    study = RunView(run)
    answer = answers(study)[0]
    return {"lead": answer.lead} | {f.topic: f.text for f in (*answer.findings, *caveats(study))}


def board(run):
    study = RunView(run)
    (found,) = boards.leaderboard(study, study.scopes[0].main)
    return {line.method: line for line in found.lines}


@pytest.fixture(scope="module")
def run():
    return make_run()


def test_the_answer_names_the_winner_with_the_difference_in_comparisons_csv(run):
    text = said(run)
    row = run.comparisons.query("method == 'wide' and attack == 'worst_case' and eps == 0.1").iloc[0]
    assert text["lead"].startswith("wide is better than plain under L∞ attack (ε = 0.1)")
    assert text["Worst case at L∞ ε = 0.1"].startswith("wide is better")
    amounts = f"+{100 * row.difference:.1f} points, interval +{100 * row.low:.1f} to +{100 * row.high:.1f}"
    assert amounts in text["Worst case at L∞ ε = 0.1"]
    assert text["Clean accuracy"].endswith("inconclusive.")


def test_an_interval_that_excludes_zero_without_a_verdict_is_explained():
    run = make_run(threats={}, extras=False)
    values = [0.9, 0.9, 0.9, 0.935, 0.95, 0.965, 0.865, 0.85, 0.835]  # p = 0.029 each, and 0.057 corrected
    text = said(replace(run, results=run.results.assign(value=values)))
    assert text["lead"].startswith("No method is shown to be better or worse")
    assert text["Clean accuracy"].count("inconclusive after Holm's correction") == 2
    assert f"wide ({wording.MINUS}5.0 points) is furthest behind" in text["Clean accuracy"]


def test_the_answer_follows_the_baseline(run):
    reversed_run = replace(run, manifest=run.manifest.model_copy(update={"methods": list(METHODS[::-1])}))
    text = said(reversed_run)
    assert "worse than wide" in text["lead"]
    assert "better" not in text["lead"]


def test_a_warned_figure_is_marked_and_never_called_better(run):
    text, entry = said(run), board(run)["masking"].entries[2]
    assert (entry.warned, entry.verdict, entry.best) == (True, "", False)
    assert "blocks the verdict on masking" in text["Worst case at L∞ ε = 0.1"]
    assert "masking (unreliable-gradients)" in text["Audit"]
    assert "PGD leaves masking" in text["Audit"]
    assert not board(run)["masking"].entries[0].warned


def test_pgd_is_highlighted_only_where_it_is_fooled(run):
    study = RunView(run)
    cell = study.scopes[0].main
    (found,) = boards.by_attack(study, cell, study.worst_cases(cell)[1])
    assert [column.name for column in found.columns] == ["Worst case", "FGSM", "PGD", "logit-gap"]
    assert [line.method for line in found.lines if line.entries[2].overstated] == ["masking"]


def test_a_clean_audit_claims_no_robustness():
    text = said(make_run(["plain", "wide"], extras=False))
    assert text["Audit"].startswith("No warning found")
    assert "robust" not in " ".join(text.values())


def test_one_seed_gives_no_interval_and_no_verdict():
    single = make_run(seeds=[0], extras=False)
    assert "no verdict" in said(single)["lead"]
    assert not any(entry.detail or entry.verdict for line in board(single).values() for entry in line.entries)


def test_many_methods_are_counted_not_listed():
    lead = said(make_run([f"m{i}" for i in range(12)], seeds=range(5), extras=False))["lead"]
    assert lead.startswith("Of 11 other methods,")
    assert len(lead) < 300


def test_failed_seeds_are_shown_and_block_a_win():
    lossy = make_run(
        seeds=range(4), failed=[("wide", 1), *(("masking", seed) for seed in range(4))], extras=False
    )
    lines = board(lossy)
    assert lines["wide"].remark == "1 of 4 seeds failed"
    assert all(entry.text.endswith("‡") and not entry.verdict for entry in lines["wide"].entries)
    assert {entry.text for entry in lines["masking"].entries} == {"failed"}
    assert said(lossy)["Failed trials"].startswith("5 of 12 trials failed")
    header, rows = headline(lossy)
    assert [header[-1], *(row[-1] for row in rows)] == ["failed trials", "", "4 of 4", "1 of 4"]


def test_a_winner_that_cannot_train_under_noise_is_said_to_have_failed(run):
    results = run.results.copy()
    results.loc[(results.method == "wide") & (results.label_noise == 0.5), "status"] = "failed"
    text = said(replace(run, results=results))
    assert text["lead"].endswith("wide failed on every seed with 50% label noise.")
    assert text["Accuracy with 50% label noise"].endswith("Failed: wide.")


def test_a_failed_baseline_is_given_as_the_reason_for_no_verdict():
    lead = said(make_run(failed=[("plain", seed) for seed in range(3)], extras=False))["lead"]
    assert "the baseline, plain, has no result" in lead


def test_an_evaluated_model_gets_intervals_over_examples():
    evaluated = make_run(["net"], kind="eval", seeds=[0], certified=True)
    share = evaluated.results.query("attack == 'worst_case' and eps == 0.05").value.item()
    exact = stats.share_interval(round(share * EXAMPLES), EXAMPLES)
    entries = [entry for found in boards.published(RunView(evaluated)) for entry in found.lines[0].entries]
    assert entries[1].detail == f"{100 * exact.low:.1f} to {100 * exact.high:.1f}"
    low, high = map(float, entries[-1].detail.split(" to "))
    assert low < entries[-1].value < high
    assert "over test examples" in said(evaluated)["How sure"]
    assert "proved robust" in said(evaluated)["Worst case at L∞ ε = 0.1"]


def test_an_infinite_margin_is_shown_as_such(run):
    results = run.results.copy()
    results.loc[(results.metric == "median_margin") & (results.method == "wide"), "value"] = math.inf
    unbroken = replace(run, results=results)
    assert board(unbroken)["wide"].entries[-1].text == "∞"
    assert "wide" in said(unbroken)["Median L2 margin"]
    assert headline(unbroken)[1][-1][-1] == "inf"


def test_tuning_lists_the_choice_and_every_candidate(run):
    group = run.results.iloc[0][
        ["dataset", "model", "method", "noise_type", "label_noise", "train_size"]
    ].to_dict()
    tried = [{"settings": '{"m": 2}', "score": 0.9, "chosen": 1}, {"settings": '{"m": 4}', "chosen": 0}]
    study = RunView(replace(run, tuning=table("tuning", [group | row for row in tried])))
    chosen, every = incidents.tuning(study, study.scopes[0])
    assert [row[2:] for row in chosen.rows] == [("m: 2", "0.9")]
    assert [row[2:] for row in every.rows] == [("m: 2", "0.9", "chosen"), ("m: 4", "failed", "")]


def test_the_headline_fits_a_terminal_and_marks_warnings(run):
    header, rows = headline(run)
    assert header == ["method", "clean", "linf 0.05", "linf 0.1", "l2 1", "l2 2", "l2 margin"]
    assert [text.endswith("!") for text in rows[1]] == [False, False, True, True, False, False, False]
    assert sum(max(map(len, column)) + 3 for column in zip(header, *rows, strict=True)) <= 100


@pytest.mark.parametrize(
    ("metric", "value", "text"),
    [
        ("clean_accuracy", 0.9666, "+96.7"),
        ("clean_accuracy", -0.0001, "0.0"),
        ("median_margin", -1.5, wording.MINUS + "1.50"),
        ("median_margin", 99.99, "+100"),
        ("median_margin", 0.00123, "+0.00123"),
        ("verification_auc", 0.5, "+0.500"),
        ("train_steps", 1200, "+1,200"),
    ],
)
def test_numbers(metric, value, text):
    assert wording.number(metric, value, signed=True) == text
