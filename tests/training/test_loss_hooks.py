"""Losses with weights, state and hooks are trained, finished and resumed."""

import copy

import published_methods
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.losses import cross_entropy
from robustbench_lm.models import build_classifier
from robustbench_lm.models.loss_hooks import LabelCounts
from robustbench_lm.registry import component
from robustbench_lm.seeds import seeded
from robustbench_lm.store import read_record, write_record
from robustbench_lm.training import Saver, Trainer
from robustbench_lm.training.loss_state import NotRestorableError
from robustbench_lm.training.probe import probe

with seeded(0, "test"):
    DATA = Split(torch.rand(24, 5), torch.arange(24) % 3)
STEPS = 12


class EveryStep(Saver):
    def due(self):
        return True


class OwnOptimiser(nn.Module):
    """Steps its own weights, and keeps the last batch's values with their graph."""

    def prepare(self, model):
        self.shift = nn.Parameter(torch.zeros(3))
        self.optimizer = torch.optim.SGD([self.shift], lr=0.1, momentum=0.9)

    def forward(self, model, x, y):
        self.optimizer.zero_grad()
        F.cross_entropy(model(x).detach() + self.shift, y).backward()
        self.optimizer.step()
        self.last = F.cross_entropy(model(x) + self.shift.detach(), y, reduction="none")
        return self.last

    def finish(self, model):
        return model


def trainer(loss, *, probed=True, **settings):
    def make(data, usage=None):
        with seeded(0, "test"):
            model = build_classifier(component("model", "mlp").resolve({"width": 8}), (5,), 3)
            built = component("loss", loss).resolve({}).build() if isinstance(loss, str) else loss()
            labels = LabelCounts.of(data.y, 3, 0.25)
            return Trainer(
                model, built, data, TrainSettings(batch_size=8, **settings), 0, labels=labels, usage=usage
            )

    twin = make(DATA.take(torch.arange(2)))
    return make(DATA, probe(twin.model, twin.hooks, twin.data.x, twin.data.y) if probed else None)


def run(trainer, **options):
    return trainer.run(STEPS, accuracy=lambda _: 0, **options)


def score(model):
    return model(DATA.x).sum().mul(1000).sin().item()


def same(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


PLUG_INS = ["my-centre", "my-co-teaching", "my-cosface", "my-averaging", "my-elr", "my-moving-average"]


@pytest.mark.parametrize("loss", [*PLUG_INS, OwnOptimiser, "elr", "co-teaching", "mixup", "arcface", "mma"])
def test_resuming_changes_nothing_and_neither_does_validating(loss, tmp_path):
    states = []
    whole = run(trainer(loss, dropout=0.1), validate=score, saver=EveryStep(states.append))
    assert same(run(trainer(loss, dropout=0.1)).last, whole.last)
    for step in (2, 9):
        write_record(tmp_path / "state", states[step - 1])
        resumed = run(trainer(loss, dropout=0.1), validate=score, saved=read_record(tmp_path / "state"))
        assert same(resumed.last, whole.last) and same(resumed.selected, whole.selected)
        assert resumed.history == whole.history and resumed.mean_margins.equal(whole.mean_margins)


def test_state_that_cannot_be_restored_is_noticed():
    def with_generator():
        weights = (1 / step for step in range(1, 1000))
        return lambda model, x, y: cross_entropy()(model, x, y) * next(weights)

    states = []
    run(trainer(with_generator), saver=EveryStep(states.append))
    with pytest.raises(NotRestorableError):
        run(trainer(with_generator), saved=states[3])


def test_a_losss_weights_take_the_steps_of_a_plain_loop():
    ours = trainer("my-centre", optimizer="sgd", lr=0.1, schedule="constant")
    model, loss = copy.deepcopy((ours.model, ours.loss))
    start, optimizer = loss.centres.clone(), torch.optim.SGD([*model.parameters(), loss.centres], 0.1, 0.9)
    for rows, _ in zip(ours.batches(), range(STEPS), strict=False):
        optimizer.zero_grad()
        loss(model, DATA.x[rows], DATA.y[rows]).mean().backward()
        optimizer.step()
    run(ours)
    assert ours.loss.centres.allclose(loss.centres, atol=1e-6) and not loss.centres.allclose(start, atol=1e-4)


def test_hooks_see_each_step_and_the_average_is_what_is_kept():
    seen = []

    class Spy(published_methods.WeightAveraging):
        def forward(self, model, x, y, *, index):
            assert len(x) == 2 or (x.equal(DATA.x[index]) and y.equal(DATA.y[index]))
            return super().forward(model, x, y)

        def after_step(self, model, *, progress):
            seen.append((progress, model.net.head[1].weight.detach().clone()))
            super().after_step(model, progress=progress)

    trained = run(trainer(Spy), validate=score)
    assert [progress for progress, _ in seen] == [step / STEPS for step in range(1, STEPS + 1)]
    assert trained.last["net.head.1.weight"].allclose(torch.stack([w for _, w in seen[6:]]).mean(0))
    assert [row["validation_score"] is None for row in trained.history] == [True] * 6 + [False] * 6


def margins(logits, y):
    return torch.stack(
        [z[label] - max(z[k] for k in range(3) if k != label) for z, label in zip(logits, y, strict=True)]
    )


@pytest.mark.parametrize(
    "loss", ["cross-entropy", "l-softmax", "large-margin", "trades", "cosface", "co-teaching"]
)
def test_the_mean_margin_is_that_of_the_models_own_logits_before_each_step(loss):
    ours, total = trainer(loss, lr=0.05), torch.zeros(24)
    step = ours.step

    def watched(rows, *progress):
        with torch.no_grad():
            total[rows] += margins(ours.model.forward(DATA.x[rows]), DATA.y[rows])
        return step(rows, *progress)

    ours.step = watched
    assert run(ours).mean_margins.allclose(total / 4, atol=1e-5)


@pytest.mark.parametrize("loss", ["adversarial", "mixup", "my-manifold-mixup", "my-cosface"])
def test_a_loss_without_the_batchs_logits_gets_a_pass_of_the_scored_model_halfway(loss):
    seen = []
    trained = trainer(loss, lr=0.05).run(
        STEPS, accuracy=lambda model: seen.append(model(DATA.x).detach()) or 0
    )
    assert trained.mean_margins.allclose(margins(seen[STEPS // 2 - 1], DATA.y), atol=1e-5)


def test_an_example_that_no_step_drew_gets_its_last_margin():
    ours = trainer("cross-entropy")
    found, drawn = ours.run(1, accuracy=lambda _: 0).mean_margins, next(ours.batches())
    agree = found.isclose(margins(ours.model(DATA.x), DATA.y), atol=1e-6)
    assert (~agree).nonzero()[:, 0].tolist() == sorted(drawn.tolist())
