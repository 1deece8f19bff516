"""Accuracy without an attacker: on clean inputs, and under Gaussian noise."""

import torch
from torch import Tensor, nn

from robustbench_lm.data import Split
from robustbench_lm.errors import EvaluationError
from robustbench_lm.evaluation.borrowing import borrowed, device_of
from robustbench_lm.seeds import generator


def predict(model: nn.Module, data: Split, batch_size: int, *, sigma: float = 0.0) -> Tensor:
    """Predicted classes [N], on the CPU. Noise of deviation `sigma` is the same for every model."""
    device, random, predictions = device_of(model, data.y.device), generator(0, "gaussian noise"), []
    with borrowed(model), torch.no_grad():
        for start in range(0, len(data), batch_size):
            x = data.inputs(slice(start, start + batch_size)).to(device)
            if sigma:
                x = (x + sigma * torch.randn(x.shape, generator=random).to(device)).clamp_(0, 1)
            logits = model(x)
            if logits.isnan().any():
                raise EvaluationError("diverged: the model gives NaN outputs")
            predictions.append(logits.argmax(1).cpu())
    return torch.cat(predictions)


def accuracy(model: nn.Module, data: Split, batch_size: int, *, sigma: float = 0.0) -> float:
    return int((predict(model, data, batch_size, sigma=sigma) == data.y.cpu()).sum()) / len(data)
