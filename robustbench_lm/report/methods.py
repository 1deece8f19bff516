"""What each method is: its loss in a line, its settings, and what tuning tried and chose."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Listing
from robustbench_lm.report.provenance import origins
from robustbench_lm.report.view import Condition, RunView, Scope
from robustbench_lm.results import schema
from robustbench_lm.results.schema import NORM_THREATS, Row
from robustbench_lm.threat import NORMS, format_eps

LOSSES = {
    "cross-entropy": "The usual softmax loss.",
    "hinge": "A linear SVM's loss on the outputs, one class against the rest.",
    "l2-svm": "The squared hinge loss, one class against the rest.",
    "l-softmax": "Cross-entropy that demands an angular margin between the classes' features.",
    "cosface": "Cross-entropy on cosines, with a margin taken from the true class's cosine.",
    "arcface": "Cross-entropy on cosines, with a margin added to the true class's angle.",
    "large-margin": "Pushes each example's estimated distance to the decision boundary up to gamma.",
    "cross-lipschitz": "Cross-entropy with a penalty on the input gradients of logit differences.",
    "adversarial": "Adversarial training: cross-entropy on examples that PGD has perturbed.",
    "n-fgsm": "Cheap adversarial training: cross-entropy after strong noise and one FGSM step.",
    "box-margin": "Cross-entropy of the margin that is left at the worst point within ε, to first order.",
    "trades": "Cross-entropy with a penalty on how far an attack can move the predictions.",
    "mart": "Adversarial training that gives more weight to examples that the model gets wrong.",
    "awp": "Adversarial training in which the weights are perturbed as well as the inputs.",
    "ldam": "Cross-entropy on cosines, with wider margins for rarer classes.",
    "logit-adjusted": "Cross-entropy on logits to which the log of each class's frequency is added.",
    "mma": "Cross-entropy at each example's closest point on the decision boundary.",
    "gaussian-augmentation": "Cross-entropy on inputs with Gaussian noise, for a model that will be smoothed.",
    "gce": "Generalised cross-entropy, which gives less weight to labels that the model doubts.",
    "sce": "Cross-entropy plus its reverse, which is bounded on wrong labels.",
    "nce-rce": "Normalised plus reverse cross-entropy, both bounded on wrong labels.",
    "elr": "Cross-entropy that holds the model to its early predictions.",
    "co-teaching": "Two nets, each trained on the examples that the other finds easiest.",
    "mixup": "Cross-entropy on blends of two examples and of their labels.",
    "label-smoothing": "Cross-entropy with part of each label spread over all classes.",
}
_SETTINGS = {"lr": "learning rate", "eps": "ε", "ce_weight": "cross-entropy weight"}
_SCORES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "robust_accuracy": "accuracy under attack",
    "median_margin": "median margin",
}


def descriptions(view: RunView) -> list[Listing]:
    """A line for each method, with the settings that set it apart from others of its loss."""
    recipes, rows = _recipes(view), []
    settings = {method: _settings(view, method, recipe) for method, recipe in recipes.items()}
    for method, recipe in recipes.items():
        loss = recipe.get("loss", "")
        text = view.manifest.descriptions.get(loss) or LOSSES.get(loss) or f"The loss {loss}."
        text = text if loss else "Trained elsewhere, and loaded."
        text += "".join(f" It {remark}." for remark in view.manifest.remarks.get(view.original[method], ()))
        alike = [
            settings[other] for other in recipes if other != method and recipes[other].get("loss") == loss
        ]
        threat = ("norm", "eps") if "eps" in settings[method] else ()
        own = {
            k: v
            for k, v in settings[method].items()
            if k in threat or not (loss and alike) or any(o.get(k) != v for o in alike)
        }
        rows.append((method, text, _spelt(own)))
    tuned_on = _tuned_on(view, view.scopes[0].main) if view.scopes else ""
    key = f"Tuned settings are those chosen for clean labels and all data{tuned_on}." * (
        len(view.scopes) == 1
    )
    header = ("Method", "What it is", "Settings")
    return [Listing("", header, tuple(rows), key * (not view.run.tuning.empty))] if rows else []


def chosen_settings(view: RunView, condition: Condition, method: str) -> str | None:
    return next(
        (row["settings"] for row in _candidates(view, condition).get(method, ()) if row["chosen"]), None
    )


def tuning(view: RunView, scope: Scope) -> list[Listing]:
    """For each training set, the settings that each method was given; then each method's candidates."""
    metric = origins(view.manifest)[0]["config"].get("tuning", {}).get("metric", "accuracy")
    chosen: list[Listing] = []
    tried: dict[str, dict[str, dict[Condition, str]]] = defaultdict(lambda: defaultdict(dict))
    for condition in scope.conditions:
        # Format 1 has no `scored_by`. It tuned a condition that is not attacked for accuracy.
        scored = metric if view.measures(condition, metric) else "accuracy"
        rows = []
        for method, candidates in _candidates(view, condition).items():
            for row in candidates:
                scored = row["scored_by"] or scored
                settings, score = _spelt(_parsed(row["settings"])) or "defaults", _score(scored, row)
                tried[method][settings][condition] = "✓ " * bool(row["chosen"]) + score
                rows += [(method, settings, score, str(len(candidates)))] * bool(row["chosen"])
        if rows:
            title = f"Chosen for {wording.regime_name(scope, condition)}{_tuned_on(view, condition)}"
            header = ("Method", "Settings", f"Validation {_SCORES.get(scored, scored)}", "Candidates")
            chosen.append(Listing(title, header, tuple(rows), folded=bool(chosen)))
    for method, settings_tried in tried.items():
        conditions = [
            condition
            for condition in scope.conditions
            if any(condition in found for found in settings_tried.values())
        ]
        names = (wording.sentence_case(wording.regime_name(scope, condition)) for condition in conditions)
        scores = tuple(
            (text, *(s.get(condition, "not tried") for condition in conditions))
            for text, s in settings_tried.items()
        )
        key = "Validation scores. ✓ marks the candidate that was chosen."
        chosen.append(Listing(f"Every candidate of {method}", ("Settings", *names), scores, key, folded=True))
    return chosen


