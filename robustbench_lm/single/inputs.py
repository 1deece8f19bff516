"""The options of `eval`, and the model and test examples that they name, fitted to each other."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.config import default_batch_size
from robustbench_lm.data.class_map import read_class_map
from robustbench_lm.data.columns import Declared, Roles, suggestions
from robustbench_lm.data.dataset import Dataset, Split, as_split, load_dataset
from robustbench_lm.data.examples import Examples, Layout, is_number
from robustbench_lm.data.files import ReadOptions, check_options, is_table, read_either
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.scaling import Scale, clipped, range_unit
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError, describe, located
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.models.classifier import Origin
from robustbench_lm.models.user import UserModel, load_model
from robustbench_lm.registry import component, components
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Bounds, Constraints, NormName

_NAMES_SHOWN = 12
_LAYOUT_SAMPLE = 256


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """The options of `run-bench eval` that decide its result."""

    model: str
    data: str
    norm: NormName = "linf"
    eps: tuple[float, ...] = ()
    weights: Path | None = None
    weights_key: str | None = None
    data_root: Path | None = None
    label: str | None = None
    ignore: tuple[str, ...] = ()
    train_data: Path | None = None
    classes: str | None = None
    image_size: tuple[int, int] | None = None
    channels: int | None = None
    plugins: tuple[Path, ...] = ()
    suite: tuple[str, ...] = ("standard",)
    examples: int | None = None
    margins: bool = False
    certify: bool = False
    exact_seconds: float | None = None
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bounds: tuple[float, ...] = ()
    batch_size: int | None = None
    seed: int = 0
    fixed: tuple[str, ...] = ()
    integer: tuple[str, ...] = ()
    categorical: tuple[tuple[str, ...], ...] = ()

    @property
    def declared(self) -> Declared:
        return Declared(self.fixed, self.integer, self.categorical)

    @property
    def name(self) -> str:
        if self.weights:
            return self.weights.stem
        return Path(self.model).name.removesuffix(".safetensors").removesuffix(".pt2")

    @property
    def names_a_data_set(self) -> bool:
        """Whether `data` is a registered name. That wins over a folder of the same name, which is written ./NAME."""
        path, names = Path(self.data), components("dataset").keys() - {"files"}
        return self.data in names or not (path.exists() or path.suffix or path.name != self.data)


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


@dataclass(frozen=True)
class EvalInputs:
    """A model and test examples that fit each other. Labels are the model's outputs, called `classes`."""

    model: nn.Module
    test: Split
    test_data: EvalData
    classes: list[str]
    batch_size: int | None
    notes: tuple[str, ...]


def load_inputs(wanted: EvalOptions, bounds: Bounds | None, device: torch.device) -> EvalInputs:
    """Load the model and the test examples. An archive's arrays go to the model in the layout that it takes."""
    given = load_model(wanted.model, wanted.weights, weights_key=wanted.weights_key, device=device)
    test_data = _test_data(wanted, given, bounds)
    if not (layout := test_data.examples.stored_as) or given.input_spec.shape:
        return _fitted(wanted, given, test_data, device)
    note = f"The model is given the arrays as they are stored, {layout}."
    stored = replace(given, module=_AsStored(given.module, layout), notes=(*given.notes, note))
    fitting, errors = [], []
    for model in (given, stored):
        try:
            fitting.append(_fitted(wanted, model, test_data, device))
        except InputError as error:
            errors.append(error)
    if not fitting:
        other = f" With the arrays as they are stored, {layout}: {describe(errors[1].__cause__ or errors[1])}"
        raise InputError(f"{errors[0]}{other * (str(errors[0]) != str(errors[1]))}") from errors[0]
    # A model that flattens its input runs on either, and only its accuracy tells which it was trained on.
    scores = [_accuracy(found, device) for found in fitting] if len(fitting) > 1 else [0.0]
    chosen = fitting[scores.index(max(scores))]
    if len(set(scores)) == 1:
        return chosen
    note = (
        f"The model runs on both layouts. On a sample it is {scores[0]:.1%} accurate with the channels first, "
        f"and {scores[1]:.1%} on the arrays as they are stored; the better is used."
    )
    return replace(chosen, notes=(*chosen.notes, note))


