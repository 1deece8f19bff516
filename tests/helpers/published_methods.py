"""Published methods, each written as a researcher would write the plug-in."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from robustbench_lm import register
from robustbench_lm.models import forward_with_features, head_of


@register.loss("my-centre")
class CentreLoss(nn.Module):
    """Wen et al. 2016."""

    def __init__(self, *, weight: float = 0.01):
        super().__init__()
        self.weight = weight

    def prepare(self, model, *, classes):
        self.centres = nn.Parameter(torch.randn(classes, head_of(model).in_features))

    def forward(self, model, x, y):
        logits, features = forward_with_features(model, x)
        spread = (features - self.centres[y]).square().sum(1)
        return F.cross_entropy(logits, y, reduction="none") + self.weight * spread


@register.loss("my-co-teaching")
class CoTeaching(nn.Module):
    """Han et al. 2018, scored on the second net so that a test sees whether that one trains."""

    def prepare(self, model, *, noise_rate):
        self.peer, self.rate = copy.deepcopy(model), noise_rate
        for layer in self.peer.modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()

    def forward(self, model, x, y, *, progress):
        first, second = (F.cross_entropy(net(x), y, reduction="none") for net in (model, self.peer))
        kept = len(y) * (1 - self.rate * min(1, 5 * progress))
        return first * (second.argsort().argsort() < kept) + second * (first.argsort().argsort() < kept)

    def finish(self, model):
        return self.peer


class CosineNet(nn.Module):
    def __init__(self, model, rows):
        super().__init__()
        self.model, self.rows = model, rows

    def forward(self, x):
        return 10 * F.normalize(forward_with_features(self.model, x)[1]) @ F.normalize(self.rows).T


@register.loss("my-cosface")
class CosFace(nn.Module):
    """Wang et al. 2018, with a scale of 10, a margin of 0.2 and a head of its own."""

    def prepare(self, model, *, classes):
        self.rows = nn.Parameter(torch.randn(classes, head_of(model).in_features) / 10)

    def forward(self, model, x, y):
        logits = CosineNet(model, self.rows)(x)
        return F.cross_entropy(logits - 10 * 0.2 * F.one_hot(y, logits.shape[1]), y, reduction="none")

    def finish(self, model):
        return CosineNet(model, self.rows)


@register.loss("my-averaging")
class WeightAveraging(nn.Module):
    """Izmailov et al. 2018, with its state in plain attributes. It has no average until half of the way."""

    def prepare(self, model):
        self.sums, self.count = [torch.zeros_like(weight) for weight in model.parameters()], 0

    def forward(self, model, x, y):
        return F.cross_entropy(model(x), y, reduction="none")

    def after_step(self, model, *, progress):
        if progress > 0.5:
            self.sums = [total + w.detach() for total, w in zip(self.sums, model.parameters(), strict=True)]
            self.count += 1

    def finish(self, model):
        for total, weight in zip(self.sums, model.parameters(), strict=True):
            weight.data = total * (1 / self.count)
        return model


@register.loss("my-elr")
class EarlyLearning(nn.Module):
    """Liu et al. 2020."""

    def prepare(self, model, *, examples, classes):
        self.register_buffer("targets", torch.zeros(examples, classes))

    def forward(self, model, x, y, *, index):
        logits = model(x)
        p = logits.softmax(1).clamp(1e-4, 1 - 1e-4)
        self.targets[index] = 0.7 * self.targets[index] + 0.3 * (p / p.sum(1, keepdim=True)).detach()
        return F.cross_entropy(logits, y, reduction="none") + 3 * (1 - (self.targets[index] * p).sum(1)).log()


@register.loss("my-moving-average")
def moving_average(*, decay: float = 0.9):
    """A function whose closure holds torch's averaged model, which is itself what is scored."""
    held = {}

    def loss(model, x, y):
        return F.cross_entropy(model(x), y, reduction="none")

    def prepare(model):
        average = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
        held["average"] = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average)

    loss.prepare, loss.finish = prepare, lambda model: held["average"]
    loss.after_step = lambda model: held["average"].update_parameters(model)
    return loss


@register.loss("my-manifold-mixup")
def manifold_mixup():
    """Verma et al. 2019: the model is given its batch, and yet its logits are those of mixtures."""

    def loss(model, x, y):
        with model.net.dense1.register_forward_hook(lambda _, __, h: 0.6 * h + 0.4 * h.roll(1, 0)):
            logits = model(x)
        own, other = (F.cross_entropy(logits, labels, reduction="none") for labels in (y, y.roll(1)))
        return 0.6 * own + 0.4 * other

    return loss
