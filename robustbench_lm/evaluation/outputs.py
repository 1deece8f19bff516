"""Work out what a model's single output means: a logit, a probability or a class number."""

import torch
from torch import nn

from robustbench_lm.attacks.surrogate import Surrogate
from robustbench_lm.attacks.target import attempt
from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.errors import located
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches, work_device
from robustbench_lm.models.adapters import FromLabels, FromProbability, WithSurrogate
from robustbench_lm.models.probe import first_scores
from robustbench_lm.seeds import seeded

_SAMPLE = 256


def with_class_scores(
    model: nn.Module, surrogate: nn.Module | None, data: Split, batch_size: int | None
) -> tuple[nn.Module, int]:
    """The model with its surrogate and with outputs that `Target` reads rightly, and its number of classes."""
    if surrogate is None:
        return _with_class_scores(model, data, batch_size, None)
    with located("the surrogate"):
        surrogate, classes = _with_class_scores(surrogate, data, batch_size, None)
    model, classes = _with_class_scores(model, data, batch_size, classes)
    return WithSurrogate(model, surrogate), classes


def _with_class_scores(
    model: nn.Module, data: Split, batch_size: int | None, known: int | None
) -> tuple[nn.Module, int]:
    """`known` is the number of classes, if a surrogate tells it.

    One output is a logit, unless it is never negative on a sample, as a logit would be for class 0. Whole numbers are
    then classes, and numbers up to 1 probabilities. `Target` itself sees through a final sigmoid.
    """
    batch_size, device = batch_size or default_batch_size(data.input_shape), work_device(model, data.y.device)

    def outputs(rows: torch.Tensor) -> torch.Tensor:
        return first_scores(model, data.inputs(rows).to(device), batch_size).cpu()

    def sample(size: int) -> torch.Tensor:
        rows = data.sample(_SAMPLE)
        rows = rows.repeat(2) if len(rows) < min(2, size) else rows
        return torch.cat([outputs(part) for part in rows.tensor_split(-(-len(rows) // size))])

    with eval_mode(model), seeded(0, "probe", device=device):
        with torch.no_grad(), Surrogate(None) as surrogate:
            first = outputs(torch.arange(min(3, batch_size)) % len(data))
        if first.shape[1] > 1 or surrogate.is_squashed(first):
            return model, max(2, first.shape[1])
        values = with_smaller_batches(sample, batch_size).double()
        # A logit may happen to look so on few examples, but not far outside them.
        x = data.inputs(torch.arange(min(16, batch_size)) % len(data)).to(device)
        far = attempt(lambda: first_scores(model, x + 10 * (1 + x.abs()) * torch.randn_like(x), batch_size))
        values = values if far is None else torch.cat([values, far.double().cpu().nan_to_num(0, 0, 0)])
    if (values < 0).any() or values.isnan().any():
        return model, 2
    if (values == values.round()).all():
        classes = max(2, int(values.max()) + 1, int(data.y.max()) + 1)
        return FromLabels(model, known or classes + 1), known or classes
    return FromProbability(model) if values.max() <= 1 and (data.y == 0).any() else model, 2
