"""What `eval` is asked for, and the model and examples that it names, fitted to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from robustbench_lm.attacks import Target
from robustbench_lm.data import Split
from robustbench_lm.data.class_map import read_class_map
from robustbench_lm.data.class_names import is_number
from robustbench_lm.data.files import Reading, check_options
from robustbench_lm.data.images import Framing
from robustbench_lm.data.tested import Tested, named_tested, read_tested
from robustbench_lm.errors import InputError
from robustbench_lm.evaluation.borrowing import borrowed
from robustbench_lm.evaluation.protocol import default_batch_size
from robustbench_lm.models.user import UserModel, load_model
from robustbench_lm.registry import components
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Bounds, Norm

_NAMES_SHOWN = 12


@dataclass(frozen=True, kw_only=True)
class Assessment:
    """The options of `run-bench eval` that decide its result."""

    model: str
    data: str
    norm: Norm = "linf"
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

    @property
    def name(self) -> str:
        if self.weights:
            return self.weights.stem
        return Path(self.model).name.removesuffix(".safetensors").removesuffix(".pt2")

    @property
    def names_a_data_set(self) -> bool:
        """A registered name wins over a folder that is called the same, which is then written ./NAME."""
        path, names = Path(self.data), components("dataset").keys() - {"files"}
        return self.data in names or not (path.exists() or path.suffix or path.name != self.data)


@dataclass(frozen=True)
class Subject:
    """A model and test examples that fit each other. Labels are the model's outputs, called `classes`."""

    model: nn.Module
    test: Split
    tested: Tested
    classes: list[str]
    batch_size: int | None
    notes: tuple[str, ...]


def load_subject(wanted: Assessment, bounds: Bounds | None, device: torch.device) -> Subject:
    given = load_model(wanted.model, wanted.weights, weights_key=wanted.weights_key, device=device)
    tested = _tested(wanted, given, bounds)
    examples, shape = tested.examples, tested.split.input_shape
    model = given.fitted(shape, tested.scale, wanted.mean, wanted.std).to(device)
    # Memory follows the size that the network sees, not that of the small images before it.
    batch_size = default_batch_size(given.intake.shape or shape) if given.resizes(shape) else None
    folder = Path(wanted.data).is_dir() and not tested.dataset
    count = _output_count(model, tested, device, folder=folder)

    class_map = read_class_map(wanted.classes, given.intake.outputs, examples.names)
    if tested.dataset and not wanted.classes and all(is_number(name) for name, *_ in class_map.outputs):
        # A data set that is known by name has a published order, which its models follow.
        numbers = {name: number for number, name in enumerate(examples.names)}
        class_map = replace(class_map, pairs=numbers)
    assigned = class_map.assign(examples, count)
    y = torch.tensor([assigned.get(name, -1) for name in examples.names])[examples.y]
    classes = [name for name, *_ in class_map.outputs] or list(map(str, range(count)))
    for name, number in assigned.items():
        classes[number] = classes[number] if is_number(name) and class_map.outputs else name

    notes = [*given.notes, *examples.notes]
    if examples.columns and not given.intake.origin:
        notes.append(
            f"The model is given {len(examples.columns)} columns, in this order: {_some(examples.columns)}."
        )
    if folder and not class_map.outputs and not class_map.pairs and sorted(assigned) != list(assigned):
        notes.append(
            "Folder names are taken as output numbers. ImageFolder sorts 10 before 2: for a model that was "
            "trained so, list the names in that order with --classes."
        )
    if tested.unit:
        notes.append(f"Eps and margins are in {tested.unit}.")
    if not tested.dataset and any(name != str(number) for name, number in assigned.items()):
        pairs = [f"{name}={number}" for name, number in assigned.items()]
        notes.append(f"Classes and their outputs: {_some(pairs)}.")
    return Subject(
        model, Split(examples.x, y), tested, classes, wanted.batch_size or batch_size, tuple(notes)
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)


def _tested(wanted: Assessment, model: UserModel, bounds: Bounds | None) -> Tested:
    table, images = bool(wanted.label or wanted.ignore), bool(wanted.image_size or wanted.channels)
    if wanted.names_a_data_set:
        if bounds not in (None, (0, 1)):
            raise InputError(
                f"{wanted.data} lies in [0, 1], so --bounds does not apply; use --mean and --std"
            )
        if table or images or wanted.train_data:
            raise InputError(
                f"{wanted.data} names a data set, so the options for tables and folders do not apply"
            )
        return named_tested(wanted.data, wanted.data_root)
    path, own = Path(wanted.data), model.framing
    if wanted.data_root:
        raise InputError(f"--data-root is for a data set that is known by name, and {path} is none")
    check_options(path, table=table, images=images)
    if wanted.image_size and model.intake.shape and own.size != wanted.image_size:
        raise InputError(f"the model takes inputs of shape {model.intake.shape}; leave out --image-size")
    framing = Framing(wanted.channels or own.channels, wanted.image_size or own.size, own.fit)
    reading = Reading(wanted.label, wanted.ignore, framing=framing, shape=model.intake.shape)
    return read_tested(path, reading, model.intake.origin, bounds, wanted.train_data)


def _output_count(model: nn.Module, tested: Tested, device: torch.device, *, folder: bool) -> int:
    probe = tested.split.inputs(slice(2)).to(device, copy=True)
    try:
        with borrowed(model), seeded(0, "probe", device=device):
            return Target(model, probe, len(probe)).classes
    except InputError as error:
        if folder:
            raise InputError(f"{error} Say what it takes with --image-size and --channels.") from error
        if tested.examples.columns:
            raise InputError(f"{error} Leave out columns that are no features with --ignore.") from error
        raise
