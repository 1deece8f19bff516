"""A data set: its two splits and what is known of them, and loading a registered one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils import data as torch_data

from robustbench_lm.data.content import SeenExamples
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.split import Split, as_split
from robustbench_lm.errors import InputError, describe, located
from robustbench_lm.registry import Spec
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import Constraints
from robustbench_lm.threat.columns import Schema

MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class Dataset:
    """A training split, a test split, and the classes' names in label order.

    `schema` says how a table's rows became features, and `notes` tell the reader what else was done to the data.
    """

    train: Split
    test: Split
    classes: tuple[str, ...]
    schema: Schema | None = None
    notes: tuple[str, ...] = ()
    #: Which rows of a table are valid, if it is one.
    constraints: Constraints | None = None
    #: The test split as a user's file holds it.
    source: Examples | None = None
    #: Says where in a user's files a training example is.
    train_place: Callable[[int], str] | None = None
    #: A table's label column, and the digests by which a checkpoint recognises a user's examples.
    label: str | None = None
    seen: SeenExamples | None = None


def load_dataset(spec: Spec) -> Dataset:
    """Build a registered data set, which may be a plug-in's four arrays or two torch Datasets."""
    with located("dataset" if spec.name == "files" else f"data set {spec.name}"), seeded(0, "data set"):
        try:
            built = spec.build()
        except (Exception, SystemExit) as error:
            raise InputError(describe(error)) from error
        if isinstance(built, Dataset):
            return built
        match built:
            case (torch_data.Dataset() as train, torch_data.Dataset() as test):
                return from_arrays(train, None, test, None)
            case (x_train, y_train, x_test, y_test):
                return from_arrays(x_train, y_train, x_test, y_test)
        raise InputError("the factory must return (x_train, y_train, x_test, y_test), or two torch Datasets")


def from_arrays(x_train: Any, y_train: Any, x_test: Any, y_test: Any) -> Dataset:
    train, test = as_split(x_train, y_train), as_split(x_test, y_test)
    if train.input_shape != test.input_shape:
        raise InputError(f"training inputs are {train.input_shape} and test inputs {test.input_shape}")
    classes = int(train.y.max()) + 1
    if classes < 2:
        raise InputError("the training labels have only one class")
    if classes > MAX_CLASSES:
        raise InputError(f"the label {classes - 1} is beyond the limit of {MAX_CLASSES:,} classes")
    if test.y.max() >= classes:
        raise InputError(f"the test label {int(test.y.max())} is beyond the {classes} training classes")
    return Dataset(train, test, tuple(map(str, range(classes))))
