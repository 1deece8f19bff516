"""Large studies: listing a plan of 10,000 trials, and building the tables of 1,000 stored ones.

    python benchmarks/plan_size.py

The 1,000 records are copies of one real trial's, with noise on the figures. CPU time is shown beside the
wall time, which says little on a busy machine.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from robustbench_lm import run
from robustbench_lm.config import load_config
from robustbench_lm.store import Record, Store
from robustbench_lm.study.plan import make_plan
from robustbench_lm.study.run import trials_of


def study(methods: int, seeds: int, noises: int) -> dict:
    return {
        "dataset": "digits",
        "model": {"name": "mlp", "width": 64},
        "train": {"steps": 200},
        "methods": {"l-softmax": {"sweep": {"m": [1 + i / 50 for i in range(methods)]}}},
        "regimes": {"label_noise": [(i + 1) / 20 for i in range(noises)]},
        "seeds": list(range(seeds)),
        "evaluate": {"suite": "standard", "examples": 200, "transfer": False},
    }


@contextmanager
def timed(title: str, peer: list[float] | None = None):
    """Prints the block's times, and leaves its CPU time in the list that it gives."""
    spent, started, cpu = [], time.perf_counter(), sum(os.times()[:4])
    yield spent
    spent.append(sum(os.times()[:4]) - cpu)
    ratio = f" {spent[0] / peer[0]:6.1f}x" if peer else ""
    print(f"{title:52}{time.perf_counter() - started:6.1f} s wall {spent[0]:6.1f} s CPU{ratio}", flush=True)


def listing(folder: Path) -> None:
    (folder / "large.yaml").write_text(json.dumps(study(methods=100, seeds=10, noises=9)))
    with timed("python -c 'import torch'") as peer:
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
    with timed("run-bench --dry-run, 10,000 trials", peer):
        command = [sys.executable, "-m", "robustbench_lm", "large.yaml", "--dry-run"]
        listed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    assert "10000 trials" in listed, listed


def tables(folder: Path) -> None:
    options = {"store": folder / "store", "device": "cpu", "workers": 1}
    with patch("robustbench_lm.study.publish.write_report"):
        run(study(methods=1, seeds=1, noises=0), out=folder / "one", **options)
    config, store = study(methods=20, seeds=10, noises=4), Store.open(folder / "store")
    trials = trials_of(make_plan(load_config(config)), store)
    trained, measured = (
        store.get("trainings", trials[0].training.key),
        store.get("evaluations", trials[0].key),
    )
    for trial in trials:
        figures = [
            row | {"value": row["value"] * random.uniform(0.9, 1)} for row in measured.metadata["figures"]
        ]
        store.put("trainings", trial.training.key, trained)
        store.put("evaluations", trial.key, Record(measured.metadata | {"figures": figures}, measured.arrays))
    with timed("reading the records of 1,000 trials") as peer:
        for trial in trials:
            assert store.get("trainings", trial.training.key) and store.get("evaluations", trial.key)
    with timed("their tables and checkpoints", peer), patch("robustbench_lm.study.publish.write_report"):
        done = run(config, out=folder / "many", **options)
    assert not done.manifest.failures
    with timed("the same run again, with its report", peer):
        run(config, out=folder / "many", **options)
    print(f"{len(done.results):,} rows of results and {len(done.examples):,} of examples")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        listing(Path(temporary))
        tables(Path(temporary))
