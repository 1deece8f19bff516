"""The model and the test examples of a loaded trial, fitted to each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.config import default_batch_size
from robustbench_lm.data.class_map import read_class_map
from robustbench_lm.data.dataset import Dataset
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import Layout, is_number
from robustbench_lm.data.split import Split
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError, describe, located
from robustbench_lm.evaluation.classifier import switched_off
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.evaluation.tables import TableSetup, fit_to_table
from robustbench_lm.evaluation.threshold import described_at
from robustbench_lm.loading.data import EvalData, load_test_data
from robustbench_lm.loading.options import EvalOptions
from robustbench_lm.models.adapters import Predictor, predictor_of
from robustbench_lm.models.probe import Description
from robustbench_lm.models.user import UserModel, load_model, normalised
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import check_bounds
from robustbench_lm.threat.columns import Schema
from robustbench_lm.threat_models import Space

_NAMES_SHOWN = 12
_LAYOUT_SAMPLE = 256


@dataclass(frozen=True)
class EvalInputs:
    """A model and test examples that fit each other. Labels are the model's outputs, called `classes`."""

    model: nn.Module
    description: Description
    test: Split
    test_data: EvalData
    classes: list[str]
    batch_size: int | None
    notes: tuple[str, ...]
    #: How the examples were encoded, if they are the rows of a table.
    encoding: Encoding | None = None
    #: Where the ranges of its columns come from.
    ranges_from: str = ""

    @property
    def schema(self) -> Schema | None:
        return self.encoding.schema if self.encoding else None

    @property
    def space(self) -> Space:
        constraints = self.encoding.constraints() if self.encoding else None
        return Space(self.test.input_shape, self.test_data.bounds, constraints)


def load_inputs(
    wanted: EvalOptions, like: Schema | None, device: torch.device, dataset: Dataset | None = None
) -> EvalInputs:
    """Load the model and the test examples. An archive's arrays go to the model in the layout that it takes.

    `like` is a baseline's or a study's schema, which fixes a table's ranges. `dataset` is a study's.
    """
    bounds = check_bounds(wanted.bounds) if wanted.bounds else None
    given = load_model(wanted.model, wanted.weights, weights_key=wanted.weights_key, device=device)
    surrogate = _surrogate(wanted, given, device)
    test_data = load_test_data(
        wanted,
        given if given.input_spec.shape or not surrogate else _shaped(given, surrogate),
        bounds,
        dataset,
    )
    if test_data.setup:
        return _on_table(wanted, given, surrogate, test_data, replace(test_data.setup, like=like), device)
    if isinstance(given.module, Predictor):
        given.module.adopt(test_data.examples.names, test_data.split.inputs(slice(2)))
        given = _with_classes_of(given.module, given)
    if not (layout := test_data.examples.stored_as) or given.input_spec.shape:
        return _fitted(wanted, given, surrogate, test_data, device)
    note = f"The model is given the arrays as they are stored, {layout}."
    stored = replace(given, module=_AsStored(given.module, layout), notes=(*given.notes, note))
    stored_surrogate = surrogate and replace(surrogate, module=_AsStored(surrogate.module, layout))
    fitting, errors = [], []
    for model, its_surrogate in (
        (given, surrogate),
        (stored, surrogate if surrogate and surrogate.input_spec.shape else stored_surrogate),
    ):
        try:
            fitting.append(_fitted(wanted, model, its_surrogate, test_data, device))
        except InputError as error:
            errors.append(error)
    if not fitting:
        other = f" With the arrays as they are stored, {layout}: {describe(errors[1].__cause__ or errors[1])}"
        raise InputError(f"{errors[0]}{other * (str(errors[0]) != str(errors[1]))}") from errors[0]
    # A model that flattens its input runs on either, and only its accuracy tells which it was trained on.
    scores = [_accuracy(found, device) for found in fitting] if len(fitting) > 1 else [0.0]
    chosen = fitting[scores.index(max(scores))]
    if len(set(scores)) == 1:
        return chosen
    note = (
        f"The model runs on both layouts. On a sample it is {scores[0]:.1%} accurate with the channels first, "
        f"and {scores[1]:.1%} on the arrays as they are stored; the better is used."
    )
    return replace(chosen, notes=(*chosen.notes, note))


def _surrogate(wanted: EvalOptions, given: UserModel, device: torch.device) -> UserModel | None:
    if wanted.surrogate_weights and not wanted.surrogate:
        raise InputError("--surrogate-weights goes with --surrogate")
    if not wanted.surrogate:
        return None if given.converted is None else replace(given, module=given.converted)
    with located("--surrogate"):
        surrogate = load_model(wanted.surrogate, wanted.surrogate_weights, device=device)
    return surrogate if surrogate.converted is None else replace(surrogate, module=surrogate.converted)


def _shaped(given: UserModel, surrogate: UserModel) -> UserModel:
    """A model that does not say how large its images are takes them as its surrogate does."""
    return replace(given, input_spec=replace(given.input_spec, image_format=surrogate.image_format))


def _with_classes_of(model: nn.Module, given: UserModel) -> UserModel:
    """Name the outputs as a function or an estimator does, once it has seen the data."""
    if not isinstance(model, Predictor):
        return given
    return replace(
        given, input_spec=replace(given.input_spec, outputs=tuple((name,) for name in model.classes))
    )


