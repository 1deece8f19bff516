"""Ordinary input is read rightly, or the cause is named."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from robustbench_lm import InputError, read_run
from robustbench_lm.config import load_config
from robustbench_lm.study.plan import make_plan


@pytest.fixture
def plan(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *overrides, **keys: make_plan(load_config(tiny | keys, overrides))


def archive(labels, low=0):
    y = np.resize(labels, 20 * len(labels))
    np.savez("data.npz", x=np.random.default_rng(0).uniform(low, 1, (len(y), 1, 12)), y=y)
    return {"path": "data.npz"}


@pytest.mark.parametrize(
    ("saved_as", "noise", "note"),
    [
        (lambda frame, shuffled: frame, 0, None),
        (lambda frame, shuffled: shuffled, 0, "shuffled"),
        (lambda frame, shuffled: shuffled.set_index(shuffled.index + 1), 0, "shuffled"),  # as R counts
        (lambda frame, shuffled: shuffled.rename_axis("Unnamed: 0"), 0, "shuffled"),
        (
            lambda frame, shuffled: frame.set_index(shuffled.index),
            0,
            None,
        ),  # shuffled before the data was saved
        (lambda frame, shuffled: shuffled.reset_index(drop=True), 0.9, "chance is 10.0%"),
    ],
)
def test_label_files_that_pandas_wrote(plan, digits, saved_as, noise, note):
    frame = pd.DataFrame({"crowd": digits.train.y})
    saved_as(frame, frame.sample(frac=1, random_state=0)).to_csv("labels.csv")
    found = plan(regimes={"label_file": {"path": "labels.csv", "columns": "crowd"}})
    assert found.groups[-1].labels["label_noise"] == pytest.approx(noise, abs=0.02 * bool(noise))
    assert [note in text for text in found.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("regimes", "message"),
    [
        ({"asymmetric_noise": {"rates": 0.4, "map": {0: 1}}}, "unknown class 0"),
        ({"asymmetric_noise": {"rates": 0.4, "map": {2: 2}}}, "changes none"),
        ({"asymmetric_noise": {"rates": 0.4, "map": {2: 3, "02": 4}}}, "mapped twice"),
        ({"label_noise": 0.001}, "changes none of the 160 labels"),
    ],
)
def test_a_noisy_cell_has_noise(plan, regimes, message):
    with pytest.raises(InputError, match=message):
        plan(dataset=archive(range(1, 11)), regimes=regimes)


def test_a_map_names_classes_not_positions(plan):
    found = plan(dataset=archive(range(1, 11)), regimes={"asymmetric_noise": {"rates": 0.4, "map": {10: 1}}})
    assert found.groups[-1].trainings[0].regime.spec.settings["class_map"] == ((9, 0),)


def test_labels_that_differ_in_case_get_a_note_in_the_terminal(run_bench, tiny, saved, without_report):
    result = run_bench(saved(tiny | {"dataset": archive(["a", "A", "b"]), "seeds": 0}), "--workers=1")
    assert "count as one class: 'A' and 'a'" in result.output


def test_a_sweep_over_epochs_outranks_the_shared_steps(plan):
    found = plan(methods={"hinge": {"sweep": {"train.epochs": [1, 2]}}})
    assert [group.trainings[0].steps for group in found.groups] == [22, 44]
    with pytest.raises(InputError, match="no effect beside"):
        plan(methods={"hinge": {"train": {"steps": 5}, "tune": {"train.epochs": [1, 2]}}})
    assert "train.epochs has no effect" in plan("train.epochs=3").notes[0]
    assert "very same models" in plan(methods={"hinge": {"sweep": {"train.subset_steps": [1, 2]}}}).notes[0]


@pytest.mark.parametrize(("methods", "name"), [({"ls": "l-softmax"}, "ls"), (["l-softmax"], "l-softmax")])
def test_set_reaches_into_a_shorthand(plan, methods, name):
    assert plan(f"methods.{name}.m=3", methods=methods).groups[0].trainings[0].loss.settings["m"] == 3


def test_advice_fits_the_command(plan):
    with pytest.raises(InputError, match=r"A study takes inputs in \[0, 1\]") as refusal:
        plan(dataset=archive([0, 1], low=-1))
    assert "--" not in str(refusal.value)


def test_an_unreadable_config_gets_one_line(run_bench, saved, tiny, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    name = saved(tiny)
    monkeypatch.setattr(Path, "open", refuse)
    result = run_bench(name)
    assert (result.exit_code, result.output) == (2, "Error: study.yaml: Permission denied\n")


def test_a_failing_loss_is_located_and_a_diverging_one_keeps_its_history(
    run_bench, saved, tiny, without_report
):
    Path("bad.py").write_text(
        """import torch
from robustbench_lm import register
@register.loss("bad")
def bad(*, crash: bool):
    def loss(model, x, y, *, progress):
        scale = 1 if progress < 0.5 else {}["late"] if crash else torch.nan
        return scale * torch.nn.functional.cross_entropy(model(x), y, reduction="none")
    return loss
"""
    )
    tiny |= {"plugins": "bad.py", "seeds": 0, "methods": {"bad": {"sweep": {"crash": [True, False]}}}}
    result = run_bench(saved(tiny), "--workers=1")
    assert result.exit_code == 3 and "KeyError: 'late' (bad.py, line 6)" in result.output
    assert '{}["late"]' in Path("reports/tiny/tracebacks.txt").read_text()
    assert read_run("reports/tiny").history.loss.isna().tolist() == [False] * 10 + [True]
