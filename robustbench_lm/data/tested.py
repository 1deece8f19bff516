"""The examples on which `eval` tests a model, read as that model needs them."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from robustbench_lm.data.dataset import Dataset, Split, as_split, load_dataset
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.files import Reading, is_table, read_either
from robustbench_lm.data.intake import Origin
from robustbench_lm.data.scaling import Scale, clipped, range_unit
from robustbench_lm.errors import InputError, located
from robustbench_lm.registry import component
from robustbench_lm.threat import Bounds


@dataclass(frozen=True)
class Tested:
    """Examples whose inputs are checked and lie within `bounds`. `scale` is what brought features there."""

    examples: Examples
    bounds: Bounds = (0.0, 1.0)
    scale: Scale | None = None
    unit: str | None = None
    dataset: Dataset | None = None

    @property
    def split(self) -> Split:
        """With each label as its position in `examples.names`, not yet as an output of the model."""
        return Split(self.examples.x, self.examples.y)


def named_tested(name: str, root: Path | None) -> Tested:
    dataset = load_dataset(component("dataset", name).resolve({"root": str(root)} if root else {}))
    examples = Examples(dataset.test.x, dataset.test.y, dataset.classes, lambda row: f"example {row}")
    return Tested(examples, dataset=dataset)


def read_tested(
    path: Path, reading: Reading, origin: Origin | None, bounds: Bounds | None, train: Path | None
) -> Tested:
    """`origin` is the data that the model was trained on, and `train` a table that the user says it was."""
    scale = origin.scale if origin else None
    if scale:
        reading = replace(reading, label=reading.label or scale.label, columns=scale.columns)
    if train and (scale or bounds or not (is_table(path) and is_table(train))):
        raise InputError("--train-data sets the unit of eps for a table, unless --bounds or the model does")
    if bounds and (scale or path.is_dir()):
        raise InputError(f"{path} is scaled to [0, 1], so --bounds does not apply")
    training = read_either(train, "whole", reading)[0] if train else None
    examples, whole = read_either(path, "test", reading.like(training) if training else reading)
    with located(path):
        if scale and examples.x.shape[1:] != (len(scale.low),):
            raise InputError(f"the model takes {len(scale.low)} features, not {tuple(examples.x.shape[1:])}")
        if origin and whole:
            examples = _unseen(examples, origin)
        if scale:
            x, notes = clipped(scale.apply(_tensor(examples)))
            examples = replace(examples, x=x, notes=examples.notes + notes)
            return Tested(examples, scale=scale, unit=range_unit("the training split"))
        if examples.columns and not bounds:
            return _scaled(examples, training)
        box = bounds or (0.0, 1.0)
        return Tested(replace(examples, x=as_split(examples.x, examples.y, box).x), box)


def _tensor(examples: Examples) -> Tensor:
    return examples.x if isinstance(examples.x, Tensor) else examples.x.read()


def _unseen(examples: Examples, origin: Origin) -> Examples:
    """The part that `run` held out, if this is the very data that it trained on; else all of it."""
    train, test = examples.four_to_one()
    x = origin.scale.apply(_tensor(train)) if origin.scale else train.x
    if isinstance(x, Tensor) and x.dtype != torch.uint8:
        x = x.float().clamp(0, 1)
    return test if Split(x, train.y).fingerprint == origin.train else examples


def _scaled(examples: Examples, training: Examples | None) -> Tested:
    """For a model that takes the table's own values. It must see them unchanged, so the box grows instead."""
    scale = Scale.fit(_tensor(training or examples), examples.columns)
    x = scale.apply(_tensor(examples))
    unit = range_unit(
        "the training table" if training else "the tested table, as no training table was given"
    )
    bounds = (min(0.0, x.min().item()), max(1.0, x.max().item()))
    return Tested(replace(examples, x=x), bounds, scale, unit)
