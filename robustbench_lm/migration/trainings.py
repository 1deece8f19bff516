"""Take over a training that was stored in format 1 without evidence, if today's loop would have given the same.

The loop of that format departed from plain torch for some plug-ins, and its keys missed some files. Most of that
shows in the history's first rows, which are trained again. What may show only later is judged from the code.
"""

import inspect
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from robustbench_lm.dependencies import Dependencies
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.rescoring import equivalents
from robustbench_lm.study.reuse import EVIDENCE, PlugIns
from robustbench_lm.study.specs import Training
from robustbench_lm.study.train import has_blurred_margins, make_trainer, train
from robustbench_lm.training import Saver
from robustbench_lm.training.loss_state import capture, restoring

#: How many of the history's rows are compared, and by how much another rounding may have moved their losses.
_ROWS, _TOLERANCE = 2, 2e-3


def older_forms(training: Training) -> list[Training]:
    """The training as format 1 may have keyed it. Its later release marked the losses that its first had misread."""
    revised = replace(training.loss, version=f"{training.loss.version}-revised")
    return (
        [replace(training, loss=revised), training]
        if training.loss.replay or training.model.replay
        else [training]
    )


def is_outdated(training: Training, store: Store) -> bool:
    """Whether its record is known to differ from today's, whatever code took part.

    The first release let batch norm mix the gradients of a batch's examples. The next averaged margins past the point
    at which wrong labels are memorised, and finds too few of those.
    """
    found = store.metadata("trainings", training.key) or {}
    if has_blurred_margins(training, found):
        return any(row["metric"] == "realised_noise" for row in found["figures"])
    takes_gradients = training.loss.name in ("large-margin", "cross-lipschitz")
    return (
        takes_gradients
        and "remarks" not in found
        and _has_batch_norm(store.under("trainings", training.key, "last/"))
    )


def older_record(
    training: Training, store: Store, device: torch.device, seconds: float = math.inf
) -> tuple[str, Record] | None:
    """A record of format 1 that is right for the training or an equivalent, with the key that it has today.

    None too if testing it would take over `seconds`.
    """
    whole = Store(store.root, store.read_only)  # with the records that were rejected for want of evidence
    for wanted in (t for t in (training, *equivalents(training)) if not store.metadata("trainings", t.key)):
        for form in older_forms(wanted):
            if record := whole.get("trainings", form.key):
                break
        if (
            record
            and record.metadata.keys().isdisjoint((EVIDENCE, "failure"))
            and not is_outdated(form, whole)
        ):
            with suppress(Exception):  # the training itself meets and reports any error
                return (wanted.key, record) if _is_right(wanted, record, device, seconds) else None
    return None


def _is_right(training: Training, record: Record, device: torch.device, seconds: float) -> bool:
    history, figures = record.metadata["history"], record.metadata["figures"]
    (took,) = (row["value"] for row in figures if row["metric"] == "train_seconds")
    if took * _ROWS / len(history) > seconds:
        return False
    factories = PlugIns(training).factories
    with restoring(factories):
        globals_before = content_key(capture(factories))
        if _may_differ_later(training, record, factories):
            return False
        pairs = zip(_first_rows(training, device), history[:_ROWS], strict=True)
        if content_key(capture(factories)) != globals_before:  # earlier tries and trainings had advanced them
            return False
    return all(math.isclose(now["loss"], then["loss"], rel_tol=_TOLERANCE) for now, then in pairs)


def _may_differ_later(training: Training, record: Record, factories: list[Any]) -> bool:
    """Whether the plug-ins' code may do, at any time, one of the things that the older loop got wrong."""
    code = "".join(map(inspect.getsource, Dependencies().add(factories).code))
    trainer = make_trainer(training, training.data.load().train, torch.device("cpu"))
    hooks, has_batch_norm = trainer.hooks.hooks.keys(), _has_batch_norm(record.arrays)
    has_dropout = training.settings.dropout or any(
        "Dropout" in type(m).__name__ for m in trainer.model.modules()
    )
    wrong_if = {
        # It gave gradients to its own weights alone, cleared them late, and stepped them all.
        r"(?<!autograd)\.grad\b|\.backward\(|\boptim\b": True,
        # Its scoring passes ran hooks, and its checkpoints lost them.
        r"register_\w*hook\(": True,
        # It never trained a weight that was frozen at the start.
        r"requires_grad(?!_\(False\)|\s*=\s*False)": not all(w.requires_grad for w in trainer.parameters),
        # It put every layer back in train mode after each row.
        r"\.(eval|train)\(|\.training\s*=[^=]": has_batch_norm or has_dropout,
        # Its fused optimisers took a convolution's weight to be channels last.
        r"\.data\s*=[^=]": any(weight.ndim == 4 for weight in trainer.parameters),
    }
    if "finish" in hooks and has_batch_norm:  # it may have returned a copy whose statistics never moved
        return True
    if hooks - {"prepare"} and "remarks" not in record.metadata:  # the first release called no other hook
        return True
    return any(applies and re.search(pattern, code) for pattern, applies in wrong_if.items())


def _has_batch_norm(names: Iterable[str]) -> bool:
    return any(name.endswith(".running_var") for name in names)


def _first_rows(training: Training, device: torch.device) -> list[dict[str, Any]]:
    history: list[dict[str, Any]] = []

    def stop_when_enough(_row: dict[str, Any]) -> None:
        if len(history) == _ROWS:
            raise TimeoutError

    with suppress(TimeoutError), seeded(training.seed, "scoring", device=device):
        train(training, device, Saver(lambda _: None), None, history, stop_when_enough)
    return history
