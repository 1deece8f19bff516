"""Attack a model block by block, so that memory does not grow with the examples and finished work is kept."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.gradient_estimators import Transferred, find_estimators
from robustbench_lm.attacks.target import Passes
from robustbench_lm.data import Split
from robustbench_lm.data.stream import release_freed_memory
from robustbench_lm.errors import EvaluationError, InputError, is_out_of_memory, located
from robustbench_lm.evaluation.audit import AuditWarning, Evidence
from robustbench_lm.evaluation.cascade import Cascade
from robustbench_lm.evaluation.certification import check_bracket, find_certifier
from robustbench_lm.evaluation.context import work_device
from robustbench_lm.evaluation.measures import margin_estimates
from robustbench_lm.evaluation.outputs import probe_size
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.models.adapters import WithSurrogate
from robustbench_lm.models.probe import Description
from robustbench_lm.seeds import derive, seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.threat import LINF

#: Examples compete for an attack's steps within a block of at most this many batches.
BATCHES_PER_BLOCK = 4
#: A block that is solved in closed form holds so many values for each example of a batch.
_VALUES_PER_BATCH = 2**11
#: Work that took fewer seconds is done again after an interruption.
_WORTH_SAVING = 0.5


@dataclass(frozen=True)
class PerExample:
    """What the attacks found on N examples, on the CPU. One is robust at eps exactly if its distance exceeds eps."""

    prediction: Tensor
    distance: dict[str, Tensor] = field(default_factory=dict)  # by norm, over every attack
    alone: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by compared attack and norm
    estimate: dict[str, Tensor] = field(default_factory=dict)
    adversarial: dict[str, Tensor] = field(default_factory=dict)  # of the first `keep` examples
    adversarial_prediction: dict[str, Tensor] = field(default_factory=dict)
    #: Radii proved safe: certified at eps exactly if they exceed eps. Empty if nothing was proved.
    lower: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Tally:
    """The finished blocks, which cover the first `done` examples."""

    blocks: list[PerExample] = field(default_factory=list)
    evidence: Evidence = field(default_factory=lambda: defaultdict(Counter))
    attacks_run: set[str] = field(default_factory=set)
    #: Why nothing can be proved, or why there is no exact step.
    unproved: list[AuditWarning] = field(default_factory=list)

    @property
    def done(self) -> int:
        return sum(len(block.prediction) for block in self.blocks)

    def joined(self) -> PerExample:
        def join(parts: list[Any]) -> Any:
            if isinstance(parts[0], Tensor):
                return torch.cat(parts).cpu()
            # A block without proofs has discredited those of the others.
            return {key: join([part[key] for part in parts]) for key in parts[0]} if all(parts) else {}

        return PerExample(
            *(join([getattr(block, f.name) for block in self.blocks]) for f in fields(PerExample))
        )

    def as_record(self, batch_size: int) -> Record:
        columns = dict(vars(self.joined()))
        arrays = {"prediction": columns.pop("prediction").numpy()}
        # Records sort their arrays by name, and the order of these decides that of the results' rows.
        keys = [(name, key) for name, values in columns.items() for key in values]
        arrays |= {str(number): columns[name][key].numpy() for number, (name, key) in enumerate(keys)}
        state = {
            "keys": keys,
            "evidence": list(self.evidence.items()),
            "attacks_run": sorted(self.attacks_run),
        }
        return Record(state | {"unproved": list(map(vars, self.unproved)), "batch_size": batch_size}, arrays)

    @classmethod
    def from_record(cls, record: Record) -> "Tally":
        state, block = record.metadata, PerExample(torch.from_numpy(record.arrays["prediction"]))
        for number, (name, key) in enumerate(state["keys"]):
            values = torch.from_numpy(record.arrays[str(number)])
            getattr(block, name)[key if isinstance(key, str) else tuple(key)] = values
        evidence = defaultdict(
            Counter, {tuple(where): Counter(counts) for where, counts in state["evidence"]}
        )
        return cls(
            [block], evidence, set(state["attacks_run"]), [AuditWarning(**w) for w in state["unproved"]]
        )


@dataclass(frozen=True)
class Unfinished:
    """The place in the store where an evaluation keeps its work until it ends."""

    store: Store
    key: str

    def get(self, *name: int) -> Record | None:
        return self.store.get("unfinished", content_key(self.key, name))

    def put(self, record: Record, *name: int) -> None:
        self.store.put("unfinished", content_key(self.key, name), record)

    def discard(self, *name: int) -> None:
        self.store.discard("unfinished", content_key(self.key, name))


class Attacker:
    """Runs a protocol on one model, a block at a time. The model must be in eval mode throughout."""

    def __init__(
        self,
        model: nn.Module,
        data: Split,
        protocol: Protocol,
        *,
        batch_size: int,
        seed: int,
        keep: int | None,
        transfer: Transfer | None,
        unfinished: Unfinished | None,
        description: Description | None,
    ) -> None:
        self.description = description
        self.model, self.data, self.protocol, self.batch_size = model, data, protocol, batch_size
        self.seed, self.keep, self.transfer, self.unfinished = seed, keep, transfer, unfinished
        self.device, self.passes, self.tally = work_device(model, data.y.device), Passes(), Tally()
        if unfinished and (record := unfinished.get()):
            self.tally, self.batch_size = Tally.from_record(record), record.metadata["batch_size"]
        self._saved_at, self._prepared_for = time.monotonic(), 0
        #: It is told of each share of a block that a certifier has solved.
        self.on_solved: Callable[[float], None] = lambda _: None

    def prepare(self) -> None:
        """Probe the model. It comes before anything else."""
        self._with_enough_memory(lambda: None)

    @property
    def left(self) -> int:
        return len(self.data) - self.tally.done

    @property
    def solves(self) -> bool:
        """Whether the examples are decided by a solver, and not by the attacks."""
        return bool(self.certifier and self.certifier.complete)

    def usual_block(self, examples: int) -> int:
        """The size of the next block of so many. Blocks are equal, since a small one would pay the same overhead."""
        return examples // math.ceil(examples / self._largest_block())

    def _largest_block(self) -> int:
        """Where examples are solved together, a block is as large as the memory allows."""
        usual = BATCHES_PER_BLOCK * self.batch_size
        if not (self.solves and self.certifier and self.certifier.in_closed_form) or self.protocol.batch_size:
            return usual
        return max(usual, self.batch_size * _VALUES_PER_BATCH // math.prod(self.data.input_shape))

    def next_block(self, most: int | None = None) -> int:
        """How many examples come next: as many as is usual, or `most` if that is fewer."""
        return min(self.usual_block(self.left), most or self.left)

    def attack_block(self, most: int | None = None) -> None:
        """Attack the examples of `next_block`."""
        self._with_enough_memory(lambda: self._attack(self.next_block(most)))

    def _with_enough_memory(self, work: Callable[[], None]) -> None:
        while True:
            try:
                if self._prepared_for != self.batch_size:
                    self._prepare()
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if self.batch_size == 1:
                    raise EvaluationError("out of memory, even with one example at a time") from error
                self.batch_size //= 2

    def _prepare(self) -> None:
        """Find the gradient estimators of the model and of any surrogate. One that has no description yet is probed."""
        size, known = probe_size(self.data, self.batch_size), self.description
        self.probe, space = (
            self.data.inputs(slice(size)).to(self.device, copy=True),
            self.protocol.threat(LINF),
        )
        model, surrogate = WithSurrogate.split(self.model)
        with seeded(self.seed, "evaluation", device=self.device):
            self.target = Target(model, known or self.probe, self.batch_size, self.passes)
            _check_labels(self.data.y, self.target.classes)
            shrink = max(1, self._prepared_for // self.batch_size)
            self.certifier = find_certifier(self.target, self.probe, self.protocol, shrink)
            if (
                self.solves and not self.protocol.batch_size
            ):  # since a call costs an estimator more than many rows
                self.target.batch_size = self._largest_block()
            self.estimators = [] if self.solves else find_estimators(self.target, self.probe, space)
            if surrogate is not None:
                with located("the surrogate"):
                    other = Target(
                        surrogate, (known and known.surrogate) or self.probe, self.batch_size, self.passes
                    )
                    found = find_estimators(other, self.probe, space)
                    if not found or other.classes != self.target.classes:
                        cause = f"{other.classes} classes, and the model has {self.target.classes}"
                        raise InputError(f"it has {cause if found else 'no gradients to lend'}")
                self.estimators += (Transferred(self.target, estimator) for estimator in found)
        self._prepared_for = self.batch_size

    def _attack(self, size: int) -> None:
        start, tally, calls, saved = self.tally.done, self.tally, count(), []

        def remembered(attack: Callable[[], Tensor]) -> Tensor:
            release_freed_memory((size, *self.data.input_shape))
            if not self.unfinished:
                return attack()
            name, began = (start, size, self.batch_size, next(calls)), time.monotonic()
            if record := self.unfinished.get(*name):
                saved.append(name)
                return torch.from_numpy(record.arrays["points"])
            points = attack()
            if isinstance(points, Tensor) and time.monotonic() - began > _WORTH_SAVING:
                saved.append(name)
                self.unfinished.put(Record({}, {"points": points.detach().float().cpu().numpy()}), *name)
            return points

        rows, seed = slice(start, start + size), derive(self.seed, "block", start)
        x, y = self.data.inputs(rows).to(self.device, copy=True), self.data.y[rows].to(self.device, copy=True)
        with seeded(seed, "evaluation", device=self.device):
            cascade = Cascade(
                self.target,
                self.estimators,
                x,
                y,
                self.protocol,
                seed=seed,
                transfer=self.transfer,
                remembered=remembered,
            )
            tally.blocks.append(
                self._measure(cascade, None if self.keep is None else max(0, self.keep - start))
            )
        for where, counts in cascade.evidence.items():
            tally.evidence[where].update(counts)
        tally.attacks_run |= cascade.attacks_run
        if self.certifier and self.certifier.findings:
            tally.unproved = self.certifier.findings
        if self.unfinished and (saved or time.monotonic() - self._saved_at > _WORTH_SAVING):
            self.unfinished.put(tally.as_record(self.batch_size))
            self._saved_at = time.monotonic()
            for name in saved:
                self.unfinished.discard(*name)

    def _measure(self, cascade: Cascade, keep: int | None) -> PerExample:
        referee, certifier, norms = cascade.referee, self.certifier, self.protocol.margins
        lower = certifier.before_attacks(referee, self.on_solved) if certifier else {}
        cascade.run(lower, certifier.known if certifier else {})
        if certifier:
            lower = certifier.after_attacks(referee, lower)
        for norm, radii in lower.items():
            check_bracket(radii, referee.distance[norm], norm)
        estimate, model = {}, self.target if self.target.has_gradients else [*self.estimators, self.target][0]
        if norms:
            both = model.in_batches(lambda x, y: margin_estimates(model, x, y, norms), referee.x, referee.y)
            estimate = dict(zip(norms, both.T, strict=True))
        adversarial = {
            norm: points[:keep].to("cpu", copy=True) for norm, points in referee.adversarial.items()
        }
        found = PerExample(referee.prediction, referee.distance, cascade.alone, estimate, adversarial)
        return replace(found, adversarial_prediction=referee.adversarial_prediction, lower=lower)


def _check_labels(y: Tensor, classes: int) -> None:
    if y.max() >= classes:
        row = int((y >= classes).nonzero()[0])
        raise InputError(
            f"example {row} has the label {int(y[row])}, and the model has only {classes} classes"
        )
