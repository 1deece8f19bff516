"""The classifier that an evaluation scores: the model itself, or the vote of one that is random or smoothed."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.random_models import Vote
from robustbench_lm.attacks.target import Passes
from robustbench_lm.data import Split
from robustbench_lm.evaluation.context import eval_mode, work_device
from robustbench_lm.evaluation.outputs import probe_size
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.smoothing import Noisy
from robustbench_lm.models.generators import own_generators
from robustbench_lm.models.probe import Description, draws_numbers
from robustbench_lm.seeds import seeded


def target_for(
    model: nn.Module,
    known: Description | Tensor,
    protocol: Protocol,
    batch_size: int,
    passes: Passes | None = None,
) -> Target:
    """The model as a `Target`, behind the protocol's noise if it asks for smoothing."""
    target = Target(model, known, batch_size, passes)
    if not protocol.smooth:
        return target
    random = replace(target.description, draws_numbers=True, random=target.description.random or "by row")
    return Target(Noisy(model, protocol.smooth, protocol.constraints), random, batch_size, passes)


def classifier(
    model: nn.Module, description: Description | None, data: Split, protocol: Protocol
) -> nn.Module:
    """A module whose highest output is the prediction. A model with no `description` gives logits."""
    batch_size, device = protocol.batch_size_for(data.input_shape), work_device(model, data.y.device)
    x = data.inputs(slice(probe_size(data, batch_size))).to(device, copy=True)
    with eval_mode(model), seeded(0, "probe", device=device):
        if not (description or protocol.smooth):
            with torch.no_grad():
                if not (draws_numbers(lambda: model(x[:2].clone()), device) or own_generators(model)):
                    return model
        target = target_for(model, description or x, protocol, batch_size)
    return Vote(target, protocol.draws) if target.description.random else target


def single_draw_accuracy(vote: Vote, data: Split, seed: int) -> float:
    """The share of single draws that are right, over as many for each example as a vote starts with."""
    device, right = work_device(vote, data.y.device), 0.0
    with eval_mode(vote), seeded(seed, "single draws", device=device):
        for rows in torch.arange(len(data)).split(vote.batch_size):
            counts = vote.count(data.inputs(rows).to(device), vote.first)
            right += counts.gather(1, data.y[rows, None].to(device)).sum().item()
    return right / vote.first / len(data)


def switched_off(model: nn.Module) -> list[str]:
    """A note on the dropout layers that are active as the model is given, and not in an evaluation."""

    def active() -> set[str]:
        layers = ((name, layer) for name, layer in model.named_modules() if layer.training)
        return {
            name for name, layer in layers if isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p
        }

    given = active()
    with eval_mode(model):
        count = len(given - active())
    note = (
        f"The model is evaluated in eval mode, which switches off its dropout ({count} layer{'s' * (count > 1)}). To "
        "measure it as a random model, let it call torch.nn.functional.dropout with training=True."
    )
    return [note] if count else []
