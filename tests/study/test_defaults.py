"""What a study trains for, tunes on and claims follows from what it measures."""

import json

import pytest
import torch
import torch.nn.functional as F

from robustbench_lm import InputError, register
from robustbench_lm.config import load_config
from robustbench_lm.losses import cross_entropy
from robustbench_lm.study.manifest import _resolved
from robustbench_lm.study.methods import expand_methods
from robustbench_lm.study.plan import make_plan

LEVELS = 8 / 255


@register.loss("own-pgd")
def own_pgd(*, norm: str = "linf", eps: float = 0.2, step_size: float = 0.05):
    return cross_entropy()


@register.loss("own-fgsm")
def own_fgsm(*, eps: float):
    return cross_entropy()


@register.loss("smoothed")
def smoothed(*, eps: float = 0.2):
    return lambda model, x, y: F.cross_entropy(model(x), y, reduction="none", label_smoothing=eps)


@register.loss("shaken")
def shaken(*, eps: float = 0.2):
    return lambda model, x, y: F.cross_entropy(model(x + eps * torch.randn_like(x)), y, reduction="none")


@register.loss("bounded")
def bounded(*, eps: float = 0.2):
    return lambda model, x, y: cross_entropy()(model, x, y) + eps * next(model.parameters()).abs().sum()


@register.loss("guarded")
def guarded(*, norm: str = "l2", eps: float = 1e-7):
    return cross_entropy()


def trained_with(method, threats):
    config = {"dataset": "digits", "methods": {"it": method}}
    config |= {} if threats is None else {"evaluate": {"threats": threats}}
    return [c.loss.settings for c in expand_methods(load_config(config).config)["it"].candidates]


