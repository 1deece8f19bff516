"""The examples of a table: a label column, and either features or the paths of images."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from robustbench_lm.data.cells import NO_NUMBER, with_types
from robustbench_lm.data.examples import Examples, Part, class_key, is_number, merged_spellings, numbered
from robustbench_lm.data.folder import PARTS, read_listed
from robustbench_lm.data.images import SUFFIXES, ImageFormat
from robustbench_lm.data.table_file import TableFile, open_table
from robustbench_lm.errors import InputError
from robustbench_lm.threat.columns import column_key, listed

ROW_NAMES = {"id", "index", "unnamed: 0"}
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?")
#: Accuracy is given by so many columns, each with at most so many values, which have so many rows on average.
_MOST_GROUPINGS, _MOST_GROUPS, _LEAST_GROUP = 20, 50, 3
_ID = re.compile(r"(\b|_)(?i:id)$|[a-z]I[dD]$")


@dataclass(frozen=True)
class TableOptions:
    """How to read a table, and what the user declares of its columns. A group of one name is a column of categories."""

    label: str | None = None
    ignore: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    integer: tuple[str, ...] = ()
    continuous: tuple[str, ...] = ()
    categorical: tuple[tuple[str, ...], ...] = ()
    #: The categories that the model knows, by `column_key`.
    known: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def declares(self) -> bool:
        return bool(self.fixed or self.integer or self.continuous or self.categorical)


def read_table(
    path: Path,
    part: Part,
    options: TableOptions,
    image_format: ImageFormat,
    of_images: bool | None = None,
) -> tuple[Examples, bool]:
    """That part, or all rows where no column divides them; and whether it was all of them.

    `of_images` says whether the model takes images, if that is known.
    """
    try:
        table = open_table(path, options.label or "label")
    except InputError as error:
        if options.label or not str(error).startswith("unknown column"):
            raise
        raise InputError(f"{error} Name the label column with --label, or `label:` in a config.") from None
    label = table.column(options.label or "label")
    skipped = {label, *map(table.column, options.ignore)}
    names = [name for name in table.frame.columns if name and name not in skipped]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two columns are named {twice[0]!r}")
    if "" in table.frame.columns and (table.frame[[""]] != "").any(axis=None):
        raise InputError("in the header, a column between two others has no name")
    first = {name: str(value).strip() for name, value in table.frame[names].iloc[0].items()}
    split = _split_column(table, first)
    names = [name for name in names if name != split]
    rows, notes = _rows_of(part, table, split) if split else (table.frame.index, ())
    files = [name for name in names if Path(first[name]).suffix.lower() in SUFFIXES]
    categorical = {column_key(group[0]) for group in options.categorical}
    frame, faults, as_written = with_types(table, names, options.known, categorical)
    if files and _lists_images(table, frame, files, path.parent, of_images):
        examples = _images(table, rows, files[0], label, path.parent, image_format)
        unused = [name for name in names if name != files[0]]
        notes += (f"The model gets the images alone, and not: {listed(unused)}.",) if unused else ()
    elif all(column_key(name) in ROW_NAMES for name in names):
        raise InputError("there is no column of features beside the label")
    else:
        examples = _rows(table, frame, faults, label, files).take(
            torch.tensor(table.frame.index.get_indexer(rows))
        )
    groups = _groups(
        table, rows, sorted((n for n in table.frame if n not in ("", label, split)), key=names.__contains__)
    )
    return replace(examples, notes=examples.notes + notes, as_written=as_written, groups=groups), len(
        rows
    ) == len(frame)


def _groups(table: TableFile, rows: pd.Index, names: list[str]) -> pd.DataFrame | None:
    """The first of those columns that have a few values, each in several rows on average."""
    most = min(_MOST_GROUPS, len(rows) // _LEAST_GROUP)
    few = (name for name in names if table.frame[name].ndim == 1 and _at_most(table.frame[name], most))
    found = {
        name: values
        for name in islice(few, _MOST_GROUPINGS)
        if (values := table.text(name)[rows]).nunique() > 1
    }
    return pd.DataFrame(found).reset_index(drop=True) if found else None


def _at_most(cells: pd.Series, count: int) -> bool:
    return all(part.astype(str).nunique() <= count for part in (cells[: 10 * count], cells))


def _split_column(table: TableFile, first: Mapping[str, str]) -> str | None:
    """The column that says which rows are for training and which for testing."""
    words = [word for part in PARTS.values() for word in part]
    for name in (
        name for name, cell in first.items() if cell.lower() in words or column_key(name) == "split"
    ):
        strange = (cells := table.text(name))[~cells.str.lower().isin(words)]
        if strange.empty and (cells.nunique() > 1 or column_key(name) == "split"):
            return name
        if column_key(name) == "split":
            raise InputError(
                f"{table.place(strange.index[0], name)}: {strange.iloc[0]!r:.40} is none of {', '.join(words)}. If the "
                "column does not divide the rows, rename it or leave it out with --ignore (`ignore:`)."
            )
    return None


def _rows_of(part: Part, table: TableFile, split: str) -> tuple[pd.Index, tuple[str, ...]]:
    cells = table.text(split).str.lower()
    if cells.nunique() == 1 or part == "whole":
        return cells.index, ()
    word = next((word for word in PARTS[part] if (cells == word).any()), None)
    if word is None:
        raise InputError(f"the column {split!r} marks no rows as {part}")
    rows = cells.index[cells == word]
    return rows, (
        f"The column {split!r} divides the rows: the {len(rows):,} marked {word} are the {part} set.",
    )


def _lists_images(
    table: TableFile, frame: pd.DataFrame, files: list[str], root: Path, wanted: bool | None
) -> bool:
    """Whether the examples are the images that the columns `files` list, and not the table's own rows."""
    numbers = [name for name in frame.select_dtypes("number") if not _names_rows(name)]
    if wanted is None and numbers:
        wanted = (root / table.text(files[0]).iloc[0].replace("\\", "/")).is_file()
        if wanted:
            raise InputError(
                f"the column {files[0]!r} lists images, and there are features beside it: {listed(numbers)}. Leave "
                "out the one or the others with --ignore (`ignore:`)."
            )
    if wanted is not False and len(files) > 1:
        raise InputError(
            f"the columns {' and '.join(map(repr, files))} list images. "
            "Leave out all but one with --ignore (`ignore:`)."
        )
    return wanted is not False


