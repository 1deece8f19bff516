"""A user's archive, table or folder, and the data set that `run` makes of it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from robustbench_lm.config.settings import KEYED_IF_SET, Several
from robustbench_lm.data.columns import as_trained, infer_schema, is_numeric
from robustbench_lm.data.content import SeenExamples
from robustbench_lm.data.dataset import Dataset
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import Examples, Part, class_key
from robustbench_lm.data.folder import read_folder
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.npz import read_archive
from robustbench_lm.data.split import Split, as_split
from robustbench_lm.data.table import TableOptions, read_table
from robustbench_lm.data.table_file import is_table
from robustbench_lm.errors import InputError, located
from robustbench_lm.registry import register
from robustbench_lm.threat.columns import Column, Schema, column_key


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. Each kind of file takes the settings that concern it."""

    table: TableOptions = field(default_factory=TableOptions)
    image_format: ImageFormat = field(default_factory=ImageFormat)
    shape: tuple[int, ...] | None = None
    #: Whether the examples are images, where a table has both a column of files and features.
    of_images: bool | None = None

    def like(self, examples: Examples) -> "ReadOptions":
        """The options for a second file, which must give the same inputs as `examples`."""
        if examples.frame is not None:
            texts = {
                column_key(n): v.dropna().unique() for n, v in examples.frame.items() if not is_numeric(v)
            }
            return replace(
                self, table=replace(self.table, known=texts | dict(self.table.known)), of_images=False
            )
        shape = tuple(examples.x.shape[1:])
        image_format = image_format_for(shape) or self.image_format
        return replace(self, image_format=image_format, shape=shape, of_images=len(shape) == 3)


def image_format_for(shape: tuple[int, ...] | None) -> ImageFormat | None:
    """The format of images of that shape, or None unless it is that of a grey or colour image."""
    return (
        ImageFormat(shape[0], (shape[1], shape[2]))
        if shape and len(shape) == 3 and shape[0] in (1, 3)
        else None
    )


def read_either(path: Path, part: Part, options: ReadOptions) -> tuple[Examples, bool]:
    """That part, or all the examples of a file that has no parts; and whether it was all of them."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if is_table(path):
        with located(path):
            of_images = True if options.image_format != ImageFormat() else options.of_images
            examples, whole = read_table(path, part, options.table, options.image_format, of_images)
            if examples.frame is not None and options.image_format.size and not options.shape:
                raise InputError("an image size is for images, and this table lists none")
        return examples, whole
    found = _read_part(path, part, options)
    examples_found = found or _read_part(path, "whole", options)
    if examples_found is None:
        raise InputError(f"{path} has no {part} examples")
    return examples_found, found is None


def _read_part(path: Path, part: Part, options: ReadOptions) -> Examples | None:
    if path.is_dir():
        return read_folder(path, part, options.image_format)
    with located(path):
        if path.suffix.lower() not in (".npz", ".npy"):
            raise InputError(
                "expected an .npz archive, a .csv, .tsv, .csv.gz, .xlsx or .parquet table, or a folder of images"
            )
        return read_archive(path, part, options.shape)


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
    continuous: Annotated[Several[str | int], KEYED_IF_SET] = (),
) -> Dataset:
    """An .npz archive, a table or a folder of images by class. Write it as {path: FILE_OR_FOLDER}."""
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    declared = TableOptions(
        label,
        tuple(ignore),
        tuple(map(str, fixed)),
        tuple(map(str, integer)),
        tuple(map(str, continuous)),
        tuple(tuple(map(str, group)) for group in categorical),
    )
    options, source = ReadOptions(declared, ImageFormat(channels, size)), Path(path)
    check_options(source, table=bool(label or ignore), images=bool(size or channels))
    read, whole = read_either(source, "train", options)
    held = None if whole and not test else read_either(Path(test or path), "test", options.like(read))[0]
    with located(path):
        if read.frame is not None and held is None:
            _check_labels(read)
        if declared.declares or (isinstance(read.x, Tensor) and read.frame is None and _unscaled(read.x)):
            read, held = read.as_table(), held and held.as_table()
        train, held, rows = (read, held, read) if held else (*read.four_to_one(), read)
        return _dataset(train, held, None if train.frame is None else _schema(train, rows, declared), label)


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


def _schema(train: Examples, rows: Examples, declared: TableOptions) -> Schema:
    """The schema of the `rows` in the training file, with the ranges and the means of the training split."""
    found = infer_schema(rows, declared)
    ranges = infer_schema(train, replace(declared, fixed=tuple(train.rows)), by_values=False)
    schema = found.with_columns(
        _for_training(c, own) for c, own in zip(found.columns, ranges.columns, strict=True)
    )
    encoding = Encoding(schema, train.rows)
    fills = {}
    for (column, at), values in zip(encoding.placed, encoding.values.T, strict=True):
        values = values[np.isfinite(values)]
        if column.categories:
            fills[column.name] = np.bincount(values.astype(int), minlength=len(at)) / max(1, len(values))
        else:
            fills[column.name] = np.array([values.mean() - (column.low or 0) if len(values) else 0]) / (
                column.span or 1
            )
    return schema.with_columns(
        c.but(fill=tuple(fills[c.name].tolist())) if c.width else c for c in schema.columns
    )


def _for_training(column: Column, in_training: Column) -> Column:
    if column.is_number:
        return column.but(low=in_training.low, span=in_training.span)
    # Text is sorted whatever its case, on which the keys of trainings depend.
    texts = all(isinstance(category, str) for category in column.categories)
    return column.but(categories=tuple(sorted(column.categories, key=class_key))) if texts else column


def _dataset(train: Examples, test: Examples, schema: Schema | None, label: str | None) -> Dataset:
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
    notes, constraints = tuple(dict.fromkeys(train.notes + test.notes)), None
    if schema:
        test = replace(test, frame=as_trained(test.as_table(), schema))
        parts = [Encoding(schema, part.rows) for part in (train, test)]
        splits, constraints = (
            (Split(parts[0].features(), train.y), Split(parts[1].features(), y)),
            parts[1].constraints(numbered=False),
        )
        if missing := sum(int((~np.isfinite(part.values)).sum()) for part in parts):
            notes += (
                f"{missing:,} values are missing, or are categories that training lacks. They are filled with the "
                "training split's means, and attacks leave them so.",
            )
    else:
        splits = as_split(train.x, train.y), as_split(test.x, y)
    # An image's place is its whole path, which no output may hold.
    place = train.name_of if train.name_of and train.frame is None else train.place
    seen = SeenExamples.of(train, test, schema)
    return Dataset(*splits, train.names, schema, notes, constraints, test, place, label, seen)


def _unscaled(x: Tensor) -> bool:
    """Whether an array holds features in units of their own, as a table does."""
    return x.ndim == 2 and x.dtype != torch.uint8 and bool(x.min() < -1e-6 or x.max() > 1 + 1e-6)
