"""A run's tables as CSV text, safe to open in a spreadsheet and without absolute paths."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pandas as pd

from robustbench_lm.errors import InputError, describe
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.results.schema import (
    COLUMNS,
    TEXT_COLUMNS,
    TRIAL,
    WHOLE_COLUMNS,
    Row,
    first_columns,
    table,
)

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def to_csv(frame: pd.DataFrame, *, header: bool = True) -> bytes:
    return _map_text(frame, _escape).to_csv(index=False, header=header, lineterminator="\n").encode()


def text_as_csv(header: Sequence[str], rows: Iterable[Sequence[str]]) -> bytes:
    return (
        pd.DataFrame([list(map(_escape, row)) for row in (header, *rows)])
        .to_csv(index=False, header=False)
        .encode()
    )


def from_csv(content: bytes, name: str, path: Path) -> pd.DataFrame:
    """Parse the table `name`, given the content of its file `path`."""
    try:
        # Read as text, because not every pandas parses a float back to the very number that was written.
        frame = pd.read_csv(
            io.BytesIO(content),
            compression="gzip" if path.suffix == ".gz" else None,
            dtype=object,
            keep_default_na=False,
            na_values=[""],
        )
        if missing := [column for column in first_columns(name) if column not in frame]:
            raise InputError(f"it has no column {missing[0]!r}; was it saved again by a spreadsheet?")
        numbers = {c: pd.to_numeric(frame[c]) for c in WHOLE_COLUMNS & set(frame)}
        return table(name, _map_text(frame, _unescape).assign(**numbers))
    except (ValueError, TypeError, OSError, EOFError, OverflowError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {describe(error)}") from None


def pack_training_examples(trials: Iterable[tuple[Row, pd.DataFrame]]) -> bytes:
    """Make the content of training_examples.csv.gz from each trial's labels and rows. Empty without any.

    A study has millions of rows, so they are compressed a trial at a time and the labels are formatted once.
    """
    columns, content, empty = COLUMNS["training_examples"], io.BytesIO(), True
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=3, mtime=0) as file:
        file.write(to_csv(table("training_examples")))
        for labels, rows in trials:
            start = _line_start(labels)
            lines = to_csv(rows.reindex(columns=columns[len(TRIAL) :]), header=False)
            file.write(start + lines[:-1].replace(b"\n", b"\n" + start) + b"\n")
            empty = False
    return b"" if empty else content.getvalue()


def unpack_training_examples(content: bytes, trials: Iterable[Row]) -> pd.DataFrame:
    """The rows of those trials in the content of training_examples.csv.gz. The others are not parsed."""
    name, starts = "training_examples", tuple(map(_line_start, trials))
    if not content:
        return table(name)
    try:
        with io.BufferedReader(gzip.GzipFile(fileobj=io.BytesIO(content))) as file:
            lines = [file.readline(), *(line for line in file if line.startswith(starts))]
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}.csv.gz is damaged: {describe(error)}") from None
    return from_csv(b"".join(lines), name, Path(f"{name}.csv"))


def _line_start(trial: Row) -> bytes:
    return to_csv(table("training_examples", [trial])[TRIAL], header=False)[:-1] + b","


def _escape(text: str) -> str:
    text = without_absolute_paths(text)
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape(text: str) -> str:
    return text.removeprefix("'") if _FORMULA.match(text) else text


def _map_text(frame: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    changed = {}
    for column in (column for column in frame if column in TEXT_COLUMNS):
        new = {text: change(text) for text in frame[column].unique() if isinstance(text, str)}
        if list(new) != list(new.values()):
            changed[column] = frame[column].map(new)
    return frame.assign(**changed)
