"""The description of a model, and the check that it is a function of one example that can be given a score."""

import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.errors import EvaluationError, InputError, describe, is_device_fault
from robustbench_lm.seeds import seeded

#: Logits differ between batches and devices by a few units in their last place.
ROUNDING = 1e-6
#: The most that the rest of a batch may move an example's scores, as a share of their range. Dynamic
#: quantisation stays below this, and statistics of the batch do not.
_MOST_BATCH_NOISE = 0.05
#: Calls on the same input: for any model, and for one that is seen to draw random numbers.
_REPEATS, _MORE_REPEATS = 6, 100
#: The rows in each of those calls, once the model is known to be random.
_COPIES = 8
_USUAL_BATCHES = (1, 2, 4, 8, 10, 16, 32, 50, 64, 100, 128, 256)


@dataclass(frozen=True)
class Description:
    """What a model takes and gives, and what an evaluation must allow for. `Target` makes it, from a few inputs."""

    # Input
    device: torch.device
    dtype: torch.dtype

    # Output
    #: The number of scores for one example.
    width: int = 0
    #: It ends in a softmax or sigmoid, whose input attacks can reach.
    squashed: bool = False
    #: Its scores are probabilities that were made in another way.
    probabilities: bool = False
    #: How far rounding moves the difference of two scores, and of two logits beneath them.
    score_rounding: float = 0.0
    logit_rounding: float = 0.0

    # Batch
    #: How far the rest of the batch moves the difference of two scores, where that is more than rounding.
    batch_noise: float = 0.0
    #: It fails on a single example, as after `squeeze()`.
    needs_two: bool = False

    # Gradients
    #: Autograd reaches the input.
    differentiable: bool = True
    #: Our altered backward pass is right for it.
    alterable: bool = True
    #: Its gradients are those that skip its preprocessing, as it has no others.
    bridged: bool = False
    has_gradients: bool = True

    # Randomness
    #: It uses the global random generators, if only by seeding them itself.
    draws_numbers: bool = False
    #: Its outputs depend on what it draws: apart for each row of a batch, or with some part shared by a whole call.
    random: Literal["by row", "by call"] | None = None
    #: The generators of its own from which it draws.
    generators: tuple[Any, ...] = ()

    #: That of the network that lends it gradients, if one does.
    surrogate: "Description | None" = None

    @property
    def classes(self) -> int:
        """One logit stands for two classes."""
        return max(2, self.width)


