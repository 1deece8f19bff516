"""Suites: ordered lists of attacks. An entry's role says which examples it gets, and when it runs."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import nn

from robustbench_lm.attacks.target import Target
from robustbench_lm.config import Settings, find_shipped, read_yaml, shipped, validate
from robustbench_lm.config.schema import gather_settings
from robustbench_lm.config.settings import KEYED_IF_SET, Several
from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.plugins import with_dependencies
from robustbench_lm.registry import Spec, component, components
from robustbench_lm.threat import NORMS, NormName, Threat

Role = Literal["compare", "cascade", "recheck", "escalation", "follow-up", "last-resort", "margin"]
#: In the order in which they run. An entry of the last cannot change what any entry before it finds.
Phase = Literal["margins", "worst case", "comparison", "last"]
RESERVED = ("worst_case", "transfer")
# These entries are part of the evaluator, and change only with its version.
#: Measures margins where no entry does.
_DEFAULT_MARGIN = {"attack": "boundary-walk", "role": "margin", "jitter": 0.25}
#: They go first on a table, since other attacks know nothing of whole numbers and categories, nor of trees.
_FOR_TABLES = {"row-search": "cascade", "closest-row": "margin"}


class Turn(NamedTuple):
    """Which examples an entry gets, and when it runs. Within a phase, entries keep the suite's order."""

    examples: Literal["all", "unbroken"]
    phase: Phase
    only_if_misled: bool = False


_TURNS: dict[Role, Turn] = {
    "margin": Turn("all", "margins"),
    "compare": Turn("all", "comparison"),
    "cascade": Turn("unbroken", "worst case"),
    "recheck": Turn("unbroken", "worst case"),  # what it breaks is evidence that the others had not converged
    "escalation": Turn("unbroken", "worst case", only_if_misled=True),
    "follow-up": Turn("unbroken", "last"),
    "last-resort": Turn("unbroken", "last", only_if_misled=True),
}


def roles_in(phase: Phase, *, misled: bool = False) -> list[Role]:
    """The roles that always run in `phase`, or with `misled` those that run only if gradients mislead."""
    return [role for role, turn in _TURNS.items() if (turn.phase, turn.only_if_misled) == (phase, misled)]


class _EntrySettings(Settings):
    attack: str | None = None
    role: Role = "compare"
    norms: Several[NormName] = NORMS
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    counts_as: str | None = None
    settings: dict[str, Any] = {}

    @classmethod
    def expand(cls, given: Any) -> Any:
        return gather_settings(given, set(cls.model_fields))


class _SuiteFile(Settings):
    description: str = ""
    #: Of a shipped suite. The gate relies on a later version being never weaker.
    version: PositiveInt = 1
    #: A shipped suite whose entries come first.
    extends: str | None = None
    attacks: Annotated[dict[str, _EntrySettings], Field(min_length=1)]


@dataclass(frozen=True)
class SuiteEntry:
    """One attack of a suite. With a `share` below 1 it starts on that share of the nearest survivors."""

    name: str
    spec: Spec
    role: Role
    norms: tuple[NormName, ...]
    share: float
    minimum_norm: bool
    gradient_free: bool
    smooths_gradients: bool = field(compare=False)
    #: The shipped suite that lists it, and the settings that are spelt out. Neither is part of a key.
    shipped_in: str | None = field(default=None, compare=False)
    given: tuple[str, ...] = field(default=(), compare=False)
    #: The figure that it shares with other entries. They get what they themselves have left unbroken.
    counts_as: Annotated[str | None, KEYED_IF_SET] = None

    @property
    def turn(self) -> Turn:
        return _TURNS[self.role]


@dataclass(frozen=True)
class Suite:
    entries: tuple[SuiteEntry, ...]
    shipped_versions: dict[str, int] = field(default_factory=dict, compare=False)

    def select(self, norm: str, *roles: Role, on_table: bool = False) -> list[SuiteEntry]:
        """The entries with those roles in that norm, in the order in which they run."""
        own = [entry for entry in self.entries if entry.role in roles and norm in entry.norms]
        added = [name for name, role in _FOR_TABLES.items() if on_table and own and role in roles]
        return [make_entry(name, {"role": _FOR_TABLES[name]}, built_in=True) for name in added] + own

    def without(self, norm: str) -> "Suite":
        """The suite as it would be if that norm did not exist."""
        entries = (replace(e, norms=tuple(other for other in e.norms if other != norm)) for e in self.entries)
        kept = (entry for entry, old in zip(entries, self.entries, strict=True) if old.norms != (norm,))
        return replace(self, entries=tuple(kept))

    def require(self, norm: str) -> None:
        """Refuse a norm that no entry attacks, in which every example would look robust."""
        if not self.select(norm, "compare", "cascade"):
            raise InputError(f"the suite has no attack for the {norm} norm")


