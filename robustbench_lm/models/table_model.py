"""What a user's model tells about the table that it was fitted on."""

from collections.abc import Iterator, Sequence
from typing import Any

from robustbench_lm.models.adapters import Predictor
from robustbench_lm.models.boosters import category_columns
from robustbench_lm.models.user import UserModel
from robustbench_lm.threat.columns import Schema, column_key


def estimator_of(model: UserModel) -> Any:
    return model.module.owner if isinstance(model.module, Predictor) else None


def feature_names(model: UserModel) -> list[str]:
    """The names of its inputs. Empty if it was fitted on an array."""
    return model.module.feature_names if isinstance(model.module, Predictor) else []


def trained_on(model: UserModel) -> Schema | None:
    """The schema of a network that `run` trained on a table."""
    return model.input_spec.origin.schema if model.input_spec.origin else None


def known_categories(model: UserModel) -> dict[str, Sequence[Any]]:
    """The categories that it was fitted on, by `column_key`, as far as it tells."""
    found: dict[str, Sequence[Any]] = dict(_encoded(estimator_of(model), ()))
    found |= category_columns(estimator_of(model))
    if schema := trained_on(model):
        found |= {column.name: column.categories for column in schema.columns if column.categories}
    return {column_key(name): categories for name, categories in found.items()}


def _encoded(estimator: Any, names: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """Walk a pipeline, and yield each column that an encoder takes, with its categories."""
    names = list(getattr(estimator, "feature_names_in_", names))
    if names and len(categories := getattr(estimator, "categories_", ())) == len(names):
        yield from zip(names, map(list, categories), strict=True)
    for key in ("best_estimator_", "estimator_"):
        if hasattr(estimator, key):
            yield from _encoded(getattr(estimator, key), names)
    for _, part, *_ in getattr(estimator, "transformers_", ()):
        yield from _encoded(part, ())
    for _, step in getattr(estimator, "steps", ()):
        yield from _encoded(step, names)
        names = [] if hasattr(step, "transformers_") else names