def scores_of(output: Any, count: int) -> Tensor:
    """Find the scores [count, K] in a model's output: a tensor, a field `logits`, or the only tensor that fits."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping | tuple | list):
        parts = output.values() if isinstance(output, Mapping) else output
        fitting = [
            part for part in parts if isinstance(part, Tensor) and part.ndim == 2 and len(part) == count
        ]
        if isinstance(output, Mapping) and "logits" in output:
            output = output["logits"]
        elif len(fitting) == 1:
            output = fitting[0]
        else:
            raise InputError(
                f"the model returns a {type(output).__name__} with {len(fitting)} tensors that could be its logits. "
                'Make it return the logits alone, or a dict that has them under "logits".'
            )
    if not (isinstance(output, Tensor) and output.ndim in (1, 2) and len(output) == count):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"the model must return logits of shape [examples, classes], not {found}")
    return output.reshape(count, -1)


def placement(model: nn.Module, default: torch.device) -> tuple[torch.device, torch.dtype]:
    """The device and the type of float that a model takes its inputs in."""
    floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    devices = (tensor.device for tensor in chain(model.parameters(), model.buffers()))
    return next(devices, default), next(floats, torch.float32)


def tolerance(logits: Tensor) -> Tensor:
    """How far past the boundary [N] a point must be, in logits, for rounding not to bring it back."""
    # The third logit stands for the model's scale where the two at the boundary happen to be near zero.
    top = logits.topk(min(3, logits.shape[1])).values
    return ROUNDING * top.where(top > -1e4 * (1 + top[:, :1].abs()), 0).abs().sum(1)  # masked classes aside


def require_finite(scores: Tensor) -> Tensor:
    if not scores.isfinite().all():
        raise EvaluationError("the model gave NaN or infinite outputs for a valid input, so it has no score")
    return scores


@torch.no_grad()
def probe_batches(
    call: Callable[[Tensor], Tensor], x: Tensor, batch_size: int, known: Description
) -> Description:
    """Add to what is `known` by trying `call`, which gives scores, on `x` [N, ...] in several sizes and orders."""
    x = x[torch.arange(min(batch_size, max(len(x), 3))) % len(x)]
    before = _random_state(x.device)
    first = require_finite(_first_call(call, x, batch_size))
    draws = _random_state(x.device) != before
    try:
        others = [call(x[:2]), call(x.roll(1, 0)).roll(-1, 0), *([call(x[:-1])] if len(x) > 3 else [])]
    except Exception as error:
        if is_device_fault(error):
            raise
        raise _fixed_batch(len(x), error) from error
    needs_two = True
    with suppress(Exception):
        others.append(call(x[:1]))
        needs_two = False
    repeated = (_moved(others[0], call(x[:2])) for _ in range(_MORE_REPEATS if draws else _REPEATS))
    known = replace(known, width=first.shape[1], needs_two=needs_two, draws_numbers=draws)
    if _moved(first, call(x)) or any(repeated):
        return replace(known, random=_randomness(call, x, batch_size))
    noise = max(_moved(first[: len(other)], other) for other in others)
    if noise and draws:
        raise EvaluationError(
            "the model is random at inference, and gives each place in a batch the same noise. It seems to seed the "
            "random generators on every call: let it draw from them as they are."
        )
    if noise > _MOST_BATCH_NOISE * _score_range(first):
        raise EvaluationError(
            "the model's answer for an example depends on the rest of its batch, so no input is adversarial by itself. "
            "The usual cause is batch norm without running statistics: train it with track_running_stats=True, or "
            "fix its statistics."
        )
    return replace(known, batch_noise=noise)


def _randomness(call: Callable[[Tensor], Tensor], x: Tensor, batch_size: int) -> Literal["by row", "by call"]:
    """Tell how a model that gave one input two outputs is random. Refuses one that a seed does not make repeatable."""
    copies = x[:1].expand(min(max(batch_size, 2), _COPIES), *x.shape[1:])

    def draw(calls: int) -> Tensor:
        with seeded(0, "randomness", device=x.device):
            return require_finite(torch.stack([call(copies) for _ in range(calls)])).double()

    outputs = draw(_MORE_REPEATS)
    if _moved(outputs[:_REPEATS].flatten(0, 1), draw(_REPEATS).flatten(0, 1)):
        raise unrepeatable()
    # If rows are independent, the means of the calls vary only as much as that of so many rows does.
    between, within = outputs.mean(1).var(0).sum() * len(copies), outputs.var(1).mean(0).sum()
    return "by row" if between < 1.5 * within else "by call"


def draws_numbers(work: Callable[[], object], device: torch.device) -> bool:
    """Whether `work` uses the global random generators."""
    before = _random_state(device)
    work()
    return _random_state(device) != before


class UnrepeatableError(EvaluationError):
    """The model gave one input two different outputs under the same seed."""


def unrepeatable() -> EvaluationError:
    return UnrepeatableError(
        "the model keeps state between calls, or draws random numbers that no seed controls: one input gave two "
        "different outputs, so there is no verdict. Reset its state on every call, and draw any noise from the "
        "generators of torch, NumPy or Python."
    )


def _first_call(call: Callable[[Tensor], Tensor], x: Tensor, batch_size: int) -> Tensor:
    try:
        return call(x)
    except (Exception, SystemExit) as error:
        if is_device_fault(error):
            raise
        for size in (size for size in _USUAL_BATCHES if size <= max(batch_size, 64) and size != len(x)):
            with suppress(Exception, SystemExit):
                call(x[torch.arange(size) % len(x)])
                break
        else:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"the model fails on inputs of shape {tuple(x.shape[1:])}: {describe(error)}"
            ) from error
        raise _fixed_batch(size, error) from error


def _fixed_batch(size: int, error: BaseException) -> InputError:
    mend = "Give --batch-size 1 (batch_size=1), or let" if size == 1 else "Let"
    return InputError(
        f"the model takes a batch of {size}, and fails on another size: {describe(error)}. "
        f"{mend} it take the batch size from len(x), and keep no state between calls."
    )


def _moved(first: Tensor, second: Tensor) -> float:
    """The largest change in the difference of two scores, or 0 if all changes are within rounding."""
    change = (second - first).nan_to_num(torch.inf)
    beyond = change.abs().amax(1) > 10 * tolerance(first).clamp_min(tolerance(first).median())
    size = change.clamp_min(0).amax(1) - change.clamp_max(0).amin(1)
    return size[beyond].max().item() if beyond.any() else 0.0


def _score_range(scores: Tensor) -> float:
    """The typical distance from the best score down to the median one, or to zero if there is only one."""
    return (scores.amax(1) - scores.median(1).values if scores.shape[1] > 1 else scores.abs()).mean().item()


def _random_state(device: torch.device) -> list[object]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    _, words, position, *_ = np.random.get_state()
    return [
        *(state.numpy().tobytes() for state in states),
        np.asarray(words).tobytes(),
        position,
        random.getstate(),
    ]
