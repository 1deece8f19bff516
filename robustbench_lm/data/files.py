"""A user's archive, table or folder, and the data set that `run` makes of it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from robustbench_lm.config.settings import Several
from robustbench_lm.data import table
from robustbench_lm.data.columns import Declared, Roles, suggestions
from robustbench_lm.data.dataset import Dataset, as_split
from robustbench_lm.data.examples import Examples, Part, class_key
from robustbench_lm.data.folder import read_folder
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.npz import read_archive
from robustbench_lm.data.scaling import Scale, clipped
from robustbench_lm.errors import InputError, located
from robustbench_lm.registry import register


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each kind of file takes the settings that concern it."""

    label: str | None = None
    ignore: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    image_format: ImageFormat = ImageFormat()  # noqa: RUF009  (it is frozen)
    shape: tuple[int, ...] | None = None
    text_columns: tuple[str, ...] = ()

    def like(self, examples: Examples) -> "ReadOptions":
        """The options for a second file, which must give the same inputs as `examples`."""
        shape = tuple(examples.x.shape[1:])
        return replace(
            self,
            columns=examples.columns,
            image_format=image_format_for(shape) or self.image_format,
            shape=shape,
        )


def image_format_for(shape: tuple[int, ...] | None) -> ImageFormat | None:
    """The format of images of that shape, or None unless it is that of a grey or colour image."""
    return (
        ImageFormat(shape[0], (shape[1], shape[2]))
        if shape and len(shape) == 3 and shape[0] in (1, 3)
        else None
    )


def is_table(path: Path) -> bool:
    return path.suffix.lower() in table.SUFFIXES and not path.is_dir()


def read_part(path: Path, part: Part, options: ReadOptions) -> Examples | None:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if path.is_dir():
        return read_folder(path, part, options.image_format)
    with located(path):
        if path.suffix.lower() == ".npz":
            return read_archive(path, part, options.shape)
        if not is_table(path):
            raise InputError(
                "expected an .npz archive, a .csv, .tsv or .parquet table, or a folder of images"
            )
        if part != "whole":
            return None
        opened = table.open_table(path, options.label)
        if not options.columns and (listed := table.image_column(opened, options.ignore)) is not None:
            return table.read_image_list(opened, listed, options.label, path.parent, options.image_format)
        if options.image_format.size and not options.shape:
            raise InputError("an image size is for images, and this table lists none")
        return table.read_table(opened, options.label, options.ignore, options.columns, options.text_columns)


def read_either(path: Path, part: Part, options: ReadOptions) -> tuple[Examples, bool]:
    """That part, or all the examples of a file that has no parts; and whether it was all of them."""
    found = read_part(path, part, options)
    whole = found or read_part(path, "whole", options)
    if whole is None:
        raise InputError(f"{path} has no {part} examples")
    return whole, found is None


@register.dataset("files")
def files(
    *,
    path: str,
    test: str | None = None,
    label: str | None = None,
    ignore: Several[str] = (),
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
    channels: Literal[1, 3] | None = None,
    fixed: Several[str | int] = (),
    integer: Several[str | int] = (),
    categorical: Several[Several[str | int]] = (),
) -> Dataset:
    """An .npz archive, a table or a folder of images by class. Write it as {path: FILE_OR_FOLDER}."""
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    declared = Declared(
        tuple(map(str, fixed)),
        tuple(map(str, integer)),
        tuple(tuple(map(str, group)) for group in categorical),
    )
    options = ReadOptions(label, ignore, (), ImageFormat(channels, size), text_columns=declared.text_columns)
    source = Path(path)
    check_options(source, table=bool(label or ignore), images=bool(size or channels))
    train, whole = read_either(source, "train", options)
    if whole and not test:
        if train.columns:
            with located(path):
                _check_labels(train)
        train, held = train.four_to_one()
    else:
        held = read_either(Path(test or path), "test", options.like(train))[0]
    with located(path):
        return _dataset(train, held, label, declared.roles(train, held))


def check_options(path: Path, *, table: bool, images: bool) -> None:
    """Refuse options that would have no effect on this kind of file."""
    if table and path.exists() and not is_table(path):
        raise InputError(f"`label` and `ignore` name columns of a table, and {path} is none")
    if images and path.is_file() and not is_table(path):
        raise InputError(f"an image size and channels are for a folder of images, and {path} is none")


def _check_labels(rows: Examples) -> None:
    """Refuse a label that appears once. It is a typing error or a row of totals, and could never be tested."""
    if single := [name for name, count in zip(rows.names, rows.y.bincount(), strict=True) if count == 1]:
        raise InputError(
            f"{rows.first_of(single[0])}: no other row has the label {single[0]!r}. "
            "Correct or remove the row, or name another label column."
        )


def _dataset(train: Examples, test: Examples, label: str | None, roles: Roles) -> Dataset:
    if len(train.y.unique()) < 2:
        raise InputError("the training labels have only one class")
    if train.x.shape[1:] != test.x.shape[1:]:
        raise InputError(
            f"training inputs are {tuple(train.x.shape[1:])} and test inputs {tuple(test.x.shape[1:])}"
        )
    numbers = {class_key(name): number for number, name in enumerate(train.names)}
    if strange := [name for name in test.names if class_key(name) not in numbers]:
        raise InputError(
            f"{test.first_of(strange[0])}: the test class {strange[0]!r} has no training examples"
        )
    y = torch.tensor([numbers[class_key(name)] for name in test.names])[test.y]
    x_train, x_test, scale, notes = train.x, test.x, None, tuple(dict.fromkeys(train.notes + test.notes))
    constraints, notes = None, notes + suggestions(train, roles, _as_keys)
    if (
        isinstance(x_train, Tensor)
        and isinstance(x_test, Tensor)
        and (train.columns or roles or _unscaled(x_train))
    ):
        scale = Scale.fit(x_train, train.columns, label, roles.categorical)
        if roles:
            constraints = roles.constraints(
                torch.zeros(len(scale.low)), torch.ones(len(scale.low)), scale.span
            )
        x_train, (x_test, clipping) = scale.apply(x_train), clipped(scale.apply(x_test))
        notes += clipping
    return Dataset(
        as_split(x_train, train.y),
        as_split(x_test, y),
        train.names,
        scale,
        notes,
        constraints,
        test,
        train.place,
    )


def _unscaled(x: Tensor) -> bool:
    """Whether an array holds features in units of their own, as a table does."""
    return x.ndim == 2 and x.dtype != torch.uint8 and bool(x.min() < -1e-6 or x.max() > 1 + 1e-6)


def _as_keys(declared: Declared) -> str:
    keys = (
        f"{key}: {json.dumps(names, ensure_ascii=False)}" for key, names in vars(declared).items() if names
    )
    return f"{' and '.join(keys)}, under `dataset`."
