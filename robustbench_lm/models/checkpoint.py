"""A trained classifier in one safetensors file that says how to rebuild it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic_core import to_jsonable_python
from torch import nn

from robustbench_lm.data.content import SeenExamples
from robustbench_lm.errors import InputError, located, user_code
from robustbench_lm.migration.documents import origin_as_today
from robustbench_lm.models.classifier import InputSpec, Origin, Shape, build_classifier
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks
from robustbench_lm.models.timm_adapter import PREFIX
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, read_record, write_record
from robustbench_lm.threat.columns import Schema


@dataclass(frozen=True)
class Remodelling:
    """The loss whose hooks gave a model another architecture, and what they were told."""

    loss: Spec
    labels: LabelCounts

    def apply(self, model: nn.Module, input_shape: Shape) -> nn.Module:
        """Take an untrained model through the hooks, so that it can hold the trained weights."""
        with user_code(f"the loss {self.loss.name}, when it was asked to rebuild its model"):
            hooks = LossHooks(self.loss.build())
            hooks.prepare(model, self.labels)
            return hooks.rehearse(model, torch.rand(2, *input_shape), torch.arange(2))


def restore(
    spec: Spec,
    input_shape: Shape,
    classes: int,
    weights: Mapping[str, np.ndarray],
    remodelling: Remodelling | None = None,
) -> nn.Module:
    if spec.name.startswith(PREFIX):  # its published weights would be downloaded only to be overwritten
        spec = replace(spec, settings={"pretrained": False})
    with seeded(0, "weights that are overwritten"), torch.inference_mode(False):
        model: nn.Module = build_classifier(spec, input_shape, classes)
        model = remodelling.apply(model, input_shape) if remodelling else model
    with user_code("the weights do not fit the model as its code builds it now"):
        model.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    return model.eval()


def save_checkpoint(
    path: Path,
    spec: Spec,
    input_shape: Shape,
    classes: Sequence[str],
    weights: Mapping[str, np.ndarray],
    origin: Origin | None = None,
    remodelling: Remodelling | None = None,
) -> None:
    """Write a checkpoint. Its arrays are the state dict, so `safetensors.torch.load_file` reads them too."""
    metadata = {
        "model": spec.name,
        "settings": _settings(spec),
        "input_shape": input_shape,
        "classes": classes,
    }
    if remodelling:
        loss, labels = remodelling.loss, asdict(remodelling.labels)
        metadata["remodelling"] = {"loss": loss.name, "settings": _settings(loss), "labels": labels}
    write_record(path, Record(metadata | {"origin": to_jsonable_python(origin)}, dict(weights)))


def _settings(spec: Spec) -> dict[str, Any]:
    settings = component(spec.kind, spec.name).schema(**spec.settings)
    return to_jsonable_python(settings.model_dump(), fallback=lambda array: array.tolist())


def load_checkpoint(path: str | Path) -> nn.Module:
    """The classifier that `run` saved, in eval mode. It takes inputs in [0, 1]."""
    return open_checkpoint(Path(path))[0]


def open_checkpoint(path: Path) -> tuple[nn.Module, dict[str, Any]]:
    """The classifier, and the metadata that were saved with it."""
    record = read_record(path)
    with located(path):
        if not path.is_file():
            raise InputError("no such file")
        if record is None or "model" not in record.metadata:
            raise InputError("damaged, or not a checkpoint that `run` wrote; other weights go with --weights")
        metadata, remodelling = record.metadata, None
        spec = component("model", metadata["model"]).resolve(metadata["settings"])
        if saved := metadata.get("remodelling"):
            with located("its architecture comes from a loss's plug-in, which must be loaded (--plugin)"):
                loss = component("loss", saved["loss"]).resolve(saved["settings"])
            remodelling = Remodelling(loss, LabelCounts(**saved["labels"]))
        shape, classes = tuple(metadata["input_shape"]), len(metadata["classes"])
        return restore(spec, shape, classes, record.arrays, remodelling), metadata


def input_spec_from(metadata: Mapping[str, Any]) -> InputSpec:
    origin = None
    if saved := metadata.get("origin") and origin_as_today(metadata["origin"]):
        schema = saved["schema"] and Schema.model_validate(saved["schema"])
        seen = None if saved["seen"] is None else SeenExamples(**saved["seen"])
        origin = Origin(saved["train"], schema, saved["label"], seen)
    return InputSpec(
        tuple((name,) for name in metadata["classes"]), tuple(metadata["input_shape"]), origin=origin
    )
