"""A tiny study whose trainings a test can stop halfway, in whichever process they run, and its fixtures."""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch

import robustbench_lm
from robustbench_lm.study import publish
from robustbench_lm.study.dry_run import dry_run

# Cross-entropy that notes where each attempt starts, and waits halfway for as long as a file says so.
PLUGIN = """
import os, time, weakref
from pathlib import Path
import torch.nn.functional as F
from robustbench_lm import register

HERE = Path(__file__).parent


@register.loss("stoppable")
def stoppable():
    def loss(model, x, y, *, progress):
        # Noted in a library's module, since all other state is resumed. Two examples are the preflight.
        if model not in (started := vars(os).setdefault("_started", weakref.WeakSet())) and len(x) > 2:
            started.add(model)
            with (HERE / "starts").open("a") as log:
                print(progress, file=log)
        if progress == 0.5 and (HERE / "hold").exists():
            (HERE / f"waiting-{os.getpid()}").touch()
            while (HERE / "hold").exists():
                time.sleep(0.02)
        return F.cross_entropy(model(x), y, reduction="none")

    return loss
"""
CONFIG = {
    "plugins": ["plugin.py"],
    "dataset": "digits",
    "model": {"name": "mlp", "width": 16},
    "train": {"steps": 60, "lr": 0.01, "dropout": 0.1},
    "methods": {"stoppable": {}, "l-softmax": {"tune": {"m": [1, 2]}}},
    "seeds": [0, 1, 2],
    "evaluate": {"suite": "fgsm", "threats": {"linf": 0.05}, "margins": [], "examples": 20, "measures": []},
}
TRIALS = 6


@dataclass(frozen=True)
class Study:
    folder: Path

    @classmethod
    def create(cls, folder: Path) -> "Study":
        (folder / "plugin.py").write_text(PLUGIN)
        (folder / "study.yaml").write_text(json.dumps(CONFIG))
        return cls(folder)

    @property
    def config(self) -> Path:
        return self.folder / "study.yaml"

    @property
    def store(self) -> Path:
        return self.folder / "store"

    @property
    def out(self) -> Path:
        return self.folder / "out"

    @property
    def arguments(self) -> list[str]:
        return [str(self.config), "--store", str(self.store), "--out", str(self.out), "--device", "cpu"]

    def run(self, **options):
        return robustbench_lm.run(
            self.config, **{"out": self.out, "store": self.store, "device": "cpu"} | options
        )

    def results(self) -> str:
        """results.csv as written, timings aside."""
        frame = pd.read_csv(self.out / "results.csv", dtype=str)
        return frame[frame.metric != "train_seconds"].to_csv(index=False)

    def starts(self) -> list[float]:
        """The progress at which each attempt at a stoppable training began."""
        log = self.folder / "starts"
        return [float(line) for line in log.read_text().split()] if log.exists() else []

    def hold(self) -> None:
        (self.folder / "hold").touch()

    def release(self) -> None:
        (self.folder / "hold").unlink(missing_ok=True)

    def waiting(self, count: int = 1) -> list[psutil.Process]:
        """The processes that are halfway through a training, once there are that many."""
        eventually(lambda: len(list(self.folder.glob("waiting-*"))) >= count)
        return [psutil.Process(int(path.name.split("-")[1])) for path in self.folder.glob("waiting-*")]


def eventually(condition: Callable[[], object]) -> None:
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module", autouse=True)
def without_reports():
    """Drawing a report takes longer than the whole study, and has tests of its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(publish, "write_report", lambda run, folder: None)
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """On tiny tensors, threads spend their time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def study(tmp_path):
    made = Study.create(tmp_path)
    yield made
    made.release()


@cache
def undisturbed(folder: Path) -> tuple[Study, str]:
    """The study as one worker leaves it, and its results. A fixture would run once for each conftest."""
    (folder / "undisturbed").mkdir()
    made = Study.create(folder / "undisturbed")
    assert not made.run(workers=1).manifest.failures
    results = made.results()
    shutil.rmtree(made.out)
    return made, results


@pytest.fixture
def reference(tmp_path_factory):
    """results.csv from one undisturbed worker."""
    return undisturbed(tmp_path_factory.getbasetemp())[1]


@pytest.fixture
def finished(tmp_path_factory, tmp_path):
    """A study with all of its work in the store. It stays in one folder, whose path the plug-in's key holds."""
    made, _ = undisturbed(tmp_path_factory.getbasetemp())
    backup = shutil.copytree(made.folder, tmp_path / "backup")
    assert dry_run(made.config, store=made.store).stages["evaluation"] == (TRIALS, TRIALS)
    yield made
    shutil.rmtree(made.folder)
    backup.rename(made.folder)
