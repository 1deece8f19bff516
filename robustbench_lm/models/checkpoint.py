"""A trained classifier in one safetensors file that says how to rebuild it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robustbench_lm.data.scaling import Scale
from robustbench_lm.errors import InputError, located
from robustbench_lm.models.classifier import Classifier, InputSpec, Origin, Shape, build_classifier
from robustbench_lm.models.timm_adapter import PREFIX
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, read_record, write_record


def restore(spec: Spec, input_shape: Shape, classes: int, weights: Mapping[str, np.ndarray]) -> Classifier:
    if spec.name.startswith(PREFIX):  # its published weights would be downloaded only to be overwritten
        spec = replace(spec, settings={"pretrained": False})
    with seeded(0, "weights that are overwritten"):
        model = build_classifier(spec, input_shape, classes)
    model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return model.eval()


def save_checkpoint(
    path: Path,
    spec: Spec,
    input_shape: Shape,
    classes: Sequence[str],
    weights: Mapping[str, np.ndarray],
    origin: Origin | None = None,
) -> None:
    """Write a checkpoint. Its arrays are the state dict, so `safetensors.torch.load_file` reads them too."""
    settings = component("model", spec.name).schema(**spec.settings).model_dump(mode="json")
    metadata = {"model": spec.name, "settings": settings, "input_shape": input_shape, "classes": classes}
    write_record(path, Record(metadata | {"origin": origin and asdict(origin)}, dict(weights)))


def load_checkpoint(path: str | Path) -> Classifier:
    """The classifier that `run` saved, in eval mode. It takes inputs in [0, 1]."""
    return open_checkpoint(Path(path))[0]


def open_checkpoint(path: Path) -> tuple[Classifier, dict[str, Any]]:
    """The classifier, and the metadata that were saved with it."""
    record = read_record(path)
    with located(path):
        if record is None or "model" not in record.metadata:
            raise InputError("damaged, or not a checkpoint that `run` wrote; other weights go with --weights")
        metadata = record.metadata
        spec = component("model", metadata["model"]).resolve(metadata["settings"])
        return restore(
            spec, tuple(metadata["input_shape"]), len(metadata["classes"]), record.arrays
        ), metadata


def input_spec_from(metadata: Mapping[str, Any]) -> InputSpec:
    origin = metadata.get("origin")
    if origin:
        scale = origin["scale"]
        parts = scale and {key: tuple(v) if isinstance(v, list) else v for key, v in scale.items()}
        origin = Origin(origin["train"], Scale(**parts) if parts else None)
    return InputSpec(
        tuple((name,) for name in metadata["classes"]), tuple(metadata["input_shape"]), origin=origin
    )