def _on_table(
    wanted: EvalOptions,
    given: UserModel,
    surrogate: UserModel | None,
    test_data: EvalData,
    setup: TableSetup,
    device: torch.device,
) -> EvalInputs:
    def prepared(model: UserModel) -> UserModel:
        if (wanted.mean or wanted.std) and model.input_spec.origin:
            raise InputError("this model does its own normalisation; leave out --mean and --std")
        width = max(len(wanted.mean), len(wanted.std))
        return replace(model, module=normalised(model.module, wanted.mean, wanted.std, width).to(device))

    with located(wanted.data):
        fitted = fit_to_table(prepared(given), surrogate and prepared(surrogate), test_data.examples, setup)
    examples, encoding = test_data.examples, fitted.encoding
    test_data = replace(
        test_data, examples=replace(examples, x=encoding.stream(), notes=examples.notes + fitted.notes)
    )
    inputs = _labelled(
        wanted, _with_classes_of(fitted.model, given), fitted.model, fitted.surrogate, test_data
    )
    sources = {
        "the baseline": setup.like,
        "the training split": given.input_spec.origin,
        "the training table": setup.training,
        "the tested table, as no training table was given": True,
    }
    return replace(inputs, encoding=encoding, ranges_from=next(name for name, had in sources.items() if had))


def _fitted(
    wanted: EvalOptions,
    given: UserModel,
    surrogate: UserModel | None,
    test_data: EvalData,
    device: torch.device,
) -> EvalInputs:
    examples, shape = test_data.examples, test_data.split.input_shape
    folder = isinstance(examples.x, Stream) and not test_data.dataset
    fitting = test_data.split, wanted.mean, wanted.std
    model = given.fitted(*fitting, from_files=folder).to(device)
    # Memory follows the size that the network sees, not that of the small images before it.
    own = given.input_spec.shape or shape
    batch_size = default_batch_size(own) if own != shape else None
    with located("the surrogate"):
        fitted = surrogate.fitted(*fitting, from_files=folder).to(device) if surrogate else None
    wanted = replace(wanted, batch_size=wanted.batch_size or batch_size)
    return _labelled(wanted, given, model, fitted, test_data, folder=folder)


def _labelled(
    wanted: EvalOptions,
    given: UserModel,
    model: nn.Module,
    surrogate: nn.Module | None,
    test_data: EvalData,
    *,
    folder: bool = False,
) -> EvalInputs:
    """Describe `model`, which is `given` behind its preprocessing, and number the labels by its outputs."""
    examples = test_data.examples
    try:
        model, description, count = described_at(
            wanted.threshold, model, surrogate, test_data.split, wanted.batch_size, sampled=True
        )
    except InputError as error:
        if folder:
            raise InputError(f"{error} Say what it takes with --image-size and --channels.") from error
        raise

    class_map = read_class_map(wanted.classes, given.input_spec.outputs, examples.names)
    if test_data.dataset and not wanted.classes and all(is_number(name) for name, *_ in class_map.outputs):
        # A data set that is known by name has a published order, which its models follow.
        numbers = {name: number for number, name in enumerate(examples.names)}
        class_map = replace(class_map, pairs=numbers)
    assigned = class_map.assign(examples, count)
    y = torch.tensor([assigned.get(name, -1) for name in examples.names])[examples.y]
    classes = [name for name, *_ in class_map.outputs] or list(map(str, range(count)))
    for name, number in assigned.items():
        classes[number] = classes[number] if is_number(name) and class_map.outputs else name

    notes = [*given.notes, *switched_off(given.module), *examples.notes]
    if wanted.threshold is not None:
        what = (
            "score" if getattr(predictor_of(model), "method", None) == "decision_function" else "probability"
        )
        notes.append(
            f"The model answers {classes[1]} where that class's {what} is at least {wanted.threshold:g}."
        )
    if (
        folder
        and Path(wanted.data).is_dir()
        and not class_map.outputs
        and not class_map.pairs
        and sorted(assigned) != list(assigned)
    ):
        notes.append(
            "Folder names are taken as output numbers. ImageFolder sorts 10 before 2: for a model that was "
            "trained so, list the names in that order with --classes."
        )
    if not test_data.dataset and any(name != str(number) for name, number in assigned.items()):
        pairs = [f"{name}={number}" for name, number in assigned.items()]
        notes.append(f"Classes and their outputs: {_some(pairs)}.")
    return EvalInputs(
        model, description, Split(examples.x, y), test_data, classes, wanted.batch_size, tuple(notes)
    )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)


class _AsStored(nn.Module):
    """A model that takes an archive's arrays as they were stored, behind inputs that have their channels first."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        super().__init__()
        self.model, self.layout = model, layout

    def forward(self, x: Tensor) -> Any:
        return self.model(x[:, 0] if self.layout == "without channels" else x.movedim(1, 3).contiguous())


def _accuracy(inputs: EvalInputs, device: torch.device) -> float:
    sample = inputs.test.take(inputs.test.sample(_LAYOUT_SAMPLE))
    with eval_mode(inputs.model), seeded(0, "probe", device=device):
        x = sample.inputs().to(device, copy=True)
        scores = Target(
            inputs.model, inputs.description, inputs.batch_size or default_batch_size(sample.input_shape)
        ).scores(x)
    return (scores.argmax(1).cpu() == sample.y).double().mean().item()
