"""The sentences and tables say what the data say. Nothing here draws."""

import math
import re
from dataclasses import replace

import pandas as pd
import pytest
from report_fixtures import METHODS, edited, make_run, with_values

from robustbench_lm.report import audit, methods, summary, tabulation, terminal, wording
from robustbench_lm.report.opening import opening
from robustbench_lm.report.view import CLEAN, RunView
from robustbench_lm.results.schema import table

LINF, NOISE = "L∞ attack, ε = 0.1", "50% label noise"
IN_NOISE = "metric == 'clean_accuracy' and label_noise == 0.5"


def said(run, **options):
    """The lead, each card's statements under its title, and the caveats."""
    found = opening(RunView(run, **options))
    claims = (f"{c.subject} {c.text} {c.certainty}".strip() for answer in found.answers for c in answer.lead)
    cards = (card for answer in found.answers for card in answer.cards)
    text = {card.title: {line.topic: line.text for line in card.statements[0]} for card in cards}
    return text | {"lead": " ".join(claims)} | {line.topic: line.text for line in found.caveats}


def board(run):
    study = RunView(run)
    (found,) = tabulation.leaderboard(study, study.scopes[0].main)
    return {line.name: line for line in found.lines}, found.key


@pytest.fixture(scope="module")
def run():
    return make_run()


def test_the_answer_has_the_numbers_of_the_tables(run):
    text, at = said(run), "method == 'wide' and attack == 'worst_case' and eps == 0.1"
    assert text["lead"].startswith("wide is best under L∞ attack (ε = 0.1)")
    for topic, rows in (
        ("baseline", run.comparisons),
        ("runner-up", run.pairwise.query("baseline == 'masking'")),
    ):
        row, sentence = rows.query(at).iloc[0], text[LINF][f"Over the {topic}"]
        assert sentence.startswith(f"+{100 * row.difference:.1f} points (")
        assert sentence.endswith(f": better, {wording.p_value(row.p)}.")
    main = run.summary.query("label_noise == 0 and train_size == 4000").set_index(["metric", "method"])[
        "mean"
    ]
    seconds, clean = main.loc["train_seconds"], 100 * main.loc["clean_accuracy"]
    assert f"{abs(clean['wide'] - clean['plain']):.1f} points" in text[LINF]["Cost"]
    assert f"takes {seconds['wide'] / seconds['plain']:.1f}" in text[LINF]["Cost"]
    assert {NOISE, "100 training examples"} <= set(text)


@pytest.mark.parametrize(
    ("values", "claim"),
    [
        ({"masking": 0.6, "wide": 0.9}, "wide is best with 50% label noise. It beats every other method."),
        ({"masking": 0.899, "wide": 0.9}, "It beats the baseline, but is not shown to beat masking."),
        ({"masking": 0.9, "wide": 0.9}, "masking ties for the lead with 50% label noise."),
        ({"masking": 0.8, "wide": [0.6, 0.99, 0.99]}, "Only masking can be shown to beat plain."),
        ({"masking": 0.7, "wide": [0.6, 0.8, 0.9]}, "No method is shown to beat plain with 50% label noise"),
        ({"masking": 0.5, "wide": 0.6}, "plain is best with 50% label noise."),
        # Every seed agrees, but one point on 1,000 examples may be luck.
        ({"masking": 0.7, "wide": 0.71}, "No method is shown to beat plain with 50% label noise"),
    ],
)
def test_the_lead_claims_no_more_than_the_verdicts(run, values, claim):
    regime = replace(run, results=run.results.query("train_size == 4000 and metric == 'clean_accuracy'"))
    assert claim in said(with_values(regime, IN_NOISE, plain=0.7, **values))["lead"]


