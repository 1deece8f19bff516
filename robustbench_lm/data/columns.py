"""Work out a table's schema: from its rows, from what the user declares, and from a schema that fixes its ranges."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import pandas as pd

from robustbench_lm.data.examples import Examples
from robustbench_lm.data.table import ROW_NAMES, TableOptions
from robustbench_lm.data.table_file import find_column
from robustbench_lm.errors import InputError
from robustbench_lm.threat.columns import Category, Column, Kind, Schema, column_key

MAX_CATEGORIES = 1000
#: Fewer rows may all differ in a column of categories, and look whole-numbered by chance.
_LEAST_ROWS = 10
#: An array with more features holds pixels.
_MOST_FEATURES = 500
_DAY = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?|"
_DAY += r"\d\d?[- ][a-z]{3,9}[- ,]+\d{2,4}|[a-z]{3,9} \d\d?,? \d{4}"
_DATE = re.compile(rf"({_DAY})([ t]\d\d?:\d\d.*)?", re.IGNORECASE)


def infer_schema(
    examples: Examples,
    declared: TableOptions,
    like: Sequence[Schema] = (),
    *,
    used: Collection[str] | None = None,
    scaled: bool = True,
    by_values: bool = True,
) -> Schema:
    """The schema of a table. What is `declared` comes first, then the last of `like` that has a column, then the rows.

    `used` has the `column_key` of each column that the model takes, if it says. Without `by_values`, an undeclared
    number is continuous.
    """
    frame = examples.rows

    def find(names: Sequence[str]) -> list[str]:
        return [find_column(name, frame.columns) for name in names]

    kinds: dict[str, Kind] = dict.fromkeys(find(declared.integer), "whole")
    for name in find(declared.continuous):
        if name in kinds:
            raise InputError(f"the column {name!r} is declared both whole-numbered and continuous")
        kinds[name] = "continuous"
    groups = [sorted(set(find(group)), key=list(frame).index) for group in declared.categorical]
    kinds |= {name: "category" if len(group) == 1 else "one-hot" for group in groups for name in group}
    groups = [group for group in groups if len(group) > 1]
    _check_declared(frame, kinds, groups, examples.place)

    earlier = {name: [c for schema in like if (c := schema.find(name))] for name in frame}
    inherited = {
        name: column
        for schema in like
        for name in frame
        if name not in kinds
        and (column := schema.find(name))
        and not (schema.from_features and column.is_number)
    }
    for first in dict.fromkeys(column.group for column in inherited.values() if column.group):
        group = [name for name, column in inherited.items() if column.group == first]
        groups += [group] if len(group) > 1 and is_one_hot(numbers_of(frame[group])).all() else []
    if by_values:
        free = [n for n in frame if n not in kinds and n not in inherited and is_numeric(frame[n])]
        groups += [[free[at] for at in run] for run in one_hot_runs(numbers_of(frame[free]), free)]
    group_of, fixed = {name: group[0] for group in groups for name in group}, find(declared.fixed)

    columns = []
    for name, values in frame.items():
        unused = used is not None and column_key(name) not in used
        column = Column(name=name, fixed=name in fixed, unused=unused, group=group_of.get(name))
        kind = "one-hot" if column.group else kinds.get(name) or _inherited(inherited.get(name), values)
        kind = kind or _kind(
            values, examples.faults.get(name), column, takes_it=used is not None and not unused
        )
        if kind == "category":
            column = _with_categories(column, values, earlier[name], must=name in kinds)
        elif kind in ("whole", "continuous"):
            kind = kind if by_values or name in kinds or name in inherited else "continuous"
            column = (
                _with_range(column.but(kind=kind), values, earlier[name]) if scaled else column.but(kind=kind)
            )
        else:
            column = column.but(kind=kind)
        columns.append(column)
    schema = Schema(columns=tuple(columns), scaled=scaled)
    if not schema.width:
        raise InputError("the table has no column of numbers or categories that an attack could change")
    return schema


def as_trained(examples: Examples, schema: Schema) -> pd.DataFrame:
    """The columns of `schema`, in its order and under its names. Where either has no names, they go by position."""
    frame, names = examples.rows, [column.name for column, _ in schema.placed()]
    if len(names) == frame.shape[1] and list(map(str, range(len(names)))) in (names, list(frame)):
        return frame.set_axis(names, axis=1)
    for column in schema.columns if schema.from_features else ():
        # Features do not tell a column of text from one-hot columns that are named COLUMN=CATEGORY.
        group = [f"{column.name}={category}" for category in column.categories]
        if group and set(group) <= set(frame) and is_one_hot(ones := numbers_of(frame[group])).all():
            frame = frame.assign(**{column.name: np.array(column.categories)[ones.argmax(1)]})
    present = set(map(column_key, frame))
    wanted = {c.name: c for c in schema.columns if c.width or column_key(c.name) in present}
    found = [find_column(name, frame.columns) for name in wanted]
    for name, column in zip(found, wanted.values(), strict=True):
        if column.width and not column.categories and not is_numeric(frame[name]):
            raise InputError(
                examples.faults.get(name) or f"the column {name!r} holds text, and in training numbers"
            )
    return frame[found].set_axis(list(wanted), axis=1)


def is_numeric(values: pd.Series) -> bool:
    """Whether a column holds numbers or booleans, whatever its dtype."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return is_numeric(values.cat.categories.to_series())
    kinds = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
    return pd.api.types.infer_dtype(values) in kinds


