"""Training labels from a column of a CSV file."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robustbench_lm.errors import InputError, located, unknown


def read_labels(path: Path, column: str, classes: Sequence[str], count: int) -> np.ndarray:
    """One label for each of `count` training examples, as class numbers or names.

    Rows are in the order of the training split, unless a column `index` gives each one's position.
    """
    with located(path):
        header, rows = _read_table(path, column.strip().casefold())
        if len(rows) != count:
            raise InputError(f"there are {len(rows)} rows of labels for {count} training examples")
        by_name = {name.casefold(): number for number, name in enumerate(classes)}
        labels = np.full(count, -1, dtype=np.int64)
        for position, (line, cells) in enumerate(rows):
            with located(f"line {line}"):
                if len(cells) != len(header):
                    raise InputError(f"{len(cells)} cells under {len(header)} column names")
                row = dict(zip(header, cells, strict=True))
                if "index" in row:
                    position = _whole_number(row["index"], "index", count)
                if labels[position] >= 0:
                    raise InputError(f"index {position} appears twice")
                text = row[column.strip().casefold()]
                labels[position] = (
                    by_name[text] if text in by_name else _whole_number(text, "label", len(classes))
                )
        return labels


def _whole_number(text: str, what: str, limit: int) -> int:
    digits = text.removesuffix(".0").removesuffix(",0")
    if not digits.isdecimal() or int(digits) >= limit:
        raise InputError(f"the {what} {text!r} is not a whole number from 0 to {limit - 1}")
    return int(digits)


def _read_table(path: Path, column: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, which is the first row that names `column`, and the numbered rows under it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as CSV UTF-8") from None
    names: list[str] = []
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip().casefold() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise InputError(f"line {reader.line_num}: {error}") from None
        rows = [(line, cells) for line, cells in rows if any(cells)]
        for position, (line, cells) in enumerate(rows[:20]):
            if cells.count(column) > 1:
                raise InputError(f"line {line}: two columns are named {column!r}")
            if column in cells:
                return cells, rows[position + 1 :]
        names = max(names, *(cells for _, cells in rows[:20]), [], key=len)
    raise unknown("column", column, names)
