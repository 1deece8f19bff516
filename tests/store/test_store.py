"""Damage, full disks, sharing and pruning."""

import errno
import json
import os
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from engines_study import TRIALS, eventually

from robustbench_lm.cli import main
from robustbench_lm.store import Record, Store, directory, holding, read_record, records, write_record
from robustbench_lm.study.dry_run import dry_run

KEY = "0" * 32


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_no_changed_byte_goes_unnoticed(tmp_path):
    path, record = tmp_path / "record", Record({"score": 0.5}, {"w": np.arange(4, dtype="f4")})
    write_record(path, record)
    sound = path.read_bytes()
    for position in range(len(sound)):
        path.write_bytes(sound[:position])
        assert read_record(path) is None
        path.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
        found = read_record(path)
        assert found is None or (
            found.metadata == record.metadata and (found.arrays["w"] == record.arrays["w"]).all()
        )


def test_damaged_records_are_computed_again(finished, reference):
    for kind in ("trainings", "evaluations"):
        cut, changed, *_ = sorted((finished.store / kind).iterdir())
        cut.write_bytes(cut.read_bytes()[:100])
        changed.write_bytes(changed.read_bytes()[:-4] + b"\xff\xfe\xfd\xfc")
    cached, total = dry_run(finished.config, store=finished.store).stages["evaluation"]
    assert cached <= total - 2
    finished.run(workers=1)
    assert finished.results() == reference
    assert all(map(read_record, finished.store.glob("*/*.safetensors")))


def test_an_evaluation_of_other_weights_is_done_again(finished):
    for path in (finished.store / "trainings").iterdir():
        record = read_record(path)
        write_record(path, Record(record.metadata | {"weights": "retrained on a GPU"}, record.arrays))
    assert dry_run(finished.config, store=finished.store).stages["evaluation"] == (0, TRIALS)
    assert not finished.run(workers=1).manifest.failures
    assert dry_run(finished.config, store=finished.store).stages["evaluation"] == (TRIALS, TRIALS)


def test_a_finished_study_reads_each_model_once(study, monkeypatch):
    untuned = ["methods=[stoppable]"]
    study.run(workers=1, overrides=untuned)
    reads = Counter()
    monkeypatch.setattr(directory, "read_record", lambda path: reads.update([path]) or read_record(path))
    study.run(workers=1, overrides=untuned)
    assert {reads[path] for path in (study.store / "trainings").iterdir()} == {1}


