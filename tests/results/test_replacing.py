"""No command loses a user's file, a baseline or the previous run."""

import errno
import os
import shutil
from itertools import count
from pathlib import Path

import pytest
from report_fixtures import make_run

from robustbench_lm import read_run
from robustbench_lm.errors import WriteError
from robustbench_lm.results.folder import write_run

STORED = Path(__file__).parents[1] / "formats/1/run"
MODEL = next(STORED.glob("checkpoints/*cross-entropy*"))


def contents(folder):
    """Each file's bytes. safetensors writes its header in any order, so the size must do for it and its digest."""
    return {
        str(path.relative_to(folder)): path.stat().st_size
        if path.name in ("samples.safetensors", ".written.json")
        else path.read_bytes()
        for path in Path(folder).rglob("*")
        if path.is_file()
    }


@pytest.fixture
def evaluate(run_bench, without_report):
    return lambda out, *more: run_bench(
        "eval", MODEL, "--data=digits", "--eps=0.05", "--suite=fgsm", "--out", out, *more
    )


def test_only_the_baseline_command_replaces_a_baseline(run_bench, evaluate):
    evaluate("run"), run_bench("baseline", "run", "base")
    before = contents("base")
    for result in (
        evaluate("base"),
        run_bench("report", "run", "--out=base"),
        run_bench("smoke", "--out=base"),
    ):
        assert (result.exit_code, "base is a baseline" in result.output) == (2, True)
    assert run_bench("check", "base", "run", "--junit=base/run.json").exit_code == 2
    assert contents("base") == before
    assert run_bench("report", "base").exit_code == 0 and evaluate("base").exit_code == 2
    assert run_bench("baseline", "run", "base").exit_code == 0
    assert contents("base") == before


@pytest.mark.parametrize("inside", [False, True], ids=["swapped", "working directory"])
@pytest.mark.parametrize("subfolder", [False, True])
def test_the_users_files_stay(evaluate, monkeypatch, tmp_path, inside, subfolder):
    out = tmp_path / "out"
    evaluate(out)
    mine = [".lock", "notes.txt", "tuning.csv", "summary.md", "figures/mine.pdf", *["data/x.npz"] * subfolder]
    for name in (*mine, "summary.csv"):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    monkeypatch.chdir(out if inside else tmp_path)
    assert evaluate("." if inside else "out", "--examples=7", "--store", tmp_path / "store").exit_code == 0
    assert {name for name, content in contents(out).items() if content == b"mine"} == {
        *mine,
        "kept-1-summary.csv",
    }
    assert len(read_run(out).examples) == 7 and Path.cwd().exists()
    assert not list(tmp_path.rglob(".*run-bench*"))


def test_an_export_replaces_only_an_export(run_bench):
    Path("mine.pt2").write_text("mine")
    assert run_bench("export", MODEL, "--out=mine.pt2").exit_code == 2
    assert [run_bench("export", MODEL, "--out=ours.pt2").exit_code for _ in range(2)] == [0, 0]
    assert Path("mine.pt2").read_text() == "mine"


def test_a_full_disk_at_any_write_leaves_the_previous_run(tmp_path, monkeypatch):
    folder, run = shutil.copytree(STORED, tmp_path / "run"), make_run(["a", "b"])
    before = contents(folder)
    for room in count():
        writes = count()

        def flush(_descriptor, room=room, writes=writes):
            if next(writes) == room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr(os, "fsync", flush)
        try:
            write_run(run, folder)
            break
        except WriteError:
            assert contents(folder) == before and os.listdir(tmp_path) == ["run"]  # noqa: PTH208
    assert room >= 5 and read_run(folder).manifest.methods == ["a", "b"]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_rename_leaves_one_whole_run_and_the_users_file(tmp_path):
    run = make_run(["a", "b"])
    write_run(run, shutil.copytree(STORED, tmp_path / "expected"))
    whole = [contents(folder) | {"notes.txt": b"mine"} for folder in (STORED, tmp_path / "expected")]
    for moment in count():
        folder = shutil.copytree(STORED, tmp_path / str(moment) / "run")
        (folder / "notes.txt").write_text("mine")
        if not (child := os.fork()):
            calls = count()
            for name in ("rename", "replace", "unlink"):
                real = getattr(os, name)
                setattr(
                    os,
                    name,
                    lambda *a, real=real, calls=calls, at=moment, **k: (
                        os._exit(9) if next(calls) == at else real(*a, **k)
                    ),
                )
            write_run(run, folder)
            os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        assert contents(folder if folder.exists() else folder.with_name(".run.run-bench-old")) in whole
        write_run(run, folder)
        assert contents(folder) == whole[1] and list(folder.parent.iterdir()) == [folder]
    assert moment > 10
