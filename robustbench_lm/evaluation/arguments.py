"""Check the model, examples, bounds and constraints that a caller gives `evaluate`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from robustbench_lm.data.columns import advice_to_declare, check_rows, undeclared
from robustbench_lm.data.examples import Examples, class_key, in_order, is_number, numbered
from robustbench_lm.data.split import Split, as_labels, as_split, as_tensor
from robustbench_lm.data.table import TableOptions
from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.evaluation.tables import FittedTable, TableSetup, fit_to_table, wants_own_values
from robustbench_lm.evaluation.threshold import described_at
from robustbench_lm.models.adapters import Predictor
from robustbench_lm.models.classifier import InputSpec
from robustbench_lm.models.probe import Description
from robustbench_lm.models.user import UserModel
from robustbench_lm.threat import Bounds, Constraints, check_bounds

_ADVICE = "State their true range with bounds=(low, high), or move their normalisation into the model."
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Inputs:
    """The examples, the range of all features together, any constraints, and advice on those that are missing."""

    data: Split
    bounds: Bounds
    constraints: Constraints | None = None
    advice: list[AuditWarning] = field(default_factory=list)
    #: How rows were encoded, and the data frame that held them, if one did.
    table: FittedTable | None = None
    frame: pd.DataFrame | None = None

    def notes(self, threats: Mapping[str, tuple[float, ...]]) -> tuple[str, ...]:
        return (*self.table.notes, *self.table.encoding.schema.describe(threats)) if self.table else ()

    def like_x(self, points: Tensor) -> Any:
        """One point for each example, in the form in which the caller gave the examples."""
        if self.table is None:
            return points
        rows = self.table.encoding.decode(points.cpu().numpy())
        if self.frame is None:
            return torch.from_numpy(rows.to_numpy(copy=True))
        found = self.frame.rename(columns=str).reset_index(drop=True).assign(**rows)
        return found.set_axis(self.frame.columns, axis=1).set_axis(self.frame.index)


def checked(
    model: Any,
    x: Any,
    y: Any,
    bounds: Any,
    columns: dict[str, Any],
    train_data: Any,
    threshold: float | None,
    surrogate: Any,
    batch_size: int | None,
) -> tuple[nn.Module, Description, Inputs]:
    """The model as a module, its description, and the examples with their labels as its outputs' numbers.

    `columns` holds what the caller gave as `fixed`, `integer`, `continuous` and `categorical`.
    """
    if not isinstance(surrogate, nn.Module | None):
        raise InputError(f"the surrogate must be a torch.nn.Module, not {type(surrogate).__name__}")
    if bounds is not None and (not hasattr(bounds, "__len__") or len(bounds) != 2):
        raise InputError("bounds must be a pair: the lower bound or bounds, then the upper")
    model, is_frame = model if isinstance(model, nn.Module) else Predictor(model), isinstance(x, pd.DataFrame)
    if train_data is not None and not (is_frame and bounds is None and isinstance(train_data, pd.DataFrame)):
        raise InputError(
            "train_data is a data frame that sets the unit of eps for the data frame x, unless bounds do"
        )
    if y is None or not (is_frame or isinstance(model, Predictor)):
        found = _on_arrays(x, y, bounds, columns)
    else:
        labels = list(map(str, np.asarray(y.cpu() if isinstance(y, Tensor) else y).ravel()))
        x = x if is_frame else as_tensor(x, "the inputs")
        unlabelled = as_labels(torch.zeros(len(labels)), len(x))
        found = (
            Inputs(Split(torch.empty(0), unlabelled), _hull(_ends(bounds)))
            if is_frame
            else _on_arrays(x, unlabelled, bounds, columns)
        )
        if is_frame or wants_own_values(model, x):
            rows = x if is_frame else pd.DataFrame(x.cpu().numpy())
            setup = TableSetup(
                _declared(columns, rows),
                None if train_data is None else _as_examples(train_data, ["0"] * len(train_data)),
                bounds=None if is_frame and bounds is None else _ends(bounds),
                container="frame" if is_frame else "array",
                batch_size=batch_size,
            )
            other = None if surrogate is None else UserModel(surrogate, InputSpec())
            table = fit_to_table(UserModel(model, InputSpec()), other, _as_examples(rows, labels), setup)
            model, surrogate, data = table.model, table.surrogate, Split(table.encoding.stream(), unlabelled)
            found = replace(
                found,
                data=data,
                constraints=table.encoding.constraints(),
                table=table,
                frame=x if is_frame else None,
            )
        elif isinstance(model, Predictor):
            model.adopt(in_order(labels), found.data.inputs(slice(2)))
        y = as_labels(_as_outputs(model, y, labels), len(x))
        found = replace(found, data=Split(found.data.x, y.to(found.data.x.device)))
    return *described_at(threshold, model, surrogate, found.data, batch_size)[:2], found


def _as_outputs(model: nn.Module, y: Any, labels: list[str]) -> Any:
    """The labels as the numbers of the model's outputs, where it has its own names for the classes."""
    classes = model.classes if isinstance(model, Predictor) else ()
    known, keys = (
        {class_key(name): number for number, name in enumerate(classes)},
        list(map(class_key, labels)),
    )
    if known and set(keys) <= known.keys():
        return [
            classes.index(label) if label in classes else known[key]
            for label, key in zip(labels, keys, strict=True)
        ]
    if known and (any(map(is_number, known)) or not all(map(is_number, keys))):
        raise unknown("class", min(set(keys) - known.keys()), classes)
    if (
        not all(is_number(key) or key in ("true", "false") for key in set(keys))
        and np.asarray(y).dtype.kind in "OUS"
    ):
        raise InputError(
            f"the model does not name its classes, so the labels must be their numbers, not {labels[0]!r}"
        )
    return y


