"""L2 margins from `measure_margins`, against the per-example best of Foolbox's DDN and CW."""

from pathlib import Path

import numpy as np
from subjects import chosen_subjects, timed

from robustbench_lm import measure_margins

PEERS = Path(__file__).with_name("ddn-and-cw.yaml")


def main() -> None:
    print("| model | median, ours / theirs | seconds | faster |\n|---|---|---|---|")
    for subject in chosen_subjects(__doc__):
        model, x, y = subject.model, subject.x, subject.y
        timed(measure_margins, model, x[:2], y[:2])  # first calls are not timed
        (ours, fast), (peer, slow) = (
            timed(measure_margins, model, x, y, suite=suite) for suite in ("standard", PEERS)
        )
        medians = " / ".join(f"{np.median(found.upper.numpy()):.4f}" for found in (ours, peer))
        print(f"| {subject.name} | {medians} | {fast:.2f} / {slow:.1f} | {slow / fast:.0f}x |", flush=True)


if __name__ == "__main__":
    main()
