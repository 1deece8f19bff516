"""Give columns of text the types that `pandas.read_csv` would, with decimal commas too, and spot those in doubt."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm.data.table_file import TableFile
from robustbench_lm.errors import InputError
from robustbench_lm.threat.columns import column_key

#: What pandas reads as a missing value. Among numbers, so is any other case of these, and a question mark.
_MISSING = {
    "",
    "NA",
    "N/A",
    "n/a",
    "#N/A",
    "#NA",
    "<NA>",
    "NaN",
    "nan",
    "-nan",
    "-NaN",
    "NULL",
    "null",
    "None",
}
NO_NUMBER = {*map(str.lower, _MISSING), "?"}
_MAYBE_THOUSANDS = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
#: A number as a spreadsheet may show it: with a currency, a percent sign, brackets or thousands separators.
_FORMATTED = re.compile(r"['(]?[-+]?[$€£¥]?\s?[-+]?\d[\d.,'\u2019\s]*[%$€£¥)-]?")


def with_types(
    table: TableFile, names: Sequence[str], known: Mapping[str, Sequence[Any]], categorical: Collection[str]
) -> tuple[pd.DataFrame, dict[str, str], dict[str, dict[str, str]]]:
    """The columns `names` as numbers, booleans or text, with the `faults` and the `as_written` of `Examples`.

    `known` holds the categories that the model knows, by `column_key`, and their spelling wins. In a column that the
    user declared `categorical`, NA is a category.
    """
    if table.typed:
        return table.frame[list(names)], {}, {}
    columns, faults, as_written, marks = {}, {}, {}, _DecimalMarks(table.delimiter)
    for name in names:
        codes, distinct = table.frame[name].factorize()
        cells = _trimmed(distinct)

        def place(position: int, name: str = name, codes: np.ndarray = codes) -> str:
            return table.place(table.frame.index[np.argmax(codes == position)], name)

        named = [category for category in known.get(column_key(name), ()) if isinstance(category, str)]
        texts = named or [category for category in known.get("", ()) if isinstance(category, str)]
        spelt = dict(zip(_trimmed(texts), texts, strict=True))
        present = cells[~cells.str.lower().isin(NO_NUMBER)]
        plain = present.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
        numbers = pd.to_numeric(plain, errors="coerce")
        if not named and numbers.notna().all():
            marks.note(present, place)
            # Python's own conversion is exact in the last digit, and that of `to_numeric` is not.
            values = numbers if numbers.dtype.kind in "iu" else plain.astype(object).astype(float)
        elif not named and present.str.lower().isin(["true", "false"]).all():
            values = present.str.lower() == "true"
        else:
            absent = {""} if column_key(name) in categorical and not named else _MISSING - spelt.keys()
            exact = distinct.isin(texts)
            values = pd.Series(distinct).where(exact, cells.map(lambda c, spelt=spelt: spelt.get(c, c)))
            values = values[~cells.isin(absent)]
            if not named and (fault := _fault(present, numbers.notna(), len(codes), place)):
                faults[name] = fault
            padded = {new: distinct[at] for at, new in values.items() if new != distinct[at]}
            if padded and values.is_unique and not values.isin(texts).any():
                as_written[name] = padded
        columns[name] = values.reindex(cells.index).take(codes).set_axis(table.frame.index)
    marks.check()
    return pd.DataFrame(columns, table.frame.index), faults, as_written


def _trimmed(texts: Sequence[str]) -> pd.Series:
    """Without padding, and with accents joined to their letters, which macOS stores apart."""
    return pd.Series(texts, dtype=str).str.strip().str.normalize("NFC")


def _fault(cells: pd.Series, plain: pd.Series, rows: int, place: Callable[[int], str]) -> str | None:
    """Say which of the distinct `cells` keeps a column from being one of numbers, if it seems meant as one."""
    words = cells[~plain & ~cells.map(_FORMATTED.fullmatch).astype(bool)]
    if words.empty:
        first = cells.index[~plain][0]
        return f"{place(first)}: {cells[first]!r:.40} is not a plain number; remove its units and separators."
    if len(words) <= max(1, len(cells) / 10) and len(cells) - len(words) > min(10, rows / 2):
        return f"{place(words.index[0])}: {words.iloc[0]!r:.40} is not a number; leave the cell empty if it is missing."
    return None


@dataclass
class _DecimalMarks:
    """The evidence of which decimal mark a table uses."""

    delimiter: str | None
    first: dict[str, str] = field(default_factory=dict)
    certain: set[str] = field(default_factory=set)

    def note(self, cells: pd.Series, place: Callable[[int], str]) -> None:
        for mark in {".", ","} - self.certain:
            if len(marked := cells[cells.str.contains(mark, regex=False)]):
                self.first.setdefault(mark, f"{marked.iloc[0]} ({place(marked.index[0])})")
                usual = mark == "." and self.delimiter in (",", None)
                if usual or not marked.str.fullmatch(_MAYBE_THOUSANDS).all():
                    self.certain.add(mark)

    def check(self) -> None:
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
