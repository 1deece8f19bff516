"""One training gives the last and the selected checkpoint, and both are attacked."""

import shutil
from pathlib import Path

import pytest

from robustbench_lm import read_run
from robustbench_lm.results.compare import compare
from robustbench_lm.results.trials import Measure, affects
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.training import Trainer


def values(run, query):
    found = run.results.query(f"({query}) and (attack.isna() or attack == 'worst_case')")
    return found.set_index("metric").value


def test_both_checkpoints_are_attacked_and_changing_the_evaluated_one_trains_nothing(
    study, tiny, monkeypatch
):
    tiny |= {"methods": "cross-entropy", "model": {"name": "mlp", "width": 64}, "seeds": 0}
    tiny |= {"train": {"steps": 200, "lr": 0.01, "schedule": "constant"}, "regimes": {"label_noise": 0.5}}
    tiny["evaluate"] |= {"examples": 100, "transfer": False, "threats": {"linf": 0.05}}
    last, selected = (tiny | {"validation": {"checkpoint": name}} for name in ("last", "selected"))
    afresh, first = study(selected, store="other"), study(last)
    monkeypatch.setattr(Trainer, "run", lambda *_, **__: pytest.fail("a stored training was done again"))
    assert dry_run(selected).trainings == []
    second = study(selected)
    kept = "metric not in ('train_seconds', 'peak_memory_mb')"
    assert second.results.query(kept).equals(afresh.results.query(kept))
    at_last, at_selected = (values(run, "label_noise > 0") for run in (first, second))
    for metric in ("clean_accuracy", "balanced_accuracy", "robust_accuracy"):
        name = metric.removeprefix("clean_")
        assert at_last[metric] == at_last[f"last_{name}"] == at_selected[f"last_{name}"]
        assert at_last[metric] < at_selected[metric] == at_last[f"selected_{name}"]
    for run, checkpoint in ((first, "last"), (second, "selected")):
        for name in ("prediction", "margin_upper"):
            assert run.examples[name].equals(first.examples[f"{checkpoint}_{name}"].rename(name))


@pytest.mark.parametrize("checkpoint", ["last", "selected"])
def test_the_examples_are_paired_at_either_checkpoint(study, tiny, checkpoint):
    tiny |= {"validation": {"fraction": 0.1}, "train": {"steps": 60, "lr": 0.2, "schedule": "constant"}}
    tiny["evaluate"] |= {"examples": 200, "transfer": False, "threats": {"linf": 0.05}}

    def interval(run, metric):
        sides = read_run(run.folder).indexed().finished.values()
        found = compare(*sides, Measure(metric, "worst_case", "linf", 0.05))
        assert found.first.outcomes.shape == (2, 200)
        return found.over_examples

    found = interval(study(tiny), f"{checkpoint}_robust_accuracy")
    tiny["validation"]["checkpoint"] = checkpoint
    assert found == interval(study(tiny), "robust_accuracy")


def test_a_training_of_format_1_is_reused_and_its_checkpoint_is_not_called_the_most_robust(study, tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "formats/1-0d75add", tmp_path / "stored")
    run, query = study(stored / "study.yaml", store=stored / "store"), "method == 'n-fgsm'"
    before, after = values(read_run(stored / "run"), query), values(run, query)
    assert all(after[metric] == before[metric] for metric in ("train_seconds", "selected_accuracy"))
    assert "last_robust_accuracy" in after and "selected_robust_accuracy" not in after
    assert any(note.startswith("3 of 4 trials reuse a training whose") for note in run.manifest.notes)


@pytest.mark.parametrize(
    ("checkpoint", "doubted"),
    [
        ("last", {"robust_accuracy", "last_robust_accuracy", "union_accuracy"}),
        ("selected", {"selected_robust_accuracy"}),
    ],
)
def test_a_warning_casts_doubt_on_its_own_checkpoint(checkpoint, doubted):
    threat = {"threat": "linf", "eps": 0.1}
    warning = threat | {"sign": "not-converged", "checkpoint": checkpoint, "evaluated": checkpoint == "last"}
    rows = [
        threat | {"metric": f"{at}robust_accuracy", "attack": "worst_case"}
        for at in ("", "last_", "selected_")
    ]
    for metric, attack in (("union_accuracy", "worst_case"), ("selected_accuracy", None)):
        rows.append({"metric": metric, "attack": attack, "threat": None, "eps": None})
    assert {row["metric"] for row in rows if affects(warning, row)} == doubted
