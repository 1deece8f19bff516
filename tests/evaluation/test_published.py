"""Against exact answers for models that others trained. The benchmarks use all 10,000 images."""

import pandas as pd
import published
import pytest
import torch

from robustbench_lm import evaluate, measure_margins


@pytest.mark.parametrize("name", ["mnist_mlp_lpd", "mnist_cnn_wk17a"])
def test_breaks_what_is_breakable_and_nothing_else(test_data, name):
    x, y = (values[:500] for values in published.examples(name))
    status = pd.read_csv(test_data / "exact" / f"{name}_linf0.1.csv")["status"][:500]
    result = evaluate(published.load(name), x, y, eps=0.1)
    robust = result.robust[0].numpy()
    assert robust[status == "robust"].all()
    assert robust[status == "broken"].sum() <= 1
    assert result.warnings == []


def test_published_minimum_distances(test_data):
    exact = pd.read_csv(test_data / "exact" / "mnist_cnn_wk17a_min_linf.csv")
    x, y = (values[exact["index"].tolist()] for values in published.examples("mnist_cnn_wk17a"))
    upper = measure_margins(published.load("mnist_cnn_wk17a"), x, y, norm="linf").upper
    ratio = upper / torch.tensor(exact["lower"].tolist())
    assert ratio.min() >= 1
    assert ratio.median() <= 1.02
