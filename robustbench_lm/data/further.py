"""Further test sets: the files behind a name, and their examples as those of a study's data set."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from robustbench_lm.data.columns import as_trained
from robustbench_lm.data.dataset import Dataset
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import class_key
from robustbench_lm.data.files import ReadOptions, image_format_for, read_either
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.npz import LABELS
from robustbench_lm.data.split import Split, as_split
from robustbench_lm.data.table import TableOptions
from robustbench_lm.dependencies import file_digest
from robustbench_lm.errors import InputError, located
from robustbench_lm.store import content_key
from robustbench_lm.threat import NORMS


@dataclass(frozen=True)
class FurtherFile:
    """One file or folder of the test set `of`. Where that has several, `name` is `of/STEM`."""

    of: str
    name: str
    fingerprint: str
    path: Path = field(compare=False)

    @property
    def is_stack(self) -> bool:
        """Whether it may hold several severities."""
        return self.path.suffix.lower() == ".npy"


def further_files(name: str, path: Path) -> list[FurtherFile]:
    """The one file or folder of a test set, or each array in a folder that has a `labels.npy`."""
    if name in NORMS or "/" in name or ":" in name:
        raise InputError("a test set's name has no / or :, and is not a norm's")
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    arrays = sorted(
        file for file in path.glob("*.npy") if file.name != LABELS and not file.name.startswith(".")
    )
    if not arrays:
        return [FurtherFile(name, name, _fingerprint(path), path)]
    return [FurtherFile(name, f"{name}/{file.stem}", _fingerprint(file), file) for file in arrays]


def _fingerprint(path: Path) -> str:
    if path.suffix.lower() == ".npy" and path.with_name(LABELS).is_file():
        return content_key(file_digest(str(path)), file_digest(str(path.with_name(LABELS))))
    files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    return content_key([(file.relative_to(path).as_posix(), file_digest(str(file))) for file in files])


def read_further(file: FurtherFile, dataset: Dataset, label: str | None, ignore: tuple[str, ...]) -> Split:
    """The file's examples, as inputs and classes of the data set."""
    shape, table = dataset.test.input_shape, TableOptions(label, ignore)
    options = ReadOptions(table, image_format_for(shape) or ImageFormat(), shape, of_images=len(shape) == 3)
    read = read_either(file.path, "test", options.like(dataset.source) if dataset.source else options)[0]
    with located(file.path):
        numbers = {class_key(name): number for number, name in enumerate(dataset.classes)}
        if not any(key.isdecimal() for key in numbers) and not dataset.source:  # which has a published order
            numbers |= {str(number): number for number in numbers.values()}
        for name in (name for name in read.names if class_key(name) not in numbers):
            raise InputError(f"{read.first_of(name)}: the data set has no class {name!r}")
        y = torch.tensor([numbers[class_key(name)] for name in read.names])[read.y]
        if schema := dataset.schema:
            read = replace(read, frame=as_trained(read.as_table(), schema))
            return Split(Encoding(schema, read.rows).features(), y)
        if tuple(read.x.shape[1:]) != shape:
            raise InputError(f"its inputs are {tuple(read.x.shape[1:])}, and those of the data set {shape}")
        return as_split(read.x, y)
