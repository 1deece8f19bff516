"""First-order L2 margins at every named layer, raw and normalised (Jiang et al. 2019)."""

import torch
from torch import Tensor, nn

from robustbench_lm.data import Split
from robustbench_lm.losses import boundary_distances
from robustbench_lm.models import forward_with_layers, layer_names


def layer_margins(
    model: nn.Module, data: Split, device: torch.device, batch_size: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """For each layer, the margins [N] to the best wrong class, and the same over the layer's spread.

    The spread is the root of the activations' summed variances, so rescaling a layer changes nothing.
    A misclassified example has margin 0.
    """
    names = layer_names(model)
    distances, sums, squares = [], dict.fromkeys(names, torch.zeros(())), dict.fromkeys(names, 0.0)
    for rows in torch.arange(len(data)).split(batch_size):
        logits, layers = forward_with_layers(model, data.inputs(rows).to(device), names)
        found = boundary_distances(logits, layers, data.y[rows].to(device), epsilon=1e-30)
        distances.append(found[:, 0].detach().clamp_min(0).cpu())
        for name, activations in zip(names, layers, strict=True):
            values = activations.detach().flatten(1).double()
            sums[name] = sums[name] + values.sum(0).cpu()
            squares[name] += values.square().sum().item()
    margins = {}
    for name, raw in zip(names, torch.cat(distances, dim=1), strict=True):
        variance = squares[name] / len(data) - (sums[name] / len(data)).square().sum()
        margins[name] = raw, raw / variance.clamp_min(1e-30).sqrt().float()
    return margins