@pytest.mark.parametrize(
    ("method", "threats", "expected"),
    [
        *(
            (loss, {"l2": 0.5}, {"norm": "l2", "eps": 0.5})
            for loss in ("n-fgsm", "adversarial", "trades", "box-margin", "mart", "awp")
        ),
        ("n-fgsm", {"linf": [0, "8/255"]}, {"norm": "linf", "eps": LEVELS}),
        ("mma", {"linf": "8/255"}, {"norm": "linf", "d_max": 3 * LEVELS}),
        ("own-pgd", {"l2": 1}, {"norm": "l2", "eps": 1, "step_size": 0.25}),
        ({"loss": "own-pgd", "step_size": 0.1}, {"l2": 1}, {"eps": 1, "step_size": 0.1}),
        *((loss, {"linf": "8/255"}, {"eps": LEVELS}) for loss in ("own-fgsm", "shaken", "bounded")),
        ({"loss": "trades", "norm": "l2"}, {"linf": [0.1, 0.2], "l2": 1}, {"norm": "l2", "eps": 1}),
        ({"loss": "trades", "eps": 0.3}, {"linf": [0.1, 0.2], "l2": 1}, {"norm": "linf", "eps": 0.3}),
        ({"loss": "trades", "eps": 0.3}, {"l2": [1, 2]}, {"norm": "l2", "eps": 0.3}),
        # The default threats, and none at all.
        ("own-pgd", None, {"norm": "linf", "eps": 0.1}),
        ("mma", None, {"norm": "linf", "d_max": 0.3}),
        ("own-pgd", {}, {"norm": "linf", "eps": 0.2}),
        # None of these has a budget.
        ("smoothed", {"linf": [0.1, 0.3]}, {"eps": 0.2}),
        ("guarded", {"linf": [0.1, 0.2]}, {"norm": "l2", "eps": 1e-7}),
        ("large-margin", {"linf": 0.1}, {"norm": "l2", "gamma": 1}),
    ],
)
def test_unset_settings_come_from_the_threat(method, threats, expected):
    (settings,) = trained_with(method, threats)
    assert {name: settings[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("method", "threats", "missing"),
    [
        ("n-fgsm", {"linf": [0.1, 0.2]}, "eps"),
        ("mma", {"linf": [0.1, 0.2]}, "d_max"),
        ("own-pgd", {"linf": 0.1, "l2": 1}, "norm and eps"),
        ({"loss": "trades", "norm": "l2"}, {"linf": 0.1}, "eps"),
        ({"loss": "trades", "norm": "l2"}, None, "eps"),
        ({"loss": "trades", "eps": 1}, {"l2": 1, "l1": 5}, "norm"),
    ],
)
def test_a_threat_without_a_single_eps_is_refused(method, threats, missing):
    with pytest.raises(InputError, match=rf"methods\.it: evaluate\.threats .* tune its {missing}\.$"):
        trained_with(method, threats)


def keys(plan):
    return [training.key for group in plan.groups for training in group.trainings]


@pytest.mark.parametrize(
    "change",
    [
        {"methods": ["mma", "own-pgd"], "regimes": {"label_noise": 0.3}},
        {"methods": ["n-fgsm"], "regimes": {"label_noise": 0.3}, "validation": None},
        {"methods": {"hinge": {"sweep": {"model.width": [4, 8]}, "tune": {"model.depth": [1, 2]}}}},
        {
            "methods": {"trades": {"tune": {"norm": ["linf", "l2"]}}},
            "evaluate": {"threats": {"linf": 0.2, "l2": 1}},
        },
    ],
)
def test_the_resolved_config_trains_the_same_models(tiny, change):
    plan = make_plan(load_config(tiny | change))
    assert keys(make_plan(load_config(_resolved(plan)))) == keys(plan)


@pytest.mark.parametrize(
    ("named", "evaluate", "expected"),
    [
        (None, {}, ["robust_accuracy", "accuracy", "balanced_accuracy", "accuracy"]),
        (
            None,
            {"threats": {}, "margins": "l2"},
            ["median_margin", "accuracy", "balanced_accuracy", "accuracy"],
        ),
        (None, {"threats": {}}, ["accuracy", "accuracy", "balanced_accuracy", "accuracy"]),
        ("accuracy", {}, ["accuracy"] * 4),
        ("robust_accuracy", {}, ["robust_accuracy"] * 4),
        (
            "robust_accuracy",
            {"cells": "clean"},
            ["robust_accuracy", "accuracy", "balanced_accuracy", "accuracy"],
        ),
    ],
)
def test_each_condition_is_scored_by_the_metric_of_its_verdict(tiny, named, evaluate, expected):
    tiny |= {"methods": "hinge", "regimes": {"label_noise": 0.3, "imbalance": 10, "train_size": 100}}
    tiny |= {"validation": {}, "tuning": {"metric": named}, "evaluate": tiny["evaluate"] | evaluate}
    assert [group.selection.metric for group in make_plan(load_config(tiny)).groups] == expected


def test_tuning_under_attack_does_not_choose_the_weakest_eps(study, tiny):
    tiny |= {
        "seeds": 0,
        "train": {"steps": 100, "lr": 0.02},
        "methods": {"n-fgsm": {"tune": {"eps": [0.001, 0.1]}}},
    }
    # No model keeps any accuracy at the larger budget, so that one alone would leave a tie.
    tiny["evaluate"] |= {"threats": {"linf": [0.1, 0.6]}, "transfer": False}
    (chosen,) = study(tiny).tuning.query("chosen == 1").itertuples()
    assert (json.loads(chosen.settings), chosen.scored_by) == ({"eps": 0.1}, "robust_accuracy")


def test_only_noisy_conditions_are_validated_by_default(tiny):
    tiny |= {"methods": "hinge", "regimes": {"label_noise": 0.3, "train_size": [20, 100], "cross": True}}
    found = {
        (group.labels["label_noise"], group.labels["train_size"]): group.selection.split.examples
        for group in make_plan(load_config(tiny)).groups
        if group.selection
    }
    assert found == {(0.3, 1438): 288, (0.3, 100): 20}
    assert not any(group.selection for group in make_plan(load_config(tiny | {"validation": None})).groups)


def test_a_models_settings_are_swept_and_tuned(study, tiny):
    methods = {"hinge": {"sweep": {"model.width": [4, 12]}, "tune": {"model.depth": [1, 2]}}}
    run = study(tiny | {"methods": methods, "seeds": 0, "evaluate": {"threats": {}, "margins": []}})
    for width, chosen in zip((4, 12), run.tuning.query("chosen == 1").settings, strict=True):
        weights = [w for w in run.model(f"hinge model.width={width}").parameters() if w.ndim == 2]
        assert [len(w) for w in weights] == [width] * json.loads(chosen)["model.depth"] + [10]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"sweep": {"model.widht": [4]}}, r"methods\.hinge.*model mlp: unknown key 'widht'.*'width'"),
        ({"tune": {"model.width": [4, 0]}}, r"methods\.hinge: model mlp: width"),
        ({"model": "linear", "tune": {"model.width": [4, 8]}}, r"methods\.hinge: model: unknown key 'width'"),
    ],
)
def test_a_setting_that_the_model_lacks_is_refused(tiny, method, message):
    with pytest.raises(InputError, match=message):
        make_plan(load_config(tiny | {"methods": {"hinge": method}}))
