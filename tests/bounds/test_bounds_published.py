"""Certificates on classifiers that others trained, against exact answers."""

import os
import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from robustbench_lm import evaluate
from robustbench_lm.bounds import Effort, Prover, Region, trace
from robustbench_lm.bounds.radius import largest_radius
from robustbench_lm.threat import LINF

DATA = os.environ.get("ROBUSTBENCH_LM_TEST_DATA")
pytestmark = pytest.mark.skipif(
    not DATA, reason="ROBUSTBENCH_LM_TEST_DATA does not name the published models"
)


@pytest.fixture(scope="module")
def published():
    functions = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "published.py"))
    return functions["load"], *functions["examples"]("mnist")


def truth(name):
    return pd.read_csv(Path(DATA) / "exact" / f"{name}.csv")


def region(x, radius):
    return Region(x.double(), torch.full((len(x),), radius, dtype=torch.float64), LINF, (0.0, 1.0))


@pytest.mark.parametrize(("name", "count"), [("mnist_mlp_lpd", 200), ("mnist_cnn_wk17a", 20)])
def test_no_breakable_image_is_certified(published, name, count):
    load, x, y = published
    rows = truth(f"{name}_linf0.1").query("status == 'broken'")["index"].tolist()[:count]
    margins = Prover(trace(load(name), x[0]), x[0]).margins(region(x[rows], 0.1), y[rows], Effort.ALL_SLOPES)
    assert len(margins) == count and (margins.amin(1) <= 0).all()


def test_radii_lie_just_below_the_published_minimum_distances(published):
    load, x, y = published
    known = truth("mnist_cnn_wk17a_min_linf")
    rows, prover = known["index"].tolist(), Prover(trace(load("mnist_cnn_wk17a"), x[0]), x[0])
    shares = largest_radius(prover, region(x[rows], 0.0), y[rows]).numpy() / known["upper"].to_numpy()
    assert shares.min() > 0.8 and shares.max() <= 1


@pytest.mark.parametrize("name", ["mnist_mlp_plain", "mnist_cnn_wk17a"])
def test_each_layers_real_rounding_is_well_within_its_allowance(published, name):
    load, x, _ = published
    x, shares = x[:100], []
    for layer in load(name).requires_grad_(False):
        if isinstance(layer, nn.Linear | nn.Conv2d):
            node = trace(nn.Sequential(layer, nn.Flatten()), x[0]).nodes[1]
            error = (node({0: x.double()}) - layer(x)).abs()
            shares.append((error / node.rounding({0: x.double().abs()})).max())
        x = layer(x)
    assert 0 < max(shares) < 0.75


def test_the_exact_step_closes_the_bracket(published):
    load, x, y = published
    model, status = load("mnist_mlp_lpd"), truth("mnist_mlp_lpd_linf0.1")["status"][:20]
    found = evaluate(model, x[:20], y[:20], eps=0.1, exact_seconds=120)
    certified = found.certified[0]
    assert certified.equal(found.robust[0])
    assert certified.numpy()[status == "robust"].all() and not certified.numpy()[status == "broken"].any()
    assert (model(found.adversarial).argmax(1) == y[:20]).equal(certified)
    assert (found.adversarial - x[:20]).abs().max() <= 0.1
