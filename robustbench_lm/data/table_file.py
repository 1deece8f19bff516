"""Read a CSV, Excel or Parquet file with pandas, as people save it: below a title, and with any delimiter."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np
import pandas as pd

from robustbench_lm.errors import InputError, describe, missing_extra, unknown
from robustbench_lm.threat.columns import column_key

_PARQUET = (".parquet", ".pq")
_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx", *_PARQUET)
DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ROWS_ABOVE_HEADER = 20
NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?\s?%?")


@dataclass(frozen=True)
class TableFile:
    """A file's rows under its header. The index holds the number of each one's line or row."""

    #: Cells of text as they were written, unless the file is `typed`.
    frame: pd.DataFrame
    #: The index that pandas and R keep beside the columns. Empty if there is none.
    row_names: Sequence[str]
    delimiter: str | None = None
    typed: bool = False

    def column(self, name: str) -> str:
        return find_column(name, self.frame.columns)

    def text(self, name: str) -> pd.Series:
        """That column as text without padding, which is empty where a value is missing."""
        cells = self.frame[self.column(name)]
        return cells.astype(str).mask(cells.isna(), "").str.strip()

    def place(self, number: int, column: str | None = None) -> str:
        row = f"{'line' if self.delimiter else 'row'} {number}"
        return f"{row}, column {column!r}" if column else row


def find_column(name: object, columns: pd.Index) -> Any:
    """The one of `columns` with that name, whatever its case and spacing."""
    if columns.is_unique and name in columns:
        return name
    found = [c for c in columns if c == name] or [c for c in columns if column_key(c) == column_key(name)]
    if len(found) > 1:
        raise InputError(f"two columns are named {name!r}")
    if not found:
        raise unknown("column", name, map(str, columns))
    return found[0]


def is_table(path: Path) -> bool:
    if path.is_dir():
        files = (file for file in path.rglob("[!._]*") if file.is_file())
        return next(files, path).suffix.lower() in _PARQUET
    return path.name.lower().endswith(_SUFFIXES)


def open_table(path: Path, column: str) -> TableFile:
    """Read the table whose header names `column`."""
    if path.is_dir() or path.suffix.lower() in _PARQUET:
        table = _parquet(path)
    elif path.suffix.lower() == ".xlsx":
        sheets = dict(enumerate(_sheets(path)))
        number, line = _header(sheets, column)
        table = _under_header(sheets[number], line, column, None)
    else:
        text = read_text(path)
        lines = text.split("\n")
        delimiter, line = _header({mark: _top(lines, mark) for mark in DELIMITERS}, column)
        grid = read_grid("\n".join(lines[line - 1 :]), delimiter, line)
        table = _under_header(grid, line, column, delimiter)
        _check_rows(grid, lines, delimiter)
    table.column(column)
    if table.frame.empty:
        raise InputError("there are no rows under the header")
    return table


def read_text(path: Path) -> str:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(getattr(error, "strerror", None) or "damaged, or not a gzip file") from None
    readings = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=np.inf)
    # Its own ranking would read the euro sign of valid UTF-8 as three letters of Windows-1252.
    text = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if text is None or "\0" in str(text):
        raise InputError("not text in UTF-8, UTF-16 or Windows-1252; save it as CSV UTF-8")
    return re.sub("\r+\n?", "\n", str(text))


def read_grid(text: str, delimiter: str, first_line: int = 1) -> pd.DataFrame:
    """Every cell as text, by the number of the line that its row starts on. Empty rows are left out."""
    lines = text.removesuffix("\n").split("\n")
    options = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "index_col": False}
    width = max(line.count(delimiter) for line in lines) + 1
    # The first line tells pandas how many cells to expect. A quoted cell may follow a space, as in `1, "a"`.
    content = f"{delimiter.join(map(str, range(width + 1)))}\n{text}"
    try:
        grid = pd.read_csv(
            io.StringIO(content), sep=delimiter, skipinitialspace=f'{delimiter} "' in text, **options
        )
    except pd.errors.ParserError as error:
        at = re.search(r"(?:starting at row|in line) (\d+)", str(error))
        raise InputError(
            f"{f'line {int(at[1]) + first_line - 1}: ' if at else ''}a quotation mark is left open"
        ) from None
    heights = np.ones(len(grid), dtype=int)
    if len(grid) < len(lines):
        heights += sum(cells.str.count("\n").to_numpy(int) for _, cells in grid.items())
    return _without_empty_rows(grid.set_axis(first_line + heights.cumsum() - heights))


def _without_empty_rows(grid: pd.DataFrame) -> pd.DataFrame:
    empty = grid.index
    for _, cells in grid.items():
        empty = empty[cells[empty].str.strip() == ""]
    return grid.drop(empty)


def _top(lines: list[str], delimiter: str) -> pd.DataFrame:
    """The lines that may be the header, each split by itself, since a title need not be valid CSV."""
    numbers = [number for number, line in enumerate(lines[:1000], 1) if line.strip(f"{DELIMITERS} ")]
    numbers = numbers[: _ROWS_ABOVE_HEADER + 1]
    try:
        rows = [next(csv.reader([lines[n - 1]], delimiter=delimiter, skipinitialspace=True)) for n in numbers]
    except csv.Error:
        rows, numbers = [], []
    width = max(map(len, rows), default=0)
    return pd.DataFrame([row + [""] * (width - len(row)) for row in rows], numbers, dtype=object)


def _header(grids: Mapping[Any, pd.DataFrame], column: str) -> tuple[Any, int]:
    """Which of the `grids` has the header, and where: the row with the most names, among those that name `column`."""
    tops = {key: grid.head(_ROWS_ABOVE_HEADER + 1) for key, grid in grids.items()}
    rows = [
        (key, *row)
        for key, top in tops.items()
        for row in zip(top.index, top.to_numpy().tolist(), strict=True)
    ]
    if not rows:
        raise InputError("the file is empty")

    def rank(row: tuple[Any, int, list[str]]) -> tuple[int, int]:
        cells = [cell.strip() for cell in row[2] if cell.strip()]
        return sum(not re.fullmatch(r"[-+\d.,eE\s]+", cell) for cell in cells), len(cells)

    naming = [row for row in rows if column_key(column) in map(column_key, row[2])]
    return (max(naming, key=rank) if naming else max(rows, key=lambda row: rank(row)[1]))[:2]


def _under_header(grid: pd.DataFrame, line: int, column: str, delimiter: str | None) -> TableFile:
    names, body = [cell.strip() for cell in grid.loc[line]], grid.loc[line + 1 :]
    named = [position for position, name in enumerate(names) if name]
    start, end = named[0], named[-1] + 1
    table = TableFile(body.iloc[:, start:end].set_axis(names[start:end], axis=1), (), delimiter)
    if column_key(column) not in map(column_key, names) or NUMBER.fullmatch(column):
        values = [
            n for n, cells in table.frame.items() if NUMBER.fullmatch(n) or (cells.str.strip() == n).any()
        ]
        counting = [list(map(str, range(first, first + len(named)))) for first in (0, 1)]
        if 2 * len(values) >= len(named) and values not in counting:
            raise InputError(
                f"the file has no header: {table.place(line)} holds values. Add a first row that names the columns."
            )
    for number, cells in _without_empty_rows(body.iloc[:, end:]).head(1).iterrows():
        count = end + 1 + max(position for position, cell in enumerate(cells) if cell.strip())
        raise InputError(f"{table.place(number)}: {count} cells under {end} column names")
    index = body.iloc[:, 0].str.strip().tolist() if start else []
    return TableFile(table.frame, index if any(index) else (), delimiter)


def _check_rows(grid: pd.DataFrame, lines: list[str], delimiter: str) -> None:
    """Refuse what pandas reads in silence: a short row, and rows that lie inside a stray pair of quotation marks."""
    count = max(position for position, name in enumerate(grid.iloc[0]) if name.strip()) + 1
    marks = np.array([line.count(delimiter) for line in lines])
    starts, ends = grid.index.to_numpy() - 1, np.append(grid.index[1:] - 1, len(lines))
    for row in np.flatnonzero((ends - starts > 1) | (marks[starts] < count - 1)):
        height = 1 + sum(cell.count("\n") for cell in grid.iloc[row])
        own = marks[starts[row] : starts[row] + height]
        if height > 1 and (own[:2] >= count - 1).all():
            raise InputError(
                f"line {starts[row] + 1}: a quotation mark is left open, and swallows the next rows"
            )
        if own.sum() < count - 1:
            raise InputError(f"line {starts[row] + 1}: {own.sum() + 1} cells under {count} column names")


def _sheets(path: Path) -> list[pd.DataFrame]:
    try:
        sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except Exception as error:  # openpyxl has no error class of its own
        raise InputError(f"damaged, or not an Excel file: {describe(error)}") from None
    return [_without_empty_rows(sheet.fillna("").set_axis(sheet.index + 1)) for sheet in sheets.values()]


def _parquet(path: Path) -> TableFile:
    if not find_spec("pyarrow"):
        raise missing_extra("A Parquet file", "parquet", "pyarrow")
    try:
        frame = pd.read_parquet(path)
    except (OSError, ValueError, TypeError, NotImplementedError) as error:
        raise InputError(f"damaged, or not a Parquet file: {describe(error)}") from None
    names = () if frame.index.equals(pd.RangeIndex(len(frame))) else list(map(str, frame.index))
    return TableFile(
        frame.reset_index(drop=True).rename(columns=lambda name: str(name).strip()), names, typed=True
    )
