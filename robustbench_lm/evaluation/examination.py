"""A whole evaluation of one model: block by block, so that memory does not grow with the examples."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.data import Split
from robustbench_lm.errors import EvaluationError, InputError
from robustbench_lm.evaluation.audit import AuditWarning, Evidence, audit_model, audit_norm, audit_threat
from robustbench_lm.evaluation.borrowing import borrowed, device_of
from robustbench_lm.evaluation.cascade import Cascade
from robustbench_lm.evaluation.certification import Certifier
from robustbench_lm.evaluation.estimates import margin_estimates
from robustbench_lm.evaluation.protocol import Protocol, default_batch_size
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.seeds import derive, seeded
from robustbench_lm.threat import Norm

#: Examples race each other within a block of at most this many batches.
BATCHES_PER_BLOCK = 4
_PROBE = 8


@dataclass(frozen=True)
class Examination:
    """Per-example results [N], on the CPU. An example is robust at eps exactly if its distance exceeds eps."""

    prediction: Tensor
    distance: dict[Norm, Tensor]  # over every attack
    alone: dict[tuple[str, Norm], Tensor]  # for each compared attack
    estimate: dict[Norm, Tensor]
    witness: dict[Norm, Tensor]  # of the first examples, as many as were asked for
    witness_prediction: dict[Norm, Tensor]
    #: Radii proved safe: certified at eps exactly if they exceed eps. Empty if nothing could be, or was to be.
    lower: dict[Norm, Tensor] = field(default_factory=dict)
    warnings: tuple[AuditWarning, ...] = ()
    forwards: int = 0
    backwards: int = 0
    #: The batch size at the end, if running out of memory made it smaller than the one asked for.
    reduced_batch_size: int | None = None


def examine(
    model: nn.Module,
    data: Split,
    protocol: Protocol,
    *,
    seed: int = 0,
    witnesses: int | None = None,
    transfer: Transfer | None = None,
    advance: Callable[[int], None] | None = None,
) -> Examination:
    """Attack and audit `model` where it lives. `advance` is told of each block's examples as they finish."""
    device = device_of(model, data.y.device)
    batch_size = protocol.batch_size or default_batch_size(data.input_shape)
    evidence: Evidence = defaultdict(Counter)
    blocks, done = [], 0
    with borrowed(model), seeded(seed, "evaluation", device=device):
        probe = data.inputs(slice(min(_PROBE, batch_size))).to(device, copy=True)
        target = Target(model, probe, batch_size)
        _check_labels(data.y, target.classes)
        certifier = Certifier(target, probe, protocol) if protocol.certify else None
        while done < len(data):
            rows = _next_block(done, len(data), BATCHES_PER_BLOCK * target.batch_size)
            try:
                x, y = data.inputs(rows).to(device, copy=True), data.y[rows].to(device, copy=True)
                cascade = Cascade(target, x, y, protocol, derive(seed, "block", done), transfer)
                kept = None if witnesses is None else max(0, witnesses - done)
                blocks.append(_examine_block(cascade, certifier, kept))
            except torch.OutOfMemoryError as error:
                if target.batch_size == 1:
                    raise EvaluationError("out of memory, even with one example at a time") from error
                target.batch_size //= 2
                if certifier and certifier.prover:
                    certifier.prover.work_per_batch //= 2
                continue
            for where, counts in cascade.evidence.items():
                evidence[where].update(counts)
            done = rows.stop
            if advance:
                advance(len(y))
    if certifier and not certifier.prover:  # a later block may have discredited the earlier ones' proofs
        blocks = [replace(block, lower={}) for block in blocks]
    found = _join(blocks)
    audit = _audit(found, data.y.cpu(), target, protocol, evidence)
    return replace(
        found,
        warnings=(*audit, *(certifier.findings if certifier else ())),
        forwards=target.forwards,
        backwards=target.backwards,
        reduced_batch_size=target.batch_size if target.batch_size < batch_size else None,
    )


def _next_block(start: int, total: int, largest: int) -> slice:
    """Blocks are made equal, since a small last one would pay the attacks' overhead for few examples."""
    blocks_left = -(-(total - start) // largest)
    return slice(start, start + (total - start) // blocks_left)


def _examine_block(cascade: Cascade, certifier: Certifier | None, witnesses: int | None) -> Examination:
    referee, target, norms = cascade.referee, cascade.model, cascade.protocol.margins
    lower = certifier.before_attacks(referee) if certifier else {}
    cascade.run(lower)
    if certifier:
        lower = certifier.after_attacks(referee, lower)
    estimate = {}
    if norms:
        both = target.in_batches(lambda x, y: margin_estimates(target, x, y, norms), referee.x, referee.y)
        estimate = dict(zip(norms, both.T, strict=True))
    witness = {norm: points[:witnesses].to("cpu", copy=True) for norm, points in referee.witness.items()}
    return Examination(
        referee.prediction,
        referee.distance,
        cascade.alone,
        estimate,
        witness,
        referee.witness_prediction,
        lower,
    )


def _join(blocks: list[Examination]) -> Examination:
    def join(parts: list[Any]) -> Any:
        if isinstance(parts[0], dict):
            return {key: join([part[key] for part in parts]) for key in parts[0]}
        return torch.cat(parts).cpu() if isinstance(parts[0], Tensor) else parts[0]

    return Examination(*(join([getattr(block, f.name) for block in blocks]) for f in fields(Examination)))


def _audit(
    found: Examination, y: Tensor, target: Target, protocol: Protocol, evidence: Evidence
) -> Iterator[AuditWarning]:
    squashed = target.squashed or target.probabilities
    yield from audit_model(found.prediction, y, target.classes, evidence[None, None], squashed)
    for norm in protocol.norms:
        yield from audit_norm(norm, evidence[norm, None])
        for eps in sorted(set(protocol.threats.get(norm, ()))):
            alone = {name: distance > eps for (name, of), distance in found.alone.items() if of == norm}
            yield from audit_threat(norm, eps, found.distance[norm] > eps, alone, evidence[norm, eps])


def _check_labels(y: Tensor, classes: int) -> None:
    if y.max() >= classes:
        row = int((y >= classes).nonzero()[0])
        raise InputError(
            f"example {row} has the label {int(y[row])}, and the model has only {classes} classes"
        )
