"""Which metrics of two runs can be compared, judged by what could have changed each of them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from robustbench_lm.results.schema import AttackMetadata, DatasetMetadata, Manifest, ProtocolMetadata
from robustbench_lm.threat import NORMS, format_eps
from robustbench_lm.threat.columns import compare_schemas

#: The entries that the evaluator adds to a suite with no attack for margins.
_DEFAULT_WALKS = {f"boundary-walk-{norm}" for norm in NORMS}
_NOT_TRAINING = ("name", "description", "evaluate")


@dataclass
class Differences:
    """How two runs differ, as sentences that give the first run's side first.

    `data` bears on every metric. The rest bears on robust accuracy and margins, in every norm, since the
    referee counts each attack's points in all of them. `stronger` holds the ways in which the second run's
    evaluation is never weaker than the first's, and `attacks` all other differences. `upgraded` says
    that its attacks have newer versions.
    """

    data: list[str] = field(default_factory=list)
    attacks: list[str] = field(default_factory=list)
    stronger: list[str] = field(default_factory=list)
    upgraded: bool = False
    #: Why the first run's model may not have been given a table's own rows.
    misread: list[str] = field(default_factory=list)


def differences(
    a: Manifest,
    b: Manifest,
    sides: tuple[str, str] = ("baseline", "run"),
    *,
    by_content: bool = False,
    one_data_set: bool = False,
) -> Differences:
    """Compare the protocols, and the data sets that both runs have. `sides` names the runs in messages.

    With `by_content` the caller pairs the examples itself, so other test sets and samples make no difference.
    With `one_data_set` its name, which is only a file's stem, makes none either.
    """
    if one_data_set:
        a = a.model_copy(update={"datasets": dict(zip(b.datasets, a.datasets.values(), strict=False))})
    found, old, new = Differences(), a.protocol, b.protocol
    if old.suite_fingerprint != new.suite_fingerprint:
        _compare_attacks(old, new, sides, found)
    for norm in sorted(old.threats.keys() | new.threats.keys()):
        first, second = (sorted(set(side.threats.get(norm, ()))) for side in (old, new))
        if first != second:
            where = found.stronger if set(first) < set(second) else found.attacks
            where.append(
                f"The {norm} {'eps' if norm in NORMS else 'level'} differs: {_budgets(first, second)}."
            )
    if set(old.margins) != set(new.margins):
        where = found.stronger if set(old.margins) < set(new.margins) else found.attacks
        where.append(
            f"The norms of the margins differ: {_listed(old.margins)} against {_listed(new.margins)}."
        )
    for name in (name for name in old.described if name in new.described):
        versions = old.described[name].version, new.described[name].version
        if versions[0] != versions[1]:
            newer = all(map(str.isdecimal, versions)) and int(versions[0]) < int(versions[1])
            (found.stronger if newer else found.attacks).append(f"The threat {name} is of another version.")
    for key in ("smooth", "draws"):
        if getattr(old, key) != getattr(new, key):
            found.data.append(f"The setting {key} differs: {getattr(old, key)} against {getattr(new, key)}.")
    for name in (
        name for name in old.test_sets if new.test_sets.get(name) not in (None, old.test_sets[name])
    ):
        found.data.append(f"The test set {name} has other examples.")
    if old.bounds != new.bounds:
        found.attacks.append(f"The input bounds differ: {list(old.bounds)} against {list(new.bounds)}.")
    for name in (name for name in a.datasets if name in b.datasets):
        if not by_content:
            _compare_examples(name, a.datasets[name], b.datasets[name], a.kind, found)
        _compare_treatment(name, a.datasets[name], b.datasets[name], found)
    return found


def are_one_model(a: Manifest, b: Manifest, method: str, *, upgraded: bool) -> bool:
    """Whether both runs measured the very same models for `method`, so that any drop is the evaluation's.

    That takes equal fingerprints. Partial ones excuse only what newer attacks find. A study without any
    is known by its recipe, if none of that is the user's code.
    """
    if a.kind == "run" and a.models:
        return a.models.get(method, "") == b.models.get(method)
    if a.kind == "run":
        same_data = all(data.train == b.datasets[name].train for name, data in a.datasets.items())
        return same_data and not b.config.get("plugins") and look_alike(a, b)
    if a.gaps.partial_fingerprints or b.gaps.partial_fingerprints:
        return upgraded and look_alike(a, b)
    first, second = (next(iter(side.models.values()), None) for side in (a, b))
    return bool(first) and first == second


def look_alike(a: Manifest, b: Manifest) -> bool:
    """Whether two studies have one recipe, or two evaluated models one set of weights and outputs. It is no proof."""
    if a.kind == "run":
        return _is_part({key: value for key, value in a.config.items() if key not in _NOT_TRAINING}, b.config)
    first, second = (side.config.get("model_fingerprint") for side in (a, b))
    function = str(a.config.get("model", "")).partition(".py:")[2]  # one file may hold several
    return bool(first) and first == second and str(b.config.get("model", "")).endswith(function)


def _is_part(old: Any, new: Any) -> bool:
    """Whether `new` has every setting of `old`. It may have more, which did not exist then."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return all(_is_part(value, new.get(key)) for key, value in old.items())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_part, old, new))
    return old == new


