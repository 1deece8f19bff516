"""Check the model, examples, bounds and constraints that a caller gives `evaluate`."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.data.columns import Roles, apparent_roles, suggestion
from robustbench_lm.data.dataset import Split, as_split, as_tensor
from robustbench_lm.data.examples import class_key, in_order, is_number
from robustbench_lm.errors import InputError, unknown
from robustbench_lm.evaluation.audit import AuditWarning
from robustbench_lm.models.adapters import Predictor
from robustbench_lm.threat import Bounds, Constraints, check_bounds

_ADVICE = "State their true range with bounds=(low, high), or move their normalisation into the model."
_ROWS_AT_ONCE = 1024


def checked_model(model: Any, surrogate: Any, x: Any, y: Any) -> tuple[nn.Module, Any]:
    """The model as a module, and the labels as its outputs' numbers where it has its own names for the classes."""
    if not isinstance(surrogate, nn.Module | None):
        raise InputError(f"the surrogate must be a torch.nn.Module, not {type(surrogate).__name__}")
    if isinstance(model, nn.Module):
        return model, y
    predictor = Predictor(model)
    if y is None:
        return predictor, y
    labels = [class_key(str(label)) for label in np.asarray(y.cpu() if isinstance(y, Tensor) else y).ravel()]
    predictor.adopt(in_order(labels), as_tensor(x, "the inputs")[:2].float())
    known = {class_key(name): number for number, name in enumerate(predictor.classes)}
    if known and set(labels) <= known.keys():
        return predictor, [known[label] for label in labels]
    if known and (any(map(is_number, known)) or not all(map(is_number, labels))):
        raise unknown("class", min(set(labels) - known.keys()), predictor.classes)
    return predictor, y


def checked_inputs(
    x: Any, y: Any, bounds: Any, fixed: Any, integer: Any, categorical: Any
) -> tuple[Split, Bounds, Constraints | None, list[AuditWarning]]:
    """The examples, the range of all features together, any constraints, and advice on those that are missing."""
    if not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise InputError("bounds must be a pair: the lower bound or bounds, then the upper")
    low, high = (as_tensor(end, "bounds").cpu().double() for end in bounds)
    per_feature = bool(low.ndim or high.ndim)
    if per_feature:
        low, high = _check_ranges(low.float(), high.float())  # as the inputs are rounded
    box = check_bounds((low.min().item(), high.max().item()))
    data = as_split(x, y, box, advice=_ADVICE)
    names = list(map(str, range(math.prod(data.input_shape))))
    roles = Roles.of(fixed, integer, categorical, names)
    advice = _advice(apparent_roles(data.inputs(slice(10_000)), roles)) if len(data.input_shape) == 1 else []
    if not (per_feature or roles):
        return data, box, None, advice
    low, high = (_like_one_input(end.float(), data.input_shape) for end in (low, high))
    for start in range(0, len(data), _ROWS_AT_ONCE):
        rows, slack = data.inputs(slice(start, start + _ROWS_AT_ONCE)).flatten(1).cpu(), 1e-6 * (high - low)
        for row, feature in ((rows < low - slack) | (rows > high + slack)).nonzero()[:1].tolist():
            raise InputError(
                f"example {start + row}: the feature {feature} is {rows[row, feature]:g}, outside its bounds "
                f"[{low[feature]:g}, {high[feature]:g}]"
            )
        roles.check(rows, names, lambda row, start=start: f"example {start + row}")  # type: ignore[misc]
    return data, box, roles.constraints(low, high), advice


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


def _advice(roles: Roles) -> list[AuditWarning]:
    groups = list(map(list, roles.categorical))
    spelt = [f"integer={list(roles.integer)}"] * bool(roles.integer) + [f"categorical={groups}"] * bool(
        groups
    )
    return [AuditWarning("undeclared-columns", suggestion(roles, ", ".join(spelt)))] if roles else []
