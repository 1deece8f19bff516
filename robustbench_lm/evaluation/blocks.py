"""Attack a model block by block, so that memory does not grow with the examples and finished work is kept."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustbench_lm.attacks.dequantised import dequantised
from robustbench_lm.attacks.fast_copy import fast_copy
from robustbench_lm.attacks.gradient_estimators import Transferred, find_estimators
from robustbench_lm.attacks.random_models import Expectation
from robustbench_lm.attacks.target import Passes, Target
from robustbench_lm.data import Split
from robustbench_lm.data.stream import release_freed_memory
from robustbench_lm.errors import EvaluationError, InputError, is_out_of_memory, located
from robustbench_lm.evaluation.block_work import BlockWork
from robustbench_lm.evaluation.cascade import Cascade
from robustbench_lm.evaluation.certification import check_bracket, find_certifier
from robustbench_lm.evaluation.claims import try_threat
from robustbench_lm.evaluation.classifier import target_for
from robustbench_lm.evaluation.context import work_device
from robustbench_lm.evaluation.measures import margin_estimates
from robustbench_lm.evaluation.outputs import probe_size
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.referee import Referee
from robustbench_lm.evaluation.smoothing import SmoothingCertifier
from robustbench_lm.evaluation.tally import Keep, PerExample, Tally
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
#: From these sizes on, a batch is taken to be for a device that small calls would starve, and attacks fill it.
_WIDE, _WIDE_ON_A_CPU = 512, 2048
#: Work that took fewer seconds is done again after an interruption.
_WORTH_SAVING = 0.5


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
        keep: Keep | None,
        transfer: Transfer | None,
        unfinished: Unfinished | None,
        description: Description | None,
        earlier: Tally | None = None,
    ) -> None:
        """`earlier` is a finished evaluation of the same model and examples, whose steps are not taken again."""
        self.description, self.earlier = description, earlier
        self.threats = protocol.fitted(data.input_shape)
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
            self.target = target_for(model, known or self.probe, self.protocol, self.batch_size, self.passes)
            _check_labels(self.data.y, self.target.classes)
            shrink = max(1, self._prepared_for // self.batch_size)
            self.certifier = find_certifier(self.target, self.probe, self.protocol, shrink)
            if (
                self.solves and not self.protocol.batch_size
            ):  # since a call costs an estimator more than many rows
                self.target.batch_size = self._largest_block()
            if self.batch_size >= (_WIDE_ON_A_CPU if self.device.type == "cpu" else _WIDE):
                self.target.width = min(self.batch_size, max(_WIDE, len(self.data)))
            searches = any(threat.searches for threat in self.threats.values())
            uses_gradients = not self.solves and bool(self.protocol.norms or searches)
            self.estimators = find_estimators(self.target, self.probe, space) if uses_gradients else []
            #: The model as attacks query it.
            self.attacked: Target = self.target
            if self.target in self.estimators and (copy := fast_copy(self.target, self.probe, space)):
                self.estimators[0] = copy
            if surrogate is None and uses_gradients and (self.target.bridged or not self.estimators):
                surrogate = dequantised(self.target, self.probe)
            if surrogate is not None:
                with located("the surrogate"):
                    lent = (known and known.surrogate) or self.probe
                    other = target_for(surrogate, lent, self.protocol, self.batch_size, self.passes)
                    found = find_estimators(other, self.probe, space)
                    if not found or other.classes != self.target.classes:
                        cause = f"{other.classes} classes, and the model has {self.target.classes}"
                        raise InputError(f"it has {cause if found else 'no gradients to lend'}")
                self.estimators += (Transferred(self.target, estimator) for estimator in found)
            if self.target.description.random:
                self.attacked = Expectation(self.target, self.probe, self.protocol.draws)
                self.estimators = [
                    Expectation(one, self.probe, self.protocol.draws) for one in self.estimators
                ]
        self._prepared_for = self.batch_size

    def _attack(self, size: int) -> None:
        start, tally, calls, saved = self.tally.done, self.tally, count(), []

        def remembered(attack: Callable[[], Any]) -> Any:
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
                self.unfinished.put(Record({}, {"points": _storable(points)}), *name)
            return points

        rows, seed = slice(start, start + size), derive(self.seed, "block", start)
        x, y = self.data.inputs(rows).to(self.device, copy=True), self.data.y[rows].to(self.device, copy=True)
        earlier = self.earlier.blocks[0].block(rows, self.device) if self.earlier else None
        with seeded(seed, "evaluation", device=self.device):
            referee = Referee(self.target, x, y, self._names(), self.protocol.draws)
            work = BlockWork(referee, self.attacked, self.estimators, self.protocol, seed, remembered)
            if self.earlier and earlier:
                work.resume(earlier, self.earlier.steps)
            tally.blocks.append(self._measure(work, earlier, start))
        tally.note(work.evidence, work.steps, work.attacks_run)
        if self.keep:
            tally.blocks[:] = [self._thinned(tally.joined(), self.keep)]
        if self.certifier and self.certifier.findings:
            tally.unproved = self.certifier.findings
        if self.unfinished and (saved or time.monotonic() - self._saved_at > _WORTH_SAVING):
            record = tally.as_record()
            self.unfinished.put(Record(record.metadata | {"batch_size": self.batch_size}, record.arrays))
            self._saved_at = time.monotonic()
            for name in saved:
                self.unfinished.discard(*name)

    def _names(self) -> list[str]:
        """The threats that have results by example."""
        return [*self.protocol.norms, *(name for name, threat in self.threats.items() if not threat.members)]

    def _measure(self, work: BlockWork, earlier: PerExample | None, start: int) -> PerExample:
        referee, certifier, norms = work.referee, self.certifier, self.protocol.margins
        lower = certifier.before_attacks(referee, self.on_solved) if certifier else {}
        cascade = Cascade(work, self.transfer)
        cascade.run(lower, certifier.known if certifier else {})
        for name, threat in self.threats.items():
            try_threat(work, name, threat)
        work.confirm()
        cascade.finish(lower, certifier.known if certifier else {})
        if certifier:
            lower = certifier.after_attacks(referee, lower)
        for norm, radii in lower.items():
            check_bracket(radii, referee.distance[norm], norm)
        estimate = earlier.estimate if earlier else {}
        model = self.attacked if self.attacked.has_gradients else [*self.estimators, self.attacked][0]
        if not estimate.keys() >= set(norms):
            both = model.in_batches(lambda x, y: margin_estimates(model, x, y, norms), referee.x, referee.y)
            estimate = dict(zip(norms, both.T, strict=True))
        kept = {name: torch.arange(len(referee.x), device=self.device) for name in referee.distance}
        if self.keep:
            kept = {
                name: (points != referee.x).flatten(1).any(1).nonzero()[:, 0]
                for name, points in referee.adversarial.items()
            }
        return PerExample(
            referee.prediction,
            referee.distance,
            work.alone,
            estimate,
            referee.adversarial_prediction,
            lower,
            work.at_level,
            work.margin_left,
            certifier.abstained if isinstance(certifier, SmoothingCertifier) else None,
            {name: referee.adversarial[name][rows].cpu() for name, rows in kept.items()},
            {name: rows + start for name, rows in kept.items()},
        )

    def _thinned(self, found: PerExample, keep: Keep) -> PerExample:
        chosen = {
            name: keep.among(
                rows, found.distance[name], max(self.protocol.threats.get(name, ()), default=math.inf)
            )
            for name, rows in found.kept.items()
        }
        return replace(
            found,
            adversarial={name: found.adversarial[name][at] for name, at in chosen.items()},
            kept={name: found.kept[name][at] for name, at in chosen.items()},
        )


def _storable(claims: Tensor) -> np.ndarray:
    return (claims.float() if claims.dtype == torch.bfloat16 else claims).detach().cpu().numpy()


def _check_labels(y: Tensor, classes: int) -> None:
    if y.max() >= classes:
        row = int((y >= classes).nonzero()[0])
        raise InputError(
            f"example {row} has the label {int(y[row])}, and the model has only {classes} classes"
        )
