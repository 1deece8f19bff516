"""Call a component's function with only the keywords that its signature names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from robustbench_lm.errors import InputError, located, unknown


class Hook:
    """A function that takes the arguments `positional`, and may ask for any of the keywords `offered`.

    `unnamed` are the keywords that it also gets if it takes `**keywords`. `what` names it in messages.
    """

    def __init__(
        self,
        function: Any,
        what: str,
        offered: Collection[str],
        *,
        positional: Collection[str] = (),
        unnamed: Collection[str] = (),
    ) -> None:
        if not callable(function):
            raise InputError(f"{what} must be a function or a module, not {type(function).__name__}")
        self.function = function
        signature = _signature(function)
        try:
            taken = signature.bind_partial(*positional).arguments
        except TypeError:
            raise InputError(f"{what} must take ({', '.join(positional)}), and takes {signature}") from None
        self.keywords: list[str] = []
        for name, parameter in signature.parameters.items():
            if parameter.kind == parameter.VAR_KEYWORD:
                self.keywords += [other for other in unnamed if other not in self.keywords]
            elif name in taken or parameter.kind == parameter.VAR_POSITIONAL:
                continue
            elif name in offered:
                self.keywords.append(name)
            elif parameter.default is parameter.empty:
                with located(what):
                    raise unknown("argument", name, offered)

    def named(self, **keywords: Any) -> dict[str, Any]:
        """Those of the keywords that it takes."""
        return {name: keywords[name] for name in self.keywords}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **self.named(**keywords))

    def call_lazily(self, keywords: Mapping[str, Callable[[], Any]]) -> Any:
        """Call it where each keyword comes as a function that makes it, since some are costly."""
        return self.function(**{name: keywords[name]() for name in self.keywords})


def _signature(function: Any) -> inspect.Signature:
    """The signature of a function, or of a module's `forward`. Compiled code that has none takes anything."""
    try:
        return inspect.signature(getattr(function, "forward", function))
    except ValueError:
        return inspect.signature(lambda *arguments, **keywords: None)