def _tuned_on(view: RunView, condition: Condition) -> str:
    """Say so if the candidates were trained on fewer examples than the condition has."""
    most = origins(view.manifest)[0]["config"].get("tuning", {}).get("train_size") or math.inf
    most = round(most * (view.manifest.datasets[condition.dataset].train_size or 0)) if most < 1 else most
    return f", by trainings on only {most:,.0f} examples" if most < (condition.train_size or 0) else ""


def setting_name(key: str) -> str:
    key = key.removeprefix("train.")
    return _SETTINGS.get(key, key.replace("_", " ").replace(".", " "))


def _recipes(view: RunView) -> dict[str, Mapping[str, Any]]:
    known = {
        m: r for origin in origins(view.manifest) for m, r in origin["config"].get("methods", {}).items()
    }
    return {name: known[method] for method, name in view.shown.items() if method in known}


def _settings(view: RunView, method: str, recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a method was trained with in the main condition, other than those that all methods share."""
    if "loss" not in recipe:
        return {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in recipe.items()}
    own = {k: v for k, v in recipe.items() if k not in ("loss", "train", "tune", "regimes", "model")}
    own |= {f"train.{key}": value for key, value in recipe.get("train", {}).items()}
    if isinstance(model := recipe.get("model"), dict):
        own |= {f"model.{key}": value for key, value in model.items() if key != "name"}
    chosen = [own | dict(_parsed(chosen_settings(view, scope.main, method))) for scope in view.scopes]
    found = {
        k: v if all(other.get(k) == v for other in chosen) else "tuned" for c in chosen for k, v in c.items()
    }
    return {key: value for key, value in found.items() if value is not None}


def _candidates(view: RunView, condition: Condition) -> dict[str, list[Row]]:
    tuned, found = view.run.tuning, defaultdict(list)
    rows = schema.rows(
        tuned[(tuned["dataset"] == condition.dataset) & (tuned["train_size"] == condition.train_size)]
    )
    for where, method, row in view.located(rows):
        if where == condition:
            found[method].append(row)
    return {method: found[method] for method in view.all_methods if method in found}


def _score(metric: str, row: Row) -> str:
    if row["score"] is None:
        return "failed"
    return wording.amount("clean_accuracy" if metric == "accuracy" else metric, row["score"])


def _parsed(text: str | None) -> Mapping[str, Any]:
    try:
        settings = json.loads(text or "{}")
    except json.JSONDecodeError:
        settings = text
    return settings if isinstance(settings, dict) else {"settings": settings}


def _spelt(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{setting_name(key)}\xa0=\xa0{_value(value)}" for key, value in settings.items())


def _value(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return format_eps(value)
    if isinstance(value, list):
        return " + ".join(map(_value, value))
    if isinstance(value, dict):
        return f"({_spelt(value)})"
    return NORM_THREATS[value].title if value in NORMS else str(value)
