"""Fingerprints of a user's model, so that a changed one is never answered from the store."""

import hashlib
import os
import sys
import sysconfig
from pathlib import Path

import torch
from torch import nn

from robustbench_lm.attacks import Target
from robustbench_lm.data import Split
from robustbench_lm.dependencies import Dependencies
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.models.adapters import WithSurrogate
from robustbench_lm.models.probe import Description
from robustbench_lm.plugins import warn_of_unknown
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.threat import LINF, Bounds, Threat


def model_identity(
    model: nn.Module, description: Description, sample: Split, batch_size: int, device: torch.device
) -> str:
    """Fingerprint a model by its weights, attributes and code, and by the files that it reads as it runs.

    No arithmetic has a part in it, so the gate can recognise the model on another machine and in another release.
    """
    uses = Dependencies().add(model)
    with eval_mode(model), seeded(0, "identity", device=device), uses.watch():
        for part, known in zip(WithSurrogate.split(model), (description, description.surrogate), strict=True):
            if part is not None and known:
                Target(part, known, batch_size).scores(sample.inputs(slice(2)).to(device))
    if uses.unknown:
        warn_of_unknown("the model", uses.unknown)
    return uses.digest


def model_fingerprint(
    model: nn.Module,
    description: Description,
    sample: Split,
    bounds: Bounds,
    batch_size: int,
    device: torch.device,
) -> str:
    """Fingerprint a model by its weights, the user's source files, and its behaviour.

    Behaviour, which is its outputs and gradients at clean and noisy inputs, catches what neither of the
    others shows: a setting read from a file or the environment, or an upgraded library. Release 0.1.0
    recorded this alone, and the gate recognises the models of its baselines by it.
    """
    tensors = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    weights = {
        name: value.cpu().flatten().contiguous().view(torch.uint8).numpy() for name, value in tensors.items()
    }
    with eval_mode(model), seeded(0, "fingerprint", device=device):
        x = sample.inputs(slice(8)).to(device)
        target, behaviour = Target(model, description, len(x) if batch_size > 1 else 1), []
        for eps in (0, 0.01, 0.1, 1):
            point = Threat(LINF, eps * (bounds[1] - bounds[0]), bounds).random_point(x)
            scores = target.scores(point)
            behaviour += [scores, target.margin_gradient(point, scores.argmax(1))[1]]
    return content_key(weights, _user_sources(), [values.cpu().numpy() for values in behaviour])


def _user_sources() -> list[str]:
    """Digests of every imported file that is neither ours nor an installed library's."""
    installed = [Path(path) for path in sysconfig.get_paths().values()] + [Path(__file__).parents[1]]
    installed = [folder for folder in installed if folder != Path(sysconfig.get_path("data"))]
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    prefixes = tuple(f"{folder}{os.sep}" for folder in installed)
    own = (Path(file) for file in files if isinstance(file, str) and not file.startswith(prefixes))
    return sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in own if path.is_file())
