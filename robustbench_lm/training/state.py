"""Save and restore a training between two steps, so that it goes on as if it had never stopped."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from robustbench_lm.store import Record
from robustbench_lm.training import loss_state

#: Raise this when the layout below changes. A state of another layout is ignored, and its training starts over.
LAYOUT = 2
#: Saving never takes more than about this share of a training's time.
_SAVING_SHARE = 0.05


@dataclass
class TrainState:
    """How far a training has come. `losses` are those of the steps so far in the current interval."""

    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    selected: dict[str, Tensor] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    margin_sums: Tensor | None = None

    def select(self, model: nn.Module, score: float) -> float:
        """Keep the model's weights if no earlier interval had a better validation score. Returns the score."""
        earlier = (interval["validation_score"] for interval in self.history)
        if all(other is None or score >= other for other in earlier):
            self.selected = weights_of(model)
        return score


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}


class Saver:
    """Hands the state to `write` every so many seconds. It asks only the host's clock, so no step waits."""

    def __init__(self, write: Callable[[Record], None], every: float = math.inf) -> None:
        self.write, self.every, self.next = write, every, time.monotonic() + every

    def due(self) -> bool:
        return time.monotonic() >= self.next

    def save(self, state: Callable[[], Record]) -> None:
        started = time.monotonic()
        self.write(state())
        now = time.monotonic()
        self.next = now + max(self.every, (now - started) / _SAVING_SHARE)


def capture(
    progress: TrainState, model: nn.Module, loss: Any, optimizer: optim.Optimizer, device: torch.device
) -> Record:
    """Save the model, the loss, the optimiser and the random state as a record. Schedules follow from the step."""
    tensors = {"losses": torch.stack(progress.losses), "random/cpu": torch.get_rng_state()}
    if device.type == "cuda":
        tensors["random/cuda"] = torch.cuda.get_rng_state(device)
    if progress.margin_sums is not None:
        tensors["margin_sums"] = progress.margin_sums
    tensors |= {f"selected/{name}": value for name, value in progress.selected.items()}
    kind, words, *rest = np.random.get_state()
    metadata = {"layout": LAYOUT, "device": device.type, "step": progress.step, "seconds": progress.seconds}
    metadata |= {"history": list(progress.history), "python": random.getstate()}
    metadata |= {"numpy": [kind, np.asarray(words).tolist(), *rest]}
    arrays = {name: value.detach().to("cpu", copy=True).numpy() for name, value in tensors.items()}
    kept = loss_state.capture((model, loss, optimizer))
    arrays |= {f"objects/{name}": array for name, array in kept.arrays.items()}
    return Record(metadata | {"objects": kept.metadata}, arrays)


def is_usable(saved: Record, device: torch.device) -> bool:
    """Whether a saved state can be resumed here. A GPU's random stream cannot go on on a CPU, nor the reverse."""
    return (saved.metadata.get("layout"), saved.metadata.get("device")) == (LAYOUT, device.type)


def restore(
    saved: Record, model: nn.Module, loss: Any, optimizer: optim.Optimizer, device: torch.device
) -> TrainState:
    """Load everything but the random state, which `restore_random` sets once the interval has been seeded."""
    kept = Record(saved.metadata["objects"], saved.under("objects/"))
    loss_state.restore(kept, (model, loss, optimizer), device)
    metadata, losses = saved.metadata, torch.tensor(saved.arrays["losses"], device=device)
    sums = torch.tensor(saved.arrays["margin_sums"], device=device) if "margin_sums" in saved.arrays else None
    history = list(metadata["history"])
    selected = {name: torch.tensor(array) for name, array in saved.under("selected/").items()}
    return TrainState(metadata["step"], metadata["seconds"], history, selected, list(losses), sums)


def restore_random(saved: Record, device: torch.device) -> None:
    torch.set_rng_state(torch.tensor(saved.arrays["random/cpu"]))
    if device.type == "cuda":
        torch.cuda.set_rng_state(torch.tensor(saved.arrays["random/cuda"]), device)
    version, words, spare = saved.metadata["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(tuple(saved.metadata["numpy"]))
