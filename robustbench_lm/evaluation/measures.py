"""Measures that need no attack: accuracy, first-order margins, and the geometry of the features."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.geometry import logit_margin, top_wrong_classes
from robustbench_lm.attacks.target import input_gradient
from robustbench_lm.data import Split
from robustbench_lm.data.pairs_file import FOLDS, Pairs
from robustbench_lm.errors import EvaluationError
from robustbench_lm.evaluation.context import device_of, eval_mode
from robustbench_lm.losses import boundary_distances
from robustbench_lm.models import forward_with_features, forward_with_layers, layer_names
from robustbench_lm.seeds import generator
from robustbench_lm.threat import get_norm

TARGET_CLASSES = 10
PAIRS = 3000
Change = Callable[[Tensor], Tensor]


def predict(model: nn.Module, data: Split, batch_size: int, change: Change | None = None) -> Tensor:
    """Predicted classes [N], on the CPU. Each batch first goes through any `change`."""
    device, predictions = device_of(model, data.y.device), []
    with eval_mode(model), torch.no_grad():
        for start in range(0, len(data), batch_size):
            x = data.inputs(slice(start, start + batch_size)).to(device)
            logits = model(change(x) if change else x)
            if logits.isnan().any():
                raise EvaluationError("diverged: the model gives NaN outputs")
            predictions.append(logits.argmax(1).cpu())
    return torch.cat(predictions)


def accuracy(model: nn.Module, data: Split, batch_size: int, change: Change | None = None) -> float:
    return int((predict(model, data, batch_size, change) == data.y.cpu()).sum()) / len(data)


def margin_estimates(model: Target, x: Tensor, y: Tensor, norms: tuple[str, ...]) -> Tensor:
    """Estimate margins [N, norms] for one batch, as the logit margin over its gradient's dual norm.

    It is the least over the likeliest wrong classes, and 0 where the model is wrong. It bounds nothing.
    """
    x = x.detach().requires_grad_()
    logits = model.differentiable_logits(x)
    distances = []
    for target_class in top_wrong_classes(logits.detach(), y, TARGET_CLASSES).T:
        margin = logit_margin(logits, y, target_class)
        gradient = input_gradient(margin, x, retain_graph=True)
        slopes = torch.stack([get_norm(norm).dual.length(gradient) for norm in norms], dim=1)
        distances.append(margin.detach().clamp_min(0)[:, None] / slopes)
    return torch.stack(distances).nan_to_num(0, torch.inf).amin(0)


def layer_margins(
    model: nn.Module, data: Split, device: torch.device, batch_size: int
) -> dict[str, tuple[Tensor, Tensor]]:
    """Estimate L2 margins [N] at each named layer, raw and over the layer's spread (Jiang et al. 2019).

    The spread is the root of the activations' summed variances, so rescaling a layer changes nothing.
    A misclassified example has margin 0.
    """
    names = layer_names(model)
    distances, sums, squares = [], dict.fromkeys(names, torch.zeros(())), dict.fromkeys(names, 0.0)
    for rows in torch.arange(len(data)).split(batch_size):
        logits, layers = forward_with_layers(model, data.inputs(rows).to(device), names, examples_first=True)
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


def unit_features(model: nn.Module, data: Split, device: torch.device, batch_size: int) -> Tensor:
    """The inputs of the model's head, each scaled to length 1: [N, F] on the CPU."""
    with torch.no_grad():
        batches = torch.arange(len(data)).split(batch_size)
        features = [forward_with_features(model, data.inputs(rows).to(device))[1].cpu() for rows in batches]
    return F.normalize(torch.cat(features).double())


def _degrees(cosine: Tensor) -> Tensor:
    return cosine.clamp(-1, 1).acos().rad2deg()


def geometry(features: Tensor, y: Tensor, weight: Tensor) -> dict[str, float]:
    """Measure angles in degrees, from unit `features` [N, F] and the head's `weight` [K, F].

    angular_margin: the median angle to the nearest wrong weight row, less the angle to the label's.
    intra_class_angle: the mean angle to the class's mean direction.
    inter_class_angle: the mean angle from a class's mean direction to the nearest other one.
    """
    angles = _degrees(features @ F.normalize(weight.to(features)).T)
    present, member = y.unique(return_inverse=True)
    centres = F.normalize(features.new_zeros(len(present), features.shape[1]).index_add_(0, member, features))
    measured = {
        "angular_margin": logit_margin(-angles, y).median().item(),
        "intra_class_angle": _degrees((features * centres[member]).sum(1)).mean().item(),
    }
    if len(present) > 1:
        nearest = (centres @ centres.T).fill_diagonal_(-1).amax(1)
        measured["inter_class_angle"] = _degrees(nearest).mean().item()
    return measured


def principal_plane(features: Tensor) -> Tensor:
    """Project the features on their first two principal axes, as [N, 2]."""
    centred = features - features.mean(0)
    plane = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
    return F.pad(plane, (0, 2 - plane.shape[1])).float()


def sample_pairs(y: Tensor) -> Pairs | None:
    """Draw as many pairs within a class as across classes, the same for every model. None if either is absent."""
    random = generator(0, "pairs")
    labels, order = y.sort(stable=True)
    starts, sizes = torch.searchsorted(labels, labels), labels.bincount()[labels]
    eligible = (sizes > 1).nonzero()[:, 0]
    if not len(eligible) or sizes[0] == len(y):
        return None
    first = eligible[torch.randint(len(eligible), (PAIRS,), generator=random)]
    start, size, draws = starts[first], sizes[first], torch.randint(2**31, (2, PAIRS), generator=random)
    within = start + (first - start + 1 + draws[0] % (size - 1)) % size
    across = (start + size + draws[1] % (len(y) - size)) % len(y)
    same = torch.arange(2 * PAIRS) < PAIRS
    return Pairs(
        order[first.repeat(2)],
        order[torch.cat([within, across])],
        same,
        (torch.arange(PAIRS) % FOLDS).repeat(2),
    )


def verification(features: Tensor, pairs: Pairs) -> dict[str, float]:
    """Score pair verification by the cosine, as LFW does: each fold uses the best threshold of the others."""
    from sklearn.metrics import roc_auc_score, roc_curve

    cosine = (features[pairs.first] * features[pairs.second]).sum(1).numpy()
    same, fold = pairs.same.numpy(), pairs.fold.numpy()
    right = np.zeros_like(same)
    for number in np.unique(fold):
        held = fold == number
        false, true, thresholds = roc_curve(same[~held], cosine[~held], drop_intermediate=False)
        best = np.argmax(true * same[~held].sum() - false * (~same[~held]).sum())
        # Halfway to the next cosine, so that the threshold does not sit on a pair that it must accept.
        threshold = thresholds[best : best + 2].mean()
        right[held] = (cosine[held] >= threshold) == same[held]
    return {
        "verification_accuracy": float(right.mean()),
        "verification_auc": float(roc_auc_score(same, cosine)),
    }