def test_a_full_disk_is_an_error_and_loses_nothing(study, reference, monkeypatch):
    room = iter(range(6))

    def flush(_descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(records.os, "fsync", flush)
        result = invoke(*study.arguments, "--workers=1")
    assert result.exit_code == 3
    assert "cannot write" in result.output and "No space left" in result.output
    assert len(files(study.store)) == 6  # the marker and five records, and no partial file
    study.run(workers=1)
    assert study.results() == reference


def test_an_unwritable_store_is_an_error_before_any_training(study):
    Store.open(study.store)
    (study.store / "claims").touch()  # permissions would not stop root
    result = invoke(*study.arguments, "--workers=1")
    assert (result.exit_code, "cannot write" in result.output, study.starts()) == (3, True, [])


@pytest.mark.parametrize("marker", ["store/store.json", "out/run.json"])
def test_newer_formats_are_refused_and_left_alone(study, marker):
    path = study.folder / marker
    path.parent.mkdir()
    path.write_text(json.dumps({"format": 99}))
    before = files(study.folder)
    results = [invoke(*study.arguments)]
    if marker.startswith("store"):
        results.append(invoke("store", "prune", "--store", study.store, "--unused-for=0", "--yes"))
    assert all(result.exit_code == 2 and "has format 99" in result.output for result in results)
    assert files(study.folder) == before


def test_an_older_store_is_marked_as_newer_by_a_run_and_not_by_a_look(tmp_path):
    (marker := tmp_path / "store.json").write_text('{"format": 1}')
    for create, expected in ((False, 1), (True, 2)):
        Store.open(tmp_path, create=create)
        assert json.loads(marker.read_text()) == {"format": expected}


def test_a_claim_has_one_holder(tmp_path):
    store = Store.open(tmp_path)
    with store.claim(KEY) as first, store.claim(KEY) as second, store.claim("other") as other:
        assert (first, second, other) == (True, False, True)
    with store.claim(KEY) as again:
        assert again


def test_work_goes_on_where_the_file_system_has_no_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", unsupported)
    with Store.open(tmp_path).claim(KEY) as ours:
        assert ours


def test_a_run_uses_what_another_is_doing_and_waits_its_turn_at_the_folder(finished, reference):
    path = next((finished.store / "trainings").iterdir())
    theirs, starts = shutil.move(path, finished.folder / "theirs"), finished.starts()
    missing = next((finished.store / "evaluations").iterdir())
    missing.unlink()
    delivered = read_record(theirs).metadata
    with ThreadPoolExecutor(1) as background, holding(finished.folder / ".out.run-bench-lock"):
        with Store.open(finished.store).claim(path.stem):
            running = background.submit(finished.run, workers=1)
            time.sleep(0.5)
            assert not path.exists()
            shutil.move(theirs, path)
        eventually(missing.exists)
        time.sleep(0.3)
        assert not (finished.out / "results.csv").exists()
    assert not running.result().manifest.failures
    assert (finished.starts(), read_record(path).metadata) == (starts, delivered)
    assert finished.results() == reference


def test_checkpoints_follow_the_tables_and_spare_the_users_files(finished):
    finished.run(workers=1)
    folder = finished.out / "checkpoints"
    edited, stale = sorted(folder.glob("*seed2.safetensors"))
    shutil.copy(stale, folder / "favourite.safetensors")
    edited.write_bytes(b"fine-tuned")
    damaged = next(folder.glob("*seed0.safetensors"))
    damaged.write_bytes(b"")
    finished.run(workers=1, overrides=["seeds=[0]"])
    names = {path.name for path in folder.glob("*.safetensors") if "seed0" not in path.name}
    assert names == {"favourite.safetensors", edited.name}
    assert read_record(damaged)


def test_pruning_removes_waste_freely_and_work_only_when_told(study):
    study.run(workers=1, overrides=["seeds=[0, 1]"])
    needed = files(study.store)
    study.run(workers=1)
    store, prune = Store.open(study.store), partial(invoke, "store", "prune", "--store", study.store)
    (study.store / "trainings" / "notes.txt").write_text("not ours")
    (study.store / "trainings" / f".{'a' * 32}.partial").write_text("being written")
    kept = files(study.store)

    abandoned = study.store / "trainings" / f".{KEY}.partial"
    abandoned.write_text("half")
    os.utime(abandoned, (0, 0))
    store.put("unfinished", next(study.store.glob("trainings/*.safetensors")).stem, Record({}))
    store.path("evaluations", KEY).write_text("damaged")
    assert "3 files" in prune("--dry-run").output
    assert len(files(study.store)) == len(kept) + 3
    assert prune().exit_code == 0
    assert files(study.store) == kept

    fewer = ["--keep", study.config, "--set", "seeds=[0, 1]"]
    assert prune(*fewer).exit_code == 2
    assert prune(*fewer, "--unused-for=1", "--yes").exit_code == 0
    assert files(study.store) == kept
    assert prune(*fewer, "--yes").exit_code == 0
    gone = Counter(path.parent.name for path in kept - files(study.store))
    assert gone == {"trainings": 2, "evaluations": 2, "parts": 6}
    assert needed < files(study.store)


def test_using_a_record_keeps_it_young(tmp_path):
    store, keys = Store.open(tmp_path), [digit * 32 for digit in "12"]
    for key in keys:
        store.put("trainings", key, Record({}, {"w": np.zeros(250_000, "f4")}))
        os.utime(store.path("trainings", key), (0, 0))
    assert "total 2 files 2.0 MB" in " ".join(invoke("store", "size", "--store", tmp_path).output.split())
    store.get("trainings", keys[0])
    invoke("store", "prune", "--store", tmp_path, "--unused-for=30", "--yes")
    assert [path.stem for path in (tmp_path / "trainings").iterdir()] == keys[:1]


def test_a_folder_that_is_no_store_is_not_pruned(tmp_path):
    result = invoke("store", "prune", "--store", tmp_path, "--unused-for=0", "--yes")
    assert (result.exit_code, "is not a store" in result.output) == (2, True)
