"""Cross-entropy against labels that are spread over several classes."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from robustbench_lm.losses.basic import Loss, Share, of_log_softmax
from robustbench_lm.models import at_least_float32
from robustbench_lm.registry import register


@register.loss("label-smoothing")
def label_smoothing(*, smoothing: Share = 0.1) -> Loss:
    """Cross-entropy with the share `smoothing` of the label spread over all classes (Szegedy et al. 2016)."""
    return of_log_softmax(lambda log_label, log_p: -log_label.lerp(log_p.mean(1), smoothing))


@register.loss("mixup")
def mixup(*, alpha: PositiveFloat = 1.0) -> Loss:
    """Cross-entropy on mixtures of two examples and of their labels, by Beta(alpha, alpha) (Zhang et al. 2018)."""
    shares = torch.distributions.Beta(alpha, alpha)

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        share, other = shares.sample().item(), torch.randperm(len(y), device=y.device)
        logits = at_least_float32(model(x[other].lerp(x, share)))
        own, others = (F.cross_entropy(logits, labels, reduction="none") for labels in (y, y[other]))
        return others.lerp(own, share)

    return loss
