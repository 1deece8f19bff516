"""Every shipped preset plans and passes its rehearsal. Small arrays stand in for data that needs a download."""

import numpy as np
import pytest

from robustbench_lm.config import load_config, shipped
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.study.methods import expand_methods, tuning_budget
from robustbench_lm.study.plan import make_plan

OFFLINE = ("smoke", "quick", "gate", "ablations", "defaults")
SHRUNK = [
    "dataset={path: images.npz}",
    "regimes={}",
    "evaluate.pairs=null",
    "validation={examples: 10}",
    "tuning.train_size=20",
    "train.batch_size=2",
]


@pytest.mark.parametrize("name", shipped("configs"))
def test_every_preset_plans(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = np.random.default_rng(0).integers(256, size=(50, 3, 10, 10), dtype=np.uint8), np.arange(50) % 10
    np.savez("images.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    narrow = ["model.widen=1"] if name == "paper-large-margin-cifar10" else []
    overrides = [] if name in OFFLINE else SHRUNK + narrow
    assert dry_run(name, overrides=overrides).stages["training"][0] == 0
    for group in make_plan(load_config(name, overrides)).groups:
        assert len({training.key for training in group.trainings}) == len(group.trainings)


@pytest.mark.parametrize(
    "name",
    [
        "cifar10-claims",
        "cifar100-claims",
        "cifar100-pairs",
        "l-softmax-nets",
        "l-softmax-settings",
        "large-margin-settings",
        "label-noise",
        "mnist-robustness",
        "fashion-mnist-robustness",
    ],
)
def test_the_studies_try_as_many_candidates_for_every_method(name):
    config = load_config(name).config
    assert {len(method.candidates) for method in expand_methods(config).values()} == {tuning_budget(config)}
