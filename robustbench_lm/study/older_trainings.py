"""Take over a training that was stored in format 1 without evidence, if today's loop would have given the same.

The loop of that format departed from plain torch for some plug-ins, and its keys missed some files. Most of that
shows in the history's first rows, which are trained again. What may show only later is judged from the code.
"""

import inspect
import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from robustbench_lm.dependencies import Dependencies
from robustbench_lm.seeds import seeded
from robustbench_lm.store import Record, Store, content_key
from robustbench_lm.study.rescoring import equivalents
from robustbench_lm.study.reuse import EVIDENCE, PlugIns
from robustbench_lm.study.specs import Training
from robustbench_lm.study.train import make_trainer, train
from robustbench_lm.training import Saver
from robustbench_lm.training.loss_state import capture, restoring

#: How many of the history's rows are compared, and by how much another rounding may have moved their losses.
_ROWS, _TOLERANCE = 2, 2e-3
#: Code for which that loop was wrong: it has gradients, optimisers or hooks of its own.
_ALWAYS_WRONG = r"(?<!autograd)\.grad\b|\.backward\(|\boptim\b|register_\w*hook\("
#: It left out weights that were frozen at the start, and it set every layer to train mode 20 times.
_THAWS = r"requires_grad(?!_\(False\)|\s*=\s*False)"
_SETS_MODE = r"\.(eval|train)\(|\.training\s*="


def older_keys(training: Training) -> list[str]:
    """Where format 1 may have the training. Its later release marked the losses that its first had misread."""
    if not (training.loss.replay or training.model.replay):
        return [training.key]
    revised = replace(training.loss, version=f"{training.loss.version}-revised")
    return [replace(training, loss=revised).key, training.key]


def is_doubted(training: Training, store: Store) -> bool:
    """Whether the first release stored it with batch norm mixing the examples' gradients, as was its only way."""
    if training.loss.name not in ("large-margin", "cross-lipschitz"):
        return False
    found = store.metadata("trainings", training.key)
    if found is None or not found.keys().isdisjoint(("remarks", EVIDENCE)):
        return False
    return any(name.endswith(".running_var") for name in store.under("trainings", training.key, "last/"))


def older_record(
    training: Training, store: Store, device: torch.device, seconds: float = math.inf
) -> tuple[str, Record] | None:
    """A record of format 1 that is right for the training or an equivalent, with the key that it has today.

    None too if testing it would take over `seconds`.
    """
    whole = Store(store.root, store.read_only)  # with the records that were rejected for want of evidence
    for wanted in (t for t in (training, *equivalents(training)) if not store.metadata("trainings", t.key)):
        record = next(filter(None, (whole.get("trainings", key) for key in older_keys(wanted))), None)
        if record and record.metadata.keys().isdisjoint((EVIDENCE, "failure")):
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
    code = "".join(map(inspect.getsource, Dependencies().add(factories).code))
    full = training.data.load().train
    trainer = make_trainer(training, full, torch.device("cpu"))
    held = [trainer.model, *([trainer.loss] if isinstance(trainer.loss, nn.Module) else [])]
    has_frozen = any(not weight.requires_grad for part in held for weight in part.parameters())
    has_statistics = any(name.endswith(".running_var") for name in record.arrays)
    has_modes = has_statistics or any("Dropout" in type(m).__name__ for m in trainer.model.modules())
    hooks = trainer.hooks.hooks.keys()
    return bool(
        re.search(_ALWAYS_WRONG, code)
        or (has_frozen and re.search(_THAWS, code))
        or ((has_modes or training.settings.dropout) and re.search(_SETS_MODE, code))
        or (has_statistics and "finish" in hooks)  # which may return a copy whose statistics never moved
        or (
            hooks - {"prepare"} and "remarks" not in record.metadata
        )  # the first release called no other hook
    )


class _Stopper(Saver):
    """Saves nothing, and ends a training once its `history` has the rows that are compared."""

    def __init__(self) -> None:
        self.history: list[dict[str, Any]] = []

    def due(self) -> bool:
        if len(self.history) >= _ROWS:
            raise TimeoutError
        return False


def _first_rows(training: Training, device: torch.device) -> list[dict[str, Any]]:
    stopper = _Stopper()
    with suppress(TimeoutError), seeded(training.seed, "scoring", device=device):
        train(training, device, stopper, None, stopper.history)
    return stopper.history[:_ROWS]
