"""What earlier releases stored must open. The folder `1` was written in format 1, and is never made again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from robustbench_lm import check
from robustbench_lm.config import load_config
from robustbench_lm.models.checkpoint import load_checkpoint
from robustbench_lm.results.folder import read_run
from robustbench_lm.store import Store
from robustbench_lm.study.plan import make_plan
from robustbench_lm.training import Trainer


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("1"), tmp_path / "1")


def test_the_run_folder_opens_whole(stored, run_bench):
    run = read_run(stored / "run")
    assert (run.manifest.methods, run.manifest.protocol.threats) == (
        ["cross-entropy", "l-softmax"],
        {"linf": [8 / 255]},
    )
    assert (len(run.examples), len(run.history), len(run.samples)) == (80, 40, 2)
    assert check(stored / "run", shutil.copytree(stored / "run", stored / "copy"), strict=True)
    assert run_bench("report", stored / "run").exit_code == 0


def test_the_checkpoints_give_their_recorded_accuracy(stored, digits):
    recorded = read_run(stored / "run").results.query("metric == 'clean_accuracy'").value.tolist()
    models = map(load_checkpoint, sorted((stored / "run/checkpoints").glob("*.safetensors")))
    measured = [(model(digits.test.x).argmax(1) == digits.test.y).double().mean().item() for model in models]
    assert measured == pytest.approx(recorded)
    predicted = read_run(stored / "run").model("l-softmax")(digits.test.x).argmax(1)
    assert (predicted == digits.test.y).double().mean().item() == pytest.approx(recorded[1])


@pytest.mark.parametrize("kind", ["trainings", "evaluations"])
def test_every_record_of_the_store_opens(stored, kind):
    store = Store.open(stored / "store")
    records = [store.get(kind, path.stem) for path in (stored / "store" / kind).glob("*.safetensors")]
    assert [bool(record.metadata["figures"] and record.arrays) for record in records] == [True, True]


def test_the_stored_study_has_no_training_to_do(stored, run_bench, monkeypatch):
    """Its resolved config is used, since the study was stored while L-Softmax's default m was 4."""
    before = read_run(stored / "run")
    (stored / "resolved.yaml").write_text(json.dumps(before.manifest.config))
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("a stored training was done again"))
    result = run_bench(stored / "resolved.yaml", "--store", stored / "store", "--out", "again", "--workers=1")
    assert result.exit_code == 0, result.output
    assert len(list((stored / "store/trainings").iterdir())) == 2
    again = read_run("again")
    assert again.history.equals(before.history) and again.training_examples.empty
    assert any("recorded no mean margins" in note for note in again.manifest.notes)
    assert check(stored / "run", "again", strict=True)


@pytest.mark.parametrize(
    ("metric", "digest"),
    [
        ("accuracy", "d26fbfd78b547744"),
        ("robust_accuracy", "10f372e19f558f1c"),
        ("median_margin", "a6f76e78caf5edaa"),
    ],
)
def test_the_keys_of_trainings_are_those_of_format_1(metric, digest):
    plan = make_plan(load_config(Path(__file__).with_name("keys.yaml"), [f"tuning.metric={metric}"]))
    trainings = [*plan.tuning_trainings(), *(group.measurement.source for group in plan.groups)]
    keys = " ".join(sorted({training.key for training in trainings}))
    assert hashlib.sha256(keys.encode()).hexdigest()[:16] == digest