def _compare_examples(
    name: str, a: DatasetMetadata, b: DatasetMetadata, kind: str, found: Differences
) -> None:
    """Report the root cause only: another test split or another count implies another sample."""
    by_sample = found.data if kind == "eval" else found.attacks  # `run` takes clean accuracy on the split
    if a.test != b.test:
        found.data.append(
            f"The test data of {name} differs: fingerprint {a.test[:12]} against {b.test[:12]}."
        )
    elif a.examples != b.examples:
        by_sample.append(f"The sample of {name} differs: {a.examples:,} examples against {b.examples:,}.")
    elif a.sample != b.sample:
        by_sample.append(
            f"The sample of {name} differs: both have {a.examples:,} examples, but not the same ones."
        )


def _compare_treatment(name: str, a: DatasetMetadata, b: DatasetMetadata, found: Differences) -> None:
    if a.table and b.table:
        columns = compare_schemas(a.table, b.table)
        found.attacks.extend(columns.different)
        found.stronger.extend(columns.stronger)
        found.misread.extend(columns.doubts)
    elif (first := a.table.summary() if a.table else "none") != (
        second := b.table.summary() if b.table else "none"
    ):
        found.attacks.append(f"The constraints on the columns of {name} differ: {first} against {second}.")
    if a.batch_size and b.batch_size and a.batch_size != b.batch_size:
        found.attacks.append(
            f"The attacks' batch size on {name} differs: {a.batch_size} against {b.batch_size}."
        )


def _compare_attacks(
    a: ProtocolMetadata, b: ProtocolMetadata, sides: tuple[str, str], found: Differences
) -> None:
    versions = {"the evaluator": (a.evaluator_version, b.evaluator_version)}
    changed, known = [], a.attacks is not None and b.attacks is not None
    for name, old, new in _changed_attacks(a, b) if known else ():
        suite = next((entry.shipped_in for entry in (old, new) if entry and entry.shipped_in), "")
        first, second = a.suite_versions.get(suite), b.suite_versions.get(suite)
        if first and second and first != second:
            versions[f"the suite {suite}"] = first, second
        elif old and new and _is_other_version(old, new):
            versions[f"the attack {old.spec['name']}"] = int(old.spec["version"]), int(new.spec["version"])
        elif not (old and new and name in _DEFAULT_WALKS and a.evaluator_version != b.evaluator_version):
            changed.append(name)
    if changed or not known:
        which = f": {_listed(changed)}" if changed else ""
        found.attacks.append(
            f"The suite {_listed(a.suite)} differs in its attacks, their settings or their versions{which}."
            if set(a.suite) == set(b.suite)
            else f"The attack suite differs: {_listed(a.suite)} against {_listed(b.suite)}."
        )
    for what, (first, second) in versions.items():
        if first != second:
            found.upgraded |= first < second
            (found.stronger if first < second else found.attacks).append(
                f"The {sides[first > second]} is the older: it has version {min(first, second)} of {what}, "
                f"and the {sides[first < second]} has version {max(first, second)}."
            )
    for key in ("transfer", "exact_seconds") if known else ():
        if getattr(a, key) != getattr(b, key):
            found.attacks.append(f"The setting {key} differs: {getattr(a, key)} against {getattr(b, key)}.")


def _changed_attacks(
    a: ProtocolMetadata, b: ProtocolMetadata
) -> Iterator[tuple[str, AttackMetadata | None, AttackMetadata | None]]:
    """Yield the entries that differ, except those that cannot have changed a result because they never ran."""
    first, second = ({(e.name, bool(e.shipped_in)): e for e in side.as_listed()} for side in (a, b))
    for name, shipped in first | second:
        # An entry that a user's file and a shipped suite list alike is recorded once, as the shipped one.
        old, new = (
            side.get((name, shipped)) or (None if shipped else side.get((name, True)))
            for side in (first, second)
        )
        ran = [entry is not None and _ran(entry, side) for entry, side in ((old, a), (new, b))]
        old, new = (entry and _in_norms(entry, a) for entry in (old, new))
        if old and new and (old.role, old.norms) == (new.role, new.norms):
            # The side on which it was not needed would have got the same results with the other's version.
            if all(ran) and old.keyed() != new.keyed():
                yield name, old, new
        elif any(ran) and (old or (new and new.norms)):
            yield name, old, new


def _in_norms(entry: AttackMetadata, protocol: ProtocolMetadata) -> AttackMetadata:
    used = [*protocol.threats, *protocol.margins]
    return entry.model_copy(update={"norms": [norm for norm in entry.norms if norm in used]})


def _ran(entry: AttackMetadata, protocol: ProtocolMetadata) -> bool:
    wanted = protocol.margins if entry.role == "margin" else protocol.threats
    return entry.ran and any(norm in wanted for norm in entry.norms)


def _is_other_version(a: AttackMetadata, b: AttackMetadata) -> bool:
    """Whether both are one built-in attack with the same settings given, in different versions."""
    first, second = (
        (e.spec["name"], e.role, e.share, [e.spec["settings"].get(key) for key in a.given + b.given])
        for e in (a, b)
    )
    numbered = a.spec["version"].isdecimal() and b.spec["version"].isdecimal()
    return numbered and first == second and a.spec["version"] != b.spec["version"]


def _budgets(first: list[float], second: list[float]) -> str:
    short = [_listed(map(format_eps, side)) for side in (first, second)]
    # Budgets that differ only beyond the sixth digit would otherwise print alike.
    exact = [_listed(map(repr, side)) for side in (first, second)]
    return " against ".join(exact if short[0] == short[1] else short)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
