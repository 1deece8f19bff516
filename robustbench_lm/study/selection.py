"""Choose what a condition is tuned for and its best checkpoint selected by, and score a model on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import nn

from robustbench_lm.attacks import Suite
from robustbench_lm.attacks.suite import make_entry
from robustbench_lm.config import Config, ValidationSettings
from robustbench_lm.data import Regime, Split
from robustbench_lm.errors import located
from robustbench_lm.evaluation import Protocol, measure_model
from robustbench_lm.evaluation.measures import accuracy, predict
from robustbench_lm.evaluation.metrics import class_accuracies
from robustbench_lm.evaluation.tally import Keep
from robustbench_lm.stats import quantile
from robustbench_lm.study.methods import tuning_budget
from robustbench_lm.study.specs import Selection

#: How many validation examples are attacked for a score.
ATTACKED_SAMPLE = 400
#: Under label noise, the validation examples that are set aside by default, for each one of the condition.
_SHARE_UNDER_NOISE = 0.2
#: Stands for the evaluator's version in a training's key, so that a better audit retrains nothing. Raise it when
#: the validation score of an ordinary network changes.
_SCORE_VERSION = 1

Score = Callable[[nn.Module], float]


def validation_split(config: Config) -> ValidationSettings | None:
    """The split that every condition holds out, if the config asks for one or tunes."""
    return config.validation or (ValidationSettings() if tuning_budget(config) else None)


def selection_for(
    config: Config, protocol: Protocol, regime: Regime, classes: int, *, main: bool
) -> Selection | None:
    """How one condition is validated, if at all. `main` is the one with clean labels and all of the data."""
    split = validation_split(config)
    if split is None and regime.label_noise and "validation" not in config.model_fields_set:
        # Stopping early can be worth more than any loss, so a verdict under noise needs both checkpoints.
        examples = round(_SHARE_UNDER_NOISE * regime.train_size)
        split = ValidationSettings(examples=examples) if examples >= classes else None
    if split is None:
        return None
    metric = _metric(config, regime, main=main)
    with located("tuning.eps"):
        return Selection(split, metric, _attack(config, protocol, metric))


def _metric(config: Config, regime: Regime, *, main: bool) -> str:
    """The metric that the config names, where that is measured. Otherwise that of the condition's verdict."""
    named, wanted = config.tuning.metric, config.evaluate
    if named and (main or wanted.cells == "all" or named in ("accuracy", "balanced_accuracy")):
        return named
    if main and (wanted.threats.by_norm() or wanted.threats.registered):
        return "robust_accuracy"
    if main and wanted.margins:
        return "median_margin"
    return "balanced_accuracy" if regime.spec and regime.spec.name == "imbalance" else "accuracy"


def _attack(config: Config, protocol: Protocol, metric: str) -> Protocol | None:
    """The attack behind a score. Unless the config narrows them, all norms count, or else all other threats."""
    plain, tuning = (
        Protocol(Suite(()), version=_SCORE_VERSION, constraints=protocol.constraints),
        config.tuning,
    )
    if metric == "robust_accuracy":
        threats = protocol.budgets or config.evaluate.levels
        name, levels = next(iter(threats.items()))
        threats = {name: (tuning.eps or max(levels),)} if tuning.metric or tuning.eps else threats
        suite = Suite((make_entry("race", built_in=True),))
        return replace(plain, suite=suite, threats=threats, specs=protocol.specs)
    if metric == "median_margin":
        walk = Suite((make_entry("boundary-walk", {"role": "margin"}, built_in=True),))
        return replace(plain, suite=walk, margins=protocol.margins[:1] or ("l2",))
    return None


def scorer(selection: Selection, data: Split, batch_size: int) -> Score:
    """Make the function that gives a model's score on the validation examples `data`."""
    protocol = selection.protocol
    if selection.metric == "balanced_accuracy":
        return lambda model: _balanced_accuracy(model, data, batch_size)
    if protocol is None:
        return partial(accuracy, data=data, batch_size=batch_size)
    sample = data.take(data.sample(ATTACKED_SAMPLE))

    def score(model: nn.Module) -> float:
        distance = measure_model(model, sample, protocol, keep=Keep(0)).distance
        if selection.metric == "median_margin":
            # An unbroken example means that the attack failed, which must not win the selection.
            return quantile(distance[protocol.margins[0]].nan_to_num(posinf=0), 0.5)
        robust = (found > level for name, found in distance.items() for level in protocol.threats[name])
        return fmean(found.double().mean().item() for found in robust)

    return score


def watcher(selection: Selection, data: Split, batch_size: int) -> Score:
    """Make the function that scores a model as it trains, and so selects its best checkpoint."""
    if selection.watched != selection.metric:
        return partial(accuracy, data=data, batch_size=batch_size)
    return scorer(selection, data, batch_size)


def _balanced_accuracy(model: nn.Module, data: Split, batch_size: int) -> float:
    return class_accuracies(predict(model, data, batch_size) == data.y.cpu(), data.y).nanmean().item()
