"""Give a loss that trains against a threat the one that the study measures."""

from collections.abc import Mapping
from typing import Any

from robustbench_lm.config import EvaluateSettings
from robustbench_lm.errors import InputError
from robustbench_lm.registry import Component
from robustbench_lm.threat import NORMS, format_eps

#: The budget that is trained for under the default threats. `mma`, which has no eps, has its default reach for it.
_DEFAULT_EPS = 0.1
#: Settings that are lengths, and keep their proportion to eps.
_LENGTHS = ("d_max", "step_size")
#: An `eps` whose default is above zero and at most this guards a division or a logarithm, and is no budget.
_GUARD = 1e-3


def from_threat(loss: Component, given: Mapping[str, Any], evaluate: EvaluateSettings) -> dict[str, Any]:
    """The values of the loss's `norm`, `eps` and other lengths that `given` leaves to the threat.

    A loss without a budget gets none, and neither does any loss in a study without threats.
    """
    fields = loss.schema.model_fields
    defaults = {name: None if field.is_required() else field.default for name, field in fields.items()}
    threats = {norm: [*filter(None, grid)] for norm, grid in evaluate.threats.by_norm().items() if any(grid)}
    own_eps = defaults["eps"] if isinstance(defaults.get("eps"), float | int) else None
    budget = "eps" if "eps" in fields else "d_max" if {"d_max", "norm"} <= fields.keys() else None
    if not (budget and threats) or (own_eps and own_eps <= _GUARD):
        return {}
    has_norm = "norm" in fields and defaults["norm"] in (None, *NORMS)
    if "threats" not in evaluate.model_fields_set and given.get("norm", "linf") == "linf":
        threats = {"linf": [_DEFAULT_EPS]}
    norms = [given["norm"]] if has_norm and "norm" in given else list(threats)
    found: dict[str, Any] = {}
    if has_norm and "norm" not in given:
        # Among several norms, a budget that is given is in the loss's own.
        norms = [defaults["norm"]] if budget in given and defaults["norm"] in norms else norms
        found["norm"] = norms[0]
    if budget in given:
        if found and len(norms) > 1:
            raise _no_single_threat(loss, evaluate, "norm")
        return found
    choices = [eps for norm in norms for eps in threats.get(str(norm), ())]
    if len(choices) != 1:
        raise _no_single_threat(loss, evaluate, f"norm and {budget}" if found and len(norms) > 1 else budget)
    if budget == "eps":
        found["eps"] = choices[0]
    if reference := own_eps if budget == "eps" else _DEFAULT_EPS:
        lengths = (name for name in _LENGTHS if isinstance(defaults.get(name), float) and name not in given)
        found |= {name: defaults[name] * (choices[0] / reference) for name in lengths}
    return found


def _no_single_threat(loss: Component, evaluate: EvaluateSettings, missing: str) -> InputError:
    threats = evaluate.threats.by_norm()
    listed = "; ".join(f"{norm} {', '.join(map(format_eps, grid))}" for norm, grid in threats.items())
    return InputError(
        f"evaluate.threats ({listed}) gives {loss.name} no single norm and eps to train for. "
        f"Set, sweep or tune its {missing}."
    )