def numbers_of(values: pd.Series | pd.DataFrame) -> np.ndarray:
    """As float64, with NaN for a missing value."""
    if isinstance(values, pd.DataFrame):
        return np.array([numbers_of(column) for _, column in values.items()]).reshape(-1, len(values)).T
    return (
        values.to_numpy(np.float64, na_value=np.nan)
        if values.dtype.kind in "fiub"
        else (values.astype(object).where(values.notna(), np.nan).to_numpy(np.float64))
    )


def category_of(value: Any) -> Category:
    """A value as a schema holds it."""
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return value if isinstance(value, Category) else str(value)


def category_key(value: Any) -> str:
    """What a category is recognised by, whether it is held as 7, 7.0 or the text of that."""
    value = category_of(value)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check_declared(
    frame: pd.DataFrame, kinds: dict[str, Kind], groups: list[list[str]], place: Callable[[int], str]
) -> None:
    for name in (name for name, kind in kinds.items() if kind != "category" and not is_numeric(frame[name])):
        row = int(np.argmax(frame[name].notna() & pd.to_numeric(frame[name], errors="coerce").isna()))
        raise InputError(
            f"{place(row)}: the column {name!r} is declared {kinds[name]}, and holds {frame[name].iloc[row]!r:.40}"
        )
    whole = [name for name, kind in kinds.items() if kind == "whole"]
    check_rows(numbers_of(frame[whole]), whole, range(len(whole)), (), place)
    members = [name for group in groups for name in group]
    if twice := [name for name in members if members.count(name) > 1]:
        raise InputError(f"the feature {twice[0]} is in two groups")
    for group in groups:
        check_rows(numbers_of(frame[group]), group, (), [range(len(group))], place)


def check_rows(
    x: np.ndarray,
    names: Sequence[str],
    whole: Sequence[int],
    groups: Sequence[Sequence[int]],
    place: Callable[[int], str],
) -> None:
    """Refuse rows `x` [N, F] whose features are not whole-numbered or one-hot, as they were declared."""
    values = x[:, list(whole)]
    for row, at in np.argwhere(abs(values - values.round()) > 1e-6)[:1].tolist():
        raise InputError(
            f"{place(row)}: the feature {names[whole[at]]} is declared whole-numbered, and holds {values[row, at]:g}"
        )
    for group in map(list, groups):
        for row in np.flatnonzero(~is_one_hot(x[:, group]))[:1].tolist():
            raise InputError(
                f"{place(row)}: the features {', '.join(names[at] for at in group)} are declared one-hot, and hold "
                f"{', '.join(f'{value:g}' for value in x[row, group])}. A group has a column for every category, and "
                "each row a single 1."
            )


def is_one_hot(x: np.ndarray) -> np.ndarray:
    return ((x == 0) | (x == 1)).all(1) & (x.sum(1) == 1)


def one_hot_runs(x: np.ndarray, names: Sequence[str]) -> Iterator[range]:
    """Find neighbouring columns of `x` [N, F] that hold a single 1 in every row."""
    binary, occurs, start, taken = ((x == 0) | (x == 1)).all(0), (x == 1).any(0), 0, 0
    while start < len(names):
        total, end = np.zeros(len(x)), start
        while occurs[start] and end < len(names) and binary[end] and total.min() < 1 and total.max() <= 1:
            total, end = total + x[:, end], end + 1
        if end - start > 1 and (total == 1).all():
            # A category that no row has belongs to the group if it is named like the others.
            prefix = re.sub(r"[^\W_]*$", "", commonprefix(list(names[start:end])))  # noqa: RUF071
            absent = binary & ~occurs & np.array([bool(prefix) and name.startswith(prefix) for name in names])
            while start > taken and absent[start - 1]:
                start -= 1
            while end < len(names) and absent[end]:
                end += 1
            yield range(start, end)
            start = taken = end
        else:
            start += 1


