"""Give a loss that trains against a threat the one that the study measures."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from robustbench_lm.config import EvaluateSettings
from robustbench_lm.errors import InputError
from robustbench_lm.models import build_classifier
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks
from robustbench_lm.registry import Component, component
from robustbench_lm.seeds import seeded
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
    if loss.built_in and "sigma" in fields and "sigma" not in given and evaluate.smooth:
        return {"sigma": evaluate.smooth}
    defaults: dict[str, Any] = {
        name: None if field.is_required() else field.default for name, field in fields.items()
    }
    threats = {norm: [*filter(None, grid)] for norm, grid in evaluate.threats.by_norm().items() if any(grid)}
    own_eps = defaults["eps"] if isinstance(defaults.get("eps"), float | int) else None
    budget = "eps" if "eps" in fields else "d_max" if {"d_max", "norm"} <= fields.keys() else None
    if not (budget and threats) or (own_eps and own_eps <= _GUARD):
        return {}
    has_norm = "norm" in fields and defaults["norm"] in (None, *NORMS)
    if not has_norm and (budget in given or _sees_only_logits(loss, given)):
        return {}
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


def _sees_only_logits(loss: Component, given: Mapping[str, Any]) -> bool:
    """Whether a loss uses nothing of a small model but its logits at the inputs as given.

    Its `eps` is then no budget, but something like the amount of label smoothing.
    """
    with suppress(Exception, SystemExit), seeded(0, "use of eps"), torch.enable_grad():
        x, y, untouched = torch.rand(4, 1, 8, 8), torch.arange(4), []
        model = build_classifier(component("model", "mlp").resolve({}), x.shape[1:], 10)

        def cut(_: Any, inputs: tuple[torch.Tensor, ...], logits: torch.Tensor) -> torch.Tensor:
            untouched.append(inputs[0].equal(x) and not inputs[0].requires_grad)
            return logits.detach()

        hooks = LossHooks(loss.resolve(given).build())
        hooks.prepare(model, LabelCounts.of(y, 10))
        model.register_forward_hook(cut)
        values = hooks.forward(model, x.clone(), y, progress=1.0, index=y)
        return bool(untouched) and all(untouched) and not values.requires_grad
    return False


def _no_single_threat(loss: Component, evaluate: EvaluateSettings, missing: str) -> InputError:
    threats = evaluate.threats.by_norm()
    listed = "; ".join(f"{norm} {', '.join(map(format_eps, grid))}" for norm, grid in threats.items())
    return InputError(
        f"evaluate.threats ({listed}) gives {loss.name} no single norm and eps to train for. "
        f"Set, sweep or tune its {missing}."
    )
