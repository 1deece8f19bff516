"""The test examples that `eval` is given, checked and brought to the units of eps."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from robustbench_lm.data.columns import Declared, Roles, suggestions
from robustbench_lm.data.dataset import Dataset, Split, as_split, load_dataset
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.files import ReadOptions, check_options, is_table, read_either
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.scaling import Scale, clipped, range_unit
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError, located
from robustbench_lm.models.classifier import Origin
from robustbench_lm.models.user import UserModel
from robustbench_lm.registry import component
from robustbench_lm.single.options import EvalOptions
from robustbench_lm.threat import Bounds, Constraints


@dataclass(frozen=True)
class EvalData:
    """Examples whose inputs are checked and lie within `bounds`. `scale` is what brought features there."""

    examples: Examples
    bounds: Bounds = (0.0, 1.0)
    scale: Scale | None = None
    unit: str | None = None
    dataset: Dataset | None = None
    constraints: Constraints | None = None

    @property
    def split(self) -> Split:
        """With each label as its position in `examples.names`, not yet as an output of the model."""
        return Split(self.examples.x, self.examples.y)


def load_test_data(wanted: EvalOptions, model: UserModel, bounds: Bounds | None) -> EvalData:
    table, images = bool(wanted.label or wanted.ignore), bool(wanted.image_size or wanted.channels)
    if wanted.names_a_data_set:
        if bounds not in (None, (0, 1)):
            raise InputError(
                f"{wanted.data} lies in [0, 1], so --bounds does not apply; use --mean and --std"
            )
        if table or images or wanted.train_data or wanted.declared != Declared():
            raise InputError(
                f"{wanted.data} names a data set, so the options for tables and folders do not apply"
            )
        return _named_test_data(wanted.data, wanted.data_root)
    path, own = Path(wanted.data), model.image_format
    if wanted.data_root:
        raise InputError(f"--data-root is for a data set that is known by name, and {path} is none")
    check_options(path, table=table, images=images)
    if wanted.image_size and model.input_spec.shape and own.size != wanted.image_size:
        raise InputError(f"the model takes inputs of shape {model.input_spec.shape}; leave out --image-size")
    image_format = ImageFormat(wanted.channels or own.channels, wanted.image_size or own.size, own.fit)
    options = ReadOptions(
        wanted.label, wanted.ignore, (), image_format, model.input_spec.shape, wanted.declared.text_columns
    )
    return _read_test_data(path, options, model.input_spec.origin, bounds, wanted.train_data, wanted.declared)


def _named_test_data(name: str, root: Path | None) -> EvalData:
    dataset = load_dataset(component("dataset", name).resolve({"root": str(root)} if root else {}))
    examples = Examples(dataset.test.x, dataset.test.y, dataset.classes, lambda row: f"example {row}")
    return EvalData(examples, dataset=dataset)


def _read_test_data(
    path: Path,
    options: ReadOptions,
    origin: Origin | None,
    bounds: Bounds | None,
    train: Path | None,
    declared: Declared,
) -> EvalData:
    """Read the test examples. `origin` is the data that `run` trained the model on, and `train` a user's table."""
    scale = origin.scale if origin else None
    if scale:
        options = replace(options, label=options.label or scale.label, columns=scale.columns)
    if train and (scale or bounds or not (is_table(path) and is_table(train))):
        raise InputError("--train-data sets the unit of eps for a table, unless --bounds or the model does")
    training = read_either(train, "whole", options)[0] if train else None
    examples, whole = read_either(path, "test", options.like(training) if training else options)
    if bounds and (scale or isinstance(examples.x, Stream)):
        raise InputError(f"{path} is scaled to [0, 1], so --bounds does not apply")
    if training:
        with located(train):
            declared.roles(training)
    with located(path):
        roles = declared.roles(examples)
        examples = replace(examples, notes=examples.notes + suggestions(examples, roles, _as_flags))
        if scale and examples.x.shape[1:] != (len(scale.low),):
            raise InputError(f"the model takes {len(scale.low)} features, not {tuple(examples.x.shape[1:])}")
        if origin and whole:
            examples = _unseen(examples, origin)
        if scale:
            x, notes = clipped(scale.apply(examples.read()))
            examples = replace(examples, x=x, notes=examples.notes + notes)
            return _constrained(EvalData(examples, scale=scale, unit=range_unit("the training split")), roles)
        if examples.columns and not bounds:
            return _scaled(examples, training, roles)
        box = bounds or (0.0, 1.0)
        advice = (
            "If they are normalised, give the raw inputs with --mean and --std; or their range with --bounds."
        )
        checked = replace(examples, x=as_split(examples.x, examples.y, box, advice=advice).x)
        return _constrained(EvalData(checked, box), roles)


def _constrained(data: EvalData, roles: Roles) -> EvalData:
    """Add the constraints. A scaled feature's range is the training table's, or the tested one's if that is wider."""
    if not roles:
        return data
    least, most = data.examples.read().float().aminmax(dim=0)
    low, high = (0, 1) if data.scale else data.bounds
    span = data.scale.span if data.scale else ()
    return replace(data, constraints=roles.constraints(least.clamp_max(low), most.clamp_min(high), span))


def _as_flags(declared: Declared) -> str:
    lists = [("--integer", declared.integer), *(("--categorical", group) for group in declared.categorical)]
    return shlex.join(word for flag, names in lists if names for word in (flag, ",".join(names)))


def _unseen(examples: Examples, origin: Origin) -> Examples:
    """The part that `run` held out, if this is the very data that it trained on; else all of it."""
    train, test = examples.four_to_one()
    x = origin.scale.apply(train.read()) if origin.scale else train.x
    if isinstance(x, Tensor) and x.dtype != torch.uint8:
        x = x.float().clamp(0, 1)
    return test if Split(x, train.y).fingerprint == origin.train else examples


def _scaled(examples: Examples, training: Examples | None, roles: Roles) -> EvalData:
    """Scale a table for a model that takes its own values. No value is clipped: the box grows instead."""
    scale = Scale.fit((training or examples).read(), examples.columns, one_hot=roles.categorical)
    x = scale.apply(examples.read())
    unit = range_unit(
        "the training table" if training else "the tested table, as no training table was given"
    )
    bounds = (min(0.0, x.min().item()), max(1.0, x.max().item()))
    return _constrained(EvalData(replace(examples, x=x), bounds, scale, unit), roles)