def _inherited(earlier: Column | None, values: pd.Series) -> Kind | None:
    if earlier is None or earlier.group or (earlier.kind == "passed" and earlier.unused):
        return None
    return None if earlier.is_number and not is_numeric(values) else earlier.kind


def _kind(values: pd.Series, fault: str | None, column: Column, *, takes_it: bool) -> Kind:
    """What the rows say that a column is."""
    present = values.dropna()
    if (column_key(column.name) in ROW_NAMES and not takes_it) or (present.empty and not is_numeric(values)):
        return "passed"
    if isinstance(values.dtype, pd.CategoricalDtype) or pd.api.types.infer_dtype(values) == "boolean":
        return "category"
    if is_numeric(values):
        numbers = numbers_of(present)
        return "whole" if (numbers == numbers.round()).all() else "continuous"
    kind = pd.api.types.infer_dtype(values)
    dated = kind.startswith(("date", "time", "period")) or all(_DATE.fullmatch(str(v)) for v in present[:100])
    if not (dated or fault):
        names = len(present) >= _LEAST_ROWS and present.astype(str).is_unique
        return "passed" if names or not present.head(100).map(pd.api.types.is_hashable).all() else "category"
    if column.fixed or column.unused:
        return "passed"
    fault = (
        fault
        or f"the column {column.name!r} holds dates, in which eps has no meaning. Turn them into numbers."
    )
    raise InputError(
        f"{fault} Or name the column with --ignore to leave it out, --fixed to pass it on as it is, or --categorical "
        "(`ignore:`, `fixed:` and `categorical:` in a config)."
    )


def _with_categories(column: Column, values: pd.Series, earlier: list[Column], *, must: bool) -> Column:
    """The categories are those of `earlier`, and then the rows' own in the order that `pandas.get_dummies` gives."""
    found = [*(c for other in earlier for c in other.categories), *pd.Categorical(values).categories]
    if pd.api.types.infer_dtype(values) == "boolean":
        found = [False, True, *found]
    categories: dict[str, Category] = {}
    for value in found:
        categories.setdefault(category_key(value), category_of(value))
    if len(categories) <= MAX_CATEGORIES and categories:
        return column.but(kind="category", categories=tuple(categories.values()))
    if must and categories and not column.fixed:
        raise InputError(
            f"the column {column.name!r} has more categories than the limit of {MAX_CATEGORIES:,}"
        )
    return column.but(kind="passed")


def _with_range(column: Column, values: pd.Series, earlier: list[Column]) -> Column:
    numbers = numbers_of(values)
    finite = values[np.isfinite(numbers)] if values.dtype.kind in "iu" else numbers[np.isfinite(numbers)]
    # Whole numbers beyond 2^53 are subtracted before they are rounded.
    low, high = (category_of(end) for end in (finite.min(), finite.max())) if len(finite) else (0, 0)
    column = column.but(low=float(low), span=float(high - low), never_negative=low >= 0)  # type: ignore[operator]
    for other in (other for other in earlier if other.is_number):
        column = column if other.low is None else column.but(low=other.low)
        column = column.but(
            span=other.span, never_negative=other.never_negative, fill=other.fill or column.fill
        )
    return column


def undeclared(x: np.ndarray, fixed: Collection[int] = ()) -> tuple[list[int], list[list[int]]]:
    """The features of an array [N, F] that look whole-numbered, and the groups that look one-hot."""
    if len(x) < _LEAST_ROWS or x.shape[1] > _MOST_FEATURES:
        return [], []
    groups = [list(run) for run in one_hot_runs(x, [""] * x.shape[1])]
    whole = np.flatnonzero((x == x.round()).all(0) & (x != x[0]).any(0)).tolist()
    skipped = {*fixed, *(at for group in groups for at in group)}
    return [at for at in whole if at not in skipped], [g for g in groups if not set(g) <= set(fixed)]


def advice_to_declare(spelt: str) -> str:
    return (
        "Some columns look whole-numbered or one-hot, and none is declared so. Adversarial rows may then hold values "
        f"that cannot exist, which understates robustness. To allow valid rows only, add: {spelt}"
    )
