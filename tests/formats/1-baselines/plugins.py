"""A plug-in of each kind, written against release ac9bac7. Never edit this to follow a change."""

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


@register.loss("released-loss", version=2)
def small_features(*, weight: float = 0.01) -> Loss:
    def loss(model, x, y, *, progress):
        logits, features = forward_with_features(model, x)
        _, layers = forward_with_layers(model, x, layer_names(model))
        size = features.square().mean(1) + layers[-1].square().mean(1)
        return F.cross_entropy(logits, y, reduction="none") + weight * progress * size

    loss.prepare = lambda model: nn.init.zeros_(head_of(model).bias)
    return loss


@register.model("released-model", version=2)
def tanh_net(*, width: int = 8):
    def build(input_shape, classes):
        net = nn.Sequential(nn.Linear(math.prod(input_shape), width), nn.Tanh(), nn.Linear(width, classes))
        net.margin_layers = ["1"]
        return net

    return build


@register.dataset("released-data", version=2)
def blobs(*, spread: float = 0.08):
    x, y = make_blobs(400, centers=[(0.3, 0.3), (0.7, 0.3), (0.5, 0.7)], cluster_std=spread, random_state=0)
    x = x.clip(0, 1)
    return x[:300], y[:300], x[300:], y[300:]


@register.attack("released-attack", version=2, norms=["linf"], minimum_norm=False, gradient_free=True)
def corner(*, sign: float = 1.0) -> Attack:
    def attack(model, x, y, *, threat: Threat):
        assert (threat.norm, threat.bounds, {"linf": 1}[threat.norm]) == ("linf", (0, 1), 1)
        return threat.project(x + sign * threat.eps * torch.ones_like(x), x)

    return attack
