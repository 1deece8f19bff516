"""Names to factories. A factory's keyword parameters are its config schema."""

import copy
import hashlib
import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_type_hints

from pydantic import ConfigDict, create_model

from robustbench_lm.config import Settings, validate
from robustbench_lm.dependencies import file_digest
from robustbench_lm.errors import InputError, unknown, user_code
from robustbench_lm.threat import NORMS, NormName

if TYPE_CHECKING:
    from robustbench_lm.replay import Replay

Kind = Literal[
    "loss",
    "attack",
    "threat",
    "model",
    "dataset",
    "regime",
    "metric",
    "optimizer",
    "schedule",
    "augmentation",
    "tracker",
]
F = TypeVar("F", bound=Callable[..., Any])

ENTRY_POINTS = "robustbench_lm.plugins"
_DIRECTIONS = {"higher": 1, "lower": -1, None: 0}


class _ComponentSettings(Settings):
    model_config = ConfigDict(arbitrary_types_allowed=True)  # such as a tensor, from a config made in Python


@dataclass(frozen=True)
class Traits:
    """What the evaluation needs to know about an attack."""

    norms: tuple[NormName, ...] = NORMS
    minimum_norm: bool = False
    gradient_free: bool = False
    #: It asks for smoothed gradients, and so in a sparse norm also runs with jittered ones.
    smooths_gradients: bool = False


@dataclass(frozen=True)
class Spec:
    """A component with every setting filled in: what a worker builds, and what goes into a key."""

    kind: Kind
    name: str
    settings: dict[str, Any]
    version: str
    #: Of a plug-in: the digest of each file that it depends on, as its key has them.
    sources: dict[str, str] = field(default_factory=dict, compare=False)
    files: dict[str, str] = field(default_factory=dict, compare=False)
    replay: "Replay | None" = field(default=None, compare=False)

    @property
    def component(self) -> "Component":
        """What it was resolved from. Only a plug-in's version is more than a number."""
        return component(self.kind, self.name, built_in=self.version.isdecimal())

    def build(self) -> Any:
        check_unchanged(self.files)
        return self.component.factory(**_unshared(self.settings))


