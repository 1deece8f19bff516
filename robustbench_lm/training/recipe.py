"""Optimisers, learning-rate schedules, dropout and augmentation, from the `train` settings."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from robustbench_lm.config.training import Augmentation, TrainSettings
from robustbench_lm.errors import InputError
from robustbench_lm.models import head_of
from robustbench_lm.training.muon import Muon, hidden_matrices


def make_optimizer(
    parameters: Sequence[Tensor], settings: TrainSettings, nets: Sequence[nn.Module] = ()
) -> optim.Optimizer:
    """The optimiser of those weights. Muon takes the weights of the hidden layers of `nets`, and AdamW the rest."""
    lr, momentum, decay = settings.lr, settings.momentum, settings.weight_decay
    if settings.optimizer == "muon":
        matrices = [weight for net in nets for weight in hidden_matrices(net)]
        return Muon(parameters, matrices, lr=lr, momentum=momentum, weight_decay=decay)
    if settings.optimizer == "sgd":
        return optim.SGD(parameters, lr, momentum=momentum, weight_decay=decay, fused=True)
    if settings.optimizer == "rmsprop":
        return optim.RMSprop(parameters, lr, momentum=momentum, weight_decay=decay, foreach=True)
    adam = optim.AdamW if settings.optimizer == "adamw" else optim.Adam
    return adam(parameters, lr, betas=(momentum, 0.999), weight_decay=decay, fused=True)


def lr_factor(schedule: str, progress: float) -> float:
    """The share of the peak learning rate at `progress`, so that a schedule fits a run of any length."""
    match schedule:
        case "one-cycle" if progress < 0.3:
            return 0.04 + 0.96 * progress / 0.3
        case "one-cycle":
            return lr_factor("cosine", (progress - 0.3) / 0.7)
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "step":
            return 0.1 ** ((progress >= 0.5) + (progress >= 0.75))
    return 1.0


def feature_dropout(model: nn.Module, rate: float) -> AbstractContextManager[Any]:
    """In the block, drop that share of the head's inputs whenever the model is in train mode."""

    def drop(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return F.dropout(inputs[0], rate, head.training)

    return head_of(model).register_forward_pre_hook(drop) if rate else nullcontext()


def augment(x: Tensor, settings: Augmentation) -> Tensor:
    """Shift and flip each image of [N, C, H, W] on its own, on the device. Shifts bring in black."""
    if not (settings.shift or settings.flip):
        return x
    if x.ndim != 4:
        raise InputError("train.augment needs images")
    count, _, height, width = x.shape
    top, left = torch.randint(2 * settings.shift + 1, (2, count, 1), device=x.device)
    rows, columns = top + torch.arange(height, device=x.device), left + torch.arange(width, device=x.device)
    if settings.flip:
        columns = columns.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1))
    images = torch.arange(count, device=x.device)[:, None, None]
    return F.pad(x, [settings.shift] * 4)[images, :, rows[:, :, None], columns[:, None, :]].movedim(3, 1)