@pytest.mark.parametrize(
    ("selected", "verdict", "mark", "claim"),
    [
        ([0.80, 0.81, 0.80], "better", "▲", "wide is best with 50% label noise"),
        ([0.71, 0.71, 0.71], "better", "△", "masking and wide do at the last checkpoint only"),
        ([0.72, 0.68, 0.71], "inconclusive", "", "masking and wide do at the last checkpoint only"),
        ([0.60, 0.61, 0.60], "inconclusive", "", "At the selected checkpoint, plain has the highest mean"),
    ],
)
def test_under_noise_a_win_must_hold_at_both_checkpoints(run, selected, verdict, mark, claim):
    assert "only the last checkpoint is measured" in said(run)["Checkpoints"]
    last = run.results.query(IN_NOISE)
    copies = (last.assign(metric=f"{checkpoint}_accuracy") for checkpoint in ("last", "selected"))
    run = replace(run, results=table("results", pd.concat([run.results, *copies])))
    run = with_values(run, "metric == 'selected_accuracy'", plain=0.7, masking=0.7, wide=selected)
    for compared in (run.comparisons, run.pairwise):
        found = compared.query("method == 'wide' and baseline == 'plain' and label_noise > 0")
        assert found.set_index("metric").verdict[["clean_accuracy", "last_accuracy"]].tolist() == [
            verdict,
            "better",
        ]
    view = RunView(run)
    assert tabulation.value(view, view.scopes[0].regimes[0], "wide", CLEAN).verdict == mark
    for text in (terminal.render(run), summary.render(view, opening(view)).replace("**", "")):
        assert claim in text.replace("wide and masking", "masking and wide")
        assert re.search(r"at the last checkpoint: better.* at the selected checkpoint: ", text)


def test_a_verdict_that_the_test_sample_may_explain_is_marked_as_such(run):
    close = with_values(run, IN_NOISE, plain=0.7, masking=0.6, wide=0.71)
    assert close.comparisons.query(f"{IN_NOISE} and method == 'wide'").verdict.item() == "better"
    assert "not shown, since other test examples could reverse it" in said(close)[NOISE]["Over the baseline"]
    study = RunView(close)
    (found,) = tabulation.regime_tables(study, study.scopes[0])
    assert [line.entries[1].verdict for line in found.lines] == ["", "▼", "△"]
    assert "on these test examples only" in found.key


def test_an_interval_that_excludes_zero_without_a_verdict_is_explained():
    run = make_run(threats={}, extras=False)
    values = [0.6, 0.6, 0.6, 0.81, 0.9, 0.99, 0.39, 0.3, 0.21]  # p = 0.029 each, and 0.057 corrected
    text = said(replace(run, results=run.results.assign(value=values)))
    assert text["lead"] == "No method is shown to beat plain on clean data."
    assert "once corrected for the number of methods, p = 0.057" in text["Clean data"]["Over the baseline"]


def test_leaving_a_method_out_creates_no_verdict_and_order_does_not_move_the_baseline():
    run = make_run(threats={}, extras=False)
    run = replace(run, results=run.results.assign(value=[0.6, 0.6, 0.6, 0.81, 0.9, 0.99, 0.39, 0.3, 0.21]))
    text = said(run, methods=["masking", "plain"], names={"plain": "CE"})
    assert text["lead"] == "No chosen method is shown to beat CE on clean data."
    assert "The run also has wide" in text["Left out"]
    assert RunView(run, methods=["wide", "masking"]).baseline == "wide"


def test_the_order_of_a_pair_does_not_matter(run):
    study = RunView(run)
    ahead, behind = (
        study.comparison(study.scopes[0].regimes[0], a, CLEAN, b) for a, b in (METHODS[1:], METHODS[:0:-1])
    )
    assert (ahead.verdict, behind.verdict, ahead.p) == ("worse", "better", behind.p)
    assert (ahead.low, ahead.high) == pytest.approx((-behind.high, -behind.low))


def test_a_doubted_leader_is_marked_and_never_called_better():
    run = make_run(["plain", "masking"], extras=False, threats={"linf": [0.1]})
    text, (lines, key) = said(run), board(run)
    entry = lines["masking"].entries[1]
    assert (entry.text[-1], entry.verdict, entry.best) == ("†", "", False)
    assert "†" in key and "†" not in lines["masking"].entries[0].text
    assert text["lead"] == "masking leads under L∞ attack (ε = 0.1). A warning puts its value in doubt."
    assert text[LINF]["Note"].endswith("not in doubt, that of plain is the highest.")
    assert "no verdict, given the warning" in text[LINF]["Over the baseline"]
    assert (
        text["Warning †"].startswith("masking, 3 of 3 seeds:") and "cosine 0.10 to 0.30" in text["Warning †"]
    )


