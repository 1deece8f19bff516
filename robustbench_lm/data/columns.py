"""Constraints on a table's columns: as the user declares them, checked against the rows, or suggested by them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import index
from typing import Any

import torch
from torch import Tensor

from robustbench_lm.data.csv_file import column_key
from robustbench_lm.data.examples import Examples
from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.threat import Constraints

#: Fewer rows look whole-numbered by chance, and more features are pixels.
_LEAST_ROWS, _MOST_FEATURES = 10, 500


@dataclass(frozen=True)
class Roles:
    """The positions of the features that are fixed or whole-numbered, and of each one-hot group."""

    fixed: tuple[int, ...] = ()
    integer: tuple[int, ...] = ()
    categorical: tuple[tuple[int, ...], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.fixed or self.integer or self.categorical)

    @classmethod
    def of(cls, fixed: Any, integer: Any, categorical: Any, names: Sequence[str]) -> "Roles":
        """Check positions among features with these `names`, and put them in order."""
        with located("fixed"):
            held = _positions(fixed, len(names))
        with located("integer"):
            whole = _positions(integer, len(names))
        with located("categorical"):
            groups = {_positions(group, len(names)) for group in _listed(categorical)}
            members = [position for group in groups for position in group]
            if any(len(group) < 2 for group in groups):
                raise InputError("a one-hot group needs at least two features, as in [[3, 4, 5]]")
            if twice := [position for position in members if members.count(position) > 1]:
                raise InputError(f"the feature {names[twice[0]]} is in two groups")
        return cls(held, tuple(p for p in whole if p not in members), tuple(sorted(groups)))

    def check(self, x: Tensor, names: Sequence[str], place: Callable[[int], str]) -> None:
        """Refuse rows `x` [N, F], in their own units, that are not valid themselves."""
        whole = x[:, list(self.integer)].double()
        for row, column in ((whole - whole.round()).abs() > 1e-6).nonzero()[:1].tolist():
            name, value = names[self.integer[column]], whole[row, column]
            raise InputError(
                f"{place(row)}: the feature {name} is declared whole-numbered, and holds {value:g}"
            )
        for group in self.categorical:
            for (row,) in (~_is_one_hot(x[:, list(group)])).nonzero()[:1].tolist():
                values = ", ".join(f"{value:g}" for value in x[row, list(group)].tolist())
                raise InputError(
                    f"{place(row)}: the features {', '.join(names[p] for p in group)} are declared one-hot, and "
                    f"hold {values}. A group has a column for every category, and each row a single 1."
                )

    def constraints(self, low: Tensor, high: Tensor, span: Sequence[float] = ()) -> Constraints:
        """With each feature's range. `span` is what the features were divided by, if they were scaled."""
        low, high, members = low.flatten().clone(), high.flatten().clone(), list(sum(self.categorical, ()))
        low[members], high[members] = low[members].clamp_min(0).ceil(), high[members].clamp_max(1).floor()
        steps = tuple(span[position] for position in self.integer) if span else ()
        return Constraints(
            tuple(low.tolist()), tuple(high.tolist()), self.fixed, self.integer, self.categorical, steps
        )


def _listed(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return [] if given is None else list(given) if isinstance(given, Iterable) else [given]


def _positions(given: Any, size: int) -> tuple[int, ...]:
    positions = _listed(given)
    for position in positions:
        if isinstance(position, bool) or not hasattr(position, "__index__"):
            raise InputError(f"expected positions of features, such as 0 and 3, not {position!r}")
        if not -size <= index(position) < size:
            raise InputError(f"there is no feature {position}: the inputs have {size}, numbered from 0")
    return tuple(sorted({index(position) % size for position in positions}))


def _is_one_hot(x: Tensor) -> Tensor:
    return ((x == 0) | (x == 1)).all(1) & (x.sum(1) == 1)


@dataclass(frozen=True)
class Declared:
    """`Roles` by column names. A group of one name is a column of text."""

    fixed: tuple[str, ...] = ()
    integer: tuple[str, ...] = ()
    categorical: tuple[tuple[str, ...], ...] = ()

    @property
    def text_columns(self) -> tuple[str, ...]:
        return tuple(group[0] for group in self.categorical if len(group) == 1)

    def roles(self, *parts: Examples) -> Roles:
        """Find the columns, and check the rows of each of `parts`. An array's columns are named 0, 1, 2, ..."""
        first = parts[0]
        if not (self.fixed or self.integer or self.categorical or first.text_columns):
            return Roles()
        if len(first.x.shape) != 2:
            raise InputError(
                "fixed, integer and categorical name the columns of a table, and this data has none"
            )
        names = column_names(first)
        known = {name: (position,) for position, name in enumerate(names)} | first.text_columns
        by_key = {column_key(name): positions for name, positions in known.items()}

        def find(given: Iterable[str]) -> list[int]:
            for name in (name for name in given if column_key(name) not in by_key):
                raise unknown("feature column", name, known)
            return [position for name in given for position in by_key[column_key(name)]]

        groups = [*map(find, self.categorical), *first.text_columns.values()]
        roles = Roles.of(find(self.fixed), find(self.integer), groups, names)
        for part in parts:
            roles.check(part.read(), names, part.place)
        return roles


def column_names(examples: Examples) -> tuple[str, ...]:
    return examples.columns or tuple(map(str, range(examples.x.shape[1])))


def apparent_roles(x: Tensor, declared: Roles) -> Roles:
    """The features of rows `x` that look whole-numbered or one-hot, unless any are declared so."""
    if (
        declared.integer
        or declared.categorical
        or x.ndim != 2
        or len(x) < _LEAST_ROWS
        or x.shape[1] > _MOST_FEATURES
    ):
        return Roles()
    x = x.cpu().double()
    groups = tuple(_one_hot_runs(x))
    whole = (x == x.round()).all(0) & (x != x[0]).any(0)
    skipped = {*declared.fixed, *sum(groups, ())}
    found = Roles(integer=tuple(p for p in whole.nonzero()[:, 0].tolist() if p not in skipped))
    return replace(found, categorical=tuple(g for g in groups if not set(g) <= set(declared.fixed)))


def _one_hot_runs(x: Tensor) -> Iterator[tuple[int, ...]]:
    binary, start = ((x == 0) | (x == 1)).all(0).tolist(), 0
    while start < len(binary):
        total, end = torch.zeros_like(x[:, 0]), start
        while end < len(binary) and binary[end] and (total + x[:, end]).max() <= 1:
            total, end = total + x[:, end], end + 1
        found = bool((total == 1).all()) and (x[:, start:end].any(0).sum() > 1).item()
        if found:
            yield tuple(range(start, end))
        start = end if found else start + 1


def suggestion(roles: Roles, spelt: str) -> str:
    """Advise declaring `roles`, which is done by adding `spelt`."""
    kinds = " or ".join(["whole-numbered"] * bool(roles.integer) + ["one-hot"] * bool(roles.categorical))
    return (
        f"Some columns look {kinds}, and none is declared so. Adversarial rows may then hold values that cannot "
        f"exist, which understates robustness. To allow valid rows only, add: {spelt}"
    )


def suggestions(examples: Examples, declared: Roles, spell: Callable[[Declared], str]) -> tuple[str, ...]:
    """A note, if columns look constrained and are not declared so. `spell` writes what the user should add."""
    if len(examples.x.shape) != 2 or not (roles := apparent_roles(examples.read(), declared)):
        return ()
    names = column_names(examples)
    groups = tuple(tuple(names[position] for position in group) for group in roles.categorical)
    return (suggestion(roles, spell(Declared((), tuple(names[p] for p in roles.integer), groups))),)
