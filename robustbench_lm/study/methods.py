"""Expand sweeps into methods, and tuning grids into each method's candidates."""

import math
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import PurePath
from typing import Any

from robustbench_lm.config import Choice, Config, Method, TrainSettings, validate, with_value
from robustbench_lm.config.schema import Loading
from robustbench_lm.errors import InputError, located
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.registry import Spec, component, components
from robustbench_lm.study.training_threat import from_threat

#: The most trainings that a plan may hold, and so the most points in any grid.
MAX_TRAININGS = 100_000

Grid = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Candidate:
    """One way to train a method. `point` is its place in the tuning grids, tried on `repeats` seeds.

    `model` is the method's own, if it names one. Otherwise `model_settings` change the study's.
    `from_threat` are the loss's settings that the threat decided.
    """

    loss: Spec
    train: TrainSettings
    model: Spec | None
    model_settings: dict[str, Any]
    from_threat: dict[str, Any]
    point: dict[str, Any] = field(default_factory=dict)
    repeats: int = 0

    def model_for(self, shared: Spec) -> Spec:
        if self.model or not self.model_settings:
            return self.model or shared
        with located(f"model {shared.name}"):
            return component("model", shared.name).resolve(shared.settings | self.model_settings)


@dataclass(frozen=True)
class ExpandedMethod:
    """One row of the comparison: a method of the config, or one point of its sweep."""

    candidates: list[Candidate]
    grids: list[Grid]
    in_regimes: bool
    #: The loss and the recipe where no grid says otherwise.
    settings: dict[str, Any]


def check_size(count: int, what: str) -> None:
    if count > MAX_TRAININGS:
        raise InputError(f"{count:,} {what} are more than the limit of {MAX_TRAININGS:,}")


def _size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def _points(grid: Grid) -> Iterator[dict[str, Any]]:
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def _grids(config: Config, method: Method) -> list[Grid]:
    """Join the shared tuning grid to each of the method's own. What a method sweeps is not tuned as well."""
    shared = {key: values for key, values in config.tuning.tune.items() if key not in method.sweep}
    return [shared | own for own in method.tune or [{}]]


def tuning_budget(config: Config) -> int:
    """Trainings per tuned method and condition: as configured, else the size of the largest grid. 0 if none is."""
    largest = max(sum(map(_size, _grids(config, method))) for method in config.methods.values())
    check_size(largest, "points in a tuning grid")
    return (config.tuning.budget or largest) if largest > 1 else 0


def method_count(config: Config) -> int:
    return sum(_size(method.sweep) for method in config.methods.values())


def _loading(name: str, method: Method) -> Loading | None:
    """The method's settings if it is loaded: it has no loss, and its `model` is no registered architecture."""
    model, named = method.settings.get("model"), components("loss").get(name)
    if method.loss or any("loss" in grid for grid in (method.sweep, *method.tune)):
        return None
    if named and "model" in named.schema.model_fields:  # a setting of the loss that it is named after
        return None
    is_reference = isinstance(model, str | PurePath) and str(model) not in components("model")
    if not (is_reference and re.search(r"[:./]", str(model))):
        if "weights" in method.settings and not named:
            raise InputError(
                "`weights` go with a `model` as `eval` takes it, such as net.py:build or timm:NAME"
            )
        return None
    if method.train or method.sweep or method.tune:
        raise InputError("a method with no loss is loaded, so train, sweep and tune do not apply")
    return validate(Loading, method.settings)


def expand_methods(config: Config) -> dict[str, ExpandedMethod | Loading]:
    """Expand sweeps into methods, and grids into candidates. Every tuned method gets the same budget.

    A grid larger than the budget is sampled. A smaller one spends what is left on further seeds.
    """
    budget, methods = tuning_budget(config), dict[str, ExpandedMethod | Loading]()
    for name, method in config.methods.items():
        with located(f"methods.{name}"):
            if loading := _loading(name, method):
                _check_name(name, methods)
                methods[name] = loading
                continue
            if both := sorted(set(method.sweep) & set().union(*method.tune)):
                raise InputError(f"{both[0]} is under both sweep and tune")
            grids = _grids(config, method)
            points = [point for grid in grids for point in _points(grid)]
            choice = len(points) > 1
            if len(points) > budget > 0:
                points = [points[i] for i in sorted(random.Random(0).sample(range(len(points)), budget))]
            repeats = [len(range(i, budget, len(points))) if choice else 0 for i in range(len(points))]
            for swept in _points(method.sweep):
                title = " ".join([name, *(f"{key}={_show(value)}" for key, value in swept.items())])
                _check_name(title, methods)
                candidates = [
                    replace(_resolve(config, name, method, swept | point), point=point, repeats=count)
                    for point, count in zip(points, repeats, strict=True)
                ]
                # A key that every grid sets may have no default.
                common = {key: value for key, value in points[0].items() if all(key in g for g in grids)}
                settings = _spelt_out(_resolve(config, name, method, swept | common), candidates)
                methods[title] = ExpandedMethod(candidates, grids, method.regimes, settings)
    return methods


def _check_name(name: str, taken: Mapping[str, object]) -> None:
    if name in taken or not name.strip():
        raise InputError(f"each method needs a name of its own, and {name!r} is not one")


def _spelt_out(base: Candidate, candidates: list[Candidate]) -> dict[str, Any]:
    """A method's settings as a config has them, without those that the threat decides apart for each candidate."""
    apart = {k for c in candidates for k, v in c.from_threat.items() if base.from_threat.get(k) != v}
    settings = {key: value for key, value in base.loss.settings.items() if key not in apart}
    model = {"name": base.model.name, **base.model.settings} if base.model else base.model_settings
    return {"loss": base.loss.name, **settings, "train": base.train.model_dump()} | (
        {"model": model} if model else {}
    )


def _show(value: Any) -> str:
    return "+".join(map(_show, value)) if isinstance(value, list) else without_absolute_paths(str(value))


def _resolve(config: Config, name: str, method: Method, values: dict[str, Any]) -> Candidate:
    train = config.train.model_dump() | TrainSettings.expand(method.train)
    own = {*method.train, *(key.removeprefix("train.") for key in values if key.startswith("train."))}
    if "epochs" in own and "steps" not in own:
        train["steps"] = None
    given = {**method.settings, "train": train}
    for key, value in values.items():
        given = with_value(given, key, value)
    with located("train"):
        settings = validate(TrainSettings, given.pop("train"))
    if "train.epochs" in values and settings.steps:
        raise InputError("train.epochs is swept or tuned, but has no effect beside this method's train.steps")
    with located("loss"):
        loss = component("loss", given.pop("loss", method.loss or name))
    named = None if "model" in loss.schema.model_fields else given.pop("model", None)
    model, changes = None, {}
    if isinstance(named, Mapping) and "name" not in named:
        changes = dict(named)
    elif named:
        with located("model"):
            choice = validate(Choice, named)
            model = component("model", choice.name).resolve(choice.settings)
    decided = from_threat(loss, given, config.evaluate)
    return Candidate(loss.resolve(given | decided), settings, model, changes, decided)
