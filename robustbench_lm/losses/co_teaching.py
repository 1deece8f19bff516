"""Co-teaching (Han, Yao, Yu, Niu, Xu, Hu, Tsang and Sugiyama, NeurIPS 2018)."""

import copy
import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator
from torch import Tensor, nn

from robustbench_lm.errors import InputError
from robustbench_lm.losses.basic import Share, ramp
from robustbench_lm.losses.calls import logits_at
from robustbench_lm.models.layers import unwrapped
from robustbench_lm.registry import register

# These constants were chosen by accuracy on held-out training examples of digits, MNIST and CIFAR-10.
#: The noise is estimated on this share of each batch, with this weight for the latest one.
_SUREST, _LATEST = 1 / 16, 0.05
#: Wrong labels make the nets less sure, and so are rarer among those examples than among all.
_CORRECTION = 1.5
#: Untrained nets contradict every label, so the estimate counts in full only after this many steps.
_SETTLING = 150
NoiseRate = Share | Literal["estimate", "oracle"]


class CoTeaching(nn.Module):
    """Trains a second net, `peer`, beside the model. Only the model is scored."""

    def __init__(self, noise_rate: NoiseRate, warmup: float) -> None:
        super().__init__()
        self.given, self.warmup, self.wants_true_noise_rate = noise_rate, warmup, noise_rate == "oracle"
        self.noise_rate: float | None = None
        #: Running shares of labels that the nets contradict: where they are surest, and everywhere.
        self.contradicted, self.steps = torch.zeros(2), 0
        self.peer: nn.Module | None = None

    def prepare(self, model: nn.Module, *, noise_rate: float | None = None, **_: object) -> None:
        if self.wants_true_noise_rate and noise_rate is None:
            raise InputError(
                'co-teaching with noise_rate="oracle" must be told it: prepare(model, noise_rate=...)'
            )
        self.noise_rate = noise_rate if isinstance(self.given, str) else self.given
        self.peer = copy.deepcopy(unwrapped(model))
        for layer in self.peer.modules():
            if reset := getattr(layer, "reset_parameters", None):
                reset()

    def forward(self, model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        if self.peer is None:
            raise InputError(
                "co-teaching needs a second net: call loss.prepare(model) once, "
                "and give loss.parameters() to the optimiser"
            )
        logits = [logits_at(net, x) for net in (model, self.peer)]
        own, peers = (F.cross_entropy(found, y, reduction="none") for found in logits)
        kept: Tensor | int
        if self.noise_rate is None:
            share = self._estimate(logits, y) * ramp(self.steps, _SETTLING) ** 2 * ramp(progress, self.warmup)
            kept = (len(y) * (1 - share)).round().clamp_min(1)
        else:
            kept = max(1, round(len(y) * (1 - self.noise_rate * ramp(progress, self.warmup))))
        # Scaled so that the mean over the batch is each net's mean over the examples that it was given.
        return (own * _smallest(peers, kept) + peers * _smallest(own, kept)) * (len(y) / kept)

    def estimated_noise_rate(self) -> Tensor:
        """The share of wrong labels, judged where the nets are surest, since there they are seldom wrong themselves."""
        return self.contradicted[1].minimum(_CORRECTION * self.contradicted[0])

    def _estimate(self, logits: list[Tensor], y: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # validation batches do not count
            self.steps += 1
            sureness, predicted = (logits[0].softmax(1) + logits[1].softmax(1)).max(1)
            differs = (predicted != y).float()
            surest = differs[sureness.topk(math.ceil(_SUREST * len(y))).indices]
            self.contradicted = self.contradicted.to(y.device).lerp(
                torch.stack([surest.mean(), differs.mean()]), _LATEST
            )
        return self.estimated_noise_rate()


def _smallest(values: Tensor, count: Tensor | int) -> Tensor:
    """1 at the `count` smallest values, and else 0."""
    if isinstance(count, Tensor):  # reading it would make the host wait
        return values.argsort().argsort() < count
    return torch.zeros_like(values).scatter_(0, values.topk(count, largest=False).indices, 1)


def _checked(rate: object) -> object:
    """`null` is the default. Stored trainings with that setting were told the true rate, so it gets another key."""
    if not (0 <= rate <= 1 if isinstance(rate, int | float) else rate in (None, "estimate", "oracle")):
        raise ValueError(
            f"give the share of wrong labels, `estimate`, or `oracle` for the true one, not {rate!r}"
        )
    return "estimate" if rate is None else rate


@register.loss("co-teaching")
def co_teaching(
    *, noise_rate: Annotated[NoiseRate | None, BeforeValidator(_checked)] = "estimate", warmup: Share = 0.1
) -> CoTeaching:
    """Two nets, each trained on the part of the batch where the other's cross-entropy is least.

    The share that is left out grows to `noise_rate` over the first `warmup` of the training. With `oracle`, a study
    tells it the true share of wrong labels. With `estimate` it is judged by the nets' own predictions.
    """
    return CoTeaching("estimate" if noise_rate is None else noise_rate, warmup)
