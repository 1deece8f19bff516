"""The keys that fit a fair study into a few cores: set-aside validation, smaller cells, and lists of grids."""

import json

import numpy as np
import pytest
import torch

from robustbench_lm import InputError
from robustbench_lm.config import ValidationSettings, load_config
from robustbench_lm.data import Regime, Split, training_set
from robustbench_lm.registry import component
from robustbench_lm.report.answer import answers
from robustbench_lm.report.view import RunView
from robustbench_lm.study.dry_run import dry_run
from robustbench_lm.study.plan import make_plan

NUMBERED = Split(torch.arange(1000.0)[:, None], torch.arange(1000) % 10)


def rows(split):
    return set(split.x[:, 0].long().tolist())


@pytest.mark.parametrize("seed", range(3))
def test_set_aside_examples_are_the_same_in_every_cell_and_never_trained_on(seed):
    aside = ValidationSettings(examples=200)
    small, middle, full = (training_set(NUMBERED, 10, Regime(n), aside, seed) for n in (68, 300, 1000))
    assert [len(cell.train) for cell in (small, middle, full)] == [68, 300, 800]
    assert rows(small.validation) == rows(full.validation) == set(range(1000)) - rows(full.train)
    assert rows(small.train) < rows(middle.train) < rows(full.train)


@pytest.mark.parametrize(("labels", "wrong"), [("noisy", 0.4), ("clean", 0)])
@pytest.mark.parametrize("source", ["symmetric", "file"])
def test_set_aside_labels_are_as_noisy_as_asked(labels, wrong, source):
    crowd = (NUMBERED.y.numpy() + (np.arange(1000) % 5 < 2)) % 10 if source == "file" else None
    spec = component("regime", source).resolve({"rate": 0.4} if crowd is None else {"labels": crowd})
    regime = Regime(100, source, 0.4, spec)
    given = training_set(NUMBERED, 10, regime, ValidationSettings(examples=200, labels=labels), 0)
    for split, share in ((given.train, 0.4), (given.validation, wrong)):
        assert (split.y != split.x[:, 0] % 10).double().mean().item() == pytest.approx(share)


@pytest.fixture
def large(tiny):
    tiny["methods"] = {
        "plain": {"loss": "cross-entropy", "tune": {"train.lr": [1e-6, 0.02]}},
        "angular": {"loss": "l-softmax", "tune": [{"m": 2, "train.lr": 1e-6}, {"lambda_min": 50}]},
        "costly": {"loss": "hinge", "regimes": False},
    }
    tiny["train"]["subset_steps"] = 20
    tiny["evaluate"] |= {"cells": "clean", "transfer": False}
    return tiny | {
        "validation": {"examples": 100},
        "tuning": {"train_size": 300, "metric": "robust_accuracy", "eps": 0.05},
        "regimes": {"label_noise": 0.4, "noise_train_size": 300, "train_size": 50},
    }


def test_what_is_planned(large):
    groups = make_plan(load_config(large)).groups
    cells = [(g.labels["method"], g.labels["label_noise"], g.labels["train_size"]) for g in groups]
    assert [cell[1:] for cell in cells if cell[0] == "plain"] == [(0, 1438), (0.4, 300), (0, 50), (0, 300)]
    assert [cell[1:] for cell in cells if cell[0] == "costly"] == [(0, 1438)]
    main, noisy, small, _ = (group for group in groups if group.labels["method"] == "plain")
    probes = [group.tuning(0)[0] for group in (main, noisy, small)]
    assert [(probe.regime.train_size, probe.steps) for probe in probes] == [(300, 20), (300, 20), (50, 20)]
    assert [probe.selection.metric for probe in probes] == ["robust_accuracy", "accuracy", "accuracy"]
    assert probes[0].selection.protocol.threats == {"linf": (0.05,)}
    assert main.trial(0, 0).training.steps == 40


def test_the_run_reports_its_choices_and_its_config_repeats_it(study, large):
    run = study(large)
    chosen = run.tuning.query("chosen == 1 and train_size == 1438").set_index("method")
    assert [json.loads(text) for text in chosen.settings] == [{"train.lr": 0.02}, {"lambda_min": 50}]
    # The score is the attack's on the last weights, and the curve beside it is plain accuracy.
    watched = run.history.query("method == 'plain' and train_size == 300 and label_noise == 0 and seed == 0")
    assert 0 < chosen.score["plain"] < watched.validation_score.iloc[-1] - 0.05
    assert "tuned on a subset of 300" in " ".join(run.manifest.notes)
    assert any("40% label noise" in card.title for card in answers(RunView(run))[-1].cards)
    assert all(cached == total for cached, total in dry_run(run.manifest.config).stages.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("validation.examples=1435", "leaves too few"),
        ("validation.fraction=0.1", "either fraction or examples"),
        ("regimes.train_size=1400", "the 1338 examples that validation leaves"),
        ("regimes.noise_train_size=5", "noise_train_size: 5 leaves"),
        ("tuning.train_size=2000", "tuning.train_size: 2000 is more"),
        ("tuning.eps=8", "8/255"),
        ("tuning.metric=accuracy", "tuning.eps goes with"),
        ("methods.plain.regimes=false", "the baseline is needed"),
        ("methods.angular.tune=[{m: 2}, {mm: 3}]", "Did you mean 'm'"),
    ],
)
def test_mistakes_are_named(large, change, message):
    with pytest.raises(InputError, match=message):
        dry_run(large, overrides=[change])
