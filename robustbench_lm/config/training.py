"""The keys under `train`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from robustbench_lm.config.settings import KEYED_IF_SET, Settings, Several


def _named(given: Any) -> Any:
    name = given.get("name") if isinstance(given, Mapping) else given
    if not isinstance(name, str):
        raise ValueError(f"give a name, or {{name: NAME}} with its settings, not {given!r:.60}")
    return given if isinstance(given, Mapping) and len(given) > 1 else name


#: A registered component: its name, or its settings with the key `name`.
Named = Annotated[str | dict[str, Any], BeforeValidator(_named)]


def name_and_settings(choice: Named) -> tuple[str, dict[str, Any]]:
    settings = {"name": choice} if isinstance(choice, str) else dict(choice)
    return settings.pop("name"), settings


class Augmentation(Settings):
    """Random shifts of up to `shift` pixels and left-right flips, and then the registered ones, in their order."""

    shift: NonNegativeInt = 0
    flip: bool = False
    registered: dict[str, dict[str, Any]] = {}

    @classmethod
    def expand(cls, given: Any) -> Any:
        """Take names with their settings, as a mapping or a list. `true` gives the defaults."""
        if isinstance(given, cls):
            return given
        keys: dict[str, Any] = {}
        for entry in given if isinstance(given, list | tuple) else [given]:
            if isinstance(entry, Mapping) and "name" not in entry:
                keys |= entry
            else:
                name, settings = name_and_settings(_named(entry))
                keys[name] = settings or True
        own = {name: keys.pop(name) for name in ("shift", "flip") if name in keys}
        wanted = {name: settings for name, settings in keys.items() if settings is not False}
        return own | {"registered": {n: {} if s is True or s is None else s for n, s in wanted.items()}}

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        return {"shift": self.shift, "flip": self.flip, **self.registered}


class TrainSettings(Settings):
    """The recipe that methods share, and that each may override."""

    epochs: PositiveInt = 10
    steps: PositiveInt | None = None
    subset_steps: PositiveInt | None = None
    batch_size: Annotated[int, Field(ge=2)] = 64
    optimizer: Named = "adam"
    lr: PositiveFloat = 0.002
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    nesterov: Annotated[bool, KEYED_IF_SET] = False
    weight_decay: NonNegativeFloat = 0.0
    decay_head: Annotated[bool, KEYED_IF_SET] = True
    schedule: Named = "one-cycle"
    milestones: Annotated[Several[PositiveFloat], KEYED_IF_SET] = ()
    ema: Annotated[Annotated[float, Field(ge=0, lt=1)] | None, KEYED_IF_SET] = None
    grad_clip: PositiveFloat | None = None
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    augment: Augmentation = Augmentation()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    deterministic: Annotated[bool, KEYED_IF_SET] = False

    @classmethod
    def expand(cls, given: Any) -> Any:
        return (
            {"schedule": "step", **given} if isinstance(given, Mapping) and given.get("milestones") else given
        )

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        if (last := max(self.milestones, default=0)) >= 1:
            if self.steps and self.epochs != type(self).model_fields["epochs"].default:
                raise ValueError(
                    "milestones could count epochs or steps here; give shares, such as [0.5, 0.75]"
                )
            if last >= (self.steps or self.epochs):
                length = f"{self.steps} steps" if self.steps else f"{self.epochs} epochs"
                raise ValueError(f"milestones: {last:g} is not before the end of the training's {length}")
        return self

    @model_serializer(mode="wrap")
    def _as_keyed(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        keyed = self.keyed()
        return {key: value for key, value in dump(self).items() if key in keyed}

    def without_length(self) -> Self:
        """The same recipe for any number of steps. Milestones become shares of the training."""
        length = self.steps or self.epochs
        shares = tuple(sorted(m if m < 1 else m / length for m in self.milestones))
        return self.model_copy(
            update={"epochs": 1, "steps": None, "subset_steps": None, "milestones": shares}
        )
