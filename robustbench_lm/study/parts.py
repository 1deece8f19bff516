"""The parts of one model's evaluation, stored apart so that a study that asks for more does only the new work."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import Any

from robustbench_lm.evaluation import Protocol
from robustbench_lm.evaluation.tally import Tally
from robustbench_lm.registry import Spec
from robustbench_lm.results.schema import Row
from robustbench_lm.store import Record, Store, as_keyed, content_key
from robustbench_lm.study.reuse import for_part
from robustbench_lm.study.specs import Measurement, Training

#: The fields of a protocol to which an evaluation can add.
_GROWING = ("suite", "threats", "margins", "specs")


@dataclass(frozen=True)
class Parts:
    """Without a `store` it keeps nothing. `owner` is a digest of the model and its examples."""

    store: Store | None = None
    owner: str = ""
    #: What made the model, since its plug-ins have a part in all that is measured on it.
    training: Training | None = None
    #: The keys of the parts that were asked for.
    keys: list[str] = field(default_factory=list)

    def of(self, wanted: Measurement, *model: object) -> "Parts":
        """The parts of the model that `model` identifies, as it is classified under `wanted`."""
        protocol = wanted.protocol
        how = protocol and (protocol.smooth, protocol.draws, protocol.batch_size)
        examples = wanted.test_fingerprint, wanted.examples, wanted.version
        return replace(self, owner=content_key(model, examples, how if how and any(how) else None))

    def remembered(self, spec: Any, work: Callable[[], Record]) -> Record:
        """The record of the part that `spec` describes in full. `work` makes it, unless it is stored."""
        if not self.store:
            return work()
        store, key = for_part(self.store, spec, (self.training, spec)), self._key(spec)
        if not (record := store.get("parts", key)):
            store.put("parts", key, record := work())
        return record

    def rows(self, spec: Any, work: Callable[[], list[Row]]) -> list[Row]:
        """As `remembered`, for a part that is only rows of results."""
        return self.remembered(spec, lambda: Record({"figures": work()})).metadata["figures"]

    def earlier_attacks(self, wanted: Measurement) -> Tally | None:
        """The stored attacks on this model, if `wanted` asks for all of them and perhaps for more."""
        if not (self.store and (protocol := wanted.attacks)):
            return None
        key = self._attacks_key(wanted, protocol)
        found = Store(self.store.root).metadata("parts", key)
        if not (
            found and "spec" in found and _includes(as_keyed(protocol), found["spec"], found["attacks_run"])
        ):
            return None
        used = self._used(wanted, protocol, found["attacks_run"], found["spec"]["threats"])
        record = for_part(self.store, protocol, used).get("parts", key)
        return Tally.from_record(record) if record else None

    def keep_attacks(self, wanted: Measurement, tally: Tally) -> None:
        """Store them. A proof is made for its budgets as a whole, so attacks that had one are not gone on from."""
        if self.store and (protocol := wanted.attacks) and not (protocol.certify or tally.joined().lower):
            used = self._used(wanted, protocol, tally.attacks_run, protocol.threats)
            for_part(self.store, protocol, used).put(
                "parts", self._attacks_key(wanted, protocol), tally.as_record()
            )

    def _key(self, spec: Any) -> str:
        self.keys.append(key := content_key(self.owner, spec))
        return key

    def _attacks_key(self, wanted: Measurement, protocol: Protocol) -> str:
        fixed = {name: value for name, value in as_keyed(protocol).items() if name not in _GROWING}
        return self._key(("attacks", fixed, wanted.source and wanted.source.key, version("foolbox")))

    def _used(
        self, wanted: Measurement, protocol: Protocol, attacks: Collection[str], threats: Collection[str]
    ) -> tuple[Training | Spec | None, ...]:
        specs = {(0, entry.name): entry.spec for entry in protocol.suite.entries if entry.name in attacks}
        specs |= {(1, spec.name): spec for spec in protocol.specs if spec.name in threats}
        return self.training, wanted.source, *(specs[name] for name in sorted(specs))


def _includes(new: dict[str, Any], old: dict[str, Any], attacks_run: Collection[str]) -> bool:
    """Whether one protocol, as its key has it, asks for all that another did."""
    entries = {entry["name"]: entry for entry in new["suite"]["entries"]}

    def has(entry: dict[str, Any]) -> bool:
        now = entries.get(entry["name"], {"norms": ()})
        return set(entry["norms"]) <= set(now["norms"]) and entry == now | {"norms": entry["norms"]}

    return (
        all(set(levels) <= set(new["threats"].get(name, ())) for name, levels in old["threats"].items())
        and set(old["margins"]) <= set(new["margins"])
        and all(spec in new.get("specs", ()) for spec in old.get("specs", ()))
        and all(has(entry) for entry in old["suite"]["entries"] if entry["name"] in attacks_run)
    )
