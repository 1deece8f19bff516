"""L-Softmax (Liu, Wen, Yu and Yang, ICML 2016)."""

import math
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from robustbench_lm.losses.basic import Loss, Share, ramp
from robustbench_lm.losses.calls import with_head_logits
from robustbench_lm.models import at_least_float32, head_of
from robustbench_lm.registry import register


def psi(cosine: Tensor, m: float) -> Tensor:
    """L-Softmax's monotone form of cos(m theta): (-1)^k cos(m theta) - 2k for theta in [k pi/m, (k+1) pi/m]."""
    if m == int(m):
        # Chebyshev's recurrence keeps arccos, whose slope is infinite at both ends, out of the gradient.
        theta = cosine.detach().clamp(-1, 1).acos()
        previous, cos_m = torch.ones_like(cosine), cosine
        for _ in range(int(m) - 1):
            previous, cos_m = cos_m, 2 * cosine * cos_m - previous
    else:
        limit = 1 - torch.finfo(cosine.dtype).eps
        theta = cosine.clamp(-limit, limit).acos()
        cos_m = (m * theta).cos()
    k = (theta.detach() * (m / math.pi)).floor().clamp_max(math.ceil(m) - 1)
    return (1 - 2 * (k % 2)) * cos_m - 2 * k


def l_softmax_logits(features: Tensor, weight: Tensor, y: Tensor, *, m: float, lam: float = 0.0) -> Tensor:
    """Logits [N, K] of a head `weight` [K, F] on `features` [N, F], with the margin on each label's."""
    rows, wide = at_least_float32(weight[y]), at_least_float32(features)
    lengths = rows.norm(dim=1) * wide.norm(dim=1)
    cosine = (rows * wide).sum(1) / lengths.clamp_min(1e-12)
    change, logits = lengths * (psi(cosine, m) - cosine) / (1 + lam), features @ weight.T
    return logits.scatter_add(1, y[:, None], change[:, None].to(logits.dtype))


def _zero_bias(model: nn.Module, **_: object) -> None:
    if (bias := head_of(model).bias) is not None:
        nn.init.zeros_(bias)


@register.loss("l-softmax")
def l_softmax(
    *,
    m: Annotated[float, Field(ge=1, le=64)] = 2.0,
    lambda_start: NonNegativeFloat = 100.0,
    lambda_min: NonNegativeFloat = 5.0,
    anneal: Share = 0.5,
) -> Loss:
    """Cross-entropy with the label's angle multiplied by `m`, any real number from 1.

    The margin is blended in with weight 1 / (1 + lambda), and 1 + lambda falls geometrically from
    `lambda_start` to `lambda_min` over the first `anneal` of the training. L-Softmax's head has no bias, so
    one that is there is never trained, and `loss.prepare(model)` sets it to zero.
    """
    start = 1 + max(lambda_start, lambda_min)

    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        lam = start * ((1 + lambda_min) / start) ** ramp(progress, anneal) - 1
        logits = with_head_logits(model, x, partial(l_softmax_logits, y=y, m=m, lam=lam))
        return F.cross_entropy(logits, y, reduction="none")

    loss.prepare = _zero_bias  # type: ignore[attr-defined]
    return loss
