"""Suites: named lists of attacks, each with its role in an evaluation."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from robustbench_lm.config import Settings, find_shipped, read_yaml, shipped, validate
from robustbench_lm.config.schema import gather_settings
from robustbench_lm.config.settings import Several
from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.registry import Spec, component, components
from robustbench_lm.threat import NORMS, Norm

#: compare: runs on every example, and gets a figure of its own.
#: cascade: runs on the examples that are still unbroken.
#: recheck: the same, and what it breaks is evidence that the cascade had not converged.
#: escalation: runs on the unbroken examples when gradients prove untrustworthy.
#: margin: a minimum-norm attack that runs when margins are measured.
Role = Literal["compare", "cascade", "recheck", "escalation", "margin"]
RESERVED = ("worst_case", "transfer")


class _EntrySettings(Settings):
    attack: str | None = None
    role: Role = "compare"
    norms: Several[Norm] = NORMS
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    settings: dict[str, Any] = {}

    @classmethod
    def expand(cls, given: Any) -> Any:
        return gather_settings(given, set(cls.model_fields))


class _SuiteFile(Settings):
    description: str = ""
    attacks: Annotated[dict[str, _EntrySettings], Field(min_length=1)]


@dataclass(frozen=True)
class Entry:
    """One attack of a suite. With a `share` below 1 it starts on that share of the nearest survivors."""

    name: str
    spec: Spec
    role: Role
    norms: tuple[Norm, ...]
    share: float
    minimum_norm: bool
    gradient_free: bool


@dataclass(frozen=True)
class Suite:
    entries: tuple[Entry, ...]

    def select(self, norm: Norm, *roles: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role in roles and norm in entry.norms]

    def require(self, norm: Norm) -> None:
        """Refuse a norm that nothing would attack, since every example would then look robust."""
        if not self.select(norm, "compare", "cascade"):
            raise InputError(f"the suite has no attack for the {norm} norm")


def make_entry(name: str, given: Any = None) -> Entry:
    settings = validate(_EntrySettings, given)
    found = component("attack", settings.attack or name)
    if name in RESERVED:
        raise InputError(f"the name {name!r} is reserved")
    if settings.role == "margin" and not found.traits.minimum_norm:
        raise InputError("role: only a minimum-norm attack can measure margins")
    if settings.role in ("compare", "margin") and settings.share < 1:
        raise InputError(f"share: an attack with the role {settings.role} runs on every example")
    norms = tuple(norm for norm in found.traits.norms if norm in settings.norms)
    spec = found.resolve(settings.settings)
    return Entry(
        name,
        spec,
        settings.role,
        norms,
        settings.share,
        found.traits.minimum_norm,
        found.traits.gradient_free,
    )


def load_suite(names: str | Path | Iterable[str | Path], folder: Path = Path()) -> Suite:
    """Join shipped suites, YAML files (relative to `folder`) and single attacks.

    An attack that two of them list alike runs once. One that differs is kept under a longer name.
    """
    entries: dict[str, Entry] = {}
    for name in map(str, [names] if isinstance(names, str | Path) else names):
        for title, given in _listing(name, folder).items():
            with located(f"suite {name}: attacks.{title}"):
                entry = make_entry(title, given)
                if entries.setdefault(title, entry) != entry:
                    longer = f"{title}-{Path(name).stem}"
                    entries[longer] = make_entry(longer, given.model_copy(update={"attack": entry.spec.name}))
    for norm in NORMS:
        if not Suite(tuple(entries.values())).select(norm, "margin"):
            title = f"boundary-walk-{norm}"
            entries[title] = make_entry(title, {"attack": "boundary-walk", "role": "margin", "norms": norm})
    return Suite(tuple(entries.values()))


def _listing(name: str, folder: Path) -> dict[str, _EntrySettings]:
    suites = shipped("attacks")
    if name in suites or name.lower().endswith((".yaml", ".yml")):
        path = find_shipped("attacks", name if name in suites else folder / name)
        content = read_yaml(path)
        with located(path):
            return validate(_SuiteFile, content).attacks
    if ":" in name or name in components("attack"):
        return {name: _EntrySettings()}
    raise unknown("suite or attack", name, [*suites, *components("attack")])
