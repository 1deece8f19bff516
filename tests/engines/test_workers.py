"""Worker processes, shards and signals: the results never depend on them."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner
from engines_study import TRIALS, alive

from robustbench_lm.cli import main
from robustbench_lm.engines import Job, Shard, dispatch
from robustbench_lm.engines.jobs import Outcome


def invoke(*arguments):
    return CliRunner().invoke(main, list(arguments))


def test_two_workers_match_one_although_one_is_killed(study, reference):
    before = set(psutil.Process().children())
    study.hold()
    with ThreadPoolExecutor(1) as background:
        running = background.submit(study.run, workers=2, save_every=0)
        try:
            study.waiting(2)[0].kill()
        finally:
            study.release()
        assert not running.result().manifest.failures
    assert study.results() == reference
    assert sum(start > 0 for start in study.starts()) == 1
    assert set(psutil.Process().children()) <= before
    assert not [*(study.store / "unfinished").iterdir(), *(study.store / "claims").iterdir()]


@pytest.mark.parametrize(
    ("number", "workers", "code"),
    [(signal.SIGINT, 2, 130), (signal.SIGTERM, 1, 143)],
)
def test_a_stopped_run_leaves_no_process_and_resumes_midway(study, reference, number, workers, code):
    study.hold()
    command = [
        sys.executable,
        "-m",
        "robustbench_lm",
        *study.arguments,
        "--save-every=0",
        f"--workers={workers}",
    ]
    # A shell starts background jobs with Ctrl-C ignored, and a child would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, previous)
    try:
        study.waiting()
        children = psutil.Process(process.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the workers too.
        for target in (*children, process) if number == signal.SIGINT else (process,):
            target.send_signal(number)
        _, errors = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == code
    assert "Traceback" not in errors
    assert "run the same command to resume" in errors
    assert not any(map(alive, children))
    study.release()
    study.run(workers=1)
    assert study.results() == reference
    assert max(study.starts()) > 0


@pytest.mark.parametrize("shards", [("1/2", "2/2"), ("1/2", "0/2")])
def test_the_last_shard_writes_what_one_run_would(study, reference, shards):
    first = invoke(*study.arguments, "--workers=1", f"--shard={shards[0]}")
    assert first.exit_code == 0
    assert f"still lacks {TRIALS // 2} trials" in first.output
    assert not study.out.exists()
    dry = invoke(*study.arguments, "--dry-run", f"--shard={shards[1]}").output
    assert "0 cached      3 remaining" in dry and "Estimated time" in dry
    assert invoke(*study.arguments, "--workers=1", f"--shard={shards[1]}").exit_code == 0
    assert study.results() == reference
    assert study.starts().count(0) == 3  # the dry run times a few steps from the middle


@pytest.mark.parametrize("count", [1, 3, 7, 12])
def test_shards_cover_everything_once(count):
    for first in (0, 1):
        parts = [Shard.parse(f"{first + i}/{count}").part(range(10)) for i in range(count)]
        assert sorted(item for part in parts for item in part) == list(range(10))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((["--shard", text], "--shard takes I/N") for text in ("3/2", "0/0", "2", "-1/2", "/4", "")),
        (["--device", "gpu"], "unknown device"),
        (["--device", "cuda:99"], "--device cuda:99: torch sees"),
        (["--scheduler", "tcp://127.0.0.1:1", "--workers", "2"], "does not go with --scheduler"),
        (["--save-every", "nan"], "--save-every takes seconds"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(study, options, message):
    result = invoke(*study.arguments, *options)
    assert (result.exit_code, message in result.output) == (2, True)
    assert not study.store.exists()


def test_a_job_follows_those_that_it_reads_and_fails_with_them():
    order = []

    def submit(job, report):
        order.append(job.key)
        report(job, Outcome("broken" if job.key == "b" else None))

    needs = {"c": ("a", "stored"), "d": ("a", "b"), "a": (), "b": ()}
    jobs = [Job(None, None, SimpleNamespace(key=key), after) for key, after in needs.items()]
    errors = {job.key: outcome.error for job, outcome in dispatch(SimpleNamespace(submit=submit), jobs)}
    assert order == ["a", "b", "c"]
    assert errors == {
        "a": None,
        "b": "broken",
        "c": None,
        "d": "a model that it needs was not trained: broken",
    }