def make_entry(name: str, given: Any = None, *, built_in: bool = False) -> SuiteEntry:
    """Read one entry. With `built_in`, no plug-in of the same name takes the place of our attack."""
    settings = validate(_EntrySettings, given)
    found = component("attack", settings.attack or name, built_in=built_in)
    for reserved in {name, settings.counts_as} & set(RESERVED):
        raise InputError(f"the name {reserved!r} is reserved")
    if settings.counts_as and settings.role != "cascade":
        raise InputError("counts_as: only attacks with the role cascade share a figure")
    if settings.role == "margin" and not found.traits.minimum_norm:
        raise InputError("role: only a minimum-norm attack can measure margins")
    if _TURNS[settings.role].examples == "all" and settings.share < 1:
        raise InputError(f"share: an attack with the role {settings.role} runs on every example")
    norms = tuple(norm for norm in found.traits.norms if norm in settings.norms)
    spec, traits = found.resolve(settings.settings), asdict(replace(found.traits, norms=norms))
    given, figure = (*settings.settings,), settings.counts_as
    return SuiteEntry(
        name, spec, settings.role, share=settings.share, given=given, counts_as=figure, **traits
    )


def load_suite(names: str | Path | Iterable[str | Path], folder: Path = Path()) -> Suite:
    """Join shipped suites, YAML files (relative to `folder`) and single attacks.

    An attack that two of them list alike runs once. One that differs is kept under a longer name.
    """
    entries: dict[str, SuiteEntry] = {}
    versions: dict[str, int] = {}
    for name in map(str, [names] if isinstance(names, str | Path) else names):
        listing, shipped_in = _listing(name, folder), name if name in shipped("attacks") else None
        versions |= {name: listing.version} if shipped_in else {}
        for title, given in listing.attacks.items():
            with located(f"suite {name}: attacks.{title}"):
                entry = replace(make_entry(title, given, built_in=bool(shipped_in)), shipped_in=shipped_in)
                if entries.setdefault(title, entry) != entry:
                    longer = f"{title}-{Path(name).stem}"
                    entries[longer] = replace(entry, name=longer)
    for norm in NORMS:
        if not Suite(tuple(entries.values())).select(norm, "margin"):
            title = f"boundary-walk-{norm}"
            entries[title] = make_entry(title, _DEFAULT_MARGIN | {"norms": norm}, built_in=True)
    return Suite(tuple(entries.values()), versions)


def _listing(name: str, folder: Path) -> _SuiteFile:
    suites = shipped("attacks")
    if name in suites or name.lower().endswith((".yaml", ".yml")):
        path = find_shipped("attacks", name if name in suites else folder / name)
        return _shipped_file(path) if name in suites else _read_file(path)
    if ":" in name or name in components("attack"):
        return _SuiteFile(attacks={name: _EntrySettings()})
    raise unknown("suite or attack", name, [*suites, *components("attack")])


def _read_file(path: Path) -> _SuiteFile:
    content = read_yaml(path)
    with located(path):
        listing = validate(_SuiteFile, content)
        if listing.extends is None:
            return listing
        if listing.extends not in (suites := shipped("attacks")):
            raise unknown("suite to extend", listing.extends, suites)
    base = _shipped_file(find_shipped("attacks", listing.extends))
    return listing.model_copy(update={"attacks": base.attacks | listing.attacks})


_shipped_file = cache(_read_file)


def keyed_suite(suite: Suite, input_shape: tuple[int, ...]) -> Suite:
    """Key the suite's plug-ins by what they use, up to their first few calls of a model that takes such inputs."""

    def try_out(entry: SuiteEntry, attack: Any) -> list[torch.Tensor]:
        x, points = torch.rand(2, *input_shape), list[torch.Tensor]()

        def note(_: nn.Module, inputs: tuple[torch.Tensor]) -> None:
            if len(points) == 5:
                raise TimeoutError
            points.append(inputs[0].detach().clone())

        model = Target(nn.Sequential(nn.Flatten(), nn.Linear(x[0].numel(), 10)), x, 2)
        y, threat = model(x).argmax(1), Threat(entry.norms[0], math.inf if entry.minimum_norm else 0.01)
        with model.register_forward_pre_hook(note), suppress(TimeoutError):
            points.append(attack(model, x.clone(), y, threat=threat))
        return [point - x[0] for point in points]

    entries = (replace(e, spec=with_dependencies(e.spec, partial(try_out, e))) for e in suite.entries)
    return replace(suite, entries=tuple(entries))
