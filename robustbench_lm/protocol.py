"""Whether two runs measured the same thing, and if not, how they differ."""

from collections.abc import Iterable, Iterator

from robustbench_lm.runfolder import DatasetFacts, Manifest, ProtocolFacts
from robustbench_lm.threat import format_eps


def differences(a: Manifest, b: Manifest) -> list[str]:
    """One sentence per way in which the protocols, or the data sets that both runs have, differ.

    Each sentence gives `a`'s side first. An empty list means that the figures can be compared.
    """
    found = list(_protocol_differences(a.protocol, b.protocol))
    for name, facts in a.datasets.items():
        if name in b.datasets:
            found += _data_differences(name, facts, b.datasets[name])
    return found


def _protocol_differences(a: ProtocolFacts, b: ProtocolFacts) -> Iterator[str]:
    if set(a.suite) != set(b.suite):
        yield f"The attack suite differs: {_listed(a.suite)} against {_listed(b.suite)}."
    elif a.suite_fingerprint != b.suite_fingerprint:
        yield f"The suite {_listed(a.suite)} differs in its attacks, their settings or their versions."
    for norm in sorted(a.threats.keys() | b.threats.keys()):
        first, second = (sorted(set(side.threats.get(norm, ()))) for side in (a, b))
        if first != second:
            yield f"The {norm} eps differs: {_budgets(first, second)}."
    if set(a.margins) != set(b.margins):
        yield f"The norms of the margins differ: {_listed(a.margins)} against {_listed(b.margins)}."
    if a.bounds != b.bounds:
        yield f"The input bounds differ: {list(a.bounds)} against {list(b.bounds)}."


def _data_differences(name: str, a: DatasetFacts, b: DatasetFacts) -> list[str]:
    """The root cause only: another test split or another count implies another sample."""
    if a.test != b.test:
        return [f"The test data of {name} differs: fingerprint {a.test[:12]} against {b.test[:12]}."]
    if a.examples != b.examples:
        return [f"The sample of {name} differs: {a.examples:,} examples against {b.examples:,}."]
    if a.sample != b.sample:
        return [f"The sample of {name} differs: both have {a.examples:,} examples, but not the same ones."]
    return []


def _budgets(first: list[float], second: list[float]) -> str:
    short = [_listed(map(format_eps, side)) for side in (first, second)]
    # Budgets that differ only beyond the sixth digit would otherwise print alike.
    exact = [_listed(map(repr, side)) for side in (first, second)]
    return " against ".join(exact if short[0] == short[1] else short)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