def _images(
    table: TableFile, rows: pd.Index, column: str, label: str, root: Path, image_format: ImageFormat
) -> Examples:
    """Read the images that one column lists, by paths that are absolute or start at `root`."""
    files = table.text(column)[rows].str.replace("\\", "/")
    for number, file in files.items():
        if not (root / file).is_file():
            raise InputError(
                f"{table.place(number, column)}: there is no file {root / file}. Paths start at the table's folder."
            )
    return read_listed(root, files.tolist(), _labels(table, label, rows), image_format)


def _rows(
    table: TableFile, frame: pd.DataFrame, faults: dict[str, str], label: str, files: list[str]
) -> Examples:
    labels, numbers = _labels(table, label, frame.index), frame.index
    named_by = next(
        (name for name in table.frame if name != label and (_names_rows(name) or name in files)), None
    )
    ids = table.text(named_by).tolist() if named_by else table.row_names
    return Examples(
        torch.empty(len(frame), 0),
        *numbered(labels),
        lambda row: table.place(numbers[row]),
        merged_spellings(labels),
        name_of=ids.__getitem__ if ids else None,
        frame=frame.reset_index(drop=True),
        faults=faults,
    )


def _names_rows(name: str) -> bool:
    return column_key(name) in ROW_NAMES or _ID.search(name) is not None


def _labels(table: TableFile, column: str, rows: pd.Index) -> list[str]:
    cells = table.text(column)[rows]
    distinct = cells.drop_duplicates()
    # Among names, NA is North America or Namibia. Among numbers it is how R writes a missing value.
    named = not all(is_number(text) for text in distinct if text.lower() not in NO_NUMBER)
    for number, text in distinct.items():
        where = table.place(number, column)
        if text.lower() in (NO_NUMBER - {"na", "none"} if named else NO_NUMBER):
            raise InputError(f"{where}: the label is missing")
        if "\n" in text:
            raise InputError(f"{where}: the label runs over several lines; is a quotation mark left open?")
        if re.search(r"[\x00-\x1f]", text):
            raise InputError(f"{where}: the label {text!r:.40} holds a control character")
        if _FRACTION.fullmatch(text.casefold()) and not is_number(class_key(text)):
            raise InputError(
                f"{where}: the label {text} is a measurement, not a class; is this the right column?"
            )
    return cells.tolist()
