"""An average of a model's weights, and the batch-norm statistics that go with averaged weights."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import get_ema_multi_avg_fn

from robustbench_lm.data import Split
from robustbench_lm.models import mode

#: Statistics are estimated on about this many training examples.
_SAMPLE = 1024


class WeightAverage:
    """The mean of the weights after each step, in which a step counts `decay` times as much as the next.

    The initial weights have no part in it, so a decay of 0.999 also suits a training of 200 steps.
    """

    def __init__(self, decay: float) -> None:
        self.decay, self.count = decay, 0
        self.means: list[Tensor] = []

    def update(self, weights: Sequence[Tensor]) -> None:
        self.count += 1
        if self.means:
            share = (1 - self.decay) / (1 - self.decay**self.count)
            get_ema_multi_avg_fn(1 - share)(self.means, list(weights), None)
        else:
            self.means = [weight.detach().clone() for weight in weights]


class BatchStatistics:
    """Remembers how a model's batch norms started, to tell where a copy has statistics of other weights."""

    def __init__(self, model: nn.Module) -> None:
        self.start = {name: (layer, _state(layer)) for name, layer in _batch_norms(model)}

    def renew(self, copy: nn.Module, data: Split, batch_size: int, *, averaged: bool) -> None:
        """Estimate the copy's statistics on `data`, wherever they do not belong to its weights."""
        if not (layers := list(dict.fromkeys(self._stale(copy, averaged)))):
            return
        momenta = [layer.momentum for layer in layers]
        rows = data.sample(max(1, min(_SAMPLE, len(data)) // batch_size) * batch_size).to(data.y.device)
        with mode(copy, training=False), torch.no_grad():
            for layer in layers:
                layer.reset_running_stats()
                layer.momentum, layer.training = None, True  # the plain mean over batches
            for batch in rows.split(batch_size):
                copy(data.inputs(batch))
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.momentum = momentum

    def _stale(self, copy: nn.Module, averaged: bool) -> Iterator[_BatchNorm]:
        """The layers of `averaged` weights, and those whose weights have moved while their statistics have not.

        A layer that the training kept frozen is never among them, nor one of a frozen copy of the initial model.
        """
        for name, (trained, (first_variance, first_bias)) in self.start.items():
            if _state(trained)[0].equal(first_variance):
                continue
            for layer in (layer for path, layer in _batch_norms(copy) if f".{path}".endswith(f".{name}")):
                variance, bias = _state(layer)
                if (
                    not (layer.affine and bias.equal(first_bias))
                    if variance.equal(first_variance)
                    else averaged
                ):
                    yield layer


def _batch_norms(model: nn.Module) -> list[tuple[str, _BatchNorm]]:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    layers = model.named_modules()
    return [(name, layer) for name, layer in layers if isinstance(layer, kinds) and layer.track_running_stats]


def _state(layer: _BatchNorm) -> tuple[Tensor, Tensor]:
    """Copies of the running variance and of the bias, which is empty if there is none."""
    variance, bias = (
        torch.zeros(0) if t is None else t.detach().clone() for t in (layer.running_var, layer.bias)
    )
    return variance, bias
