"""Kill a run at random moments, start it again each time, and compare its results with an undisturbed run's.

    python benchmarks/faults.py [--kills 20] [--workers 1] [--seed 0]

Most of a small run is Python's start-up, where a kill proves nothing. So each wait starts when the run first
writes something.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

CONFIG = {
    "dataset": "digits",
    "model": {"name": "cnn-small", "width": 4, "features": 16},
    "train": {"steps": 300, "lr": 0.01, "dropout": 0.1, "augment": {"shift": 1}},
    "methods": {"cross-entropy": {}, "l-softmax": {"tune": {"m": [2, 4]}}, "adversarial": {"steps": 1}},
    "seeds": [0, 1],
    "evaluate": {"suite": "standard", "threats": {"linf": 0.05}, "examples": 50},
}


class Place:
    """A store and a run folder, both empty at first."""

    def __init__(self, folder: Path, workers: int) -> None:
        folder.mkdir()
        (folder / "study.yaml").write_text(json.dumps(CONFIG))
        self.folder, self.workers = folder, workers

    def start(self) -> psutil.Popen:
        """The run, once it has written something or ended."""
        options = [
            "--store=store",
            "--out=out",
            "--device=cpu",
            f"--workers={self.workers}",
            "--save-every=0",
        ]
        command, before = [sys.executable, "-m", "robustbench_lm", "study.yaml", *options], self._writes()
        process = psutil.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None and self._writes() == before:
            time.sleep(0.005)
        return process

    def _writes(self) -> list[int]:
        folders = (
            self.folder / name for name in ("store/unfinished", "store/trainings", "store/evaluations", "out")
        )
        return [folder.stat().st_mtime_ns for folder in folders if folder.exists()]

    def stage(self) -> str:
        if (self.folder / "out").exists():
            return "writing the run folder"
        return (
            "with a training's state saved"
            if any(self.folder.glob("store/unfinished/[!.]*"))
            else "in other work"
        )

    def tables(self) -> list[str]:
        frames = (
            pd.read_csv(self.folder / "out" / name, dtype=str)
            for name in ("results.csv", "history.csv", "examples.csv.gz")
        )
        return [(f[f.metric != "train_seconds"] if "metric" in f else f).to_csv() for f in frames]


def kill(process: psutil.Popen) -> int:
    """Kill the main process alone. Returns how many of its workers were still running five seconds later."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = process.children(recursive=True)
        process.send_signal(signal.SIGKILL)
    process.wait()
    left = 0
    for child in psutil.wait_procs(children, timeout=5)[1]:
        with suppress(psutil.NoSuchProcess):
            left += child.status() != psutil.STATUS_ZOMBIE
            child.kill()
    return left


def main(folder: Path, kills: int, workers: int, seed: int) -> None:
    reference = Place(folder / "reference", workers)
    process, started = reference.start(), time.monotonic()
    if process.wait():
        raise SystemExit("the undisturbed run failed")
    # The waits add up to about one run, so the kills fall all through it.
    longest, chance = 2 * (time.monotonic() - started) / kills, random.Random(seed)
    stages, same, orphans = Counter(), [], 0
    while stages.total() < kills:
        place = Place(folder / f"killed{len(same)}", workers)
        while True:
            process = place.start()
            if stages.total() < kills:
                time.sleep(chance.uniform(0, longest))
                orphans += kill(process)
            if process.wait() != -signal.SIGKILL:
                break
            stages[place.stage()] += 1
        same.append(process.returncode == 0 and place.tables() == reference.tables())
    print(
        f"{kills} kills with {workers} worker(s): " + ", ".join(f"{n} {stage}" for stage, n in stages.items())
    )
    print(
        f"{sum(same)} of {len(same)} finished runs identical to the undisturbed one; {orphans} processes left behind"
    )
    if orphans or not all(same):
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"kills": 20, "workers": 1, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), **vars(parser.parse_args()))