def _as_examples(frame: pd.DataFrame, labels: list[str]) -> Examples:
    if frame.empty:
        raise InputError("the data frame is empty")
    named = frame.rename(columns=str).reset_index(drop=True)
    if named.columns.has_duplicates:
        raise InputError(f"two columns are named {named.columns[named.columns.duplicated()][0]!r}")
    return Examples(torch.empty(len(frame), 0), *numbered(labels), lambda row: f"example {row}", frame=named)


def _declared(columns: dict[str, Any], frame: pd.DataFrame) -> TableOptions:
    """Columns are given by name or by position."""

    def names(given: Any) -> tuple[str, ...]:
        found = (
            c if isinstance(c, str) else frame.columns[_positions(c, frame.shape[1])[0]]
            for c in _listed(given)
        )
        return tuple(map(str, found))

    fixed, integer, continuous = (names(columns[key]) for key in ("fixed", "integer", "continuous"))
    return TableOptions(
        None, (), fixed, integer, continuous, tuple(map(names, _listed(columns["categorical"])))
    )


def _ends(bounds: Any) -> tuple[Tensor, Tensor]:
    low, high = (as_tensor(end, "bounds").cpu().double() for end in ((0, 1) if bounds is None else bounds))
    return _check_ranges(low, high) if low.ndim or high.ndim else (low, high)


def _hull(ends: tuple[Any, Any]) -> Bounds:
    return check_bounds((float(np.min(np.asarray(ends[0]))), float(np.max(np.asarray(ends[1])))))


