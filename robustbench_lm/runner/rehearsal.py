"""Find a config's remaining mistakes in seconds, before hours are spent on its other methods."""

from collections.abc import Iterable

from robustbench_lm.errors import located
from robustbench_lm.plan import Plan
from robustbench_lm.store import content_key
from robustbench_lm.trial import Training, rehearse


def rehearse_kinds(plan: Plan, missing: Iterable[Training], *, limit: int | None = None) -> None:
    """Take one tiny step for each kind of training that is still to be done."""
    wanted = {_kind(t) for t in {_family(t): t for t in missing}.values()}
    found: dict[str, tuple[str, Training]] = {}
    for group in plan.groups if wanted else ():
        for training in group.trainings:
            if (kind := _kind(training)) in wanted:
                found.setdefault(kind, (group.labels["method"], training))
    for method, training in list(found.values())[:limit]:
        with located(f"{plan.loaded.origin}: methods.{method}"):
            rehearse(training)


def _family(training: Training) -> tuple[int, ...]:
    """The same for the seeds of one candidate, and far cheaper than a key."""
    return id(training.data), id(training.model), id(training.loss), id(training.settings)


def _kind(training: Training) -> str:
    """Real-valued settings are left out: the schema has checked them, and a sweep has hundreds."""
    loss, settings = training.loss, training.settings
    named = {name: value for name, value in loss.settings.items() if not isinstance(value, float)}
    return content_key(
        training.data, training.model, loss.name, named, settings.augment, settings.dropout > 0
    )
