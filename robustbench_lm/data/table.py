"""A table with one label column, and either features or the paths of images."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from robustbench_lm.data import images
from robustbench_lm.data.csv_file import Table, column_key, open_csv
from robustbench_lm.data.examples import Examples, class_key, in_order, is_number, merged_spellings, numbered
from robustbench_lm.data.folder import read_listed
from robustbench_lm.data.parquet_file import open_parquet
from robustbench_lm.errors import InputError, unknown

SUFFIXES = (".csv", ".tsv", ".parquet", ".pq")
MAX_CATEGORIES = 1000
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
ROW_NAMES = {"id", "index", "unnamed: 0"}
_TRUTH = {"true": 1.0, "false": 0.0}
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?")


def open_table(path: Path, label: str | None) -> Table:
    try:
        return (open_csv if path.suffix.lower() in SUFFIXES[:2] else open_parquet)(path, label or "label")
    except InputError as error:
        if label or not str(error).startswith("unknown column"):
            raise
        raise InputError(f"{error} Name the label column with --label, or `label:` in a config.") from None


def image_column(table: Table, ignore: Sequence[str]) -> int | None:
    """The position of the column that lists image files, if there is one."""
    first = next(table.rows(), (0, []))[1]
    found = [p for p, cell in enumerate(first) if Path(cell).suffix.lower() in images.SUFFIXES]
    found = [position for position in found if position not in map(table.position, ignore)]
    if len(found) > 1:
        names = " and ".join(repr(table.columns[position]) for position in found)
        raise InputError(f"the columns {names} list images. Leave out all but one with --ignore (`ignore:`).")
    return found[0] if found else None


def read_image_list(
    table: Table, position: int, label: str | None, root: Path, image_format: images.ImageFormat
) -> Examples:
    """Read the images that one column lists, by paths that are absolute or start at `root`."""
    target, files, labels = table.position(label or "label"), [], []
    for line, cells in table.rows():
        files.append(cells[position].replace("\\", "/"))
        labels.append(_label(cells[target], table.cell(line, target)))
        if not (root / files[-1]).is_file():
            raise InputError(
                f"{table.cell(line, position)}: there is no file {root / files[-1]}. Paths start at the table's folder."
            )
    return read_listed(root, files, labels, image_format)


def read_table(
    table: Table,
    label: str | None,
    ignore: Sequence[str],
    columns: Sequence[str] = (),
    text: Sequence[str] = (),
) -> Examples:
    """Read features as float64 [N, F]: the named `columns` in that order, or else all that are not ignored.

    Each column of `text` becomes, in its place, a one-hot feature `COLUMN=CATEGORY` for each of its categories in
    alphabetical order. Such names in `columns` fix the categories.
    """
    target = table.position(label or "label")
    features, notes = _features(table, target, ignore, columns)
    words: dict[int, list[str]] = {p: [] for p in features if features[p] or p in map(table.position, text)}
    numeric = [position for position in features if position not in words]
    id_column = next((p for p, name in enumerate(table.columns) if _is_id(name) and p not in features), None)
    numbers, values, labels, lines, ids = _Numbers(table), array("d"), [], [], []
    for line, cells in table.rows():
        values.extend(numbers.read(cells[position], line, position) for position in numeric)
        for position, found in words.items():
            found.append(cells[position])
        labels.append(_label(cells[target], table.cell(line, target)))
        lines.append(line)
        ids += [] if id_column is None else [cells[id_column]]
    if not lines:
        raise InputError("there are no rows under the header")
    numbers.check_decimal_mark()
    read = torch.frombuffer(values, dtype=torch.float64).view(len(lines), -1).split(1, 1) if numeric else ()
    parts, groups, names = dict(zip(numeric, read, strict=True)), {}, list[str]()
    for position, known in features.items():
        name = table.columns[position]
        if position in words:
            known, parts[position] = _one_hot(words[position], known, table, position, lines)
            notes += (f"The column {name!r} is given to the model one-hot, in {len(known)} categories.",)
            groups[name] = tuple(range(len(names), len(names) + len(known)))
        names += [f"{name}={category}" for category in known] or [name]
    x, ids = torch.cat([parts[position] for position in features], 1), ids or table.row_names()
    examples = Examples(x, *numbered(labels), lambda row: f"{table.row_word} {lines[row]}", tuple(names))
    notes += merged_spellings(labels)
    return replace(examples, notes=notes, text_columns=groups, name_of=ids.__getitem__ if ids else None)


def _is_id(name: str) -> bool:
    return column_key(name) in ROW_NAMES or column_key(name).endswith(" id")


def _features(
    table: Table, target: int, ignore: Sequence[str], columns: Sequence[str]
) -> tuple[dict[int, list[str]], tuple[str, ...]]:
    """The features' positions in the table, each with the categories that `columns` gives it; and notes."""
    features: dict[int, list[str]] = {}
    keys = set(map(column_key, table.columns))
    for name in columns:
        cuts = (found.start() for found in re.finditer("=", name) if column_key(name) not in keys)
        cut = next((cut for cut in cuts if column_key(name[:cut]) in keys), len(name))
        features.setdefault(table.position(name[:cut]), []).extend(filter(None, [name[cut + 1 :]]))
    if columns:
        return features, ()
    skipped = {target, *map(table.position, ignore)}
    left = [name for position, name in enumerate(table.columns) if position not in skipped]
    if "" in left:
        raise InputError("in the header, a column between two others has no name")
    row_names = [name for name in left if column_key(name) in ROW_NAMES]
    if not (features := {table.position(name): [] for name in left if name not in row_names}):
        raise InputError("there is no column of features beside the label")
    return features, tuple(f"The column {name!r} names the rows, so it is no feature." for name in row_names)


