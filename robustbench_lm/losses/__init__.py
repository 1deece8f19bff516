"""Losses as plain torch code.

Each factory takes the settings of a config as keywords and returns `loss(model, x, y, *, progress)`, which
gives one value per example. `model` is any module that outputs logits, and `progress` runs from 0 to 1 over
the training:

    loss = l_softmax(m=4)
    loss(model, x, y, progress=step / steps).mean().backward()

Some also have the hooks `prepare(model)` and `after_step(model)`, and `co_teaching` has weights of its own.
"""

from robustbench_lm.losses.adversarial import adversarial, mart, mma, n_fgsm, trades
from robustbench_lm.losses.awp import awp
from robustbench_lm.losses.basic import Loss, cross_entropy, hinge, l2_svm
from robustbench_lm.losses.box_margin import box_margin
from robustbench_lm.losses.co_teaching import co_teaching
from robustbench_lm.losses.cosine import arcface, cosface
from robustbench_lm.losses.cross_lipschitz import cross_lipschitz
from robustbench_lm.losses.elr import elr
from robustbench_lm.losses.gaussian_augmentation import gaussian_augmentation
from robustbench_lm.losses.l_softmax import l_softmax, l_softmax_logits, psi
from robustbench_lm.losses.large_margin import boundary_distances, large_margin
from robustbench_lm.losses.long_tail import ldam, logit_adjusted
from robustbench_lm.losses.noise_tolerant import gce, nce_rce, sce
from robustbench_lm.losses.soft_labels import label_smoothing, mixup

__all__ = [
    "Loss",
    "adversarial",
    "arcface",
    "awp",
    "boundary_distances",
    "box_margin",
    "co_teaching",
    "cosface",
    "cross_entropy",
    "cross_lipschitz",
    "elr",
    "gaussian_augmentation",
    "gce",
    "hinge",
    "l2_svm",
    "l_softmax",
    "l_softmax_logits",
    "label_smoothing",
    "large_margin",
    "ldam",
    "logit_adjusted",
    "mart",
    "mixup",
    "mma",
    "n_fgsm",
    "nce_rce",
    "psi",
    "sce",
    "trades",
]
