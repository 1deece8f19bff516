"""Trainings of format 1 are reused if today's loop would give the same, and only then."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from robustbench_lm.store import Store
from robustbench_lm.study.dry_run import dry_run, needed_keys
from robustbench_lm.study.reuse import EVIDENCE

RIGHT = {"focal", "one-step", "mapped", "centres", "normed"}


@pytest.fixture
def stored(tmp_path, monkeypatch, study):
    """What 0d75add stored for the folder's study, when `weights.bin` held ones."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats/1-plug-ins", tmp_path / "old"))
    np.ones(10, "f").tofile("weights.bin")
    return Store.open("store", create=False)


def seconds(records):
    rows = (row for record in records for row in record.metadata["figures"])
    return {row["value"] for row in rows if row["metric"] == "train_seconds"}


def test_the_right_ones_are_reused_and_the_others_trained_again(stored, study):
    keys = [path.stem for path in Path("store/trainings").iterdir()]
    before = seconds(stored.get("trainings", key) for key in keys)
    assert set(keys) <= needed_keys("study.yaml")
    assert dry_run("study.yaml", store="store").stages["training"] == (len(RIGHT), 8)
    results = study("study.yaml", store="store").results.query("metric == 'train_seconds'")
    assert len(results) == 8 and set(results.method[results.value.isin(before)]) == RIGHT
    assert dry_run("study.yaml", store="store").stages == {"training": (8, 8), "evaluation": (8, 8)}


def test_a_file_that_format_1_missed_has_been_replaced(stored):
    np.linspace(1, 1.1, 10, dtype="f").tofile("weights.bin")
    remaining = dry_run("study.yaml", store="store", overrides=["methods=[focal, mapped]"]).trainings
    assert [training.loss.name for training in remaining] == ["mapped"]


@pytest.mark.parametrize(("release", "reused"), [("ac9bac7", False), ("0d75add", True)])
def test_one_key_names_two_trainings_under_batch_norm(release, reused, study, tmp_path):
    """Each folder holds what that release stored. The first let batch norm mix the examples' gradients."""
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/1-batch-norm", tmp_path / "old")
    (key,) = needed_keys(folder / "study.yaml") & {
        path.stem for path in folder.glob(f"{release}/trainings/*")
    }
    before = seconds([Store.open(folder / release).get("trainings", key)])
    results = study(folder / "study.yaml", store=folder / release).results
    assert (set(results.query("metric == 'train_seconds'").value) == before) == reused


@pytest.mark.parametrize(
    ("keys", "lacks"),
    [
        ({"methods": ["large-margin"]}, "remarks"),
        ({"train": {"steps": 30, "batch_size": 700}, "regimes": {"label_noise": 0.2}}, "early_margins"),
    ],
)
def test_no_batch_norm_and_margins_past_memorising(study, tiny, keys, lacks):
    """Under label noise, the training with clean labels is the one that is reused."""
    tiny |= {"methods": ["hinge"], "seeds": 0, "train": {"steps": 20, "batch_size": 8}} | keys
    tiny["evaluate"] |= {"transfer": False, "threats": {}}
    study(tiny, store="store")
    store = Store.open("store")
    for path in Path("store/trainings").iterdir():
        record = store.get("trainings", path.stem)
        del record.metadata[lacks], record.metadata[EVIDENCE]
        store.put("trainings", path.stem, record)
    assert dry_run(tiny, store="store").stages["training"][0] == 1
