"""The stages that an attack's setting `rounds` lists."""

from typing import Any, NamedTuple, get_type_hints

from pydantic import NonNegativeFloat, PlainValidator, PositiveFloat, PositiveInt, create_model

from robustbench_lm.config import Settings, validate
from robustbench_lm.errors import InputError


class Stage(NamedTuple):
    """A stage of multi-targeted PGD: runs of `steps` steps, started `share` times the examples at a time.

    `smoothing` is the ReLU smoothing at a run's start, and `noise` the noise there as a multiple of eps.
    """

    steps: PositiveInt
    share: PositiveFloat
    smoothing: NonNegativeFloat
    noise: NonNegativeFloat = 0.0


class Shortlist(NamedTuple):
    """A stage of the minimum-norm attack: each target class gets `steps` steps, and the `keep` nearest stay."""

    steps: PositiveInt
    keep: PositiveInt


def by_name_or_position(stage: Any) -> PlainValidator:
    """Read the named tuple `stage` from a mapping or a list. Either is stored, and keyed, as the list."""
    types = get_type_hints(stage, include_extras=True)
    fields: dict[str, Any] = {name: (types[name], stage._field_defaults.get(name, ...)) for name in types}
    schema = create_model(stage.__name__, __base__=Settings, **fields)

    def read(given: Any) -> Any:
        if isinstance(given, list | tuple) and len(given) <= len(fields):
            given = dict(zip(fields, given, strict=False))
        if not isinstance(given, dict):
            raise InputError(f"each stage has the keys {', '.join(fields)}, and one is {given!r:.60}")
        return stage(**dict(validate(schema, given)))

    return PlainValidator(read)
