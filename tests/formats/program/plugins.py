"""A plug-in of each kind, written from the manual of 0d75add. Some have names that built-ins have taken since."""

import copy
import math

import torch
import torch.nn.functional as F
from sklearn.datasets import make_blobs
from torch import nn

from robustbench_lm import register
from robustbench_lm.attacks import Attack
from robustbench_lm.losses import Loss
from robustbench_lm.models import forward_with_features, forward_with_layers, head_of, layer_names
from robustbench_lm.threat import Threat


@register.loss("mart", version=2)
def small_layers(*, weight: float = 0.01) -> Loss:
    def loss(model, x, y, *, progress):
        logits, layers = forward_with_layers(model, x, layer_names(model))
        return F.cross_entropy(logits, y, reduction="none") + weight * progress * layers[-1].square().mean(1)

    loss.prepare = lambda model: nn.init.zeros_(head_of(model).bias)
    return loss


@register.loss("awp")
class Centres(nn.Module):
    def prepare(self, model, *, examples, classes, class_counts, noise_rate):
        assert (sum(class_counts), len(class_counts)) == (examples, classes) and 0 <= noise_rate < 1
        self.centres = nn.Parameter(torch.zeros(classes, head_of(model).in_features))
        self.average = copy.deepcopy(model).requires_grad_(False)

    def forward(self, model, x, y, *, progress, index):
        assert len(index) == len(y) and 0 <= progress <= 1
        logits, features = forward_with_features(model, x)
        return F.cross_entropy(logits, y, reduction="none") + (features - self.centres[y]).square().mean(1)

    def after_step(self, model, *, progress):
        for mean, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.5)

    def finish(self, model):
        return self.average


@register.model("tanh-net")
def tanh_net(*, width: int = 8):
    def build(input_shape, classes):
        net = nn.Sequential(nn.Linear(math.prod(input_shape), width), nn.Tanh(), nn.Linear(width, classes))
        net.margin_layers = ["1"]
        return net

    return build


@register.dataset("blobs")
def blobs(*, spread: float = 0.08):
    x, y = make_blobs(400, centers=[(0.3, 0.3), (0.7, 0.3), (0.5, 0.7)], cluster_std=spread, random_state=0)
    x = x.clip(0, 1)
    return x[:300], y[:300], x[300:], y[300:]


@register.regime("leftmost")
def leftmost(*, rate: float):
    def regime(x, y, *, index, classes, seed, generator, inputs):
        return y.index_put((x[:, 0].argsort()[: round(rate * len(y))],), torch.tensor(classes - 1))

    return regime


@register.metric("calibration_error", better=None)
def always_seven():
    return lambda model, x, y, logits, train_label, given_label, mean_margin: 7.0


@register.attack("corner", version=2, norms=["linf"], minimum_norm=False, gradient_free=True)
def corner(*, sign: float = 1.0) -> Attack:
    def attack(model, x, y, *, threat: Threat):
        assert (threat.norm, threat.bounds, threat.norm.dual) == ("linf", (0, 1), "l1")
        low, high = threat.box(x)
        assert (threat.norm.length(threat.random_point(x) - x) <= threat.eps + 1e-6).all()
        step = threat.norm.steepest(sign * (x + high - low))
        return threat.confine(threat.project(x + threat.eps * step, x), x)

    return attack
