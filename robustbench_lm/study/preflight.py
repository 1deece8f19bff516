"""Try each kind of training on two examples, to find mistakes before hours are spent."""

from collections.abc import Iterable

import torch

from robustbench_lm.errors import InputError, located
from robustbench_lm.models.loss_hooks import LabelCounts
from robustbench_lm.seeds import seeded
from robustbench_lm.store import content_key
from robustbench_lm.study.plan import Plan
from robustbench_lm.study.rebuilding import find_remodelling
from robustbench_lm.study.specs import Training
from robustbench_lm.study.train import make_trainer, rehearsing
from robustbench_lm.training.state import weights_of

_CPU = torch.device("cpu")


def preflight(plan: Plan, missing: Iterable[Training], *, limit: int | None = None) -> None:
    """Try one of each kind of training in `missing`, or the first `limit` of those."""
    wanted = {_kind(t) for t in {_family(t): t for t in missing}.values()}
    found: dict[str, tuple[str, Training]] = {}
    for group in plan.groups if wanted else ():
        for training in group.trainings:
            if (kind := _kind(training)) in wanted:
                found.setdefault(kind, (group.labels["method"], training))
    for method, training in list(found.values())[:limit]:
        with located(f"{plan.loaded.origin}: methods.{method}"):
            _try(training)


def _family(training: Training) -> tuple[int, ...]:
    """Identify the seeds of one candidate, far more cheaply than by a key."""
    return id(training.data), id(training.model), id(training.loss), id(training.settings)


def _kind(training: Training) -> str:
    """Key a training without its real-valued settings: the schema has checked those, and a sweep has hundreds."""
    loss, settings = training.loss, training.settings
    named = {name: value for name, value in loss.settings.items() if not isinstance(value, float)}
    # Whether these are set decides whether a plug-in's part must take them.
    given = [bool(value) for value in (settings.weight_decay, settings.nesterov, settings.milestones)]
    return content_key(
        given,
        training.data,
        training.model,
        loss.name,
        named,
        training.recipe,
        settings.augment,
        settings.dropout > 0,
    )


def _try(training: Training) -> None:
    """Raise the input errors of a wrong layer name, model shape or hook. Other faults are for the trial to record."""
    try:
        with rehearsing(training), seeded(0, "preflight"):
            if not _has_gradient(training, 2) and not _has_gradient(training, training.settings.batch_size):
                raise InputError(
                    "the loss's values have no gradient; is something detached, or under no_grad?"
                )
            full = training.data.load().train
            pair = full.take(full.sample(2))
            trainer = make_trainer(training, pair, _CPU)
            finished = trainer.hooks.rehearse(trainer.model, pair.inputs(), pair.y)
            find_remodelling(
                training, finished, trainer.hooks, LabelCounts.of(pair.y, training.data.classes), pair
            )
    except InputError:
        raise
    except (Exception, SystemExit):
        return


def _has_gradient(training: Training, count: int) -> bool:
    """Whether a step on so many examples gives any weight a gradient, or the loss changes the weights itself."""
    full = training.data.load().train
    trainer = make_trainer(training, full.take(full.sample(count)), _CPU)
    rows, before = torch.arange(len(trainer.data)), weights_of(trainer.model)
    with trainer.training_mode():
        if trainer.recipe.plug_ins:
            trainer.step(rows, 0.6)
        else:  # making an optimiser would import much of torch
            trainer.gradients(rows, 0.6, trainer.inputs(rows, 0.6))
    stepped = any(not before[name].equal(w) for name, w in trainer.model.named_parameters() if name in before)
    return stepped or bool(trainer.self_trained.held) or any(w.grad is not None for w in trainer.parameters)
