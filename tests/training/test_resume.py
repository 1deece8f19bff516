"""A training that resumes from any step ends bit for bit like one that never stopped."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.registry import component, components
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, read_record, write_record
from robustbench_lm.training import Saver, Trainer

STEPS = 50  # so that intervals have two or three steps


class Restless(nn.Module):
    """A loss that anneals, remembers, and draws from every global generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, model, x, y, *, progress):
        noise = torch.randn_like(x) * random.gauss(0, 0.1) * np.random.normal()
        values = F.cross_entropy(model(x + noise), y, reduction="none")
        self.level.lerp_(values.detach().mean(), 0.1)
        return values * (1 + progress + self.level.item())


class EveryStep(Saver):
    def due(self):
        return True


def train(settings, loss=None, steps=STEPS, **options):
    with seeded(0, "test"):
        data = Split(torch.rand(40, 2, 5, 5), torch.arange(40) % 3)
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def score(model):
        return float(model[4].bias.detach()[0].mul(1000).sin())

    return Trainer(model, loss or Restless(), data, settings, seed=1).run(
        steps, accuracy=score, validate=score, **options
    )


def same(first, second):
    pairs = [(first.last, second.last), (first.selected, second.selected)]
    weights = all(a.keys() == b.keys() and all(a[name].equal(b[name]) for name in a) for a, b in pairs)
    return weights and first.history == second.history


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd", "rmsprop", "muon"])
def test_resuming_changes_nothing(optimizer, tmp_path):
    augment = {"shift": 1, "flip": True}
    settings = TrainSettings(
        optimizer=optimizer, batch_size=8, dropout=0.2, weight_decay=0.01, augment=augment
    )
    states = []
    whole = train(settings)
    assert same(train(settings, saver=EveryStep(states.append)), whole)
    for step in (1, 24, 25, 48, STEPS):  # within a interval, and at the end of one
        write_record(tmp_path / "state", states[step - 1])
        later = []
        resumed = train(settings, saved=read_record(tmp_path / "state"), saver=EveryStep(later.append))
        assert same(resumed, whole)
        assert len(later) == STEPS - step
        assert resumed.seconds >= states[step - 1].metadata["seconds"]


@pytest.mark.parametrize("change", [{"layout": 99}, {"device": "cuda"}])
def test_a_state_that_cannot_be_continued_is_ignored(change):
    settings, states, later = TrainSettings(batch_size=8), [], []
    whole = train(settings, saver=EveryStep(states.append))
    foreign = Record(states[20].metadata | change, states[20].arrays)
    assert same(train(settings, saved=foreign, saver=EveryStep(later.append)), whole)
    assert len(later) == STEPS


@pytest.mark.parametrize("name", [name for name, found in components("loss").items() if found.built_in])
def test_every_built_in_loss_resumes_where_it_stopped(name):
    loss, settings, states = component("loss", name).resolve({}), TrainSettings(batch_size=8), []
    whole = train(settings, loss.build(), steps=4, saver=EveryStep(states.append))
    assert same(train(settings, loss.build(), steps=4, saved=states[1]), whole)
