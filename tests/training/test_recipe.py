"""Milestones, weight averaging, batch norm under an average, and the part of a training that ranks labels."""

import copy
from functools import wraps

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from robustbench_lm import InputError
from robustbench_lm.config import TrainSettings, validate
from robustbench_lm.data import Split
from robustbench_lm.losses import cross_entropy
from robustbench_lm.registry import component, components
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.training import Saver, Trainer
from robustbench_lm.training.probe import Usage
from robustbench_lm.training.recipe import Recipe, specs_of

with seeded(0, "test"):
    DATA = Split(3 + torch.rand(16, 4), torch.arange(16) % 2)


def trainer(loss=None, **settings):
    with seeded(0, "test"):
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    return Trainer(model, loss or cross_entropy(), DATA, TrainSettings(batch_size=16, lr=0.05, **settings), 0)


def run(trainer, steps=12, **options):
    return trainer.run(steps, accuracy=lambda _: 0, **options)


def test_milestones_in_epochs_steps_or_shares_are_one_recipe():
    written = [
        {"epochs": 200, "milestones": [100, 150]},
        {"steps": 8, "milestones": [6, 4]},
        {"milestones": [0.5, 0.75]},
    ]
    recipes = [Recipe(TrainSettings(schedule={"name": "step", "factor": 0.2}, **keys)) for keys in written]
    assert len({content_key(recipe.settings) for recipe in recipes}) == 1
    shares = [recipes[0].schedule.share(epoch / 200) for epoch in (99, 100, 149, 150)]
    assert shares == pytest.approx([1, 0.2, 0.2, 0.04])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nesterov": True}, "train.nesterov does not apply to the optimizer 'adam'"),
        ({"nesterov": True, "optimizer": "sgd", "momentum": 0}, "needs a momentum"),
        ({"milestones": 5, "schedule": "cosine"}, "train.milestones does not apply to the schedule 'cosine'"),
        ({"milestones": [100, 150]}, "150 is not before the end of the training's 10 epochs"),
        ({"milestones": 100, "epochs": 200, "steps": 500}, "epochs or steps"),
        ({"ema": 1}, "ema: should be less than 1"),
        ({"optimizer": "adan"}, "train.optimizer: unknown optimizer 'adan'. Did you mean 'adam'"),
        ({"optimizer": {"name": "adam", "beta": 0.5}}, "train.optimizer: unknown key 'beta'"),
        ({"schedule": ["step"]}, "schedule: give a name"),
        ({"augment": {"flips": True}}, "Did you mean 'flip'"),
        ({"augment": True}, "augment: give a name"),
    ],
)
def test_a_setting_that_does_not_exist_or_apply_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        specs_of(validate(TrainSettings, keys))


@pytest.mark.parametrize("name", [name for name, found in components("loss").items() if found.built_in])
def test_only_a_built_in_loss_gets_the_savings(name):
    loss = component("loss", name).factory()
    assert trainer(loss).built_in
    assert not trainer(wraps(loss)(lambda *given, **named: loss(*given, **named))).built_in


def test_the_average_is_torchs_over_weights_and_statistics_and_the_steps_are_unchanged():
    plain = trainer()
    peer = AveragedModel(
        plain.model,
        avg_fn=lambda mean, new, count: new + min(0.5, (count + 1) / (count + 10)) * (mean - new),
        use_buffers=True,
    )
    for step, rows in zip(range(12), plain.batches(), strict=False):
        plain.step(rows, step / 12)
        peer.update_parameters(plain.model)
    averaging, states = trainer(ema=0.5), []
    found = run(averaging, saver=Saver(states.append, every=0), validate=lambda _: 0).last
    expected = peer.module.state_dict() | {"1.num_batches_tracked": torch.tensor(12)}
    torch.testing.assert_close(found, dict(expected))
    torch.testing.assert_close(averaging.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(run(trainer(ema=0.5), saved=states[0]).last, found, rtol=0, atol=0)


class AveragesWeightsAlone(nn.Module):
    def __init__(self, share, frozen=False):
        super().__init__()
        self.share, self.frozen = share, frozen

    def prepare(self, model):
        model[1].train(not self.frozen)
        self.average = copy.deepcopy(model).requires_grad_(False)

    def forward(self, model, x, y):
        return F.cross_entropy(model(x), y, reduction="none")

    def after_step(self, model):
        for mean, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), self.share)

    def finish(self, model):
        return self.average


@pytest.mark.parametrize(
    ("share", "frozen", "renewed"), [(0.3, False, True), (0, False, False), (0.3, True, False)]
)
def test_a_copy_whose_weights_moved_without_its_statistics_gets_its_own(share, frozen, renewed):
    ours = trainer(AveragesWeightsAlone(share, frozen))
    found = run(ours).last
    if renewed:
        update_bn([DATA.x], ours.loss.average)
    torch.testing.assert_close(found, dict(ours.loss.average.state_dict()))


def test_wrong_labels_are_ranked_by_the_training_before_it_memorises(digits):
    with seeded(0, "test"):
        x, wrong = digits.train.inputs(slice(300)).flatten(1) * 4 - 1, torch.rand(300) < 0.4
        y = (digits.train.y[:300] + wrong * torch.randint(1, 10, (300,))) % 10
        model = nn.Sequential(
            nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
        )
    ours = Trainer(model, cross_entropy(), Split(x, y), TrainSettings(lr=0.01), 0, usage=Usage("model"))
    margins = run(ours, 500).mean_margins
    whole = ours.margins.sums[:, 0] / ours.margins.sums[:, 1]
    assert roc_auc_score(wrong, -whole) < 0.85 and roc_auc_score(wrong, -margins) > 0.95
