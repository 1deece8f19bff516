"""Training labels from a column of a CSV file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robustbench_lm.data.csv_file import column_key, open_csv
from robustbench_lm.data.examples import class_key, is_number
from robustbench_lm.errors import InputError, located


def read_labels(path: Path, column: str, classes: Sequence[str], count: int) -> np.ndarray:
    """One label for each of `count` training examples, as class numbers or names.

    Rows are in the order of the training split, unless a column `index` gives each one's position.
    """
    with located(path):
        table = open_csv(path, column)
        rows, label = list(table.rows()), table.position(column)
        index = table.position("index") if "index" in map(column_key, table.columns) else None
        if len(rows) != count:
            raise InputError(f"there are {len(rows)} rows of labels for {count} training examples")
        by_name = {class_key(name): number for number, name in enumerate(classes)}
        # Where the classes are called 1, 2 and 3, a 0 is a mistake and not the first of them.
        by_number = not all(map(is_number, by_name))
        labels = np.full(count, -1, dtype=np.int64)
        for position, (line, cells) in enumerate(rows):
            with located(f"line {line}"):
                if index is not None:
                    position = _whole_number(cells[index], "index", count)
                if labels[position] >= 0:
                    raise InputError(f"index {position} appears twice")
                key = class_key(cells[label])
                if key not in by_name and not (by_number and is_number(key)):
                    raise InputError(f"the label {cells[label]!r} is none of the {len(classes)} classes")
                labels[position] = (
                    by_name[key] if key in by_name else _whole_number(key, "label", len(classes))
                )
        return labels


def _whole_number(text: str, what: str, limit: int) -> int:
    digits = class_key(text)
    if not digits.isdecimal() or int(digits) >= limit:
        raise InputError(f"the {what} {text!r} is not a whole number from 0 to {limit - 1}")
    return int(digits)
