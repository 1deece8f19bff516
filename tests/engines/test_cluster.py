"""A real Dask scheduler and two worker processes, on loopback."""

import _thread
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cloudpickle
import psutil
import pytest
from engines_study import alive, eventually

from robustbench_lm import BenchError, InputError
from robustbench_lm.engines import Setup, dask_worker
from robustbench_lm.store import Store

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")


@dataclass(frozen=True)
class Cluster:
    address: str
    scheduler: psutil.Popen
    workers: list[psutil.Popen]


@pytest.fixture
def cluster(tmp_path_factory):
    folder, started = tmp_path_factory.mktemp("cluster"), []
    file = folder / "scheduler.json"

    def start(role, *options):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--scheduler-file", str(file)]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", *options]
        environment = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)}
        started.append(psutil.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL))
        return started[-1]

    try:
        scheduler = start("scheduler", "--port", "0")
        workers = [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)]
        eventually(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=240)
        yield Cluster(address, scheduler, workers)
    finally:
        for process in filter(alive, started):
            process.kill()
        for process in started:
            process.wait()


def listening(processes):
    found = (connection for process in processes for connection in process.net_connections())
    return {connection.laddr.ip for connection in found if connection.status == psutil.CONN_LISTEN}


def test_dask_matches_one_worker_although_a_dask_worker_is_killed(study, reference, cluster):
    study.hold()
    with ThreadPoolExecutor(1) as background:
        running = background.submit(study.run, scheduler=cluster.address, save_every=0)
        try:
            victim = study.waiting()[0]
            ours = [child for worker in cluster.workers for child in worker.children()]
            assert listening([cluster.scheduler, *cluster.workers]) == {"127.0.0.1"}
            assert not listening(ours)
            assert victim.parent() in cluster.workers
            victim.parent().kill()
            eventually(lambda: not alive(victim))
        finally:
            study.release()
        run = running.result()
    assert not run.manifest.failures
    assert run.manifest.device.startswith("CPU")
    assert study.results() == reference
    assert max(study.starts()) > 0
    eventually(lambda: not any(map(alive, ours)))


def test_ctrl_c_stops_the_jobs_and_a_lost_scheduler_is_an_error(study, cluster):
    def interrupt():
        held = study.waiting()
        _thread.interrupt_main()
        return held

    one_training = ["methods=[stoppable]", "seeds=0", "evaluate.transfer=false"]
    study.hold()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as background, pytest.raises(KeyboardInterrupt):
            interrupting = background.submit(interrupt)
            study.run(scheduler=cluster.address, overrides=one_training)
    finally:
        signal.signal(signal.SIGINT, previous)
    (held,) = interrupting.result()
    eventually(lambda: not alive(held))
    assert all(map(alive, cluster.workers))

    with ThreadPoolExecutor(1) as background:
        running = background.submit(study.run, scheduler=cluster.address, overrides=one_training)
        eventually(lambda: any(alive(child) for worker in cluster.workers for child in worker.children()))
        cluster.scheduler.kill()
        with pytest.raises(BenchError, match=r"went away.*run the same command to resume"):
            running.result()

    impatient = dask.config.set({"distributed.comm.timeouts.connect": "0.2s"})
    with impatient, pytest.raises(InputError, match="cannot reach a Dask scheduler"):
        study.run(scheduler=cluster.address, overrides=one_training)


def test_a_worker_that_cannot_see_the_store_says_so(tmp_path):
    state = dask_worker.WorkerState("elsewhere", Setup.capture((), set()), Store.open(tmp_path), "cpu")
    with pytest.raises(InputError, match="cannot see the store"):
        dask_worker.do(cloudpickle.dumps((state, b"")))


def test_a_worker_with_another_release_is_refused():
    with pytest.raises(InputError, match="this run has robustbench-lm 0"):
        Setup((), (), b"", "robustbench-lm 0", {}).apply()


def test_an_empty_address_starts_no_cluster(study):
    with pytest.raises(InputError, match="needs an address"):
        study.run(scheduler="")


def test_the_missing_extra_is_named(study, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"pip install .*\[cluster\]"):
        study.run(scheduler="tcp://127.0.0.1:1")


def test_a_cluster_with_temporary_certificates(study, reference):
    pytest.importorskip("cryptography")
    private = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, protocol="tls://", security=True, **private
    ) as cluster:
        assert cluster.scheduler_address.startswith("tls://127.0.0.1")
        assert not study.run(scheduler=cluster).manifest.failures
    assert study.results() == reference
