"""The table for a paper, and what the top of the published pages must and must not say."""

from pathlib import Path

import pytest
from report_fixtures import make_run, with_values

from robustbench_lm import evaluate, read_run
from robustbench_lm.report import methods, provenance, tabulation, tex
from robustbench_lm.report.opening import opening
from robustbench_lm.report.view import RunView

PUBLISHED = Path(__file__).parents[2] / "reports" / "published"


def published(name):
    view = RunView(read_run(PUBLISHED / name))
    return view, opening(view).answers


def test_every_attack_stands_beside_the_worst_case_at_both_checkpoints(study, tiny, with_report, tmp_path):
    (tmp_path / "two.yaml").write_text(
        "attacks: {first: {attack: fgsm, role: cascade, counts_as: autoattack}, "
        "second: {attack: pgd, steps: 2, role: cascade, counts_as: autoattack}}"
    )
    tiny["methods"]["wider"] = {"loss": "hinge", "model": {"name": "mlp", "width": 24}}
    tiny |= {"validation": {"fraction": 0.2}}
    tiny["evaluate"] |= {"suite": ["standard", "cw", "two.yaml"], "threats": {"l2": 0.4}, "transfer": False}
    tiny["evaluate"] |= {"metrics": ["calibration_error"], "examples": 12}
    run = study(tiny)
    view = RunView(run)
    (table,) = tabulation.by_attack(view, view.scopes[0].main)
    assert [column.name for column in table.columns] == [
        "Clean",
        "FGSM",
        "PGD",
        "CW",
        "AutoAttack",
        "Worst case",
    ]
    means = run.summary.fillna({"attack": ""}).set_index(["method", "metric", "attack"])["mean"]
    for line, checkpoint in zip(table.lines[:2], ("selected", "last"), strict=True):
        assert line.remark == f"{checkpoint} checkpoint"
        attacks = [
            means["plain", f"{checkpoint}_robust_accuracy", a]
            for a in ("fgsm", "pgd", "cw", "autoattack", "worst_case")
        ]
        assert [entry.value for entry in line.entries] == [
            means["plain", f"{checkpoint}_accuracy", ""],
            *attacks,
        ]
    for name in ("report.html", "summary.md", "leaderboard.tex"):
        text = (run.folder / name).read_text()
        assert all(words in text for words in ("AutoAttack", "Calibration error", "trains its own model")), (
            name
        )
    assert (run.folder / "figures" / "robust-overfitting.pdf").exists()


def test_autoattack_beside_another_suite_has_the_figure_that_it_has_alone(net, sample):
    pytest.importorskip("torchattacks")
    x, y = (part[:6] for part in sample)
    alone, beside = (
        evaluate(net, x, y, eps=0.25, suite=suite) for suite in ("autoattack", ["fast", "autoattack"])
    )
    assert beside.by_attack["autoattack"].equal(alone.robust) and not alone.robust.any()


def test_a_leader_is_on_every_card_and_its_cost_names_its_worst_threat():
    _, (answer,) = published("mnist-robustness")
    for card in answer.cards:
        assert {claim.subject for claim in answer.lead} - {""} <= {name for name, _ in card.rows}
    linf, _, l1, *_ = ({line.topic: line.text for line in card.statements[0]} for card in answer.cards)
    assert "It loses most at L0 k = 4, where it is 33.3 points below the baseline." in linf["Cost"]
    assert "It loses most at Rotation 30°, where it comes last, 7.3 points below the baseline." in l1["Cost"]
    # The lead says that it beats every other method, so the card must pair the same examples.
    assert "against dropout-decay at the last checkpoint: better" in l1["Over the runner-up"]


def test_a_method_that_is_clearly_worse_is_named_and_no_lead_is_called_better_in_vain():
    _, answers = published("cifar10-claims")
    assert "Clearly worse than cross-entropy: l-softmax" in " ".join(map(str, answers[1].lead))
    said = " ".join(line.text for card in answers[1].cards for line in card.statements[0])
    assert "better" not in said and "other test examples could reverse it" in said


def test_sizes_are_those_that_were_used():
    view, _ = published("mnist-68")
    assert methods.tuning(view, view.scopes[0])[0].title.endswith("by trainings on only 68 examples")
    assert "attacked" not in str(provenance.metadata(view))
    assert "9,000 of 10,000 examples" in tex.render(published("cifar10-claims")[0])


def test_an_infinite_estimate_is_not_put_down_to_the_attacks():
    run = make_run()
    run.results.replace({"metric": {"median_margin": "median_margin_estimate"}}, inplace=True)
    view = RunView(with_values(run, "metric == 'median_margin_estimate'", plain=float("inf")))
    (table,) = tabulation.of_metrics(view, view.scopes[0].main, "", "median_margin_estimate")
    assert "no gradient" in table.key and "no attack succeeded" not in table.key


def test_a_notebook_shows_the_answer():
    run = make_run()
    assert len(repr(run)) < 600 and "wide is best under" in repr(run)
    assert run._repr_markdown_().startswith("**wide** is best") and "| Method |" in run._repr_markdown_()
