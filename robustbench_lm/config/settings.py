"""The rules that all settings share, and pydantic's errors put into a sentence."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from robustbench_lm.errors import MAX_WHOLE, InputError, unknown
from robustbench_lm.threat import parse_number

T = TypeVar("T")
S = TypeVar("S", bound="Settings")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _distinct(values: tuple[T, ...]) -> tuple[T, ...]:
    for position, value in enumerate(values):
        if values.index(value) < position:
            raise ValueError(f"{value} is listed twice")
    return values


#: One value or a list of different ones.
Several = Annotated[tuple[T, ...], BeforeValidator(_listed), AfterValidator(_distinct)]


#: Annotates a setting, or a field of a dataclass, that stays out of keys while it has its default. So adding one
#: changes no key, and its default must never change.
KEYED_IF_SET = "keyed if set"


class Settings(BaseModel):
    """Frozen settings that refuse unknown keys and read `8/255` as a number."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, given: Any) -> Any:
        given = cls.expand({} if given is None else given)
        if not isinstance(given, Mapping):
            return given
        values: dict[str, Any] = {}
        for key, value in given.items():
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
            types = _leaf_types(cls.model_fields[key].annotation)
            numeric = types & {int, float} and not types & {str, bool}
            values[key] = _read_numbers(value, key) if numeric else value
        return values

    @classmethod
    def expand(cls, given: Any) -> Any:
        """Turn a shorthand into the full mapping. Subclasses that have one override this."""
        return given

    def keyed(self) -> dict[str, Any]:
        """The settings that go into a key."""
        known = type(self).model_fields
        return {
            name: value
            for name, value in self
            if not (KEYED_IF_SET in known[name].metadata and value == known[name].default)
        }


def _leaf_types(annotation: Any) -> set[type]:
    if isinstance(annotation, type) and not get_args(annotation):
        return {annotation}
    return {leaf for part in get_args(annotation) for leaf in _leaf_types(part)}


def _read_numbers(value: Any, key: str) -> Any:
    if isinstance(value, list | tuple):
        return [_read_numbers(item, key) for item in value]
    if isinstance(value, bool):
        raise InputError(f"{key}: expected a number, not {str(value).lower()}")
    if isinstance(value, int) and abs(value) > MAX_WHOLE:
        raise InputError(f"{key}: {value} is beyond the limit of {MAX_WHOLE}")
    if isinstance(value, str) and re.fullmatch(r"[\d.\s]+/[\d.\s]+", value):
        return parse_number(value)
    return value


def validate(schema: type[S], given: Any) -> S:
    """Check `given`, raising an `InputError` that names the first bad key and the nearest valid choice."""
    try:
        return schema.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    match problem["type"]:
        case "value_error":
            message = str(problem["ctx"]["error"])
        case "literal_error":
            choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            message = str(unknown("value", problem["input"], choices))
        case "missing":
            message = "this key is required"
        case "model_type" | "dict_type":
            message = f"expected keys with values, not {problem['input']!r:.60}"
        case "too_short":
            message = "needs at least one value"
        case _:
            message = f"{problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
    key = ".".join(part for part in problem["loc"] if isinstance(part, str) and "[" not in part)
    raise InputError(f"{key}: {message}" if key else message)
