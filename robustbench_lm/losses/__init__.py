"""Losses as plain torch code.

Each factory takes the settings of a config as keywords and returns `loss(model, x, y, *, progress)`, which
gives one value per example. `model` is any module that outputs logits, and `progress` runs from 0 to 1 over
the training:

    loss = l_softmax(m=4)
    loss(model, x, y, progress=step / steps).mean().backward()
"""

from robustbench_lm.losses.adversarial import adversarial, mma, trades
from robustbench_lm.losses.basic import Loss, cross_entropy, hinge, l2_svm
from robustbench_lm.losses.cross_lipschitz import cross_lipschitz
from robustbench_lm.losses.l_softmax import l_softmax, l_softmax_logits, psi
from robustbench_lm.losses.large_margin import boundary_distances, large_margin

__all__ = [
    "Loss",
    "adversarial",
    "boundary_distances",
    "cross_entropy",
    "cross_lipschitz",
    "hinge",
    "l2_svm",
    "l_softmax",
    "l_softmax_logits",
    "large_margin",
    "mma",
    "psi",
    "trades",
]
