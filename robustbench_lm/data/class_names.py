"""When two class names are the same, and the order that classes take."""

import re
import unicodedata
from collections.abc import Iterable

_WHOLE = re.compile(r"([-+]?\d{1,18})(?:[.,]0+)?(?:e\+?0+)?")


def class_key(name: str) -> str:
    """`Tabby_cat` and `tabby cat` are one class, and so are `1`, `01` and `1.0`."""
    text = " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()
    whole = _WHOLE.fullmatch(text)
    return str(int(whole[1])) if whole else text


def is_number(name: str) -> bool:
    return _WHOLE.fullmatch(name) is not None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Each class once: by value if all are numbers, else alphabetically."""
    spelt = {class_key(name): name for name in sorted(set(names))}
    if all(map(is_number, spelt)):
        return tuple(sorted(spelt, key=int))
    return tuple(spelt[key] for key in sorted(spelt))
