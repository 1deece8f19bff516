"""A matrix with a row and a column for each class, from a CSV file."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from robustbench_lm.data.examples import class_key, class_number
from robustbench_lm.data.table_file import DELIMITERS, NUMBER, read_grid, read_text
from robustbench_lm.errors import InputError, located


def read_matrix(path: Path, classes: Sequence[str]) -> np.ndarray:
    """Read the matrix in the order of `classes`. A header and a first column may name its columns and rows."""
    count, rows = len(classes), _rows(path)
    above, body = rows[:-count], rows[-count:]
    widths = {len(cells) for _, cells in body}
    size = f"expected {count} rows of {count} numbers, one for each class, and at most a header and row names"
    if len(body) < count or not widths <= {count, count + 1} or len(widths) > 1:
        found = " or ".join(map(str, sorted(widths)))
        raise InputError(f"{size}; there are {len(rows)} rows, with {found} cells")
    matrix = np.array([[_number(cell, line) for cell in cells[-count:]] for line, cells in body])
    header = above[-1][1][-count:] if above and sum(map(bool, above[-1][1])) > 1 else None  # else a title
    names = [cells[0] for _, cells in body] if widths == {count + 1} else None
    with located(f"{size}. The header"):
        columns = _order(header, classes) if header else None
    with located(f"{size}. The first column"):
        lines = _order(names, classes) if names else None
    order = np.arange(count)
    return matrix[np.argsort(lines or columns or order)][:, np.argsort(columns or lines or order)]


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each line's number and cells, without the columns that are empty in every row."""
    text = read_text(path)
    grids = [read_grid(re.sub("(?m)^ +| +(?= )", "", text), mark).map(str.strip) for mark in f"{DELIMITERS} "]
    if grids[0].empty:
        raise InputError("the file is empty")
    # Any other delimiter leaves the true one inside the cells, which are then no numbers.
    grid = max(grids, key=lambda grid: sum(map(bool, map(NUMBER.fullmatch, grid.tail(1).to_numpy().flat))))
    grid = grid.loc[:, (grid != "").any()]
    lines = text.split("\n")
    rows = zip(grid.index, grid.to_numpy().tolist(), strict=True)
    # pandas pads a short row, which then ends in empty cells although its line does not end in a delimiter.
    return [(n, cells if lines[n - 1][-1] in DELIMITERS else _unpadded(cells)) for n, cells in rows]


def _unpadded(cells: list[str]) -> list[str]:
    return cells[: max(position for position, cell in enumerate(cells) if cell) + 1]


def _number(cell: str, line: int) -> float:
    with suppress(ValueError):
        return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    raise InputError(
        f"line {line}: {cell!r:.40} is not a number" if cell else f"line {line}: a cell is empty"
    )


def _order(names: list[str], classes: Sequence[str]) -> list[int] | None:
    """Each name's class. None for names that only count the rows or columns, as pandas and R write them."""
    keys = [class_key(name) for name in names]
    counting = [
        [f"{mark}{n + start}" for n in range(len(names))] for mark, start in (("", 0), ("", 1), ("v", 1))
    ]
    if keys in counting and set(keys) != set(map(class_key, classes)):
        return None
    numbers = [class_number(name, classes) for name in names]
    if len(set(numbers)) < len(classes):
        raise InputError("it does not name every class once")
    return numbers
