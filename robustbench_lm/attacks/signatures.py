"""Give a factory the settings of another library's attack class."""

import inspect
from collections.abc import Callable, Collection
from typing import Any


def adopt_settings(
    factory: Callable[..., Any],
    attack: type,
    *,
    supplied: Collection[str] = (),
    optional: Collection[str] = (),
) -> None:
    """Make the constructor's parameters, but for those `supplied` by the adapter, the factory's schema.

    The numbers named in `optional` default to None, for the adapter to fill in.
    """
    parameters = [
        parameter.replace(
            kind=parameter.KEYWORD_ONLY, default=None if name in optional else parameter.default
        )
        for name, parameter in inspect.signature(attack).parameters.items()
        if name not in supplied and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    ]
    types = {bool: bool, str: str, float: float, int: int | float}
    factory.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    factory.__annotations__ = {p.name: types.get(type(p.default), Any) for p in parameters}
    factory.__annotations__ |= dict.fromkeys(optional, float | None)
    factory.__doc__ = inspect.getdoc(attack)
