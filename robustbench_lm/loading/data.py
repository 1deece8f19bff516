"""Read and check the test examples of a loaded model."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from robustbench_lm.data.columns import advice_to_declare, as_trained, undeclared
from robustbench_lm.data.dataset import Dataset, load_dataset
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.files import ReadOptions, check_options, read_either
from robustbench_lm.data.images import ImageFormat
from robustbench_lm.data.split import Split, as_floats, as_split
from robustbench_lm.data.stream import Stream
from robustbench_lm.data.table_file import is_table
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation.tables import TableSetup, wants_own_values
from robustbench_lm.loading.options import EvalOptions
from robustbench_lm.migration.examples import seen_by_fingerprint
from robustbench_lm.models.table_input import Container
from robustbench_lm.models.table_model import feature_names, known_categories
from robustbench_lm.models.user import UserModel
from robustbench_lm.registry import component
from robustbench_lm.threat import Bounds

_ADVICE = "If they are normalised, give the raw inputs with --mean and --std; or their range with --bounds."
_UNRECOGNISED = (
    "This checkpoint is too old to recognise single training examples, so any among these are tested too. If `run` "
    "trained it on your own file, repeat that run to write it anew."
)


@dataclass(frozen=True)
class EvalData:
    """Examples whose inputs lie within `bounds`; or the rows of a table, which wait to be encoded by its `setup`."""

    examples: Examples
    bounds: Bounds = (0.0, 1.0)
    dataset: Dataset | None = None
    setup: TableSetup | None = None

    @property
    def split(self) -> Split:
        """With each label as its position in `examples.names`, not yet as an output of the model."""
        return Split(self.examples.x, self.examples.y)


def load_test_data(
    wanted: EvalOptions, model: UserModel, bounds: Bounds | None, dataset: Dataset | None
) -> EvalData:
    """Read the examples as the model takes them. With a study's `dataset`, they are those of its test split."""
    if dataset and not wanted.train_data:
        return _test_split(dataset)
    table, images = bool(wanted.label or wanted.ignore), bool(wanted.image_size or wanted.channels)
    if wanted.names_a_data_set:
        if bounds not in (None, (0, 1)):
            raise InputError(
                f"{wanted.data} lies in [0, 1], so --bounds does not apply; use --mean and --std"
            )
        if table or images or wanted.train_data or wanted.declared.declares:
            raise InputError(
                f"{wanted.data} names a data set, so the options for tables and folders do not apply"
            )
        root = {"root": str(wanted.data_root)} if wanted.data_root else {}
        return _test_split(load_dataset(component("dataset", wanted.data).resolve(root)))
    path, own, origin = Path(wanted.data), model.image_format, model.input_spec.origin
    if wanted.data_root:
        raise InputError(f"--data-root is for a data set that is known by name, and {path} is none")
    check_options(path, table=table, images=images)
    if wanted.image_size and model.input_spec.shape and own.size != wanted.image_size:
        raise InputError(f"the model takes inputs of shape {model.input_spec.shape}; leave out --image-size")
    shape, named = model.input_spec.shape, feature_names(model)
    options = ReadOptions(
        replace(
            wanted.declared,
            label=wanted.label or (origin.label if origin else None),
            known=known_categories(model),
        ),
        ImageFormat(wanted.channels or own.channels, wanted.image_size or own.size, own.fit),
        shape,
        False if named or (shape and len(shape) == 1) else None,
    )
    return _read_test_data(path, options, model, bounds, wanted, dataset)


def _test_split(dataset: Dataset) -> EvalData:
    examples = Examples(dataset.test.x, dataset.test.y, dataset.classes, lambda row: f"example {row}")
    return EvalData(examples, dataset=dataset)


def _read_test_data(
    path: Path,
    options: ReadOptions,
    model: UserModel,
    bounds: Bounds | None,
    wanted: EvalOptions,
    dataset: Dataset | None,
) -> EvalData:
    origin, train = model.input_spec.origin, wanted.train_data
    schema = origin.schema if origin else None
    if dataset:
        train = train if dataset.schema and not schema else None
    elif train and (schema or bounds or not (is_table(path) and is_table(train))):
        raise InputError("--train-data sets the unit of eps for a table, unless --bounds or the model does")
    training = read_either(train, "train", options)[0] if train else None
    examples, whole = read_either(path, "test", options.like(training) if training else options)
    if dataset and whole and len(examples.y) > len(dataset.test):
        if not origin:
            raise InputError(
                f"the study would test on a fifth of {path.name}, on which this model may have been trained. "
                "Give the data set a `test` file that no model was trained on"
            )
        kept, examples = examples.four_to_one()
        training, whole = training and kept, False
    container: Container = "float64"
    if dataset and dataset.schema and examples.frame is None:  # arrays that the study takes for a table
        examples, training, container = examples.as_table(), training and training.as_table(), "array"
    if bounds and (schema or isinstance(examples.x, Stream)):
        raise InputError(f"{path} is scaled to [0, 1], so --bounds does not apply")
    setup = TableSetup(
        options.table,
        training,
        bounds=bounds,
        container=container,
        batch_size=wanted.batch_size,
        attacked=wanted.examples,
    )
    with located(path):
        if schema:
            examples = examples.as_table()
            examples = replace(examples, frame=as_trained(examples, schema))
        if origin and (
            seen := origin.seen or (whole and seen_by_fingerprint(examples, origin.train, schema))
        ):
            examples = seen.unseen(examples, schema)
        elif origin and whole:
            examples = replace(examples, notes=(*examples.notes, _UNRECOGNISED))
        if examples.frame is not None:
            return EvalData(examples, bounds or (0.0, 1.0), setup=setup)
        box = bounds or (0.0, 1.0)
        checked = replace(examples, x=as_split(examples.x, examples.y, box, advice=_ADVICE).x)
        if not options.table.declares and len(examples.x.shape) == 2:
            checked = replace(checked, notes=checked.notes + _advice(checked))
        if not (options.table.declares or wants_own_values(model.module, examples.x)):
            return EvalData(checked, box)
        if isinstance(examples.x, torch.Tensor):
            checked = replace(
                checked, x=as_floats(checked.read()) if examples.x.dtype == torch.uint8 else examples.x
            )
        return EvalData(checked.as_table(), box, setup=replace(setup, bounds=box, container="array"))


def _advice(examples: Examples) -> tuple[str, ...]:
    """A note if an array's features look whole-numbered or one-hot."""
    whole, groups = undeclared(as_floats(examples.read()).numpy())
    flags = [("--integer", whole), *(("--categorical", group) for group in groups)]
    spelt = shlex.join(word for flag, at in flags if at for word in (flag, ",".join(map(str, at))))
    return (advice_to_declare(spelt),) if spelt else ()
