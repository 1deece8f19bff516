"""What earlier releases stored must open. The folder `1` was written in format 1, and is never made again."""

import shutil
from pathlib import Path

import pytest

from robustbench_lm import check
from robustbench_lm.models.checkpoint import load_checkpoint
from robustbench_lm.runfolder import read_run
from robustbench_lm.store import Store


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
    assert check(stored / "run", stored / "run", strict=True)
    assert run_bench("report", stored / "run").exit_code == 0


def test_the_checkpoints_give_their_recorded_accuracy(stored, digits):
    recorded = read_run(stored / "run").results.query("metric == 'clean_accuracy'").value.tolist()
    models = map(load_checkpoint, sorted((stored / "run/checkpoints").glob("*.safetensors")))
    measured = [(model(digits.test.x).argmax(1) == digits.test.y).double().mean().item() for model in models]
    assert measured == pytest.approx(recorded)


@pytest.mark.parametrize("shelf", ["trainings", "evaluations"])
def test_every_record_of_the_store_opens(stored, shelf):
    store = Store.open(stored / "store")
    records = [store.get(shelf, path.stem) for path in (stored / "store" / shelf).glob("*.safetensors")]
    assert [bool(record.facts["figures"] and record.arrays) for record in records] == [True, True]
