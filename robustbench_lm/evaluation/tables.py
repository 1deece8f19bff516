"""Fit a model and a table to each other, for `eval` and `evaluate` alike."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from robustbench_lm.data.columns import (
    MAX_CATEGORIES,
    as_trained,
    category_key,
    category_of,
    infer_schema,
    is_numeric,
    numbers_of,
)
from robustbench_lm.data.encoding import Encoding
from robustbench_lm.data.examples import Examples
from robustbench_lm.data.table import TableOptions
from robustbench_lm.errors import InputError, located
from robustbench_lm.evaluation.table_probe import TableProbe
from robustbench_lm.models.adapters import Predictor
from robustbench_lm.models.boosters import category_columns, needs_categories
from robustbench_lm.models.table_input import Container, named_features
from robustbench_lm.models.table_model import estimator_of, feature_names, known_categories, trained_on
from robustbench_lm.models.user import UserModel
from robustbench_lm.threat.columns import Column, Schema, column_key, listed


@dataclass(frozen=True)
class TableSetup:
    """What the user says of a table, beside its rows."""

    declared: TableOptions
    #: The training table, and a baseline's schema. Either fixes the ranges.
    training: Examples | None = None
    like: Schema | None = None
    #: The least and largest values, for all columns or for each. With them eps is in the table's own units.
    bounds: tuple[Any, Any] | None = None
    #: What a function gets the rows in, if it takes that. The columns of an `array` have no types but those declared.
    container: Container = "float64"
    batch_size: int | None = None
    #: How many rows of the fixed sample are attacked, if not all.
    attacked: int | None = None


@dataclass(frozen=True)
class FittedTable:
    """A model and its surrogate that take the points of `encoding`."""

    model: nn.Module
    surrogate: nn.Module | None
    encoding: Encoding
    notes: tuple[str, ...]


def wants_own_values(model: nn.Module, x: Any) -> bool:
    """Whether `x` holds rows that a function or an estimator must get in their own type, which is not float32."""
    rows = isinstance(x, Tensor) and x.ndim == 2 and x.dtype not in (torch.float32, torch.uint8)
    return rows and isinstance(model, Predictor)


def fit_to_table(
    model: UserModel, surrogate: UserModel | None, examples: Examples, setup: TableSetup
) -> FittedTable:
    """Settle the schema and the form in which each model takes the rows, and check that it gets them as they are."""
    encoding, layout = _encoding(model, examples, setup)
    probe = TableProbe(encoding, examples, setup.attacked, setup.batch_size)
    connect = partial(probe.connected, layout=layout, first=setup.container, complete=bool(setup.training))
    module, notes = connect(model)
    limits, listing = probe.refused(module, known_categories(model))
    if listing:
        declared = replace(
            setup.declared, categorical=(*setup.declared.categorical, *((n,) for n in listing))
        )
        return fit_to_table(model, surrogate, examples, replace(setup, declared=declared))
    if limits:
        encoding.limit(limits)
        notes.append(
            f"The model fails on values beyond those it knows, so attacks keep to them in: {listed([*limits])}."
        )
    if missing := int(np.isnan(encoding.values).sum()):
        what = (
            "or unknown values are filled in as in training"
            if trained_on(model)
            else "values go to the model as missing"
        )
        notes.append(f"{missing:,} missing {what}, and attacks leave them so.")
    with located("the surrogate"):
        connected = connect(surrogate)[0] if surrogate else None
    return FittedTable(module, connected, encoding, tuple(notes))


def _encoding(model: UserModel, examples: Examples, setup: TableSetup) -> tuple[Encoding, Schema]:
    """The table's encoding, and the schema by which a model that does not name its inputs lays them out."""
    frame, declared, own, estimator = examples.rows, setup.declared, trained_on(model), estimator_of(model)
    features = named_features(feature_names(model), frame)
    columns = {feature.name: feature.column for feature in features}
    numbers = set(map(column_key, (*declared.integer, *declared.continuous)))
    coded = [columns[name] for name in category_columns(estimator) if name in columns]
    few = [
        name for name in coded if frame[name].nunique() <= MAX_CATEGORIES and column_key(name) not in numbers
    ]
    declared = replace(declared, categorical=(*declared.categorical, *((name,) for name in few)))

    def inferred(rows: Examples, like: list[Schema]) -> Schema:
        used, by_values = set(map(column_key, columns.values())) or None, setup.container != "array"
        return infer_schema(rows, declared, like, used=used, scaled=setup.bounds is None, by_values=by_values)

    with located("the training table"):
        layout = inferred(setup.training, []) if setup.training else own
    if layout and not columns:
        examples = replace(examples, frame=(frame := as_trained(examples, layout)))
    # A baseline fixes the unit of eps, and has no say in how the model gets the categories.
    baseline = setup.like and setup.like.with_columns(
        c.but(categories=(), fill=()) for c in setup.like.columns
    )
    schema = inferred(examples, [like for like in (layout, baseline) if like])
    if own:
        schema = schema.with_columns(
            _as_in_training(column, own.find(column.name)) for column in schema.columns
        )
    elif not setup.training:
        known = known_categories(model)
        for name, category in ((f.column, f.category) for f in features if f.category):
            known[column_key(name)] = [*(known.get(column_key(name)) or frame[name].unique()), category]
        schema = schema.with_columns(
            _with_known(column, known.get(column_key(column.name), ())) for column in schema.columns
        )
    if setup.bounds:
        schema = _bounded(schema, examples, setup.bounds)
    if needs_categories(estimator) and columns:
        frame = _with_categories(frame, schema, coded)
    return Encoding(schema, frame), layout or schema


