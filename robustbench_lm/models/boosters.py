"""XGBoost's and LightGBM's own files and boosters, as estimators in the style of scikit-learn."""

import json
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from robustbench_lm.errors import InputError, missing_extra

SUFFIXES = (".json", ".ubj", ".txt", ".model", ".bst", ".xgb", ".lgb")
_TWO_CLASSES = ("binary", "reg:logistic", "cross_entropy")


def load_booster(path: Path) -> Any:
    """The model in a file that `save_model` wrote, as its library would load it."""
    content = path.read_bytes()
    name = "lightgbm" if content.startswith(b"tree") else "xgboost"
    # Both libraries may abort the process on a file that is cut short, or is not theirs.
    if not (
        b"end of trees" in content if name == "lightgbm" else b"learner" in content or content[:4] == b"binf"
    ):
        raise InputError(f"{path} is damaged, or not a model that `save_model` of XGBoost or LightGBM wrote")
    library = _library(name)
    try:
        if name == "lightgbm":
            return library.Booster(model_str=content.decode().replace("\r\n", "\n"))
        booster = library.Booster(model_file=bytearray(content))
        if "classifier" not in (booster.attr("scikit_learn") or ""):
            return booster
        classifier = library.XGBClassifier()  # which stops at the best iteration, as a booster does not
        classifier.load_model(bytearray(content))
        return classifier
    except Exception as error:
        raise InputError(f"{path}: {name} cannot load it: {str(error).splitlines()[0][:200]}") from None


def _library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError:
        raise missing_extra(f"A model of {name}", "trees", name) from None


def _library_of(model: Any) -> str | None:
    """Which library's booster it is, if it is one."""
    names = (kind.__module__.partition(".")[0] for kind in type(model).__mro__ if kind.__name__ == "Booster")
    return next((name for name in names if name in ("xgboost", "lightgbm")), None)


def as_estimator(model: Any) -> Any:
    """A booster behind scikit-learn's methods. Any other model stays as it is."""
    return _Booster(model) if _library_of(model) else model


class _Booster:
    def __init__(self, booster: Any) -> None:
        self.booster, self.library = booster, _library_of(booster)
        if self.library == "xgboost":
            self.objective = json.loads(booster.save_config())["learner"]["objective"]["name"]
            names, self.n_features_in_ = booster.feature_names, booster.num_features()
        else:
            self.objective = booster.dump_model(1).get("objective", "none").split()[0]
            names, self.n_features_in_ = booster.feature_name(), booster.num_feature()
        if not self.objective.startswith((*_TWO_CLASSES, "multi")):
            raise InputError(f"the booster's objective is {self.objective}, so it is no classifier")
        self.feature_names_in_ = names or ()

    def predict_proba(self, rows: Any) -> np.ndarray:
        if self.library == "lightgbm":
            p = self.booster.predict(rows)
        else:
            raw = self.objective in ("multi:softmax", "binary:logitraw", "binary:hinge")
            matrix = _library("xgboost").DMatrix(rows, enable_categorical=True)
            p = self.booster.predict(matrix, output_margin=raw).astype(np.float64)
            p = p if not raw else expit(p) if p.ndim == 1 else softmax(p, 1)
        return np.column_stack([1 - p, p]) if p.ndim == 1 else p

    def predict(self, rows: Any) -> np.ndarray:
        return self.predict_proba(rows).argmax(1)


def category_columns(model: Any) -> dict[str, list[Any]]:
    """The columns that a booster, or an estimator around one, must get as `category`, with the categories it stores."""
    model = getattr(model, "best_estimator_", model)
    booster = model.get_booster() if hasattr(model, "get_booster") else getattr(model, "booster_", model)
    if _library_of(booster) == "xgboost" and booster.feature_names and "c" in (booster.feature_types or ()):
        trees = json.loads(booster.save_raw("json"))["learner"]["gradient_booster"]
        stored = trees.get("model", {}).get("cats", {}).get("enc") or [{}] * booster.num_features()
        columns = zip(booster.feature_names, booster.feature_types, stored, strict=True)
        return {name: stored_categories(held) for name, kind, held in columns if kind == "c"}
    if _library_of(booster) == "lightgbm" and (stored := booster.pandas_categorical):
        given = booster.params.get("categorical_column") or booster.params.get("categorical_feature") or ()
        names = [booster.feature_name()[at] if isinstance(at, int) else at for at in given]
        # It does not say which list is whose where a column was ordered, or integers were declared categorical.
        return dict(zip(names, stored, strict=True)) if len(names) == len(stored) else {}
    return {}


def stored_categories(held: dict[str, Any]) -> list[Any]:
    """XGBoost holds numbers, or text as bytes with their offsets. It cuts text short that is not ASCII."""
    values = held.get("values", [])
    if "offsets" not in held:
        return list(values)
    if not all(0 <= value < 128 for value in values):
        return []
    return [bytes(values[start:end]).decode() for start, end in pairwise(held["offsets"])]


def needs_categories(model: Any) -> bool:
    """Whether it refuses text, and takes the same as `category`."""
    return type(getattr(model, "best_estimator_", model)).__module__.partition(".")[0] in (
        "xgboost",
        "lightgbm",
    )
