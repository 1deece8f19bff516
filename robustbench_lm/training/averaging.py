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
    """An exponential moving average of the weights, and of batch norm's statistics.

    After step t the decay is at most t / (t + 9), so that a short training's average is not of its untrained start.
    """

    def __init__(self, decay: float) -> None:
        self.decay, self.count = decay, 0
        self.means: list[Tensor] = []

    def update(self, weights: Sequence[Tensor]) -> None:
        self.count += 1
        if self.means:
            decay = min(self.decay, self.count / (self.count + 9))
            get_ema_multi_avg_fn(decay)(self.means, list(weights), None)
        else:
            self.means = [weight.detach().clone() for weight in weights]


class BatchStatistics:
    """Remembers how a model's batch norms started, to tell where a loss has averaged weights without statistics."""

    def __init__(self, model: nn.Module) -> None:
        self.start = {name: (layer, _state(layer)) for name, layer in _batch_norms(model)}

    def running(self) -> list[Tensor]:
        """The model's running means and variances."""
        pairs = ((layer.running_mean, layer.running_var) for layer, _ in self.start.values())
        return [statistic for pair in pairs for statistic in pair if statistic is not None]

    def renew(self, copy: nn.Module, data: Split, batch_size: int) -> None:
        """Estimate the copy's statistics on `data`, where they are still the initial ones and its weights are not."""
        if not (layers := list(dict.fromkeys(self._stale(copy)))):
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

    def _stale(self, copy: nn.Module) -> Iterator[_BatchNorm]:
        """Leave out a layer that the training kept frozen, and one of a frozen copy of the initial model."""
        for name, (trained, (first_variance, first_bias)) in self.start.items():
            if _state(trained)[0].equal(first_variance):
                continue
            for layer in (layer for path, layer in _batch_norms(copy) if f".{path}".endswith(f".{name}")):
                variance, bias = _state(layer)
                if variance.equal(first_variance) and not (layer.affine and bias.equal(first_bias)):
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
