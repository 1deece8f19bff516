"""A table's schema as format 1 stored it, and what was wrong with the figures that were measured under it."""

import math
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from robustbench_lm.threat.columns import Column, Schema, SchemaDifferences, listed

_RENEW = "Renew the baseline: evaluate its model again, and give that run to `run-bench baseline`."


def schema_as_today(old: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert what format 1 holds: lists over the features, which are named COLUMN=CATEGORY for text."""
    if "span" not in old:
        return old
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
    return {"columns": columns, "scaled": scaled, "from_features": True}


def comparable_schema(old: Schema, new: Schema, least_eps: float) -> Schema:
    """`old` with the kinds of column that `new` tells and it could not, and with its `faults` in that light."""
    pairs, faults = old.shared_with(new), SchemaDifferences()
    told = [(a, b) for a, b in pairs if a.role == "continuous" != b.role and not b.fixed]
    faults.doubts.extend(_misread(pairs))
    # Steps far finer than eps leave a whole number as free as a continuous one.
    if loose := [b.name for _, b in told if not (b.role == "whole" and b.span * least_eps >= 100)]:
        faults.different.append(
            "The baseline's robust figures were wrong: its attacks put values that cannot exist in the whole-numbered, "
            f"categorical or constant columns {listed(loose)}. {_RENEW} If they can take any value, name them with "
            "--continuous, and give --like BASELINE."
        )
    if new.scaled and any(a.is_free_number and b.is_free_number for a, b in pairs):
        faults.stronger.append(
            "The baseline's attacks could not leave the range of the table's rows, so its figures may be too high."
        )
    kinds = {a.name: a.but(kind=b.kind, group=b.group, span=a.span if b.span else 0) for a, b in told}
    return old.with_columns(kinds.get(c.name, c) for c in old.columns).model_copy(update={"faults": faults})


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
