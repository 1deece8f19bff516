"""Plan the trials of a study's loaded methods: load each model, and check that it is tested like the others."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from robustbench_lm.config import Config
from robustbench_lm.config.schema import Loading
from robustbench_lm.data import Split
from robustbench_lm.data.examples import Examples
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation.context import eval_mode
from robustbench_lm.evaluation.measures import layer_margins
from robustbench_lm.loading.fitting import EvalInputs
from robustbench_lm.loading.identity import Sources
from robustbench_lm.loading.options import EvalOptions, model_file
from robustbench_lm.models.adapters import WithSurrogate
from robustbench_lm.registry import Spec
from robustbench_lm.results.schema import Row
from robustbench_lm.study.loaded import LoadedTrial, Source, loaded_trial
from robustbench_lm.study.specs import Data, Measurement
from robustbench_lm.threat.columns import Schema

_CPU = torch.device("cpu")
_KEYS = {f"--{option.name.replace('_', '-')}": f"`{option.name}`" for option in fields(EvalOptions)}


@dataclass(frozen=True)
class TestSet:
    """The examples on which every model of a study is tested. `source` has them as a user's file does."""

    test: Split
    classes: int
    schema: Schema | None
    source: Examples | None


class LoadedMethods:
    """A study's loaded methods on one data set. `data` is None where only its test examples are read."""

    def __init__(
        self, config: Config, folder: Path, methods: Mapping[str, Loading], spec: Spec, data: Data | None
    ) -> None:
        self.config, self.data = config, data
        self.notes: list[str] = []
        self.names = {name: Path(method.model).name for name, method in methods.items()}
        if methods and str(folder) not in sys.path:
            sys.path.append(str(folder))  # where the modules that they name may be
        shared = _data_options(spec, trains=data is not None)
        shared["batch_size"] = config.evaluate.batch_size
        self.options = {
            (name, seed): EvalOptions(**shared, **_model_options(method.at(seed), folder))
            for name, method in methods.items()
            for seed in method.seeds(config.seeds)
        }
        for (name, _), options in self.options.items():
            for file in (file for file in options.files if not file.is_file()):
                raise InputError(f"methods.{name}: {file}: no such file")

    def first(self) -> EvalInputs:
        """The first model with its examples, which are the study's if it has no `data`."""
        (name, seed), options = next(iter(self.options.items()))
        with _concerning(name, seed):
            return Source(options).load(_CPU)

    def trials(self, condition: Row, shared: TestSet, wanted: Measurement) -> Iterator[LoadedTrial]:
        index, known = shared.test.sample(self.config.evaluate.examples), dict[object, int]()
        for (name, seed), options in self.options.items():
            source = Source(options, shared.schema, self.data)
            labels = condition | {"method": name, "seed": seed, "architecture": self.names[name]}
            with _concerning(name, seed):
                inputs = source.load(_CPU)
                sources, classes = Sources.of(options.files, inputs.model), _classes(inputs, shared, index)
                trial = loaded_trial(labels, source, inputs, _possible(wanted, inputs), index, _CPU, classes)
                for file in {file.of: file for file in wanted.test_sets}.values():
                    with located(f"evaluate.test_sets.{file.of}"):
                        source.on(file, inputs.schema).load(_CPU)
            notes = [note for note in inputs.notes if not (shared.source and note in shared.source.notes)]
            if inputs.schema and wanted.protocol:
                threats = wanted.protocol.threats
                common = shared.schema.describe(threats) if self.data and shared.schema else ()
                notes += [line for line in inputs.schema.describe(threats) if line not in common]
            if not (inputs.schema or inputs.test.input_shape == shared.test.input_shape):
                notes.append(
                    f"It is attacked on inputs of shape {inputs.test.input_shape}, as it takes them."
                )
            if (twin := known.setdefault((name, trial.identity or trial.key), seed)) != seed:
                notes.append(
                    f"Seeds {twin} and {seed} are the very same model, so its intervals are too narrow."
                )
            self.notes += [f"{name}: {note}" for note in notes]
            yield replace(
                trial, sources=sources, has_pictures=_features(inputs.schema) == _features(shared.schema)
            )


