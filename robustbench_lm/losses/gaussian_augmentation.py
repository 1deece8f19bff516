"""Training under Gaussian noise, for a model that will be smoothed (Cohen et al. 2019)."""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from robustbench_lm.losses.basic import Loss
from robustbench_lm.models import at_least_float32
from robustbench_lm.registry import register


@register.loss("gaussian-augmentation")
def gaussian_augmentation(*, sigma: PositiveFloat = 0.25) -> Loss:
    """Cross-entropy on inputs with Gaussian noise of deviation `sigma`, not clipped (Cohen et al. 2019)."""

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        return F.cross_entropy(at_least_float32(model(x + sigma * torch.randn_like(x))), y, reduction="none")

    return loss
