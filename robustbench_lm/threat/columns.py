"""A table's schema: what each column is, and the range that is its unit of eps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, model_validator

from robustbench_lm.threat.model import format_eps
from robustbench_lm.threat.norms import get_norm

#: A `one-hot` column is one of a group. A `passed` one, such as a name or a date, goes to the model as it is.
Kind = Literal["continuous", "whole", "category", "one-hot", "passed"]
Category = bool | int | float | str
_MOST_LISTED = 40
_RENEW = "Renew the baseline: evaluate its model again, and give that run to `run-bench baseline`."


def column_key(name: object) -> str:
    """Normalise a column's name, ignoring case, underscores and spacing."""
    return " ".join(str(name).replace("_", " ").split()).casefold()


class Column(BaseModel):
    """One column. Attacks see a number as the feature (value - low) / span, and a category as one-hot features."""

    model_config = ConfigDict(frozen=True)

    name: str
    kind: Kind = "continuous"
    fixed: bool = False
    #: The model does not take it.
    unused: bool = False
    #: The largest less the least value. It is 0 for a constant, which no eps can move.
    span: float = 1.0
    never_negative: bool = False
    #: Of a one-hot column: the first column of its group.
    group: str | None = None

    # The rest are values of the user's rows, and private.
    low: float | None = None
    categories: tuple[Category, ...] = ()
    #: The least and the largest valid value, where the user or the model sets any.
    limits: tuple[float, float] | None = None
    #: The features that `run` puts in place of a missing value.
    fill: tuple[float, ...] = ()

    @property
    def is_number(self) -> bool:
        return self.kind in ("continuous", "whole")

    @property
    def width(self) -> int:
        """How many features stand for it."""
        if self.unused or self.kind == "passed":
            return 0
        return len(self.categories) if self.kind == "category" else 1

    @property
    def held(self) -> bool:
        """Whether no attack may change it."""
        return self.fixed or self.kind == "passed" or not self.span

    @property
    def role(self) -> str:
        """What an attack may do to it, in a word or two."""
        return "fixed" if self.held else f"one-hot with {self.group}" if self.group else self.kind

    def but(self, **changes: Any) -> "Column":
        return self.model_copy(update=changes)