def _on_arrays(x: Any, y: Any, bounds: Any, columns: dict[str, Any]) -> Inputs:
    """Inputs of any shape, whose features are given by their positions. Nothing is scaled."""
    low, high = _ends(bounds)
    per_feature = bool(low.ndim)
    box = _hull((low.float(), high.float()) if per_feature else (low, high))  # as the inputs are rounded
    data = as_split(x, y, box, advice=_ADVICE)
    names = list(map(str, range(math.prod(data.input_shape))))
    fixed, whole, groups = _roles(columns, len(names))
    advice = []
    if len(data.input_shape) == 1 and not (whole or groups):
        apparent = undeclared(
            data.inputs(slice(10_000)).cpu().numpy(), {*fixed, *_positions(columns["continuous"], len(names))}
        )
        spelt = [
            f"{key}={found}" for key, found in zip(("integer", "categorical"), apparent, strict=True) if found
        ]
        advice = [AuditWarning("undeclared-columns", advice_to_declare(", ".join(spelt)))] if spelt else []
    if not (per_feature or fixed or whole or groups):
        return Inputs(data, box, None, advice)
    low, high = (_like_one_input(end.float(), data.input_shape).clone() for end in (low, high))
    for start in range(0, len(data), _ROWS_AT_ONCE):
        rows, slack = data.inputs(slice(start, start + _ROWS_AT_ONCE)).flatten(1).cpu(), 1e-6 * (high - low)
        for row, feature in ((rows < low - slack) | (rows > high + slack)).nonzero()[:1].tolist():
            raise InputError(
                f"example {start + row}: the feature {feature} is {rows[row, feature]:g}, outside its bounds "
                f"[{low[feature]:g}, {high[feature]:g}]"
            )
        check_rows(rows.numpy(), names, whole, groups, lambda row, start=start: f"example {start + row}")  # type: ignore[misc]
    members = [position for group in groups for position in group]
    low[members], high[members] = low[members].clamp_min(0).ceil(), high[members].clamp_max(1).floor()
    return Inputs(
        data, box, Constraints(tuple(low.tolist()), tuple(high.tolist()), fixed, whole, groups), advice
    )


def _roles(
    columns: dict[str, Any], size: int
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """The positions of the features that are fixed and of those that are whole-numbered, and the one-hot groups."""
    with located("fixed"):
        fixed = _positions(columns["fixed"], size)
    with located("integer"):
        whole = _positions(columns["integer"], size)
    with located("categorical"):
        groups = {_positions(group, size) for group in _listed(columns["categorical"])}
        members = [position for group in groups for position in group]
        if any(len(group) < 2 for group in groups):
            raise InputError("a one-hot group needs at least two features, as in [[3, 4, 5]]")
        if twice := [position for position in members if members.count(position) > 1]:
            raise InputError(f"the feature {twice[0]} is in two groups")
    return fixed, tuple(position for position in whole if position not in members), tuple(sorted(groups))


def _listed(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [] if given is None else list(given) if several else [given]


def _positions(given: Any, size: int) -> tuple[int, ...]:
    positions = _listed(given)
    for position in positions:
        if isinstance(position, bool) or not hasattr(position, "__index__"):
            raise InputError(f"expected positions of features, such as 0 and 3, not {position!r}")
        if not -size <= index(position) < size:
            raise InputError(f"there is no feature {position}: the inputs have {size}, numbered from 0")
    return tuple(sorted({index(position) % size for position in positions}))


def _check_ranges(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    try:
        low, high = torch.broadcast_tensors(low, high)
    except RuntimeError:
        raise InputError(
            f"the lower bounds have shape {tuple(low.shape)} and the upper {tuple(high.shape)}"
        ) from None
    if not (low.isfinite().all() and high.isfinite().all()):
        raise InputError("bounds must be finite numbers")
    for (feature,) in (low > high).flatten().nonzero()[:1].tolist():
        raise InputError(
            f"bounds: the lower bound of feature {feature}, {low.flatten()[feature]:g}, is above its upper bound, "
            f"{high.flatten()[feature]:g}"
        )
    return low, high


def _like_one_input(end: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Spread bounds over the flattened input. An axis of length 1 stands for all, as in a range for each channel."""
    given = end.shape[1:] if end.ndim == len(shape) + 1 and len(end) == 1 else end.shape
    if end.ndim and not (
        len(given) == len(shape) and all(a in (1, b) for a, b in zip(given, shape, strict=True))
    ):
        raise InputError(
            f"bounds must be numbers, or have the shape {shape} of one input, not {tuple(end.shape)}"
        )
    return end.reshape(given).expand(shape).flatten()
