"""Each suite on the 20 hard images of `mnist_cnn_madry_tiny`, all of which a solver breaks at Linf 0.3."""

import argparse

import pandas as pd
import published
from subjects import timed

from robustbench_lm import evaluate

MODEL = "mnist_cnn_madry_tiny"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=["autoattack", "fast", "standard", "thorough"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    rows = pd.read_csv(published.folder() / "exact" / f"{MODEL}_hard_linf0.3.csv")["index"].tolist()
    x, y = (values[rows] for values in published.examples(MODEL))
    print("| suite | seed | broken | seconds |\n|---|--:|--:|--:|")
    for suite in options.suites:
        for seed in options.seeds:
            result, seconds = timed(evaluate, published.load(MODEL), x, y, eps=0.3, suite=suite, seed=seed)
            print(f"| `{suite}` | {seed} | {int((~result.robust).sum())} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