@dataclass(frozen=True)
class Component:
    kind: Kind
    name: str
    factory: Callable[..., Any]
    version: str
    traits: Traits = field(default_factory=Traits)
    #: Of a metric: +1 where more is better, -1 where less is, and 0 for one that gets no verdict.
    direction: int = 0

    @property
    def built_in(self) -> bool:
        return _is_ours(self.factory)

    @cached_property
    def file(self) -> str:
        return inspect.getfile(_defined_by(self.factory))

    @cached_property
    def schema(self) -> type[Settings]:
        factory: Any = self.factory
        hints = get_type_hints(factory.__init__ if inspect.isclass(factory) else factory, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(self.factory).parameters.items():
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[name] = (hints.get(name, Any), default)
        return create_model(self.name, __base__=_ComponentSettings, **fields)

    def resolve(self, settings: Mapping[str, Any]) -> Spec:
        """Check `settings` and add the defaults, so that spelling a default out changes no key."""
        return Spec(self.kind, self.name, validate(self.schema, settings).keyed(), self.version)


_components: dict[Kind, dict[str, Component]] = {kind: {} for kind in get_args(Kind)}
#: The built-ins whose names plug-ins have taken.
_displaced: dict[tuple[Kind, str], Component] = {}
#: While plug-in files are loaded: the components of earlier runs, which they may replace.
_loading: list[list[Component]] = []
_families: dict[tuple[Kind, str], Callable[[str], Component]] = {}
_log = logging.getLogger(__name__)


def check_unchanged(files: Mapping[str, str]) -> None:
    """Refuse to go on if a file no longer has the digest that went into the keys."""
    for file, digest in files.items():
        if file_digest(file) != digest:
            raise InputError(f"{file} was edited during the run; run again")


def _unshared(setting: Any) -> Any:
    """Copy a setting's lists, dicts and tensors, so that a component that changes them affects no later one."""
    if type(setting) in (list, tuple, set):
        return type(setting)(map(_unshared, setting))
    if type(setting) is dict:
        return {key: _unshared(value) for key, value in setting.items()}
    return copy.deepcopy(setting) if type(setting).__name__ in ("Tensor", "Parameter", "ndarray") else setting


def _is_ours(factory: Callable[..., Any]) -> bool:
    return factory.__module__.startswith(f"{__package__}.")


def _defined_by(factory: Callable[..., Any]) -> Callable[..., Any]:
    """The function whose file defines a factory. A class in a notebook has no file, but its methods have."""
    methods = filter(inspect.isfunction, vars(factory).values() if inspect.isclass(factory) else ())
    own = (m for m in map(inspect.unwrap, methods) if not m.__code__.co_filename.startswith("<string"))
    return next(own, inspect.unwrap(factory))


def _source_digest(factory: Callable[..., Any]) -> str:
    """Digest the file, or the notebook cell, that defines a plug-in."""
    try:
        path = Path(inspect.getfile(code := _defined_by(factory)))
        source = path.read_bytes() if path.is_file() else inspect.getsource(code).encode()
    except OSError:
        raise InputError(
            f"cannot read the source of {factory.__name__}, so its results could not be told from those "
            "of an edited version. Define it in a file."
        ) from None
    return hashlib.sha256(source).hexdigest()[:16]


def _registering(kind: Kind, name: str, version: int, **fields: Any) -> Callable[[F], F]:
    if not isinstance(name, str):
        raise InputError(f'register.{kind} needs a name: @register.{kind}("my-{kind}")')

    def add(factory: F) -> F:
        taken = _components[kind].get(name)
        if (
            kind == "threat"
            and not _is_ours(factory)
            and (name in NORMS or not re.fullmatch(r"[\w.-]+", name))
        ):
            raise InputError(f"a threat's name has letters, digits, - and _, and is not a norm's: {name!r}")
        if taken and taken.built_in != _is_ours(factory):
            _log.warning("Warning: your %s %r is used in place of the built-in one of that name.", kind, name)
        elif taken and not taken.built_in:
            _check_redefinition(taken, factory)
        stamp = str(version) if _is_ours(factory) else f"{version}-{_source_digest(factory)}"
        _add(Component(kind, name, factory, stamp, **fields))
        return factory

    return add


def _add(new: Component) -> None:
    """Enter a component under its name. A plug-in wins over a built-in, whichever came first."""
    known = _components[new.kind]
    if (old := known.get(new.name)) and old.built_in != new.built_in:
        _displaced[new.kind, new.name], new = (old, new) if old.built_in else (new, old)
    known[new.name] = new


def _check_redefinition(taken: Component, factory: Callable[..., Any]) -> None:
    """Refuse one name from two plug-in files of a run. A file that is run again, or a cell, may redefine its own."""
    places = [(Path(inspect.getfile(_defined_by(f))).resolve(), f.__name__) for f in (taken.factory, factory)]
    if places[0] == places[1] or not all(path.is_file() for path, _ in places):
        return
    message = f"the {taken.kind} name {taken.name!r} is registered twice: by " + " and by ".join(
        f"{name} in {path}" for path, name in places
    )
    if _loading and not any(taken is found for found in _loading[-1]):
        raise InputError(f"{message}. Rename one of them.")
    _log.warning("Warning: %s. The second is used.", message)


@contextmanager
def loading_together() -> Iterator[None]:
    """Within the block no name may be registered twice, nor one that an installed plug-in has."""
    earlier = [found for kind in _components for found in components(kind).values()]
    _loading.append([found for found in earlier if (found.kind, found.name) not in _load_entry_points()])
    try:
        yield
    finally:
        _loading.pop()


class Register:
    """Decorators that add a component. Raising `version` invalidates the component's stored results."""

    def loss(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register a loss. The factory returns `loss(model, x, y, *, progress)`, giving one value per example.

        That may be a module with weights and state, and with the hooks `prepare`, `after_step` and `finish`.
        """
        return _registering("loss", name, version)

    def attack(
        self,
        name: str,
        *,
        version: int = 1,
        norms: Iterable[NormName] = NORMS,
        minimum_norm: bool = False,
        gradient_free: bool = False,
        smooths_gradients: bool = False,
    ) -> Callable[[F], F]:
        """Register an attack. The factory returns `attack(model, x, y, *, threat)`, giving a point per example."""
        traits = Traits(tuple(norms), minimum_norm, gradient_free, smooths_gradients)
        return _registering("attack", name, version, traits=traits)

    def threat(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register a threat: a subclass of `ThreatModel`, or a factory that returns an instance of one."""
        return _registering("threat", name, version)

    def model(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register a model. The factory returns `build(input_shape, classes)`, giving a module with logits."""
        return _registering("model", name, version)

    def dataset(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register a data set. The factory returns `(x_train, y_train, x_test, y_test)`."""
        return _registering("dataset", name, version)

    def regime(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register a regime. The factory returns `regime(x, y)`, giving new labels, with -1 for those left out."""
        return _registering("regime", name, version)

    def metric(
        self, name: str, *, version: int = 1, better: Literal["higher", "lower"] | None = "higher"
    ) -> Callable[[F], F]:
        """Register a metric. The factory returns `metric(model, x, y)`, giving a number or one per example."""
        if better not in _DIRECTIONS:
            raise InputError(f'register.metric takes better="higher", "lower" or None, not {better!r}')
        return _registering("metric", name, version, direction=_DIRECTIONS[better])

    def optimizer(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register an optimiser. The factory returns `build(parameters, *, lr)`, giving a torch optimiser."""
        return _registering("optimizer", name, version)

    def schedule(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register a schedule. The factory returns `schedule(progress)`, giving the share of the learning rate."""
        return _registering("schedule", name, version)

    def augmentation(self, name: str, *, version: int = 1) -> Callable[[F], F]:
        """Register an augmentation. The factory returns `augment(x)`, giving a batch of the same shape."""
        return _registering("augmentation", name, version)

    def tracker(self, name: str) -> Callable[[F], F]:
        """Register a logger of trainings. The factory returns `log(row, *, trial)`. No key depends on it."""
        return _registering("tracker", name, 1)


register = Register()


def add_family(kind: Kind, prefix: str, find: Callable[[str], Component]) -> None:
    """Let `find(NAME)` answer for every `prefix:NAME`."""
    _families[kind, prefix] = cache(find)


def components(kind: Kind) -> dict[str, Component]:
    """Everything registered under `kind`, installed plug-ins included."""
    _load_entry_points()
    return dict(_components[kind])


def component(kind: Kind, name: str, *, built_in: bool = False) -> Component:
    """The component of that name. With `built_in`, as shipped suites ask for theirs, no plug-in takes its place."""
    if built_in and (kind, name) in _displaced:
        return _displaced[kind, name]
    prefix, colon, rest = name.partition(":")
    if colon and (kind, prefix) in _families:
        return _families[kind, prefix](rest)
    known = components(kind)
    if name not in known:
        raise unknown(kind, name, known)
    return known[name]


def plug_ins() -> list[Component]:
    """Users' components, in a form that can be pickled for a worker."""
    return [
        replace(found) for kind in _components for found in components(kind).values() if not found.built_in
    ]


def adopt(sent: Component) -> None:
    """Register in a worker a component that only the parent process has registered."""
    known = _components[sent.kind]
    if sent.name not in known or known[sent.name].built_in:
        _add(sent)
    if known[sent.name].version != sent.version:
        raise InputError(f"the plug-in {sent.kind} {sent.name!r} was edited during the run; run again")


@cache
def _load_entry_points() -> set[tuple[Kind, str]]:
    """Load the installed plug-ins, once. Returns the kind and name of what they registered."""
    before = {(kind, name) for kind in _components for name in _components[kind]}
    for entry in entry_points(group=ENTRY_POINTS):
        with user_code(f"the installed plug-in {entry.value} failed"):
            entry.load()
    return {(kind, name) for kind in _components for name in _components[kind]} - before