class Schema(BaseModel):
    """A table's columns, in order. Their features, one after the other, are what attacks work on."""

    model_config = ConfigDict(frozen=True)

    columns: tuple[Column, ...]
    #: Whether eps is a share of each column's range, and not in the table's own units.
    scaled: bool = True
    #: It is 1 if it was read from a file of that format, whose attacks stayed inside the table's range.
    format: int = 2

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, given: Any) -> Any:
        return _from_format_1(given) if isinstance(given, Mapping) and "span" in given else given

    def with_columns(self, columns: Iterable[Column]) -> "Schema":
        return Schema(columns=tuple(columns), scaled=self.scaled, format=self.format)

    def find(self, name: object) -> Column | None:
        """The column of that name, or else one whose name differs only in case or spacing."""
        return self._by_name.get(str(name)) or self._by_name.get(column_key(name))

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column_key(c.name): c for c in self.columns} | {c.name: c for c in self.columns}

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def placed(self) -> list[tuple[Column, range]]:
        """The columns that have features, with the positions of those."""
        ends = zip(self.columns, accumulate(column.width for column in self.columns), strict=True)
        return [(column, range(end - column.width, end)) for column, end in ends if column.width]

    def groups(self) -> dict[str, tuple[int, ...]]:
        """The features of each category column and of each one-hot group."""
        found: dict[str, tuple[int, ...]] = {}
        for column, features in self.placed():
            if not column.is_number:
                name = column.group or column.name
                found[name] = (*found.get(name, ()), *features)
        return found

    def scale(self) -> tuple[np.ndarray, np.ndarray]:
        """For each feature, what is subtracted from its value, and what it is then divided by."""
        pairs = [(column.low or 0, column.span or 1) for column, at in self.placed() for _ in at]
        low, span = np.array(pairs, dtype=np.float64).reshape(-1, 2).T
        return low, span

    def fill(self) -> np.ndarray:
        """For each feature, what `run` puts in place of a missing value. NaN where it has nothing."""
        return np.array(
            [value for column, at in self.placed() for value in column.fill or [np.nan] * len(at)]
        )

    def public(self) -> "Schema":
        """The schema without any value of a row. Format 1's digests depend on its values, so that stays whole."""
        private = {"low": None, "categories": (), "limits": None, "fill": ()}
        return self if self.format == 1 else self.with_columns(c.but(**private) for c in self.columns)

    def summary(self) -> str:
        """Say which columns are constrained, and how."""
        roles: dict[str, list[str]] = {}
        for column in (c for c in self.columns if not c.unused and c.role != "continuous"):
            roles.setdefault("one-hot" if column.group and not column.held else column.role, []).append(
                column.name
            )
        return "; ".join(f"{role} {listed(names)}" for role, names in roles.items()) or "none"

    def describe(self, threats: Mapping[str, Sequence[float]]) -> list[str]:
        """Say what each column is taken for, and how far each eps lets it move in the table's own units."""
        grid = sorted({eps for budgets in threats.values() for eps in budgets})
        used, lines = [column for column in self.columns if not column.unused], []
        at = f" at eps {' / '.join(map(format_eps, grid))}" if grid else " for each unit of eps"
        for kind, title in (("continuous", "Continuous columns"), ("whole", "Whole-numbered columns")):
            if moves := [f"{c.name} {_moves(c, grid)}" for c in used if c.kind == kind and not c.held]:
                lines.append(f"{title}, and how far each may move{at}: {listed(moves)}.")
        sizes = self.groups()
        categories = [
            f"{c.name}{' and its one-hot group' if c.group else ''} ({len(sizes[c.name])})"
            for c in used
            if c.name in sizes and not c.held
        ]
        if categories:
            costs = ", ".join(f"{2 ** (1 / get_norm(norm).p):.3g} in {norm}" for norm in threats)
            lines.append(
                f"Columns of categories, in which a change takes an eps of {costs}: {listed(categories)}."
            )
        for title, names in {
            "Fixed columns": [c.name for c in used if c.fixed],
            "Constant columns, which stay so": [c.name for c in used if not c.span and not c.fixed],
            "Names, ids or free text, not attacked": [
                c.name for c in used if c.kind == "passed" and not c.fixed
            ],
            "Columns that the model does not take": [c.name for c in self.columns if c.unused],
        }.items():
            lines += [f"{title}: {listed(names)}."] if names else []
        return lines

    def changes(self, clean: Sequence[float], changed: Sequence[float]) -> list[tuple[str, str, str]]:
        """The columns in which two rows of features differ, each with both values in the table's own units."""
        found, groups = [], self.groups()
        labels = [str(label) for column, _ in self.placed() for label in column.categories or [column.name]]
        for column, (at, *_) in self.placed():
            if column.is_number and clean[at] != changed[at]:
                values = [(column.low or 0) + column.span * float(row[at]) for row in (clean, changed)]
                found.append((column.name, *_apart(values, column)))
            elif column.name in groups:
                old, new = (labels[max(groups[column.name], key=row.__getitem__)] for row in (clean, changed))
                found += [("category" if column.group else column.name, old, new)] if old != new else []
        return found


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _moves(column: Column, grid: Sequence[float]) -> str:
    reaches = [eps * column.span for eps in grid or [1]]
    if column.kind == "whole":
        return " / ".join(f"±{math.floor(reach * (1 + 1e-10))}" for reach in reaches)
    return " / ".join(f"±{float(f'{reach:.4g}'):g}" for reach in reaches)


def _apart(values: list[float], column: Column) -> tuple[str, str]:
    """Write two values with two digits of their difference, and none that scaling to float32 has made up."""
    smallest = max(abs(values[1] - values[0]) / 10, column.span * 1e-6, 1e-12)
    decimals = 0 if column.kind == "whole" else max(0, -math.floor(math.log10(smallest)))
    first, second = (f"{round(value, decimals) + 0.0:,.{decimals}f}" for value in values)
    return first, second


def _from_format_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """Convert what format 1 holds: lists over the features, which are named COLUMN=CATEGORY for text."""
    names = list(old["columns"] or map(str, range(len(old["low"]))))
    first = {at: names[group[0]] for group in old.get("categorical", ()) for at in group}

    def owner(at: int) -> str:
        one_hot = at in first if "categorical" in old else (old["low"][at], old["span"][at]) == (0, 1)
        return names[at].partition("=")[0] if one_hot else names[at]

    columns = []
    for name, run in groupby(range(len(names)), owner):
        at, *rest = features = list(run)
        column = Column(name=name, fixed=at in old.get("fixed", ()))
        if rest:
            categories = tuple(names[feature].partition("=")[2] for feature in features)
            columns.append(column.but(kind="category", categories=categories))
        elif at in first:
            columns.append(column.but(name=names[at], kind="one-hot", group=first[at]))
        else:
            low, kind = old["low"][at], "whole" if at in old.get("integer", ()) else "continuous"
            columns.append(
                column.but(name=names[at], kind=kind, low=low, span=old["span"][at], never_negative=low >= 0)
            )
    scaled = "fixed" not in old or any(old["low"]) or set(old["span"]) != {1}
    return {"columns": columns, "scaled": scaled, "format": 1}


