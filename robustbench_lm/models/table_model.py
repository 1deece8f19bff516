"""What a user's model tells about the table that it was fitted on."""

from collections.abc import Iterator, Sequence
from itertools import repeat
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
    """The categories that it was fitted on, by `column_key`, as far as it tells. Unnamed columns share ""."""
    encoded = list(_encoded(estimator_of(model), ()))
    found: dict[str, Sequence[Any]] = dict(encoded)
    found[""] = [category for name, categories in encoded if not name for category in categories]
    found |= category_columns(estimator_of(model))
    if schema := trained_on(model):
        found |= {column.name: column.categories for column in schema.columns if column.categories}
    return {column_key(name): categories for name, categories in found.items()}


def _encoded(estimator: Any, names: Sequence[str]) -> Iterator[tuple[str, list[Any]]]:
    """Walk a pipeline or a wrapper, and yield each column that an encoder takes, with its categories."""
    names = list(getattr(estimator, "feature_names_in_", names))
    categories = list(map(list, getattr(estimator, "categories_", ())))
    yield from zip(names if len(names) == len(categories) else repeat(""), categories, strict=False)
    for key in ("best_estimator_", "estimator_", "estimator"):
        if hasattr(estimator, key):
            yield from _encoded(getattr(estimator, key), names)
    for key in ("transformers_", "transformer_list", "calibrated_classifiers_", "estimators_"):
        for part in getattr(estimator, key, ()):
            yield from _encoded(part[1] if isinstance(part, tuple) else part, ())
    fillings: list[Any] = []  # an imputer's word for a missing value is no category of the table
    for _, step in getattr(estimator, "steps", ()):
        for name, found in _encoded(step, names):
            yield name, [c for c in found if not (isinstance(c, str) and c in fillings)]
        fillings += (
            list(getattr(step, "statistics_", ())) if getattr(step, "strategy", None) == "constant" else []
        )
        names = [] if hasattr(step, "transformers_") else names
