"""L2 margins from `measure_margins`, against the per-example best of Foolbox's DDN and CW."""

import argparse
from pathlib import Path

import numpy as np
from subjects import NAMES, subjects, timed

from robustbench_lm import measure_margins

PEERS = Path(__file__).with_name("ddn-and-cw.yaml")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument(
        "--quick", type=Path, default=Path("reports/quick"), help="the run folder of `run-bench quick`"
    )
    options = parser.parse_args()
    print("| model | median, ours / theirs | seconds | faster |\n|---|---|---|---|")
    for subject in subjects(options.models, options.examples, options.quick):
        model, x, y = subject.model, subject.x, subject.y
        timed(measure_margins, model, x[:2], y[:2])  # first calls are not timed
        (ours, fast), (peer, slow) = (
            timed(measure_margins, model, x, y, suite=suite) for suite in ("standard", PEERS)
        )
        medians = " / ".join(f"{np.median(found.upper.numpy()):.4f}" for found in (ours, peer))
        print(f"| {subject.name} | {medians} | {fast:.2f} / {slow:.1f} | {slow / fast:.0f}x |", flush=True)


if __name__ == "__main__":
    main()
