"""Every loss, attack and threat on a simulated GPU. None of this has run on a real one."""

import copy
import statistics

import pytest
import torch
from pretend_device import GPU, pretend_device
from torch import nn

from robustbench_lm import evaluate, measure_margins, registry, run
from robustbench_lm.attacks import descent
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.threat import NORMS


def built_in(kind):
    return sorted(name for name, found in registry.components(kind).items() if found.built_in)


@pytest.fixture
def gpu():
    with pretend_device() as device:
        yield device
    assert not device.faults


@pytest.fixture(scope="module")
def trained(digits):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(128, 10))
    optimizer, x, y = torch.optim.Adam(model.parameters(), 0.02), digits.train.inputs(), digits.train.y
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval(), x, y


def there(trained, count):
    model, x, y = trained
    return copy.deepcopy(model).to(GPU), x[:count], y[:count]


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (lambda x: x + torch.ones(3), "mixes devices"),
        (lambda x: torch.ones(3)[x.long()], "mixes devices"),
        (lambda x: (2 * x).numpy(), "numpy"),
        (lambda x: torch.rand(3, device=x.device, generator=torch.Generator()), "generator"),
    ],
)
def test_the_simulation_finds_what_a_gpu_refuses(mistake, fault):
    with pretend_device() as device:
        x = torch.ones(3).to(GPU)
        (x[torch.arange(2)] * torch.tensor(2.0)).cpu().numpy()
        assert (device.faults, device.waits) == (set(), 1)
        mistake(x)
    (found,) = device.faults
    assert fault in found and __file__ in found


def test_a_study_of_every_loss(gpu, tmp_path):
    config = {
        "dataset": "digits",
        "model": {"name": "cnn-small", "width": 4, "features": 16},
        "methods": built_in("loss"),
        "train": {"steps": 12, "lr": 0.02, "augment": {"shift": 1}},
        "seeds": 0,
        "evaluate": {
            "suite": "fgsm",
            "threats": {"linf": 0.02},
            "margins": [],
            "examples": 4,
            "measures": [],
        },
    }
    done = run(config, out=tmp_path / "out", store=tmp_path / "store", device="cuda", workers=1)
    assert "Pretend GPU" in done.manifest.device
    assert [failure for failure in done.manifest.failures if "collapsed" not in str(failure)] == []
    assert done.results.query("metric == 'robust_accuracy'").method.nunique() > 0.7 * len(built_in("loss"))


def test_a_study_with_regimes_tuning_and_every_measure(gpu, tmp_path):
    config = {
        "dataset": "digits",
        "model": {"name": "mlp", "width": 16},
        "methods": {"cross-entropy": {"tune": {"train.lr": [0.01, 0.02]}, "train": {"ema": 0.9}}},
        "train": {"steps": 20, "optimizer": "muon"},
        "regimes": {"label_noise": [0.2], "imbalance": [5]},
        "seeds": 0,
        "evaluate": {
            "suite": "fast",
            "threats": {"linf": 0.05},
            "examples": 8,
            "certify": True,
            "cells": "clean",
        },
    }
    done = run(config, out=tmp_path / "out", store=tmp_path / "store", device="cuda", workers=1)
    assert not done.manifest.failures and "certified_accuracy" in set(done.results.metric)


@pytest.mark.parametrize("attack", built_in("attack"))
def test_every_attack(gpu, trained, attack, tmp_path):
    found = registry.component("attack", attack)
    short = {
        key: 2
        for key in ("steps", "queries", "searches", "rounds")
        if isinstance(found.resolve({}).settings.get(key), int)
    }
    short |= {"patience": 1, "restart_budget": 2, "restart_steps": 4} if attack == "annealed-race" else {}
    (suite := tmp_path / "suite.yaml").write_text(str({"attacks": {attack: short}}))
    model, x, y = there(trained, 6)
    if attack in ("row-search", "closest-row"):
        model, x = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), model), x.flatten(1)
    for norm in found.traits.norms:
        eps = {"linf": 0.08, "l2": 0.5, "l1": 1.5}[norm]
        assert evaluate(model, x, y, norm=norm, eps=eps, suite=suite).forward_passes


@pytest.mark.parametrize("threat", [name for name in built_in("threat") if name not in NORMS])
def test_every_threat(gpu, trained, threat):
    assert evaluate(*there(trained, 4), threat=threat, eps=2).forward_passes


def test_margins_and_smoothing(gpu, trained):
    assert measure_margins(*there(trained, 4), norm="l1").upper.isfinite().all()
    assert evaluate(
        *there(trained, 2), norm="l2", eps=0.1, smooth=0.25, certify=True, suite="fgsm"
    ).certified.any()


def test_certifying_switches_cudnn_off_for_the_referee_and_not_for_the_attacks(trained, monkeypatch):
    seen = {}

    def noting(work):
        def call(*args):
            seen.setdefault(work.__name__, set()).add(torch.backends.cudnn.enabled)
            return work(*args)

        return call

    monkeypatch.setattr(Referee, "judge", noting(Referee.judge))
    monkeypatch.setattr(descent, "descend", noting(descent.descend))
    model, x, y = trained
    evaluate(model, x[:8], y[:8], eps=0.1, certify=True, suite="fast")
    assert seen == {"judge": {False}, "descend": {True}} and torch.backends.cudnn.enabled


def test_a_wide_batch_is_filled_and_its_steps_never_wait(trained, monkeypatch):
    model, x, y = trained
    narrow = evaluate(model, x[:600], y[:600], eps=0.08)
    rows, waits, descend = [], [], descent.descend

    def counting(*args):
        before, found = device.waits, descend(*args)
        waits.append(device.waits - before)
        return found

    monkeypatch.setattr(descent, "descend", counting)
    monkeypatch.setattr(
        "robustbench_lm.attacks.target.Passes.count_forward", lambda _, count: rows.append(count)
    )
    with pretend_device() as device:
        wide = evaluate(*there(trained, 600), eps=0.08, batch_size=4096)
    assert statistics.median(rows) >= 512 and set(waits) == {0} and not device.faults
    assert wide.robust_accuracy[0] <= narrow.robust_accuracy[0]
