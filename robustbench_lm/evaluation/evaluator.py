"""Measure one model: block by block, so that memory does not grow with the examples."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.attacks.views import find_views
from robustbench_lm.config import default_batch_size
from robustbench_lm.data import Split
from robustbench_lm.errors import EvaluationError, InputError, is_out_of_memory
from robustbench_lm.evaluation.audit import (
    AuditWarning,
    Evidence,
    audit_model,
    audit_norm,
    audit_suite,
    audit_threat,
)
from robustbench_lm.evaluation.cascade import Cascade
from robustbench_lm.evaluation.certification import Certifier
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches, work_device
from robustbench_lm.evaluation.measures import margin_estimates, predict
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.models.backends import direct_convolutions
from robustbench_lm.seeds import derive, seeded
from robustbench_lm.threat import LINF

#: Examples race each other within a block of at most this many batches.
BATCHES_PER_BLOCK = 4
_PROBE = 8


@dataclass(frozen=True)
class Results:
    """What was measured on N examples, on the CPU. One is robust at eps exactly if its distance exceeds eps."""

    prediction: Tensor
    distance: dict[str, Tensor] = field(default_factory=dict)  # by norm, over every attack
    alone: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # by compared attack and norm
    estimate: dict[str, Tensor] = field(default_factory=dict)
    adversarial: dict[str, Tensor] = field(default_factory=dict)  # of the first `keep` examples
    adversarial_prediction: dict[str, Tensor] = field(default_factory=dict)
    #: Radii proved safe: certified at eps exactly if they exceed eps. Empty if nothing was proved.
    lower: dict[str, Tensor] = field(default_factory=dict)
    #: Clean accuracy, and the number of examples that it was taken on.
    clean_accuracy: float = math.nan
    clean_count: int = 0
    warnings: tuple[AuditWarning, ...] = ()
    attacks_run: tuple[str, ...] = ()
    forwards: int = 0
    backwards: int = 0
    #: The batch size at the end, if running out of memory made it smaller than the one asked for.
    reduced_batch_size: int | None = None


def measure_model(
    model: nn.Module,
    data: Split,
    protocol: Protocol,
    *,
    whole: Split | None = None,
    seed: int = 0,
    keep: int | None = None,
    transfer: Transfer | None = None,
    advance: Callable[[int], None] | None = None,
) -> Results:
    """Take the clean accuracy of `model`, attack it on `data` and audit the attacks, on the model's device.

    `run`, `eval` and `evaluate` all measure through this. Clean accuracy is taken on `data`, or on `whole`,
    the split that `data` was drawn from, if that is given. The adversarial examples of the first `keep`
    examples are kept, by default all. `advance` is called with the size of each block as it finishes.
    """
    batch_size = protocol.batch_size or default_batch_size(data.input_shape)

    def predicted(split: Split) -> Tensor:
        return with_smaller_batches(partial(predict, model, split), batch_size)

    on_whole = None if whole is None else predicted(whole) == whole.y.cpu()
    if protocol.norms:
        found = _attack(model, data, protocol, batch_size, seed, keep, transfer, advance)
    else:
        found = Results(predicted(data))
    correct = found.prediction == data.y.cpu() if on_whole is None else on_whole
    return replace(found, clean_accuracy=int(correct.sum()) / len(correct), clean_count=len(correct))


def _attack(
    model: nn.Module,
    data: Split,
    protocol: Protocol,
    batch_size: int,
    seed: int,
    keep: int | None,
    transfer: Transfer | None,
    advance: Callable[[int], None] | None,
) -> Results:
    device = work_device(model, data.y.device)
    evidence: Evidence = defaultdict(Counter)
    blocks, attacks_run, done = [], set(), 0
    # The certificates allow for the rounding of plain sums only.
    convolutions = direct_convolutions() if protocol.certify else nullcontext()
    with eval_mode(model), convolutions, seeded(seed, "evaluation", device=device):
        probe = data.inputs(slice(min(_PROBE, batch_size))).to(device, copy=True)
        target = Target(model, probe, batch_size)
        _check_labels(data.y, target.classes)
        views = find_views(target, probe, protocol.threat(LINF))
        certifier = Certifier(target, probe, protocol) if protocol.certify else None
        while done < len(data):
            rows = _next_block(done, len(data), BATCHES_PER_BLOCK * target.batch_size)
            try:
                x, y = data.inputs(rows).to(device, copy=True), data.y[rows].to(device, copy=True)
                cascade = Cascade(views, x, y, protocol, derive(seed, "block", done), transfer)
                kept = None if keep is None else max(0, keep - done)
                blocks.append(_measure_block(cascade, certifier, kept))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if target.batch_size == 1:
                    raise EvaluationError("out of memory, even with one example at a time") from error
                for view in views:
                    view.batch_size //= 2
                if certifier and certifier.prover:
                    certifier.prover.work_per_batch //= 2
                continue
            for where, counts in cascade.evidence.items():
                evidence[where].update(counts)
            attacks_run |= cascade.attacks_run
            done = rows.stop
            if advance:
                advance(len(y))
    if certifier and not certifier.prover:  # a later block may have discredited the earlier ones' proofs
        blocks = [replace(block, lower={}) for block in blocks]
    found = _join(blocks)
    audit = _audit(found, data.y.cpu(), views, protocol, evidence)
    return replace(
        found,
        warnings=(*audit, *(certifier.findings if certifier else ())),
        attacks_run=tuple(sorted(attacks_run)),
        forwards=target.passes["forward"],
        backwards=target.passes["backward"],
        reduced_batch_size=target.batch_size if target.batch_size < batch_size else None,
    )


def _next_block(start: int, total: int, largest: int) -> slice:
    """The rows of the next block. Blocks are equal, since a small last one would pay the same overhead."""
    blocks_left = -(-(total - start) // largest)
    return slice(start, start + (total - start) // blocks_left)


def _measure_block(cascade: Cascade, certifier: Certifier | None, keep: int | None) -> Results:
    referee, target, norms = cascade.referee, cascade.model, cascade.protocol.margins
    lower = certifier.before_attacks(referee) if certifier else {}
    cascade.run(lower)
    if certifier:
        lower = certifier.after_attacks(referee, lower)
    estimate = {}
    if norms:
        both = target.in_batches(lambda x, y: margin_estimates(target, x, y, norms), referee.x, referee.y)
        estimate = dict(zip(norms, both.T, strict=True))
    adversarial = {norm: points[:keep].to("cpu", copy=True) for norm, points in referee.adversarial.items()}
    return Results(
        referee.prediction,
        referee.distance,
        cascade.alone,
        estimate,
        adversarial,
        referee.adversarial_prediction,
        lower,
    )


def _join(blocks: list[Results]) -> Results:
    def join(parts: list[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: join([part[key] for part in parts]) for key in parts[0]}
        return torch.cat(parts).cpu() if isinstance(parts[0], Tensor) else parts[0]

    return Results(*(join([getattr(block, f.name) for block in blocks]) for f in fields(Results)))


def _audit(
    found: Results, y: Tensor, views: list[Target], protocol: Protocol, evidence: Evidence
) -> Iterator[AuditWarning]:
    target = views[0]
    squashed = target.squashed or target.probabilities
    yield from audit_model(found.prediction, y, target.classes, evidence[None, None], squashed)
    for norm in protocol.norms:
        yield from audit_norm(norm, evidence[norm, None])
        sees_through = any(not entry.gradient_free for entry in protocol.suite.select(norm, "cascade"))
        if norm in protocol.threats and not sees_through:
            wrapped = len(views) > 1 or squashed or protocol.threat(norm).discrete
            yield from audit_suite(
                norm,
                evidence[None, None],
                wrapped=wrapped,
            )
        for eps in sorted(set(protocol.threats.get(norm, ()))):
            alone = {name: distance > eps for (name, of), distance in found.alone.items() if of == norm}
            yield from audit_threat(norm, eps, found.distance[norm] > eps, alone, evidence[norm, eps])


def _check_labels(y: Tensor, classes: int) -> None:
    if y.max() >= classes:
        row = int((y >= classes).nonzero()[0])
        raise InputError(
            f"example {row} has the label {int(y[row])}, and the model has only {classes} classes"
        )