@contextmanager
def _concerning(method: str, seed: int) -> Iterator[None]:
    """Say which trial an input error is about, and name the options of `eval` as a config does."""
    with located(f"methods.{method}, seed {seed}"):
        try:
            yield
        except InputError as error:
            message = re.sub(r"--[a-z-]+", lambda flag: _KEYS.get(flag[0], flag[0]), str(error))
            raise InputError(message) from error.__cause__


def _data_options(spec: Spec, *, trains: bool) -> dict[str, Any]:
    """The options with which `eval` reads the test examples of that data set."""
    if spec.name != "files":
        return {"data": spec.name}
    given = spec.settings
    size = given["image_size"]
    return {
        "data": given["test"] or given["path"],
        "train_data": Path(given["path"]) if trains else None,
        "label": given["label"],
        "image_size": (size, size) if isinstance(size, int) else size and tuple(size),
        "channels": given["channels"],
        "categorical": tuple(tuple(map(str, group)) for group in given["categorical"]),
        **{key: tuple(map(str, given.get(key, ()))) for key in ("ignore", "fixed", "integer", "continuous")},
    }


def _model_options(method: Loading, folder: Path) -> dict[str, Any]:
    """The method's settings as options of `eval`, with their paths starting from `folder`."""
    options = method.model_dump()
    for key in ("weights", "surrogate_weights"):
        options[key] = options[key] and folder / Path(options[key]).expanduser()
    for key in ("model", "surrogate"):
        if (reference := options[key]) and (file := model_file(reference)):
            options[key] = str(folder / Path(file).expanduser()) + reference.removeprefix(file)
        elif reference and reference.startswith("hf:") and (folder / reference[3:]).is_dir():
            options[key] = f"hf:{folder / reference[3:]}"
    if method.classes and method.classes.lower().endswith((".txt", ".json")):
        options["classes"] = str(folder / Path(method.classes).expanduser())
    return options


def _classes(inputs: EvalInputs, shared: TestSet, index: Tensor) -> tuple[int, ...]:
    """The study's class for each of the model's outputs. Refuses a model that would get another test."""
    own, rows = inputs.test_data.examples, index.tolist()
    if len(inputs.test) != len(shared.test) or (
        shared.source and list(map(own.place, rows)) != list(map(shared.source.place, rows))
    ):
        raise InputError(
            f"every model must be tested on the study's {len(shared.test):,} examples, and this one would get "
            f"{len(inputs.test):,} of its own. {' '.join(own.notes)} Give a test set that no model was trained on."
        )
    pairs = torch.stack([inputs.test.y, shared.test.y], 1).unique(dim=0).tolist()
    found, outputs = dict(pairs), range(max(len(inputs.classes), inputs.description.classes))
    if not len(pairs) == len(found) == len(set(found.values())):
        raise InputError("each class of the data needs an output of its own, in every model alike")
    if all(output == number for output, number in pairs):
        return tuple(outputs)
    return tuple(found.get(output, shared.classes + output) for output in outputs)


def _possible(wanted: Measurement, inputs: EvalInputs) -> Measurement:
    """The measurement without what the model does not allow."""
    if (wanted.measures or wanted.pairs) and not _has_layers(inputs):
        return replace(wanted, measures=(), pairs=None)
    return wanted


def _has_layers(inputs: EvalInputs) -> bool:
    """Whether the model is a torch network that gives logits, and whose layers can be read."""
    known = inputs.description
    if inputs.schema or isinstance(inputs.model, WithSurrogate) or known.probabilities or known.squashed:
        return False
    try:
        with eval_mode(inputs.model):
            layer_margins(inputs.model, inputs.test.take(inputs.test.sample(2)), _CPU, 2)
    except Exception:  # a user's network can differ from ours in any way
        return False
    return known.width > 1


def _features(schema: Schema | None) -> list[tuple[Any, ...]]:
    return [(c.name, c.categories, c.low, c.span) for c, _ in schema.placed()] if schema else []
