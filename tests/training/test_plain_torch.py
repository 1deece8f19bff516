"""Every style of method, under every optimiser, ends with the weights of a plain torch loop."""

import copy
from collections import OrderedDict
from functools import partial

import published_methods
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.func import functional_call, grad, vmap
from torch.nn.utils import parameters_to_vector

from robustbench_lm import losses
from robustbench_lm.config import TrainSettings
from robustbench_lm.data import Split
from robustbench_lm.models import Classifier, forward_with_features
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks
from robustbench_lm.seeds import seeded
from robustbench_lm.training import Trainer
from robustbench_lm.training.muon import Muon, hidden_matrices
from robustbench_lm.training.probe import probe

with seeded(0, "test"):
    DATA = Split(torch.rand(24, 2, 4, 4), torch.arange(24) % 3)
STEPS, LR, CLIP = 6, 0.01, 0.5
SHARED = {"lr": LR, "weight_decay": 0.1}
OPTIMIZERS = {
    "adam": lambda weights, _: optim.Adam(weights, **SHARED),
    "adamw": lambda weights, _: optim.AdamW(weights, **SHARED),
    "sgd": lambda weights, _: optim.SGD(weights, momentum=0.9, nesterov=True, **SHARED),
    "rmsprop": lambda weights, _: optim.RMSprop(weights, momentum=0.9, **SHARED),
    "muon": lambda weights, nets: Muon(
        weights, [w for net in nets for w in hidden_matrices(net)], momentum=0.9, **SHARED
    ),
}


def cross_entropy(logits, y):
    return F.cross_entropy(logits, y, reduction="none")


class Plain(nn.Module):
    #: The weights that its author would keep from the loop's optimiser.
    own = ()

    def forward(self, model, x, y):
        return cross_entropy(model(x), y)


class Free(Plain):
    """Free adversarial training: the step's own backward pass gives the perturbation its gradient."""

    def prepare(self, model):
        self.delta = torch.zeros(8, 2, 4, 4, requires_grad=True)

    def forward(self, model, x, y):
        return cross_entropy(model(x + self.delta[: len(x)]), y)

    def after_step(self, model):
        self.delta = (self.delta + 0.1 * self.delta.grad.sign()).clamp(-0.2, 0.2).detach().requires_grad_()


class Thawing(Plain):
    def prepare(self, model):
        model.net.conv.requires_grad_(False)

    def after_step(self, model, *, progress):
        model.net.conv.requires_grad_(progress > 0.3)
        model.net.dense.requires_grad_(progress < 0.6)


class FrozenStatistics(Plain):
    def prepare(self, model):
        model.net.norm.eval()


class FrozenLater(Plain):
    def after_step(self, model, *, progress):
        if progress == 0.5:
            model.eval()


class OwnStepInForward(Plain):
    def prepare(self, model):
        self.own = list(model.parameters())
        self.optimizers = {"all": optim.Adagrad(self.own, 0.05)}

    def forward(self, model, x, y):
        self.optimizers["all"].zero_grad()
        (values := cross_entropy(model(x), y)).mean().backward()
        self.optimizers["all"].step()
        return values.detach()


class OwnStepEveryOtherTime(Plain):
    """Accumulates the head's gradient over two steps."""

    def prepare(self, model):
        self.own = list(model.net.head.parameters())
        optimizer = optim.SGD(self.own, 0.3)
        self.update = lambda: (optimizer.step(), optimizer.zero_grad())

    def after_step(self, model, *, progress):
        if round(progress * STEPS) % 2 == 0:
            self.update()


class OwnOptimizerMadeLate(OwnStepInForward):
    def prepare(self, model):
        self.own, self.optimizers = list(model.parameters()), None

    def forward(self, model, x, y):
        self.optimizers = self.optimizers or {"all": optim.Adagrad(self.own, 0.05)}
        return super().forward(model, x, y)


class CentresAtTheirOwnRate(Plain):
    def prepare(self, model):
        self.centres = nn.Parameter(torch.randn(3, 6))
        self.own, self.optimizer = [self.centres], optim.SGD([self.centres], 0.5)

    def forward(self, model, x, y):
        logits, features = forward_with_features(model, x)
        return cross_entropy(logits, y) + (features - self.centres[y]).square().sum(1)

    def after_step(self, model):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Accumulating(Plain):
    """As FreeLB does, it goes backwards itself and leaves the gradient for the step."""

    def forward(self, model, x, y):
        cross_entropy(model(x.requires_grad_()), y).mean().backward()
        return cross_entropy(model((x + 0.1 * x.grad.sign()).detach()), y)


class SharpnessAware(Plain):
    def forward(self, model, x, y):
        gradients = torch.autograd.grad(cross_entropy(model(x), y).mean(), list(model.parameters()))
        self.moves = [0.05 * g / parameters_to_vector(gradients).norm() for g in gradients]
        self.move(model, 1)
        return cross_entropy(model(x), y)

    def after_step(self, model):
        self.move(model, -1)

    def move(self, model, sign):
        for weight, move in zip(model.parameters(), self.moves, strict=True):
            weight.data.add_(move, alpha=sign)


