"""Score a model on a study's further test sets."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from robustbench_lm.config import Config
from robustbench_lm.data import Split
from robustbench_lm.data.further import FurtherFile, further_files, read_further
from robustbench_lm.data.npz import SEVERITIES
from robustbench_lm.errors import located
from robustbench_lm.results.schema import TEST_SET, Row, metric_row
from robustbench_lm.study.parts import Parts
from robustbench_lm.study.specs import Data

#: Gives the predictions and the labels of a file.
Classify = Callable[[FurtherFile], tuple[Tensor, Tensor]]


def files_of(config: Config, folder: Path) -> tuple[FurtherFile, ...]:
    found = []
    for name, path in config.evaluate.test_sets.items():
        with located(f"evaluate.test_sets.{name}"):
            found += further_files(name, folder / Path(path).expanduser())
    return tuple(found)


def read_like(file: FurtherFile, data: Data) -> Split:
    """The file's examples, read as the study's own test split is."""
    settings = data.spec.settings if data.spec.name == "files" else {}
    with located(f"evaluate.test_sets.{file.of}"):
        return read_further(file, data.load(), settings.get("label"), tuple(settings.get("ignore", ())))


def further_rows(files: Iterable[FurtherFile], classify: Classify, parts: Parts) -> list[Row]:
    """The accuracy on each file, and the means over a test set's files."""
    rows, of_set = [], defaultdict(list)
    for file in files:
        rows += (found := parts.rows(file, partial(_rows, file, classify)))
        for row in found if file.name != file.of else ():
            of_set[file.of, row["eps"]].append(row)
    # The files hold the same examples, so their mean is no surer than one of them.
    return rows + [
        metric_row(TEST_SET, fmean(row["value"] for row in each), threat=name, eps=severity, n=each[0]["n"])
        for (name, severity), each in of_set.items()
    ]


def _rows(file: FurtherFile, classify: Classify) -> list[Row]:
    prediction, y = classify(file)
    right, count = (prediction == y).double(), len(y) // SEVERITIES
    stacked = file.is_stack and torch.equal(y[:count].repeat(SEVERITIES), y)
    each = {None: right} | (dict(enumerate(right.split(count), 1)) if stacked else {})
    return [
        metric_row(TEST_SET, part.mean(), threat=file.name, eps=severity, n=count if stacked else len(y))
        for severity, part in each.items()
    ]
