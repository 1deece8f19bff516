"""A CSV table of numeric features and one label column."""

import math
import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from robustbench_lm.data.csv_file import CsvFile, column_key, open_csv
from robustbench_lm.data.examples import Examples, class_key, is_number, merged_spellings, numbered
from robustbench_lm.errors import InputError

SUFFIXES = (".csv", ".tsv")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
ROW_NAMES = {"id", "index", "unnamed: 0"}
_TRUTH = {"true": 1.0, "false": 0.0}
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?")


def read_table(path: Path, label: str | None, ignore: Sequence[str], columns: Sequence[str] = ()) -> Examples:
    """Features as float64 [N, F]: the named `columns` in that order, or else all that are not ignored."""
    try:
        table = open_csv(path, label or "label")
    except InputError as error:
        if label or not str(error).startswith("unknown column"):
            raise
        raise InputError(f"{error} Name the label column with --label, or `label:` in a config.") from None
    target = table.position(label or "label")
    features, notes = _features(table, target, ignore, columns)
    numbers, values, labels, lines = _Numbers(table), array("d"), [], []
    for line, cells in table.rows():
        values.extend(numbers.read(cells[position], line, position) for position in features)
        labels.append(_label(cells[target], f"line {line}, column {table.columns[target]!r}"))
        lines.append(line)
    if not lines:
        raise InputError("there are no rows under the header")
    numbers.check_decimal_mark()
    x = torch.frombuffer(values, dtype=torch.float64).view(len(lines), -1)
    names = tuple(table.columns[position] for position in features)
    return Examples(
        x, *numbered(labels), lambda row: f"line {lines[row]}", names, notes + merged_spellings(labels)
    )


def _features(
    table: CsvFile, target: int, ignore: Sequence[str], columns: Sequence[str]
) -> tuple[list[int], tuple[str, ...]]:
    if columns:
        return [table.position(name) for name in columns], ()
    skipped = {target, *map(table.position, ignore)}
    left = [name for position, name in enumerate(table.columns) if position not in skipped]
    if "" in left:
        raise InputError(f"line {table.header_line}: a column between two others has no name")
    row_names = [name for name in left if column_key(name) in ROW_NAMES]
    features = [table.position(name) for name in left if name not in row_names]
    if not features:
        raise InputError("there is no column of features beside the label")
    return features, tuple(f"The column {name!r} names the rows, so it is no feature." for name in row_names)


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

    table: CsvFile
    first: dict[str, str] = field(default_factory=dict)
    certain: set[str] = field(default_factory=set)

    def read(self, text: str, line: int, position: int) -> float:
        mark = "," if "," in text else "." if "." in text else None
        try:
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = _TRUTH.get(text.casefold(), math.nan)
        if not math.isfinite(value) or "_" in text:
            raise InputError(f"{self._where(line, position)}: {_fault(text)}")
        if mark and mark not in self.certain:
            self.first.setdefault(mark, f"{text} ({self._where(line, position)})")
            if not _MAYBE_THOUSANDS.fullmatch(text) or (mark, self.table.delimiter) == (".", ","):
                self.certain.add(mark)
        return value

    def _where(self, line: int, position: int) -> str:
        return f"line {line}, column {self.table.columns[position]!r}"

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
        f"{text!r:.40} is not a finite number. Encode the column as numbers, or leave it out with --ignore "
        "(`ignore:` in a config)."
    )