def _as_in_training(column: Column, own: Column | None) -> Column:
    """A network that `run` trained knows only its own categories, and has its own filling for the others."""
    if own is None or not own.width:
        return column.but(kind="passed", categories=())
    return (
        column.but(categories=own.categories, fill=own.fill)
        if own.categories and column.categories
        else column
    )


def _with_known(column: Column, known: Sequence[Any]) -> Column:
    """Add the categories that the model was fitted on and the tested rows lack, since an attack may choose them too."""
    own = set(map(category_key, column.categories))
    text = any(isinstance(category, str) for category in column.categories)
    fitted = {category_key(c): category_of(c) for c in known if pd.notna(c) and isinstance(c, str) == text}
    more = [category for key, category in fitted.items() if key not in own and key != "nan"]
    if not own & set(fitted) or len(own) + len(more) > MAX_CATEGORIES:
        return column
    return column.but(categories=(*column.categories, *more))


def _bounded(schema: Schema, examples: Examples, bounds: tuple[Any, Any]) -> Schema:
    columns = [column for column, _ in schema.placed()]
    try:
        low, high = (np.broadcast_to(np.ravel(end), len(columns)).tolist() for end in bounds)
    except ValueError:
        raise InputError(
            f"bounds must be numbers, or have the shape ({len(columns)},) of one input"
        ) from None
    limits = {c.name: ends for c, *ends in zip(columns, low, high, strict=True) if c.is_number}
    for name, (least, most) in limits.items():
        values, slack = numbers_of(examples.rows[name]), 1e-6 * (most - least)
        for row in np.flatnonzero((values < least - slack) | (values > most + slack))[:1].tolist():
            raise InputError(
                f"{examples.place(row)}: the feature {name} is {values[row]:g}, outside its bounds [{least:g}, "
                f"{most:g}]. State their true range with --bounds, or bounds=(low, high)."
            )
    return schema.with_columns(
        c.but(limits=tuple(limits[c.name])) if c.name in limits else c for c in schema.columns
    )


def _with_categories(frame: pd.DataFrame, schema: Schema, coded: Collection[str]) -> pd.DataFrame:
    """With text and the columns `coded` as `category`, which is how a booster takes them and no CSV file can say."""
    converted = {}
    for column in (column for column in schema.columns if not column.unused):
        values = frame[column.name]
        if (column.name in coded or not is_numeric(values)) and values.dtype != "category":
            values = values.astype(pd.CategoricalDtype(column.categories or None))
            # A missing value has turned whole numbers into floats, which XGBoost refuses as categories.
            if (found := values.cat.categories).dtype.kind == "f" and (found % 1 == 0).all():
                values = values.cat.rename_categories(found.astype(int))
            converted[column.name] = values
    return frame.assign(**converted)
