"""Whether the methods with a wider L2 margin keep more under each threat of a study."""

import argparse
from pathlib import Path

import pandas as pd

from robustbench_lm import read_run
from robustbench_lm.stats import mean_interval

THREATS = ["corruptions", "l0", "patch", "rotation"]


def correlations(results: pd.DataFrame) -> pd.DataFrame:
    """Spearman's correlation across methods within a seed: its mean over seeds, with Student's 95% interval."""
    trial = ["seed", "method"]
    margins = results.query("metric == 'median_margin' and norm == 'l2'").set_index(trial).value
    worst = results.query("metric == 'robust_accuracy' and attack == 'worst_case' and threat in @THREATS")
    table = worst.pivot(index=trial, columns="threat", values="value")
    by_seed = table.groupby("seed").apply(lambda seed: seed.corrwith(margins, method="spearman"))
    rows = [(found.mean, found.low, found.high) for found in map(mean_interval, by_seed.to_numpy().T)]
    return pd.DataFrame(rows, by_seed.columns, ["mean", "low", "high"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder, such as reports/published/mnist-robustness")
    print(correlations(read_run(parser.parse_args().run).results).round(2))