class GradientsByHand(Plain):
    """Clips each example's gradient, and hands the mean over in another memory layout."""

    def prepare(self, model):
        model.net.norm.eval()

    def forward(self, model, x, y):
        def one(weights, x, y):
            return F.cross_entropy(functional_call(model, weights, x[None]), y[None])

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients = vmap(grad(one), (None, 0, 0))(weights, x, y)
        for name, weight in model.named_parameters():
            mean = gradients[name].clamp(-0.1, 0.1).mean(0)
            weight.grad = mean.T.contiguous().T if mean.ndim == 2 else mean
        return cross_entropy(model(x), y).detach()


class Pruning(Plain):
    def after_step(self, model):
        flat = model.net.conv.weight.data.flatten()
        flat[flat.abs() < 0.1] = 0


class GradientHook(Plain):
    def prepare(self, model):
        model.net.dense.weight.register_hook(lambda gradient: gradient - gradient.mean(1, keepdim=True))


class WatchingActivations(Plain):
    """Its hook would also hear the passes that score the model."""

    def prepare(self, model):
        self.level = torch.zeros(())
        model.net.dense.register_forward_hook(lambda *call: self.hear(call[2]))

    def hear(self, output):
        self.last, self.level = output, self.level + output.detach().abs().mean()

    def forward(self, model, x, y):
        return cross_entropy(model(x), y) + self.level * self.last.square().mean(1)


class HeadThatJoinsLate(Plain):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 3)

    def forward(self, model, x, y, *, progress):
        logits, features = forward_with_features(model, x)
        return cross_entropy(logits + self.head(features) if progress > 0.4 else logits, y)


class SparseTable(Plain):
    def prepare(self, model, *, examples):
        self.table = nn.Embedding(examples, 3, sparse=True)
        self.own = [self.table.weight]
        self.optimizer = optim.SparseAdam(self.own, 0.1)

    def forward(self, model, x, y, *, index):
        return cross_entropy(model(x) + self.table(index), y)

    def after_step(self, model):
        self.optimizer.step()
        self.optimizer.zero_grad()


STYLES = [
    *Plain.__subclasses__(),
    OwnOptimizerMadeLate,
    published_methods.CentreLoss,
    published_methods.CoTeaching,
    published_methods.WeightAveraging,
    published_methods.EarlyLearning,
    losses.cosface,
    partial(losses.large_margin, denominator="exact"),
]


def start(style):
    with seeded(0, "test"):
        layers = {"conv": nn.Conv2d(2, 3, 3, bias=False), "norm": nn.BatchNorm2d(3), "flat": nn.Flatten()}
        layers |= {"dense": nn.Linear(12, 6), "tanh": nn.Tanh(), "head": nn.Linear(6, 3)}
        return Classifier(nn.Sequential(OrderedDict(layers)), [0.5] * 2, [0.3] * 2), style()


def plain_loop(model, loss, make_optimizer, batches):
    hooks, own = LossHooks(loss), getattr(loss, "own", ())
    held = list(loss.modules()) if isinstance(loss, nn.Module) else []
    weights = [w for part in (model, *held[:1]) for w in part.parameters() if w not in set(own)]
    nets = [model, *(part for part in held if isinstance(part, Classifier))]
    optimizer = make_optimizer(weights or [torch.zeros(1)], nets)
    schedule = optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    for step, rows in zip(range(STEPS), batches, strict=False):
        optimizer.zero_grad()
        values = hooks.values(model, DATA.x[rows], DATA.y[rows], progress=step / STEPS, index=rows)
        if values.requires_grad:
            values.mean().backward()
        nn.utils.clip_grad_norm_(weights or [torch.zeros(1)], CLIP)
        for group in optimizer.param_groups:
            group["fused"] = False
        optimizer.step()
        schedule.step()
        hooks.after_step(model, progress=(step + 1) / STEPS)
    return hooks.finish(model).state_dict()


def score(model):
    with torch.no_grad():
        flags = [(module, module.training) for module in model.modules()]
        total = model.eval()(DATA.x).sum().item()
        for module, flag in flags:
            module.training = flag
    return total


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("style", STYLES, ids=lambda style: getattr(style, "func", style).__name__)
def test_a_method_ends_with_the_weights_of_a_plain_loop(style, optimizer):
    recipe = {"optimizer": optimizer, "nesterov": optimizer == "sgd", "steps": STEPS, "milestones": [2, 5]}
    settings = TrainSettings(batch_size=8, grad_clip=CLIP, **recipe, **SHARED)
    labels, (model, loss), twin = LabelCounts.of(DATA.y, 3, 0.25), start(style), start(style)
    twin = Trainer(*twin, DATA, settings, 0, labels=labels)
    usage = probe(twin.model, twin.hooks, DATA.x[:2], DATA.y[:2])
    with seeded(0, "prepare"):
        ours = Trainer(*start(style), DATA, settings, 0, labels=labels, usage=usage)
    with seeded(0, "prepare"):
        LossHooks(loss).prepare(model, labels)
    initial = copy.deepcopy(model.state_dict())

    expected = plain_loop(model, loss, OPTIMIZERS[optimizer], ours.batches())
    found = ours.run(STEPS, accuracy=score, validate=score).last
    torch.testing.assert_close(found, dict(expected), rtol=1e-4, atol=2e-5)
    assert not found["net.dense.weight"].allclose(initial["net.dense.weight"], atol=1e-4)
