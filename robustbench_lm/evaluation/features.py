"""The geometry of the feature vectors that a model's head sees. Angles are in degrees."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import gap_to
from robustbench_lm.data import Split
from robustbench_lm.data.pairs_file import FOLDS, Pairs
from robustbench_lm.models import forward_with_features
from robustbench_lm.seeds import generator

PAIRS = 3000


def unit_features(model: nn.Module, data: Split, device: torch.device, batch_size: int) -> Tensor:
    """[N, F] on the CPU, each of length 1."""
    with torch.no_grad():
        batches = torch.arange(len(data)).split(batch_size)
        features = [forward_with_features(model, data.inputs(rows).to(device))[1].cpu() for rows in batches]
    return F.normalize(torch.cat(features).double())


def _degrees(cosine: Tensor) -> Tensor:
    return cosine.clamp(-1, 1).acos().rad2deg()


def geometry(features: Tensor, y: Tensor, weight: Tensor) -> dict[str, float]:
    """From unit `features` [N, F] and the head's `weight` [K, F].

    angular_margin: the median angle to the nearest wrong weight row, less the angle to the label's.
    intra_class_angle: the mean angle to the class's mean direction.
    inter_class_angle: the mean angle from a class's mean direction to the nearest other one.
    """
    angles = _degrees(features @ F.normalize(weight.to(features)).T)
    present, member = y.unique(return_inverse=True)
    centres = F.normalize(features.new_zeros(len(present), features.shape[1]).index_add_(0, member, features))
    measured = {
        "angular_margin": gap_to(-angles, y).median().item(),
        "intra_class_angle": _degrees((features * centres[member]).sum(1)).mean().item(),
    }
    if len(present) > 1:
        nearest = (centres @ centres.T).fill_diagonal_(-1).amax(1)
        measured["inter_class_angle"] = _degrees(nearest).mean().item()
    return measured


def principal_plane(features: Tensor) -> Tensor:
    """[N, 2]: the features on their first two principal axes."""
    centred = features - features.mean(0)
    plane = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T
    return F.pad(plane, (0, 2 - plane.shape[1])).float()


def sample_pairs(y: Tensor) -> Pairs | None:
    """As many pairs within a class as across classes, the same for every model. None if either kind is absent."""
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
    """LFW's protocol on the cosine: each fold is scored with the threshold that is best on the others."""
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