def _fitted(wanted: EvalOptions, given: UserModel, test_data: EvalData, device: torch.device) -> EvalInputs:
    examples, shape = test_data.examples, test_data.split.input_shape
    model = given.fitted(shape, test_data.scale, wanted.mean, wanted.std).to(device)
    # Memory follows the size that the network sees, not that of the small images before it.
    batch_size = default_batch_size(given.input_spec.shape or shape) if given.resizes(shape) else None
    folder = isinstance(examples.x, Stream) and not test_data.dataset
    count = _output_count(model, test_data, device, folder=folder)

    class_map = read_class_map(wanted.classes, given.input_spec.outputs, examples.names)
    if test_data.dataset and not wanted.classes and all(is_number(name) for name, *_ in class_map.outputs):
        # A data set that is known by name has a published order, which its models follow.
        numbers = {name: number for number, name in enumerate(examples.names)}
        class_map = replace(class_map, pairs=numbers)
    assigned = class_map.assign(examples, count)
    y = torch.tensor([assigned.get(name, -1) for name in examples.names])[examples.y]
    classes = [name for name, *_ in class_map.outputs] or list(map(str, range(count)))
    for name, number in assigned.items():
        classes[number] = classes[number] if is_number(name) and class_map.outputs else name

    notes = [*given.notes, *examples.notes]
    if examples.columns and not given.input_spec.origin:
        notes.append(
            f"The model is given {len(examples.columns)} columns, in this order: {_some(examples.columns)}."
        )
    if (
        folder
        and Path(wanted.data).is_dir()
        and not class_map.outputs
        and not class_map.pairs
        and sorted(assigned) != list(assigned)
    ):
        notes.append(
            "Folder names are taken as output numbers. ImageFolder sorts 10 before 2: for a model that was "
            "trained so, list the names in that order with --classes."
        )
    if test_data.unit:
        notes.append(f"Eps and margins are in {test_data.unit}.")
    if not test_data.dataset and any(name != str(number) for name, number in assigned.items()):
        pairs = [f"{name}={number}" for name, number in assigned.items()]
        notes.append(f"Classes and their outputs: {_some(pairs)}.")
    return EvalInputs(
        model, Split(examples.x, y), test_data, classes, wanted.batch_size or batch_size, tuple(notes)
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)


def _test_data(wanted: EvalOptions, model: UserModel, bounds: Bounds | None) -> EvalData:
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


def _output_count(model: nn.Module, test_data: EvalData, device: torch.device, *, folder: bool) -> int:
    probe = test_data.split.inputs(slice(2)).to(device, copy=True)
    try:
        with eval_mode(model), seeded(0, "probe", device=device):
            return Target(model, probe, len(probe)).classes
    except InputError as error:
        if folder:
            raise InputError(f"{error} Say what it takes with --image-size and --channels.") from error
        if test_data.examples.columns:
            raise InputError(f"{error} Leave out columns that are no features with --ignore.") from error
        raise


class _AsStored(nn.Module):
    """A model that takes an archive's arrays as they were stored, behind inputs that have their channels first."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout = model, layout

    def forward(self, x: Tensor) -> Any:
        return self.model(x[:, 0] if self.layout == "without channels" else x.movedim(1, 3).contiguous())


def _accuracy(inputs: EvalInputs, device: torch.device) -> float:
    sample = inputs.test.take(inputs.test.sample(_LAYOUT_SAMPLE))
    with eval_mode(inputs.model), seeded(0, "probe", device=device):
        x = sample.inputs().to(device, copy=True)
        scores = Target(
            inputs.model, x[:2], inputs.batch_size or default_batch_size(sample.input_shape)
        ).scores(x)
    return (scores.argmax(1).cpu() == sample.y).double().mean().item()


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
