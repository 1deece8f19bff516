"""What a model file says about the inputs that it takes and the outputs that it gives."""

from dataclasses import dataclass

from robustbench_lm.data.images import Framing
from robustbench_lm.data.scaling import Scale

#: For each output, the names that it goes by. The first is the one that reports show.
Outputs = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Origin:
    """The data that `run` trained a model on: the training split's fingerprint, and its features' scale."""

    train: str
    scale: Scale | None = None


@dataclass(frozen=True)
class Intake:
    """Whatever the model does not state is empty."""

    outputs: Outputs = ()
    shape: tuple[int, ...] | None = None
    framing: Framing | None = None
    origin: Origin | None = None
