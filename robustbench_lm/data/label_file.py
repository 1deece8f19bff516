"""Training labels from a column of a CSV file."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from robustbench_lm.data.examples import class_key, class_number
from robustbench_lm.data.table import ROW_NAMES
from robustbench_lm.data.table_file import open_table
from robustbench_lm.errors import InputError, located
from robustbench_lm.threat.columns import column_key


def read_labels(
    path: Path, column: str, classes: Sequence[str], true: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Read a label, as a class's number or name, for each of the training examples, whose own labels are `true`.

    Rows are in the order of the training split, unless a column `index` gives each one's position. Another
    column that numbers the rows, such as pandas's unnamed one, is followed if that agrees better with `true`.
    Returns the labels, and notes for the reader.
    """
    with located(path):
        table = open_table(path, column)
        rows, count = table.text(column), len(true)
        if len(rows) != count:
            raise InputError(f"there are {len(rows)} rows of labels for {count} training examples")
        keys = [column_key(name) for name in table.frame]
        indices = table.text("index").tolist() if "index" in keys else None
        labels, known = np.full(count, -1, dtype=np.int64), dict[str, int]()
        for position, (line, text) in enumerate(rows.items()):
            with located(table.place(line)):
                if indices:
                    position = _index(indices[position], count)
                if labels[position] >= 0:
                    raise InputError(f"index {position} appears twice")
                if text not in known:
                    with located("the label"):
                        known[text] = class_number(text, classes)
                labels[position] = known[text]
        numberings = [table.row_names, *(table.text(key).tolist() for key in keys if key in ROW_NAMES)]
    notes = []
    for order in () if "index" in keys else filter(_is_shuffled, map(_positions, numberings)):
        if ((reordered := labels[order.argsort()]) == true).sum() > (labels == true).sum():
            labels, notes = (
                reordered,
                [f"The rows of {path.name} are shuffled, and were put in the order of their numbers."],
            )
            break
    shares = [np.bincount(side, minlength=len(classes)) / count for side in (labels, true)]
    agreement, chance = (labels == true).mean(), float(shares[0] @ shares[1])
    if agreement < 1 and agreement <= chance + 3 * math.sqrt(chance * (1 - chance) / count):
        notes.append(
            f"The column {column!r} of {path.name} agrees with the data's own labels on {agreement:.1%} of the rows, "
            f"and chance is {chance:.1%}. Check the order of its rows, and how its classes are numbered."
        )
    return labels, notes


def _positions(cells: Sequence[str]) -> np.ndarray:
    """The row numbers from 0, whether they were counted from 0 or from 1. Empty unless all are whole numbers."""
    if not (cells and all(cell.isdecimal() and len(cell) < 18 for cell in cells)):
        return np.arange(0)
    numbers = np.array(list(map(int, cells)))
    return numbers - (numbers.min() == 1)


def _is_shuffled(order: np.ndarray) -> bool:
    return bool((np.sort(order) == np.arange(len(order))).all() and (np.diff(order) < 0).any())


def _index(text: str, count: int) -> int:
    digits = class_key(text)
    if not digits.isdecimal() or int(digits) >= count:
        raise InputError(f"the index {text!r} is not a whole number from 0 to {count - 1}")
    return int(digits)
