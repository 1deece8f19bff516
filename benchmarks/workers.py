"""Two workers against one, and the share of a run that is neither training nor evaluation.

    python benchmarks/workers.py [PRESET|FILE]

Each run starts from an empty store, on the CPU. It needs two idle cores.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd


def results(folder: Path) -> pd.DataFrame:
    frame = pd.read_csv(folder / "results.csv", dtype=str)
    return frame[frame.metric != "train_seconds"]


def instrumented(log: str, arguments: list[str]) -> None:
    """`run-bench`, with a stopwatch on its three parts."""
    import torch._dynamo  # noqa: F401  (the first optimiser imports it, and that is not training)

    from robustbench_lm.cli import main
    from robustbench_lm.study import publish, run
    from robustbench_lm.training import Trainer

    seconds = Counter()

    def watch(owner, name, part):
        work = getattr(owner, name)

        def timed(*args, **kwargs):
            started = time.perf_counter()
            try:
                return work(*args, **kwargs)
            finally:
                seconds[part] += time.perf_counter() - started

        setattr(owner, name, timed)

    watch(Trainer, "run", "training")
    watch(run, "measure_job", "evaluation")
    watch(publish, "write_report", "report")
    try:
        main(arguments)
    finally:
        Path(log).write_text(json.dumps(seconds))


def main(config: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, wall = Path(temporary), {}
        programs = {1: [__file__, "--instrumented", str(folder / "log")], 2: ["-m", "robustbench_lm"]}
        for workers, program in programs.items():
            places = [f"--store={folder}/store{workers}", f"--out={folder}/out{workers}"]
            command = [
                sys.executable,
                *program,
                "run",
                config,
                *places,
                "--device=cpu",
                f"--workers={workers}",
            ]
            started = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            wall[workers] = time.perf_counter() - started
        parts = json.loads((folder / "log").read_text())
        same = results(folder / "out1").equals(results(folder / "out2"))
    parts["start-up, data, store and tables"] = wall[1] - sum(parts.values())
    overhead = 1 - (parts["training"] + parts["evaluation"]) / wall[1]
    print(f"{config} on {os.cpu_count()} cores")
    print(f"  {'one worker':36}{wall[1]:7.1f} s")
    for part, seconds in parts.items():
        print(f"    {part:34}{seconds:7.1f} s {seconds / wall[1]:6.1%}")
    print(f"  {'two workers':36}{wall[2]:7.1f} s {wall[1] / wall[2]:5.2f}x as fast")
    print(f"  harness overhead, report included: {overhead:.1%}; results identical: {same}")
    if not same:
        raise SystemExit(1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--instrumented"]:
        instrumented(sys.argv[2], sys.argv[3:])
    else:
        main(sys.argv[1] if sys.argv[1:] else "quick")
