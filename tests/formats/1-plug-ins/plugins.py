"""Plug-ins that format 1 trained rightly, and others that it did not. The stored keys hold this file's digest."""

import copy

import helper
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm import register
from robustbench_lm.models import forward_with_features, head_of


def plain(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


@register.model("normed")
def normed():
    layers = lambda classes: (nn.Linear(64, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, classes))  # noqa: E731
    return lambda shape, classes: nn.Sequential(nn.Flatten(), *layers(classes))


@register.loss("focal")
def focal():
    def loss(model, x, y, *, progress):
        values = plain(model, x, y)
        return (1 - (-values).exp()) ** helper.POWER * values

    return loss


@register.loss("one-step")
def one_step(*, size: float = 0.05):
    def loss(model, x, y, *, progress):
        x = x.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(plain(model, x, y).sum(), x)
        return plain(model, (x + size * gradient.sign()).detach(), y)

    return loss


@register.loss("mapped")
def mapped():
    weights = torch.tensor(np.memmap("weights.bin", "f"))
    return lambda model, x, y, *, progress: plain(model, x, y) * weights[y]


@register.loss("centres")
class Centres(nn.Module):
    def __init__(self, *, weight: float = 0.01):
        super().__init__()
        self.weight = weight

    def prepare(self, model, *, classes):
        self.centres = nn.Parameter(torch.randn(classes, head_of(model).in_features))
        self.average = copy.deepcopy(model).requires_grad_(False)

    def forward(self, model, x, y):
        logits, features = forward_with_features(model, x)
        spread = (features - self.centres[y]).square().sum(1)
        return F.cross_entropy(logits, y, reduction="none") + self.weight * spread

    def after_step(self, model):
        for mean, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.2)

    def finish(self, model):
        return self.average


@register.loss("late-free")
class LateFree(nn.Module):
    def forward(self, model, x, y, *, progress):
        last, self.delta = getattr(self, "delta", None), torch.zeros_like(x)
        if progress > 0.5 and last is not None and last.grad is not None:
            self.delta += 0.1 * last.grad.sign()
        return plain(model, x + self.delta.requires_grad_(), y)


@register.loss("thawing")
class Thawing(nn.Module):
    def prepare(self, model):
        self.steps = 0
        next(model.parameters()).requires_grad = False

    def forward(self, model, x, y):
        self.steps += 1
        if self.steps == 30:
            model.requires_grad_()
        return plain(model, x, y)
