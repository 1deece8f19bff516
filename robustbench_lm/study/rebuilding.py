"""Check that a trained model is a classifier, and can be made again from its weights."""

import torch
from torch import Tensor, nn

from robustbench_lm.data import Split
from robustbench_lm.errors import InputError, user_code
from robustbench_lm.evaluation.context import device_of, eval_mode
from robustbench_lm.models import build_classifier
from robustbench_lm.models.checkpoint import Remodelling, restore
from robustbench_lm.models.layers import is_plain
from robustbench_lm.models.loss_hooks import LabelCounts, LossHooks, structure
from robustbench_lm.seeds import generator, seeded
from robustbench_lm.study.specs import Training
from robustbench_lm.training.state import weights_of

_SAMPLE = 8


def find_remodelling(
    training: Training, finished: nn.Module, hooks: LossHooks, labels: LabelCounts, train: Split
) -> Remodelling | None:
    """Find how to rebuild `finished`: as the plain architecture (None), or through the loss's hooks.

    Only weights are stored, so the model that is scored is always a rebuilt one.
    """
    if not hooks.hooks and is_plain(finished):
        return None
    shape, classes = training.data.input_shape, training.data.classes
    with seeded(0, "weights that are only counted"):
        plain = structure(finished) == structure(build_classifier(training.model, shape, classes))
    if plain and "finish" not in hooks.hooks and is_plain(finished):
        return None
    x = train.inputs(train.sample(_SAMPLE))
    x = torch.cat([x, torch.rand(x.shape, generator=generator(0, "rebuilding"))]).to(
        device_of(finished, x.device)
    )
    with user_code("the trained model fails on the inputs"):
        logits = _output(finished, x)
    if not (isinstance(logits, Tensor) and logits.is_floating_point() and logits.shape == (len(x), classes)):
        found = (
            f"{logits.dtype} {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        )
        raise InputError(f"the trained model must give logits {(len(x), classes)}, not {found}")
    weights, cause = {name: value.numpy() for name, value in weights_of(finished).items()}, "other outputs"
    for remodelling in [None] * plain + [Remodelling(training.loss, labels)]:
        try:
            again = _output(restore(training.model, shape, classes, weights, remodelling).to(x.device), x)
        except InputError as error:
            cause = f"an error: {error}"
            continue
        # A model that draws from a generator of its own does not even agree with itself.
        if _agree(again, logits) or not _agree(_output(finished, x), logits):
            return remodelling
    raise InputError(
        "the trained model cannot be saved. Keep all that it learns or draws in parameters and buffers: "
        f"built again and given its state_dict, it gives {cause}"
    )


def _agree(found: Tensor, logits: Tensor) -> bool:
    largest = float(logits.nan_to_num(0, 0, 0).abs().max())
    return found.allclose(logits, rtol=1e-3, atol=1e-4 * largest, equal_nan=True)


def _output(model: nn.Module, x: Tensor) -> Tensor:
    with eval_mode(model), torch.no_grad(), seeded(0, "rebuilding", device=x.device):
        return model(x.clone())
