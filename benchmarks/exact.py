"""A suite against exact answers: all 10,000 MNIST images, and 14 published minimum distances."""

import argparse

import numpy as np
import pandas as pd
import published
from subjects import timed

from robustbench_lm import evaluate, measure_margins

BREAKABLE = {"mnist_cnn_wk17a": 438, "mnist_mlp_lpd": 1445}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", default="standard")
    suite = parser.parse_args().suite
    for name, breakable in BREAKABLE.items():
        status = pd.read_csv(published.folder() / "exact" / f"{name}_linf0.1.csv")["status"]
        result, seconds = timed(
            evaluate, published.load(name), *published.examples(name), eps=0.1, suite=suite
        )
        broken = ~result.robust[0].numpy()
        alone = f"PGD alone {int((~result.by_attack['pgd']).sum())}; " if "pgd" in result.by_attack else ""
        print(
            f"{name}: broke {broken.sum()} of {breakable} breakable and {broken[status == 'robust'].sum()} known "
            f"to be robust, in {seconds:.0f} s; {alone}"
            f"{len(result.warnings)} warnings",
            flush=True,
        )
    exact = pd.read_csv(published.folder() / "exact" / "mnist_cnn_wk17a_min_linf.csv")
    x, y = (values[exact["index"].tolist()] for values in published.examples("mnist_cnn_wk17a"))
    excess = (
        measure_margins(published.load("mnist_cnn_wk17a"), x, y, norm="linf", suite=suite).upper.numpy()
        / exact["lower"]
        - 1
    )
    print(
        f"Above the {len(excess)} minimum distances by {np.median(excess):.2%} at the median, "
        f"{excess.min():.2%} to {excess.max():.2%}"
    )


if __name__ == "__main__":
    main()
