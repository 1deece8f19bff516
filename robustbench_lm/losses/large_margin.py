"""The large-margin loss (Elsayed, Krishnan, Mobahi, Regan and Bengio, NeurIPS 2018)."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Literal
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from robustbench_lm.attacks.geometry import top_wrong_classes
from robustbench_lm.config.settings import KEYED_IF_SET, Several
from robustbench_lm.errors import InputError
from robustbench_lm.losses.basic import Loss
from robustbench_lm.losses.calls import taking_gradients, twice_differentiable
from robustbench_lm.losses.gradients import BatchNormRule, per_example_gradients
from robustbench_lm.models import at_least_float32, forward_with_layers, layer_names
from robustbench_lm.models.layers import is_matrix
from robustbench_lm.registry import register
from robustbench_lm.threat import LossNorm, get_norm

#: Each model's expanded `layers`, which take a twentieth of a small net's step to find. A loss that held them
#: itself would have state that a resumed training cannot restore.
_LAYER_NAMES = WeakKeyDictionary[nn.Module, dict[tuple[str, ...], list[str]]]()


def boundary_distances(
    scores: Tensor,
    layers: Sequence[Tensor],
    y: Tensor,
    *,
    norm: LossNorm = "l2",
    top_k: int = 1,
    exact: bool = False,
    epsilon: float = 1e-6,
    batch_norm: BatchNormRule = "per-example",
) -> Tensor:
    """First-order distances [layers, top_k, N] to the boundaries with the `top_k` best wrong classes.

    Each is the margin in `scores` [N, K] over the dual norm of that margin's gradient at one of `layers`, which
    are tensors that `scores` was computed from. Unless `exact`, the denominator gets no gradient.
    """
    target_classes = top_wrong_classes(scores.detach(), y, top_k)
    margins = scores.gather(1, y[:, None]) - scores.gather(1, target_classes)
    dual, distances = get_norm(norm).dual, []
    with per_example_gradients(scores, differentiable=exact, batch_norm=batch_norm):
        for margin in margins.unbind(1):
            gradients = torch.autograd.grad(margin.sum(), list(layers), retain_graph=True, create_graph=exact)
            slopes = torch.stack([dual.length(_as_stored(gradient)) for gradient in gradients])
            distances.append(margin / (epsilon + slopes))
    return torch.stack(distances, dim=1)


def _as_stored(gradient: Tensor) -> Tensor:
    """The same values in float32 at least, with the axes in the order of memory, so that flattening copies nothing."""
    channels_last = gradient.ndim == 4 and gradient.stride(1) == 1
    return at_least_float32(gradient.movedim(1, 3) if channels_last else gradient)


def _expanded(model: nn.Module, wanted: Sequence[str]) -> list[str]:
    """Replace `all` and `hidden` by the model's layers. A linear model's only features are its input."""
    every = layer_names(model)
    if "hidden" in wanted and not every[1:] and sum(map(is_matrix, model.parameters())) > 1:
        raise InputError(
            'layers="hidden" found no hidden layer among the model\'s children. '
            "Name the layers, or give the model a list margin_layers."
        )
    groups = {"all": every, "hidden": every[1:] or every}
    return list(dict.fromkeys(name for entry in wanted for name in groups.get(entry, [entry])))


@register.loss("large-margin")
def large_margin(
    *,
    norm: LossNorm = "l2",
    gamma: PositiveFloat = 1.0,
    alpha: Annotated[float, Field(ge=1)] | None = 2.0,
    layers: Annotated[Several[str], Field(min_length=1)] = ("all",),
    top_k: PositiveInt = 1,
    aggregate: Literal["max", "sum"] = "max",
    scores: Literal["probabilities", "logits"] = "probabilities",
    denominator: Literal["constant", "exact"] = "constant",
    scale_by_size: bool = False,
    ce_weight: NonNegativeFloat = 1.0,
    epsilon: NonNegativeFloat = 1e-6,
    batch_norm: Annotated[BatchNormRule, KEYED_IF_SET] = "per-example",
) -> Loss:
    """How far the distance to the boundary falls short of `gamma`, averaged over `layers`.

    A distance below gamma * (1 - alpha) is clipped and gets no gradient, which is how mislabelled points are
    ignored; `alpha=None` clips nothing. `layers` takes `input`, `hidden`, `all` and layer names.
    `scale_by_size` multiplies each distance by its layer's size, as the authors do for linf. Cross-entropy is
    added with `ce_weight`; 0 leaves the margin alone. `batch_norm="mixed"` lets the denominators' gradients go
    through batch norm's statistics, as the authors' do, and so reach the other examples.
    """
    wanted = (layers,) if isinstance(layers, str) else tuple(layers)
    floor, exact = None if alpha is None else gamma * (1 - alpha), denominator == "exact"

    @taking_gradients
    def loss(model: nn.Module, x: Tensor, y: Tensor, *, progress: float = 1.0) -> Tensor:
        names = _LAYER_NAMES.setdefault(model, {})
        if wanted not in names:
            names[wanted] = _expanded(model, wanted)
        with twice_differentiable(model) if exact else nullcontext():
            logits, activations = forward_with_layers(model, x, names[wanted], examples_first=True)
            logits = at_least_float32(logits)
            values = logits.softmax(1) if scores == "probabilities" else logits
            distances = boundary_distances(
                values,
                activations,
                y,
                norm=norm,
                top_k=top_k,
                exact=exact,
                epsilon=epsilon,
                batch_norm=batch_norm,
            )
        if scale_by_size:
            distances = torch.stack([d * h[0].numel() for d, h in zip(distances, activations, strict=True)])
        shortfall = gamma - distances.clamp(floor, gamma)
        total = (shortfall.amax(1) if aggregate == "max" else shortfall.sum(1)).mean(0)
        return total + ce_weight * F.cross_entropy(logits, y, reduction="none") if ce_weight else total

    return loss
