"""From the threats' names and levels to objects that are fitted to the inputs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from robustbench_lm.errors import InputError, describe, is_device_fault, located
from robustbench_lm.plugins import with_dependencies
from robustbench_lm.registry import Spec, component
from robustbench_lm.seeds import seeded
from robustbench_lm.threat import NORMS
from robustbench_lm.threat_models.base import ThreatModel
from robustbench_lm.threat_models.space import Space

Levels = Mapping[str, tuple[float, ...]]


def threat_name(given: object) -> str:
    """The registered name. A norm's may be in any case."""
    return component("threat", name.lower() if (name := str(given)).lower() in NORMS else name).name


def resolve_threats(wanted: Levels, known: Iterable[Spec] = ()) -> tuple[Levels, tuple[Spec, ...]]:
    """The threats with the members of any mean, and the specs of those that are no norm. `known` specs are kept."""
    levels, specs = dict(wanted), {spec.name: spec for spec in known}

    def spec_of(name: str) -> Spec:
        return specs.get(name) or component("threat", name).resolve({})

    for name in (name for name in wanted if name not in NORMS):
        for member in members_of(spec_of(name)):
            levels[member] = tuple(sorted({*levels.get(member, ()), *wanted[name]}))
    return levels, tuple(spec_of(name) for name in levels if name not in NORMS)


def members_of(spec: Spec) -> tuple[str, ...]:
    return tuple(getattr(spec.component.factory, "members", ()))


@contextmanager
def threat_code() -> Iterator[None]:
    """Report whatever a threat's own code raises in the block as bad input, unless the device is at fault."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, InputError) or is_device_fault(error):
            raise
        raise InputError(f"it failed: {describe(error)}") from error


def build_threat(spec: Spec, space: Space, levels: Iterable[float] = ()) -> ThreatModel:
    """Build a threat for those inputs, and refuse any of the `levels` that does not suit it."""
    with located(f"the threat {spec.name}"):
        with seeded(0, "threat"):
            threat = spec.build()
        if not isinstance(threat, ThreatModel):
            raise InputError(f"expected a robustbench_lm.ThreatModel, not {type(threat).__name__}")
        threat.space = space
        for level in levels:
            if not 0 <= level < math.inf:
                raise InputError(f"a level must be a finite number of at least 0, not {level:g}")
            with threat_code(), seeded(0, "claims"):
                threat.check(level)
                claims = threat.claims(level)
            if claims is not None and not (isinstance(claims, Tensor) and claims.ndim and len(claims)):
                raise InputError("`claims` must return a tensor with one claim in each row")
            # Every example would look robust.
            if claims is None and not (threat.searches or threat.members or spec.name in NORMS):
                raise InputError("it proposes nothing: give it `claims` or `attack`")
    return threat


def keyed_threat(spec: Spec, space: Space, level: float) -> Spec:
    """Key a plug-in by what it uses, and by the inputs that it makes of a few claims."""

    def try_out(threat: ThreatModel) -> Iterator[Tensor]:
        threat.space = space
        x, claims = torch.rand(2, *space.shape), threat.claims(level)
        if claims is not None:
            yield claims.double()
            yield from (threat.apply(x, claim.expand(2, *claim.shape)) for claim in claims[[0, -1]])

    return with_dependencies(spec, try_out)
