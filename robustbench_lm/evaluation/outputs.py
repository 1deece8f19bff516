"""Describe a model once, and work out what a single output means: a logit, a probability or a class number."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from robustbench_lm.attacks.target import Target, attempt
from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.errors import located
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches, work_device
from robustbench_lm.models.adapters import FromLabels, FromProbability, WithSurrogate
from robustbench_lm.models.probe import Description
from robustbench_lm.seeds import seeded

#: A model is probed on this many examples, or on fewer where they are large enough for that to take time.
_PROBE, _LEAST_PROBE, _PROBED_VALUES = 8, 2, 2**16
#: The meaning of a single output is judged on this many.
_SAMPLE = 256


def probe_size(data: Split, batch_size: int) -> int:
    return min(_PROBE, batch_size, max(_LEAST_PROBE, _PROBED_VALUES // math.prod(data.input_shape)))


def described(
    model: nn.Module,
    surrogate: nn.Module | None,
    data: Split,
    batch_size: int | None,
    *,
    sampled: bool = False,
) -> tuple[nn.Module, Description, int]:
    """The model with its surrogate and with a score for each class, its description, and its number of classes.

    It is probed on the examples that are attacked first: those of the fixed sample if `sampled`, else of `data`.
    """
    batch_size = batch_size or default_batch_size(data.input_shape)
    rows = data.sample(_PROBE) if sampled else torch.arange(min(_PROBE, len(data)))

    def one(model: nn.Module, known: int | None) -> tuple[nn.Module, Description, int]:
        device = work_device(model, data.y.device)

        def work(size: int) -> tuple[nn.Module, Description, int]:
            x = data.inputs(rows[: probe_size(data, size)]).to(device, copy=True)
            target = Target(model, x, size)
            scored, classes = _with_class_scores(target, data, x, known)
            return scored, (target if scored is model else Target(scored, x, size)).description, classes

        with eval_mode(model), seeded(0, "probe", device=device):
            return with_smaller_batches(work, batch_size)

    if surrogate is None:
        return one(model, None)
    with located("the surrogate"):
        surrogate, lent, classes = one(surrogate, None)
    model, description, classes = one(model, classes)
    return WithSurrogate(model, surrogate), replace(description, surrogate=lent), classes


@torch.no_grad()
def _with_class_scores(target: Target, data: Split, x: Tensor, known: int | None) -> tuple[nn.Module, int]:
    """The model with outputs that `Target` reads rightly. `known` is the number of classes, if a surrogate tells it.

    One output is a logit, unless it is never negative on a sample, as a logit would be for class 0. Whole numbers are
    then classes, and numbers up to 1 probabilities. `Target` itself sees through a final sigmoid.
    """
    model = target.model
    if target.description.width > 1 or target.squashed:
        return model, target.classes
    values = target.in_batches(lambda rows: target(data.inputs(rows).to(x.device)), data.sample(_SAMPLE))
    # A logit may happen to look so on few examples, but not far outside them.
    near = data.inputs(torch.arange(min(16, target.batch_size)) % len(data)).to(x.device)
    far = attempt(lambda: target(near + 10 * (1 + near.abs()) * torch.randn_like(near)))
    values = (values if far is None else torch.cat([values, far.where(far.abs() < 1e30, 0)]))[:, 1]
    if (values < 0).any() or values.isnan().any():
        return model, 2
    if (values == values.round()).all():
        classes = max(2, int(values.max()) + 1, int(data.y.max()) + 1)
        return FromLabels(model, known or classes + 1), known or classes
    return FromProbability(model) if values.max() <= 1 and (data.y == 0).any() else model, 2
