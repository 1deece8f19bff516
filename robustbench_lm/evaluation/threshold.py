"""Let a model of two classes decide at another threshold than one half."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.attacks.bpda import BPDAMode
from robustbench_lm.data import Split
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation.outputs import described
from robustbench_lm.models.adapters import FromLabels, WithSurrogate, predictor_of
from robustbench_lm.models.probe import Description, scores_of


def described_at(
    threshold: float | None,
    model: nn.Module,
    surrogate: nn.Module | None,
    data: Split,
    batch_size: int | None,
    *,
    sampled: bool = False,
) -> tuple[nn.Module, Description, int]:
    """`described`, for the model that answers its second class from the probability `threshold` on."""
    model, description, classes = described(model, surrogate, data, batch_size, sampled=sampled)
    if threshold is None:
        return model, description, classes
    if classes != 2:
        raise InputError(f"a threshold is for a model of two classes, and this one has {classes}")
    model, surrogate = WithSurrogate.split(model)
    if surrogate is not None and description.surrogate and 0 < threshold < 1:
        surrogate = _at(threshold, surrogate, description.surrogate)
    return described(_at(threshold, model, description), surrogate, data, batch_size, sampled=sampled)


def _at(threshold: float, model: nn.Module, description: Description) -> nn.Module:
    predictor = predictor_of(model)
    if predictor and predictor.decide_at(threshold):
        return model
    if isinstance(model, FromLabels) or (predictor and predictor.classes):
        raise InputError("a threshold needs scores or probabilities, and the model returns classes alone")
    if not 0 < threshold < 1:
        raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold:g}")
    return AtThreshold(model, threshold, description)


class AtThreshold(nn.Module):
    """Two logits that are equal where the model gives the second class the probability `threshold`."""

    def __init__(self, model: nn.Module, threshold: float, description: Description) -> None:
        super().__init__()
        self.model, self.squashed, self.probabilities = model, description.squashed, description.probabilities
        self.shift = math.log(threshold / (1 - threshold))

    def forward(self, x: Tensor) -> Tensor:
        with BPDAMode(None) as watcher:
            out = scores_of(self.model(x), len(x))
        if self.squashed and watcher.unsquashed is not None:
            out = watcher.unsquashed.reshape(
                out.shape
            )  # whose gradient does not vanish as a probability's does
        elif self.probabilities:
            # In float64 and a little above, so that a probability equal to the threshold reaches it.
            out = (out.double().clamp_min(1e-30).log() + out.new_tensor([0, 1e-7])).to(torch.float32)
        gap = out if out.shape[1] == 1 else out[:, 1:] - out[:, :1]
        return F.pad(gap - self.shift, (1, 0))