def _one_hot(
    cells: list[str], known: list[str], table: Table, position: int, lines: list[int]
) -> tuple[list[str], Tensor]:
    """The categories, which are `known` or else those found, and the cells as [N, categories]."""

    def place(row: int) -> str:
        return table.cell(lines[row], position)

    if "" in cells:
        raise InputError(f"{place(cells.index(''))}: the category is missing; fill it in or remove the row")
    for cell in (cell for cell in dict.fromkeys(cells) if re.search(r"[\x00-\x1f]", cell)):
        raise InputError(f"{place(cells.index(cell))}: the category {cell!r:.40} holds a control character")
    categories = known or list(in_order(cells))
    if not known and (len(categories) < 2 or categories == ["0", "1"]):
        raise InputError(
            f"{place(0)}: the column holds only {' and '.join(categories)}, so it is no column of categories. Name the "
            "columns of a one-hot group together, and declare a lone 0/1 column as integer."
        )
    if len(categories) > MAX_CATEGORIES:
        raise InputError(f"{place(0)}: the column has more categories than the limit of {MAX_CATEGORIES:,}")
    numbers = {class_key(category): number for number, category in enumerate(categories)}
    for cell in (cell for cell in dict.fromkeys(cells) if class_key(cell) not in numbers):
        raise InputError(
            f"{place(cells.index(cell))}: not seen in training: {unknown('category', cell, categories)}"
        )
    return categories, F.one_hot(
        torch.tensor([numbers[class_key(cell)] for cell in cells]), len(numbers)
    ).double()


def _label(text: str, where: str) -> str:
    if text.casefold() in _MISSING:
        raise InputError(f"{where}: the label is missing")
    if "\n" in text:
        raise InputError(f"{where}: the label runs over several lines; is a quotation mark left open?")
    if re.search(r"[\x00-\x1f]", text):
        raise InputError(f"{where}: the label {text!r:.40} holds a control character")
    if _FRACTION.fullmatch(text.casefold()) and not is_number(class_key(text)):
        raise InputError(
            f"{where}: the label {text} is a measurement, not a class; is this the right column?"
        )
    return text


@dataclass
class _Numbers:
    """Reads cells with either decimal mark, and keeps the evidence of which one the table uses."""

    table: Table
    first: dict[str, str] = field(default_factory=dict)
    certain: set[str] = field(default_factory=set)

    def read(self, text: str, line: int, position: int) -> float:
        mark = "," if "," in text else "." if "." in text else None
        try:
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = _TRUTH.get(text.casefold(), math.nan)
        if not math.isfinite(value) or "_" in text:
            raise InputError(f"{self.table.cell(line, position)}: {_fault(text)}")
        if mark and mark not in self.certain:
            self.first.setdefault(mark, f"{text} ({self.table.cell(line, position)})")
            if not _MAYBE_THOUSANDS.fullmatch(text) or (mark, self.table.delimiter) == (".", ","):
                self.certain.add(mark)
        return value

    def check_decimal_mark(self) -> None:
        if len(self.first) > 1:
            raise InputError(
                f"{self.first['.']} has a point and {self.first[',']} a comma. "
                "Save the table with one decimal mark and no thousands separators."
            )
        for mark in self.first.keys() - self.certain:
            raise InputError(
                f"{self.first[mark]} may hold decimals or thousands, and no other cell tells which. "
                "Save the table with commas between cells, decimal points and no thousands separators."
            )


def _fault(text: str) -> str:
    if text.casefold() in _MISSING:
        return "the value is missing; fill it in or remove the row"
    if not text.startswith("#") and any(map(str.isdigit, text)) and not any(map(str.isalpha, text)):
        return f"{text!r:.40} is not a plain number; save it without units or thousands separators"
    return (
        f"{text!r:.40} is not a finite number. Encode the column as numbers, name it with --categorical, or "
        "leave it out with --ignore (`categorical:` and `ignore:` in a config)."
    )
