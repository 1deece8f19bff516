"""Co-teaching (Han, Yao, Yu, Niu, Xu, Hu, Tsang and Sugiyama, NeurIPS 2018)."""

import copy
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.losses.basic import Share, ramp
from robustbench_lm.losses.calls import logits_at
from robustbench_lm.models.layers import unwrapped
from robustbench_lm.registry import register


class CoTeaching(nn.Module):
    """Trains a second net, `peer`, beside the model. Only the model is scored."""

    def __init__(self, noise_rate: float | None, warmup: float) -> None:
        super().__init__()
        self.given, self.noise_rate, self.warmup = noise_rate, 0.0, warmup
        self.peer: nn.Module | None = None

    def prepare(self, model: nn.Module, *, noise_rate: float | None = None, **_: object) -> None:
        if self.given is None and noise_rate is None:
            warnings.warn("co-teaching was told no noise_rate, so it leaves no example out", stacklevel=2)
        self.noise_rate = (noise_rate or 0.0) if self.given is None else self.given
        self.peer = copy.deepcopy(unwrapped(model))
        for layer in self.peer.modules():
            if reset := getattr(layer, "reset_parameters", None):
                reset()

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        if self.peer is None:
            raise InputError(
                "co-teaching needs a second net and the share of wrong labels: call "
                "loss.prepare(model, noise_rate=...) once, and give loss.parameters() to the optimiser"
            )
        kept = max(1, round(len(y) * (1 - self.noise_rate * ramp(progress, self.warmup))))
        own, peers = (F.cross_entropy(logits_at(net, x), y, reduction="none") for net in (model, self.peer))
        # Scaled so that the mean over the batch is each net's mean over the examples that it was given.
        return (own * _smallest(peers, kept) + peers * _smallest(own, kept)) * (len(y) / kept)


def _smallest(values: Tensor, count: int) -> Tensor:
    """1 at the `count` smallest values, and else 0."""
    return torch.zeros_like(values).scatter_(0, values.topk(count, largest=False).indices, 1)


@register.loss("co-teaching")
def co_teaching(*, noise_rate: Share | None = None, warmup: Share = 0.1) -> CoTeaching:
    """Two nets, each trained on the part of the batch where the other's cross-entropy is least.

    The share that is left out grows to `noise_rate` over the first `warmup` of the training. Without a
    `noise_rate`, a study tells it the true share of wrong labels.
    """
    return CoTeaching(noise_rate, warmup)
