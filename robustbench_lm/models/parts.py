"""Pieces that the built-in architectures share."""

from collections import OrderedDict

from torch import nn


def dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, outputs), nn.ReLU())


def staged(stages: dict[str, nn.Module], features: int, classes: int) -> nn.Sequential:
    """Named stages and a head.

    The head keeps torch's usual random bias. Under heavy label noise the large-margin loss kills every
    feature of a net whose head has none, or one that starts at zero.
    """
    return nn.Sequential(
        OrderedDict(**stages, head=nn.Sequential(nn.Flatten(), nn.Linear(features, classes)))
    )