@dataclass(frozen=True)
class SchemaDifferences:
    """How the threats on two tables differ, as sentences."""

    #: Why robust accuracy and margins cannot be compared.
    different: list[str] = field(default_factory=list)
    #: The ways in which the second run's attacks may do more than the first's.
    stronger: list[str] = field(default_factory=list)
    #: Why the first run's model may not have been given the table's own rows.
    doubts: list[str] = field(default_factory=list)


def compare_schemas(old: Schema, new: Schema, least_eps: float | None = None) -> SchemaDifferences:
    """Compare a baseline's schema with a run's, in the columns that both models take."""
    pairs = [(a, b) for a in old.columns if (b := new.find(a.name)) and not (a.unused or b.unused)]
    found, migrated = SchemaDifferences(), old.format < new.format
    if migrated:
        found.doubts.extend(_misread(pairs))
        # Steps far finer than eps leave a whole number as free as a continuous one.
        fine = [
            b
            for a, b in pairs
            if (a.role, b.role) == ("continuous", "whole") and b.span * (least_eps or 0) >= 100
        ]
        pairs = [(a, b.but(kind="continuous") if b in fine else b) for a, b in pairs]
    loose = [b.name for a, b in pairs if migrated and a.role == "continuous" != b.role and not b.fixed]
    if loose:
        found.different.append(
            "The baseline's robust figures were wrong: its attacks put values that cannot exist in the whole-numbered, "
            f"categorical or constant columns {listed(loose)}. {_RENEW} If they can take any value, name them with "
            "--continuous, and give --like BASELINE."
        )
    if roles := [
        f"{b.name} ({a.role} against {b.role})" for a, b in pairs if a.role != b.role and b.name not in loose
    ]:
        found.different.append(f"The constraints on the columns differ: {listed(roles)}.")
    numbers = [(a, b) for a, b in pairs if a.is_number and b.is_number and not (a.held or b.held)]
    ranges = [b.name for a, b in numbers if not math.isclose(a.span, b.span, rel_tol=1e-6)]
    ranges += [
        b.name
        for a, b in numbers
        if a.never_negative != b.never_negative and new.scaled and b.name not in ranges
    ]
    if ranges:
        found.different.append(
            f"The ranges of the columns {listed(ranges)} differ, and with them the unit of eps. "
            "Give `eval` the baseline's with --like BASELINE."
        )
    if migrated and new.scaled and numbers:
        found.stronger.append(
            "The baseline's attacks could not leave the range of the table's rows, so its figures may be too high."
        )
    return found


def _misread(pairs: list[tuple[Column, Column]]) -> Iterator[str]:
    """Format 1 scaled each value to float32 and back, and sorted categories whatever their case."""

    def rounded(a: Column, b: Column) -> bool:
        if not (a.kind == "continuous" and a.span < 1000 and (b.kind in ("whole", "category") or not b.span)):
            return False
        low, values = a.low or 0, (a.low or 0) + np.arange(math.floor(min(a.span, b.span)) + 1)
        back = (((values - low) / a.span).astype(np.float32) - np.float32(-low / a.span)) / np.float32(
            1 / a.span
        )
        return bool((back != values.astype(np.float32)).any())

    if names := [b.name for a, b in pairs if rounded(a, b)]:
        yield (
            f"The baseline's model was given values such as 6.9999995 for 7 in {listed(names)}, so its figures may "
            f"be wrong. {_RENEW}"
        )
    texts = [
        (b.name, a.categories)
        for a, b in pairs
        if not all(str(c).lstrip("-").isdigit() for c in a.categories)
    ]
    if names := [name for name, categories in texts if list(categories) != sorted(categories, key=str)]:
        yield (
            f"The baseline's model was given the categories of {listed(names)} in another order than pandas and "
            f"scikit-learn give them, so its figures may be wrong. {_RENEW}"
        )
