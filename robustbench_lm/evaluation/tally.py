"""What an evaluation has found so far, in a form that can be stored and taken up again."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from robustbench_lm.evaluation.audit import AuditWarning, Evidence
from robustbench_lm.store import Record

#: One step of an evaluation: an attack or a test of the audit, with its threat and level where it has those.
Step = tuple[str, str | None, float | None]


@dataclass(frozen=True)
class PerExample:
    """What the attacks found on N examples, on the CPU. One is robust at the levels below its distance."""

    prediction: Tensor
    distance: dict[str, Tensor] = field(default_factory=dict)  # by threat, over every attack
    alone: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by compared attack and norm
    estimate: dict[str, Tensor] = field(default_factory=dict)
    adversarial_prediction: dict[str, Tensor] = field(default_factory=dict)
    #: Radii proved safe: certified at eps exactly if they exceed eps. Empty if nothing was proved.
    lower: dict[str, Tensor] = field(default_factory=dict)
    #: By threat and level, which examples are classified correctly under that level's own claim.
    at_level: dict[tuple[str, float], Tensor] = field(default_factory=dict)
    #: By norm and eps, the least share of each example's logit margin that any attack left.
    margin_left: dict[tuple[str, float], Tensor] = field(default_factory=dict)
    #: Of a smoothed classifier with a certificate: the examples on which it abstains.
    abstained: Tensor | None = None
    #: By threat, the adversarial examples that are kept, and the rows that they belong to.
    adversarial: dict[str, Tensor] = field(default_factory=dict)
    kept: dict[str, Tensor] = field(default_factory=dict)

    def block(self, rows: slice, device: torch.device) -> "PerExample":
        """A copy of those rows on `device`, numbered from 0."""
        inside = {name: (at >= rows.start) & (at < rows.stop) for name, at in self.kept.items()}

        def part(name: str, values: Any, key: Any = None) -> Any:
            if isinstance(values, dict):
                return {key: part(name, column, key) for key, column in values.items()}
            chosen = inside[key] if name in ("adversarial", "kept") else rows
            return None if values is None else values[chosen].to(device, copy=True)

        found = PerExample(**{f.name: part(f.name, getattr(self, f.name)) for f in fields(PerExample)})
        return replace(found, kept={name: at - rows.start for name, at in found.kept.items()})


@dataclass(frozen=True)
class Keep:
    """So many adversarial examples are kept: the `closest`, or else the first of those within a level."""

    count: int
    closest: bool = False

    def among(self, rows: Tensor, distance: Tensor, largest: float) -> Tensor:
        """The positions in `rows` that are kept."""
        order = rows.argsort()
        found = distance[rows[order]]
        order = order[(found if self.closest else (found > largest).int()).argsort(stable=True)]
        return order[: self.count]


@dataclass
class Tally:
    """The finished blocks, which cover the first `done` examples."""

    blocks: list[PerExample] = field(default_factory=list)
    evidence: Evidence = field(default_factory=lambda: defaultdict(Counter))
    steps: set[Step] = field(default_factory=set)
    attacks_run: set[str] = field(default_factory=set)
    #: Why nothing can be proved, or why there is no exact step.
    unproved: list[AuditWarning] = field(default_factory=list)
    #: Whether its attacks were made in several goes, each on what the earlier ones had left.
    extended: bool = False

    @property
    def done(self) -> int:
        return sum(len(block.prediction) for block in self.blocks)

    def note(self, evidence: Evidence, steps: set[Step], attacks_run: set[str]) -> None:
        for where, counts in evidence.items():
            self.evidence[where].update(counts)
        self.steps |= steps
        self.attacks_run |= attacks_run

    def joined(self) -> PerExample:
        def join(parts: list[Any]) -> Any:
            if isinstance(parts[0], dict):  # A block without proofs has discredited those of the others.
                return {key: join([part[key] for part in parts]) for key in parts[0]} if all(parts) else {}
            return None if parts[0] is None else torch.cat([part.cpu() for part in parts])

        return PerExample(
            *(join([getattr(block, f.name) for block in self.blocks]) for f in fields(PerExample))
        )

    def as_record(self) -> Record:
        # Records sort their arrays by name, and the order of these decides that of the results' rows.
        columns = [
            (name, key, values)
            for name, held in vars(self.joined()).items()
            for key, values in (held if isinstance(held, dict) else {None: held}).items()
            if values is not None
        ]
        state = {
            "keys": [(name, key) for name, key, _ in columns],
            "evidence": list(self.evidence.items()),
            "steps": sorted(self.steps, key=str),
            "attacks_run": sorted(self.attacks_run),
            "unproved": list(map(vars, self.unproved)),
            "extended": self.extended,
        }
        return Record(state, {str(number): values.numpy() for number, (*_, values) in enumerate(columns)})

    @classmethod
    def from_record(cls, record: Record) -> "Tally":
        state, columns = record.metadata, dict[str, Any]()
        for number, (name, key) in enumerate(state["keys"]):
            values = torch.from_numpy(record.arrays[str(number)])
            if key is None:
                columns[name] = values
            else:
                columns.setdefault(name, {})[key if isinstance(key, str) else tuple(key)] = values
        return cls(
            [PerExample(**columns)],
            defaultdict(Counter, {tuple(where): Counter(counts) for where, counts in state["evidence"]}),
            set(map(tuple, state["steps"])),
            set(state["attacks_run"]),
            [AuditWarning(**warning) for warning in state["unproved"]],
            state["extended"],
        )
