"""A CSV file as people save it: with any of four delimiters, a title above the header, and empty rows."""

import csv
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import ClassVar

from robustbench_lm.errors import InputError, unknown

_DELIMITERS = ",;\t|"
_ROWS_ABOVE_HEADER = 20
_NUMBER = re.compile(r"[-+\d.,e\s]*", re.IGNORECASE)
_ONE_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?\s?%?", re.IGNORECASE)

Row = tuple[int, list[str]]


def column_key(name: str) -> str:
    """Normalise a column's name, ignoring case, underscores and spacing."""
    return " ".join(name.replace("_", " ").split()).casefold()


@dataclass(frozen=True)
class Table(ABC):
    """Rows of text under named columns."""

    columns: tuple[str, ...]
    delimiter: str

    #: What the numbers of `rows` count, for messages.
    row_word: ClassVar[str] = "line"

    def position(self, column: str) -> int:
        keys = [column_key(name) for name in self.columns]
        if column_key(column) not in keys:
            raise unknown("column", column, self.columns)
        if keys.count(column_key(column)) > 1:
            raise InputError(f"two columns are named {column!r}")
        return keys.index(column_key(column))

    def cell(self, line: int, position: int) -> str:
        """Say where a cell is."""
        return f"{self.row_word} {line}, column {self.columns[position]!r}"

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """Each row's number, and one cell for each of `columns`."""

    @abstractmethod
    def row_names(self) -> list[str]:
        """Each row's index, as pandas and R keep it beside the columns. Empty if there is none."""


@dataclass(frozen=True)
class CsvFile(Table):
    """A CSV file with its header found. Unnamed columns before `columns`, as pandas and R write, are left out."""

    path: Path
    header_line: int
    margin: int

    def rows(self) -> Iterator[Row]:
        return ((line, cells[self.margin :]) for line, cells in self._whole_rows())

    def row_names(self) -> list[str]:
        return [cells[0] for _, cells in self._whole_rows()] if self.margin else []

    def _whole_rows(self) -> Iterator[Row]:
        end = self.margin + len(self.columns)
        for line, cells in _rows(self.path, self.delimiter):
            if line <= self.header_line:
                continue
            if len(cells) < end or any(cells[end:]):
                raise InputError(f"line {line}: {len(cells)} cells under {end} column names")
            yield line, cells[:end]


def open_csv(path: Path, column: str) -> CsvFile:
    """Find the delimiter and the header: the row with the most names, among those that name `column`."""
    tops = {mark: list(islice(_rows(path, mark), _ROWS_ABOVE_HEADER + 1)) for mark in _DELIMITERS}
    rows = [(mark, line, cells) for mark, top in tops.items() for line, cells in top]
    if not rows:
        raise InputError("the file is empty")
    naming = [row for row in rows if column_key(column) in map(column_key, row[2])]
    mark, line, cells = max(naming or rows, key=lambda row: sum(not _NUMBER.fullmatch(c) for c in row[2]))
    named = [position for position, cell in enumerate(cells) if cell]
    table = CsvFile(tuple(cells[named[0] : named[-1] + 1]), mark, path, line, named[0])
    table.position(column)
    return table


def read_cells(path: Path) -> list[Row]:
    """Read a small file that need have no header, without the columns that are empty in every row."""
    tables = [list(_rows(path, mark)) for mark in f"{_DELIMITERS} "]
    if not tables[0]:
        raise InputError("the file is empty")
    # Any other delimiter leaves the true one inside the cells, which are then no numbers.
    rows = max(tables, key=lambda rows: sum(map(bool, map(_ONE_NUMBER.fullmatch, rows[-1][1]))))
    used = sorted({position for _, cells in rows for position, cell in enumerate(cells) if cell})
    return [(line, [cells[position] for position in used if position < len(cells)]) for line, cells in rows]


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True), 1
            for cells in reader:
                if any(cells := [cell.strip() for cell in cells]):
                    yield line, cells
                line = reader.line_num + 1
    except OSError as error:
        raise InputError(error.strerror) from None
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as CSV UTF-8") from None
    except csv.Error as error:
        raise InputError(f"line {line}: {error}; is a quotation mark left open?") from None
