"""The keys under `train`."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from robustbench_lm.config.settings import Settings


class Augmentation(Settings):
    """Random shifts of up to `shift` pixels, and random left-right flips."""

    shift: NonNegativeInt = 0
    flip: bool = False


class TrainSettings(Settings):
    """The recipe that methods share, and that each may override."""

    epochs: PositiveInt = 10
    steps: PositiveInt | None = None
    subset_steps: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] = 64
    optimizer: Literal["adam", "adamw", "sgd", "rmsprop", "muon"] = "adam"
    lr: PositiveFloat = 0.002
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["one-cycle", "cosine", "linear", "step", "constant"] = "one-cycle"
    grad_clip: PositiveFloat | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    augment: Augmentation = Augmentation()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    deterministic: bool = False

    @model_serializer(mode="wrap")
    def _as_released(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out `deterministic` while it is off, so that keys and recipes stay those of the first release."""
        return {key: value for key, value in dump(self).items() if key != "deterministic" or value}
