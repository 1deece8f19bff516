"""Measure one model: its clean accuracy, the attacks, and their audit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from robustbench_lm.attacks import Target
from robustbench_lm.data import Split
from robustbench_lm.evaluation.audit import (
    AuditWarning,
    audit_model,
    audit_norm,
    audit_solver,
    audit_suite,
    audit_threat,
    black_box,
)
from robustbench_lm.evaluation.blocks import Attacker, PerExample, Unfinished
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches
from robustbench_lm.evaluation.measures import predict
from robustbench_lm.evaluation.pacing import Pacer
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.models.backends import direct_convolutions
from robustbench_lm.models.probe import Description


@dataclass(frozen=True)
class Results(PerExample):
    """What was measured on a model."""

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
    advance: Callable[[float], None] | None = None,
    unfinished: Unfinished | None = None,
    deadline: float | None = None,
    description: Description | None = None,
) -> Results:
    """Take the clean accuracy of `model`, attack it on `data` and audit the attacks, on the model's device.

    `run`, `eval` and `evaluate` all measure through this. Clean accuracy is taken on `data`, or on `whole`,
    the split that `data` was drawn from, if that is given. The adversarial examples of the first `keep`
    examples are kept, by default all. `advance` is told of each fraction of an example that is done.

    With `unfinished` it saves its work as it goes, and resumes from it. With `deadline`, a value of
    `time.monotonic()`, the results cover only as many of the first examples as fit. The model is probed unless
    its `description` is given.
    """
    batch_size = protocol.batch_size_for(data.input_shape)

    def predicted(split: Split) -> Tensor:
        scorer = Target(model, description, batch_size) if description else model
        return with_smaller_batches(partial(predict, scorer, split), batch_size)

    on_whole = None if whole is None else predicted(whole) == whole.y.cpu()
    if protocol.norms:
        saved = None if deadline else unfinished
        with _attacking(
            model,
            data,
            protocol,
            seed=seed,
            keep=keep,
            transfer=transfer,
            unfinished=saved,
            description=description,
        ) as attacker:
            pacer = Pacer(attacker, advance)
            pacer.until(deadline) if deadline else pacer.finish()
        found = _audited(attacker, batch_size)
        if saved:
            saved.discard()
    else:
        found = Results(predicted(data))
    correct = found.prediction == data.y[: len(found.prediction)].cpu() if on_whole is None else on_whole
    return replace(found, clean_accuracy=int(correct.sum()) / len(correct), clean_count=len(correct))


def estimate_seconds(
    model: nn.Module,
    data: Split,
    protocol: Protocol,
    unfinished: Unfinished | None = None,
    *,
    trial_seconds: float = 6,
    description: Description | None = None,
) -> float:
    """Estimate how long `measure_model` would attack, by attacking a few of the examples.

    After the first two, it tries only blocks in which the model itself takes under `trial_seconds`.
    """
    began = time.monotonic()
    with _attacking(
        model, data, protocol, seed=0, keep=0, transfer=None, unfinished=unfinished, description=description
    ) as attacker:
        attacker.unfinished, pacer = None, Pacer(attacker)
        return time.monotonic() - began + pacer.estimate(trial_seconds)


@contextmanager
def _attacking(model: nn.Module, data: Split, protocol: Protocol, **options: Any) -> Iterator[Attacker]:
    batch_size = protocol.batch_size_for(data.input_shape)
    # The certificates allow for the rounding of plain sums only.
    with eval_mode(model), direct_convolutions() if protocol.certify else nullcontext():
        yield Attacker(model, data, protocol, batch_size=batch_size, **options)


def _audited(attacker: Attacker, batch_size: int) -> Results:
    found = attacker.tally.joined()
    return Results(
        **vars(found),
        warnings=(*_audit(found, attacker), *attacker.tally.unproved),
        attacks_run=tuple(sorted(attacker.tally.attacks_run)),
        forwards=attacker.passes.forward,
        backwards=attacker.passes.backward,
        reduced_batch_size=attacker.batch_size if attacker.batch_size < batch_size else None,
    )


def _audit(found: PerExample, attacker: Attacker) -> Iterator[AuditWarning]:
    target, estimators, protocol, evidence = (
        attacker.target,
        attacker.estimators,
        attacker.protocol,
        attacker.tally.evidence,
    )
    y, squashed = (
        attacker.data.y[: len(found.prediction)].cpu(),
        target.squashed or target.description.probabilities,
    )
    warnings = list(audit_model(found.prediction, y, target.classes, evidence[None, None], squashed))
    if attacker.solves and found.lower:  # The attacks' faults do not matter then.
        for norm, lower in found.lower.items():
            for eps in [
                *sorted(set(protocol.threats.get(norm, ()))),
                *([None] if norm in protocol.margins else []),
            ]:
                warnings += audit_solver(norm, eps, lower, found.distance[norm], evidence[norm, eps])
        yield from warnings
        return
    for norm in protocol.norms:
        warnings += audit_norm(norm, evidence[norm, None])
        sees_through = any(not entry.gradient_free for entry in protocol.suite.select(norm, "cascade"))
        if norm in protocol.threats and not sees_through:
            wrapped = estimators != [target] or squashed or protocol.threat(norm).discrete
            warnings += audit_suite(norm, evidence[None, None], wrapped=wrapped)
        for eps in sorted(set(protocol.threats.get(norm, ()))):
            alone = {name: distance > eps for (name, of), distance in found.alone.items() if of == norm}
            warnings += audit_threat(norm, eps, found.distance[norm] > eps, alone, evidence[norm, eps])
    yield from warnings if estimators else black_box(warnings, on_table=len(attacker.data.input_shape) == 1)