def test_every_mention_of_masking_is_the_one_finding(run):
    # PGD is as far off on `wide`, but the audit has not said so.
    run = with_values(run, "attack == 'pgd' and eps == 0.1", wide=1.0)
    study = RunView(run)
    scope = study.scopes[0]
    means = run.summary.query("method == 'masking' and eps == 0.1").set_index("attack")["mean"]
    pgd, worst, gap = f"{means['pgd']:.1%}", f"{means['worst_case']:.1%}", means["pgd"] - means["worst_case"]
    (listing,) = audit.masking_listing(study, scope)
    assert listing.rows[1] == ("masking", "L∞ ε = 0.1", f"{100 * gap:.1f} points", pgd, worst, "2 of 3 seeds")
    sentence = said(run)["Masked gradients"]
    assert all(part in sentence for part in (pgd, worst, *listing.rows[1][2::3])) and "wide" not in sentence
    by_attack = tabulation.by_attack(study, scope.main)[1]
    assert [line.name for line in by_attack.lines if any(e.masked for e in line.entries)] == ["masking"]
    bars = opening(study).answers[0].cards[0].rows
    assert {name: bar.pgd for name, (bar,) in bars if bar.pgd} == {"masking": means["pgd"]}


def test_weak_textbook_attacks_block_nothing_and_nothing_is_called_robust():
    run = make_run(["plain", "masking"], extras=False)
    text = said(edited(run, warnings=[w for w in run.manifest.warnings if w["sign"] == "masked-gradients"]))
    assert text["lead"].startswith("masking is best under L∞")
    assert text["Audit"].startswith("No warning found")
    assert "robust" not in str(text) and "†" not in str(text)


def test_the_budget_is_the_largest_that_tells_methods_apart():
    text = said(make_run(["plain", "wide"], extras=False, threats={"linf": [0.05, 0.1, 0.9]}))
    assert text[LINF]["Other budgets"] == "At ε = 0.9, no method keeps 10%."


def test_one_seed_gives_no_verdict_and_intervals_over_examples_only():
    single = make_run(["plain", "wide"], seeds=[0], extras=False)
    lines, key = board(single)
    assert "One seed gives no verdict" in said(single)["lead"]
    assert {bool(entry.verdict) for line in lines.values() for entry in line.entries} == {False}
    assert key.startswith("Ranges are 95% intervals over test examples.")


def test_several_data_sets_share_each_card_and_a_warning_names_its_own():
    run = make_run(datasets=["digits", "other"], extras=False, threats={"linf": [0.1]})
    run = edited(run, warnings=[found for found in run.manifest.warnings if found["dataset"] == "other"])
    (card,) = opening(RunView(run)).answers[0].cards
    assert card.columns == ("digits", "other") and {len(bars) for _, bars in card.rows} == {2}
    assert "under L∞ attack (ε = 0.1) for digits and other" in said(run)["lead"]
    assert "Warning †: masking (mlp on other), 3 of 3 seeds" in terminal.render(run)


def test_balanced_accuracy_decides_under_imbalance_and_owns_up_to_its_intervals(run):
    results = run.results.copy()
    thinned = results.eval("train_size == 100 and metric == 'clean_accuracy'").astype(bool)
    results.loc[thinned, ["noise_type", "metric"]] = "imbalance:10", "balanced_accuracy"
    text = said(edited(replace(run, results=results), directions={"balanced_accuracy": 1}))
    card = text["10:1 class imbalance and 100 training examples"]
    assert card["Note"] == "Intervals of balanced accuracy cover the seeds only."


def test_evaluated_models_are_ranked_without_a_verdict():
    text = said(make_run(["plain", "wide"], kind="eval", seeds=[0], extras=False, threats={"linf": [0.1]}))
    assert text["lead"].startswith("wide leads") and text["lead"].endswith("takes run-bench check.")
    assert set(text[LINF]) == {"Highest", "Over the runner-up"}


