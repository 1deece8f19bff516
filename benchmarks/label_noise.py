"""The losses for noisy labels against cross-entropy, and what recording the margins finds and costs.

python benchmarks/label_noise.py rivals|auc|overhead
"""

import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import wraps
from unittest.mock import patch

import pandas as pd

from robustbench_lm import run
from robustbench_lm.study import publish, train
from robustbench_lm.training import margins

RIVALS = ["cross-entropy", "gce", "sce", "nce-rce", "elr", "co-teaching", "mixup", "label-smoothing"]
UNATTACKED = {"threats": {}, "margins": [], "measures": [], "examples": 10, "transfer": False}


def study(**config) -> pd.DataFrame:
    """The results on mnist-5k, without drawing a report."""
    with tempfile.TemporaryDirectory() as folder, patch.object(publish, "write_report"):
        config = {"dataset": "mnist-5k", "evaluate": UNATTACKED} | config
        return run(config, out=f"{folder}/run", store=f"{folder}/store", workers=1, device="cpu").results


def show(results: pd.DataFrame, *metrics: str) -> None:
    chosen = results[results.metric.isin(metrics)].groupby(
        ["model", "label_noise", "metric", "method"], sort=False
    )
    print(
        chosen.value.agg(["mean", "min", "max"])
        .sort_index(level=[0, 1, 2], sort_remaining=False)
        .round(4)
        .to_string()
    )


def rivals() -> None:
    results = study(methods=RIVALS, train={"epochs": 40}, regimes={"label_noise": 0.6}, seeds=[0, 1])
    show(results, "clean_accuracy", "memorised_noise", "wrong_label_auc")


def auc() -> None:
    results = study(methods=RIVALS[:1], model=["cnn-small", "mlp"], regimes={"label_noise": 0.4})
    show(results, "wrong_label_auc")


def overhead() -> None:
    """Time the recording inside the very trainings that it is part of, since two trainings differ by more."""
    spent: Counter[str] = Counter()
    depth: Counter[str] = Counter()

    def timed(function, account):
        @wraps(function)
        def call(*arguments, **keywords):
            started, depth[account] = time.process_time(), depth[account] + 1
            try:
                return function(*arguments, **keywords)
            finally:
                depth[account] -= 1
                spent[account] += (time.process_time() - started) * (not depth[account])

        return call

    for owner, names in {
        margins.LogitTap: ("expect", "before_model", "after_layer"),
        margins.MeanMargins: ("after_step", "flush", "add_pass", "keep_if_deepest", "means"),
        train: ("_usage",),
    }.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), "recording"))
    train.train = timed(train.train, "training")
    study(methods=RIVALS[:1], train={"steps": 20}, seeds=0)  # torch's late imports
    for model, loss in [("mlp", "cross-entropy"), ("cnn-small", "cross-entropy"), ("cnn-small", "mixup")]:
        shares = []
        for seed in range(3):
            spent.clear()
            study(methods=[loss], model=model, seeds=seed)
            shares.append(spent["recording"] / (spent["training"] - spent["recording"]))
        print(f"{loss} on {model}: {statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


if __name__ == "__main__":
    {"rivals": rivals, "auc": auc, "overhead": overhead}[sys.argv[1]]()
