"""A Parquet table, with its cells as the text that a CSV file of it would hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pandas as pd

from robustbench_lm.data.csv_file import Row, Table
from robustbench_lm.errors import InputError, describe, missing_extra


@dataclass(frozen=True)
class ParquetFile(Table):
    frame: pd.DataFrame

    row_word = "row"

    def rows(self) -> Iterator[Row]:
        cells = self.frame.astype(str).mask(self.frame.isna(), "")
        return (
            (row, [cell.strip() for cell in values]) for row, values in enumerate(cells.to_numpy().tolist())
        )

    def row_names(self) -> list[str]:
        index = self.frame.index
        return [] if index.equals(pd.RangeIndex(len(index))) else list(map(str, index))


def open_parquet(path: Path, column: str) -> ParquetFile:
    if not find_spec("pyarrow"):
        raise missing_extra("A Parquet file", "parquet", "pyarrow")
    try:
        frame = pd.read_parquet(path)
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"damaged, or not a Parquet file: {describe(error)}") from None
    table = ParquetFile(tuple(str(name).strip() for name in frame.columns), ",", frame)
    table.position(column)
    return table
