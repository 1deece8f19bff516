"""A table's schema: what each column is, and the range that is its unit of eps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from robustbench_lm.threat.model import format_eps
from robustbench_lm.threat.norms import NORMS, get_norm

#: A `one-hot` column is one of a group. A `passed` one, such as a name or a date, goes to the model as it is.
Kind = Literal["continuous", "whole", "category", "one-hot", "passed"]
Category = bool | int | float | str
_MOST_LISTED = 40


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
    def is_free_number(self) -> bool:
        return self.is_number and not self.held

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


@dataclass(frozen=True)
class SchemaDifferences:
    """How the threats on two tables differ, as sentences."""

    #: Why robust accuracy and margins cannot be compared.
    different: list[str] = field(default_factory=list)
    #: The ways in which the second run's attacks may do more than the first's.
    stronger: list[str] = field(default_factory=list)
    #: Why the first run's model may not have been given the table's own rows.
    doubts: list[str] = field(default_factory=list)


class Schema(BaseModel):
    """A table's columns, in order. Their features, one after the other, are what attacks work on."""

    model_config = ConfigDict(frozen=True)

    columns: tuple[Column, ...]
    #: Whether eps is a share of each column's range, and not in the table's own units.
    scaled: bool = True
    #: It was rebuilt from the ranges of the features. So a number that it calls continuous may not be, a column of
    #: categories may be several one-hot ones, and the rows' digests are those of their features.
    from_features: bool = False
    #: What is known against the figures that were measured under it. Any comparison reports that.
    faults: SchemaDifferences = Field(default_factory=SchemaDifferences, exclude=True)

    def with_columns(self, columns: Iterable[Column]) -> "Schema":
        return Schema(columns=tuple(columns), scaled=self.scaled, from_features=self.from_features)

    def shared_with(self, other: "Schema") -> list[tuple[Column, Column]]:
        """The columns that both models take, as each schema has them."""
        return [(a, b) for a in self.columns if (b := other.find(a.name)) and not (a.unused or b.unused)]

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
        """The schema without any value of a row. Digests of features depend on those, so they keep them."""
        private = {"low": None, "categories": (), "limits": None, "fill": ()}
        return self if self.from_features else self.with_columns(c.but(**private) for c in self.columns)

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
        used, lines = [column for column in self.columns if not column.unused], []
        if "l0" in threats:
            lines.append(
                "Under l0, a column that changes may take any of its categories, or any value in its range."
            )
        threats = {name: levels for name, levels in threats.items() if name in NORMS}
        grid = sorted({eps for budgets in threats.values() for eps in budgets})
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
            price = f", in which a change takes an eps of {costs}" if costs else ""
            lines.append(f"Columns of categories{price}: {listed(categories)}.")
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


def compare_schemas(old: Schema, new: Schema) -> SchemaDifferences:
    """Compare a baseline's schema with a run's, in the columns that both models take."""
    pairs, found = old.shared_with(new), deepcopy(old.faults)
    if roles := [f"{b.name} ({a.role} against {b.role})" for a, b in pairs if a.role != b.role]:
        found.different.append(f"The constraints on the columns differ: {listed(roles)}.")
    numbers = [(a, b) for a, b in pairs if a.is_free_number and b.is_free_number]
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
    return found