def test_failed_seeds_are_shown_and_block_a_win():
    lossy = make_run(
        seeds=range(4), failed=[("wide", 1), *(("masking", seed) for seed in range(4))], extras=False
    )
    (lines, key), text = board(lossy), said(lossy)
    assert lines["wide"].remark == "1 of 4 seeds failed" and "‡" in key
    assert {(entry.text[-1], bool(entry.verdict)) for entry in lines["wide"].entries} == {("‡", False)}
    assert {entry.text for entry in lines["masking"].entries} == {"failed"}
    assert text["lead"].endswith("A failed seed puts its value in doubt.")
    assert text["Failed trials"].startswith("5 of 12 trials failed")
    assert "Every seed failed for masking" in text[LINF]["Note"]
    assert "Failed: wide, seed 1: the loss became NaN" in terminal.render(lossy)


def test_a_failed_baseline_is_not_said_to_be_beaten():
    text = said(make_run(failed=[("plain", seed) for seed in range(3)], extras=False))
    assert "it beats every other method ranked here." in text["lead"]
    assert "baseline" not in text["lead"] and "Over the baseline" not in text[LINF]
    assert text[LINF]["Note"] == "Every seed failed for plain."


def test_what_a_leader_was_told_stands_beside_its_win(run):
    text = said(edited(run, remarks={"wide": ["is told the true noise rate of each condition"]}))
    assert (
        text[NOISE]["Note"] == text["Unequal terms"] == "wide is told the true noise rate of each condition."
    )


def test_an_infinite_margin_is_shown_and_explained():
    run = make_run(["plain", "wide"], threats={"l2": []}, extras=False)
    unbroken = with_values(run, "metric == 'median_margin'", wide=math.inf)
    lines, key = board(unbroken)
    assert lines["wide"].entries[-1].text == "∞" and "∞ for a margin: no attack succeeded" in key
    assert said(unbroken)["lead"] == "wide leads in L2 margin. An infinite value allows no verdict."


def test_the_terminal_and_the_markdown_give_the_answer_of_the_page(run):
    study, text = RunView(run), said(run)
    written = summary.render(study, opening(study)).replace("&lt;", "<")
    printed = terminal.render(run)
    for sentence in (*text[LINF].values(), *text[NOISE].values(), text["Masked gradients"]):
        assert sentence in written and sentence in printed
    narrow = terminal.render(run, width=80, encoding="ascii")
    assert narrow.isascii() and "?" not in narrow and max(map(len, narrow.splitlines())) <= 80


def test_tuning_shows_the_choice_and_every_candidate_in_words(run):
    group = run.results.iloc[0][["dataset", "model", "method", "noise_type", "label_noise", "train_size"]]
    tried = [
        {"settings": '{"train.lr": 0.2}', "score": 0.9, "chosen": 1},
        {"settings": '{"m": 4}', "chosen": 0},
    ]
    study = RunView(replace(run, tuning=table("tuning", [group.to_dict() | row for row in tried])))
    chosen, every = methods.tuning(study, study.scopes[0])
    assert chosen.rows == (("plain", "learning rate\xa0=\xa00.2", "90.0%", "2"),)
    assert [row[1] for row in every.rows] == ["✓ 90.0%", "failed"]
    assert methods.descriptions(study)[0].rows[0] == ("plain", methods.LOSSES["hinge"], chosen.rows[0][1])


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


def test_the_lead_lists_noisy_cells_without_the_size_that_they_share(run):
    noisy = run.results.query("label_noise == 0.5").assign(train_size=100)
    kinds = [noisy.assign(noise_type=kind) for kind in ("symmetric", "asymmetric", "instance")]
    results = pd.concat(
        [run.results.query("label_noise == 0 and train_size == 4000"), *kinds], ignore_index=True
    )
    text = said(replace(run, results=results))
    assert re.search(r"with 50% \S+ noise, with 50% \S+ noise (and|or) with 50% \S+ noise\.", text["lead"])
    assert "50% label noise and 100 training examples" in text
