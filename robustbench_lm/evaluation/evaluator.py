"""Measure one model: its clean accuracy, the attacks, and their audit."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_lm.attacks.fast_copy import FastCopy
from robustbench_lm.attacks.random_models import Vote
from robustbench_lm.data import Split
from robustbench_lm.evaluation.audit import (
    AuditWarning,
    audit_model,
    audit_norm,
    audit_random,
    audit_search,
    audit_solver,
    audit_suite,
    audit_threat,
    audit_votes,
    black_box,
)
from robustbench_lm.evaluation.blocks import Attacker, Unfinished
from robustbench_lm.evaluation.certification import is_linear
from robustbench_lm.evaluation.classifier import classifier, single_draw_accuracy
from robustbench_lm.evaluation.context import eval_mode, with_smaller_batches, work_device
from robustbench_lm.evaluation.measures import predict
from robustbench_lm.evaluation.pacing import Pacer
from robustbench_lm.evaluation.protocol import Protocol
from robustbench_lm.evaluation.tally import Keep, PerExample, Tally
from robustbench_lm.evaluation.transfer import Transfer
from robustbench_lm.models.backends import direct_convolutions
from robustbench_lm.models.probe import Description
from robustbench_lm.seeds import seeded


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
    #: Of a random model, on the examples of `clean_accuracy`.
    single_draw_accuracy: float | None = None
    #: What a later evaluation can go on from.
    tally: Tally | None = None


def measure_model(
    model: nn.Module,
    data: Split,
    protocol: Protocol,
    *,
    whole: Split | None = None,
    seed: int = 0,
    keep: Keep | None = None,
    transfer: Transfer | None = None,
    advance: Callable[[float], None] | None = None,
    unfinished: Unfinished | None = None,
    deadline: float | None = None,
    description: Description | None = None,
    earlier: Tally | None = None,
) -> Results:
    """Take the clean accuracy of `model`, attack it on `data` and audit the attacks, on the model's device.

    `run`, `eval` and `evaluate` all measure through this. Clean accuracy is taken on `data`, or on `whole`,
    the split that `data` was drawn from, if that is given. `keep` chooses the adversarial examples that are
    kept, by default all. `advance` is told of each fraction of an example that is done.

    With `unfinished` it saves its work as it goes, and resumes from it. With `deadline`, a value of
    `time.monotonic()`, the results cover only as many of the first examples as fit. The model is probed unless
    its `description` is given. The steps of an `earlier` evaluation, of a part of this protocol, are not taken again.
    """
    batch_size = protocol.batch_size_for(data.input_shape)

    found, decides = None, model
    if protocol.attacks:
        saved = None if deadline else unfinished
        options = {
            "seed": seed,
            "keep": keep,
            "transfer": transfer,
            "description": description,
            "earlier": earlier,
        }
        with _attacking(model, data, protocol, unfinished=saved, **options) as attacker:
            pacer = Pacer(attacker, advance)
            pacer.until(deadline) if deadline else pacer.finish()
        found = _audited(attacker, batch_size)
        if saved:
            saved.discard()
    if found is None or whole is not None or attacker.target.description.random:
        decides = classifier(model, description, data, protocol)

    def predicted(scorer: nn.Module, split: Split) -> Tensor:
        with seeded(seed, "clean accuracy", device=work_device(model, data.y.device)):
            return with_smaller_batches(partial(predict, scorer, split), batch_size)

    found = found or Results(predicted(decides, data))
    scored = data.take(torch.arange(len(found.prediction))) if whole is None else whole
    correct = (found.prediction if whole is None else predicted(decides, whole)) == scored.y.cpu()
    found = replace(found, clean_accuracy=int(correct.sum()) / len(correct), clean_count=len(correct))
    if not isinstance(decides, Vote):
        return found
    single = single_draw_accuracy(decides, scored, seed)
    remark = audit_random(single, decides.first, decides.most, protocol.smooth, certify=protocol.certify)
    return replace(found, single_draw_accuracy=single, warnings=(*found.warnings, *remark))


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
        model,
        data,
        protocol,
        seed=0,
        keep=Keep(0),
        transfer=None,
        unfinished=unfinished,
        description=description,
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
    if earlier := attacker.earlier:
        attacker.tally.extended = earlier.extended or not attacker.tally.steps <= earlier.steps
        attacker.tally.note(earlier.evidence, earlier.steps, earlier.attacks_run)
    found = attacker.tally.joined()
    return Results(
        **vars(found),
        tally=attacker.tally,
        warnings=(*_audit(found, attacker), *attacker.tally.unproved),
        attacks_run=tuple(sorted(attacker.tally.attacks_run)),
        forwards=attacker.passes.forward,
        backwards=attacker.passes.backward,
        reduced_batch_size=attacker.batch_size if attacker.batch_size < batch_size else None,
    )


def _audit(found: PerExample, attacker: Attacker) -> Iterator[AuditWarning]:
    target, protocol, evidence = attacker.target, attacker.protocol, attacker.tally.evidence
    y, squashed = (
        attacker.data.y[: len(found.prediction)].cpu(),
        target.squashed or target.description.probabilities,
    )
    of_model = list(
        audit_model(
            found.prediction, y, target.classes, evidence[None, None], squashed and bool(protocol.norms)
        )
    )
    on_table = len(attacker.data.input_shape) == 1
    if attacker.solves and found.lower:  # The attacks' faults do not matter then.
        yield from of_model
        for norm, lower in found.lower.items():
            for eps in [
                *sorted(set(protocol.threats.get(norm, ()))),
                *([None] if norm in protocol.margins else []),
            ]:
                yield from audit_solver(norm, eps, lower, found.distance[norm], evidence[norm, eps])
    elif attacker.estimators or not protocol.norms:
        yield from (*of_model, *_audit_norms(found, attacker, squashed))
    else:  # A threat that takes no gradients is in no doubt for the lack of them.
        affected = protocol.norms if attacker.threats else [None]
        yield from black_box(
            [*of_model, *_audit_norms(found, attacker, squashed)], affected, on_table=on_table
        )
    for name, threat in attacker.threats.items():
        if (
            threat.searches
            and not attacker.estimators
            and not (threat.exact_if_linear and is_linear(target, protocol))
        ):
            yield from black_box([], [name], on_table=on_table)
        for level in sorted(set(protocol.threats[name])) if attacker.estimators else ():
            yield from audit_search(name, level, evidence[name, level])
    for name, levels in protocol.threats.items():
        for level in sorted(set(levels)):
            yield from audit_votes(name, level, evidence[name, level], len(y))


def _audit_norms(found: PerExample, attacker: Attacker, squashed: bool) -> Iterator[AuditWarning]:
    protocol, evidence = attacker.protocol, attacker.tally.evidence
    for norm in protocol.norms:
        yield from audit_norm(norm, evidence[norm, None])
        sees_through = any(not entry.gradient_free for entry in protocol.suite.select(norm, "cascade"))
        if norm in protocol.threats and not sees_through:
            plain = [one.inner if isinstance(one, FastCopy) else one for one in attacker.estimators]
            wrapped = plain != [attacker.target] or squashed or protocol.threat(norm).discrete
            yield from audit_suite(norm, evidence[None, None], wrapped=wrapped)
        for eps in sorted(set(protocol.threats.get(norm, ()))):
            alone = {name: distance > eps for (name, of), distance in found.alone.items() if of == norm}
            yield from audit_threat(norm, eps, found.distance[norm] > eps, alone, evidence[norm, eps])
