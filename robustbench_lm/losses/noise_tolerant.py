"""Losses for noisy labels that are bounded functions of the softmax, so that no one label can dominate."""

import math
from typing import Annotated

from pydantic import Field, NonNegativeFloat
from torch import Tensor

from robustbench_lm.losses.basic import Loss, of_log_softmax
from robustbench_lm.registry import register

#: Reverse cross-entropy takes the logarithm of a one-hot label's zeros, and has this in their place.
_LOG_ZERO = math.log(1e-4)


def _reverse_cross_entropy(log_label: Tensor) -> Tensor:
    return _LOG_ZERO * log_label.expm1()


@register.loss("gce")
def gce(*, q: Annotated[float, Field(gt=0, le=1)] = 0.7) -> Loss:
    """Generalised cross-entropy, (1 - p^q) / q for the label's probability p (Zhang and Sabuncu 2018)."""
    return of_log_softmax(lambda log_label, log_p: -(q * log_label).expm1() / q)


@register.loss("sce")
def sce(*, alpha: NonNegativeFloat = 0.01, beta: NonNegativeFloat = 1.0) -> Loss:
    """Symmetric cross-entropy: `alpha` times cross-entropy plus `beta` times its reverse (Wang et al. 2019)."""
    return of_log_softmax(
        lambda log_label, log_p: -alpha * log_label + beta * _reverse_cross_entropy(log_label)
    )


@register.loss("nce-rce")
def nce_rce(*, alpha: NonNegativeFloat = 1.0, beta: NonNegativeFloat = 1.0) -> Loss:
    """`alpha` times normalised cross-entropy plus `beta` times reverse cross-entropy (Ma et al. 2020)."""
    return of_log_softmax(
        lambda log_label, log_p: alpha * log_label / log_p.sum(1) + beta * _reverse_cross_entropy(log_label)
    )
