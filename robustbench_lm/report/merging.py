"""Several runs as one, where that is honest."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from robustbench_lm import protocol, tables
from robustbench_lm.errors import NotComparableError
from robustbench_lm.report import wording
from robustbench_lm.report.provenance import MERGED, origins
from robustbench_lm.runfolder import Manifest, Run, table
from robustbench_lm.tables import FIGURE, TRIAL, Row

#: These differ between two runs of one trial, without either being wrong.
_COSTS = ("train_seconds", "peak_memory_mb")


def merge(runs: Sequence[Run], *, command: str) -> Run:
    """The union of the runs' trials. A trial that several hold counts once, and the first baseline stays."""
    for first, second in itertools.combinations(runs, 2):
        if reasons := _obstacles(first, second):
            names = " and ".join(str(run.folder or run.manifest.name) for run in (first, second))
            raise NotComparableError("\n- ".join([f"{names} cannot be merged:", *reasons]))
    return Run(
        _manifest(runs, command),
        results=_union(runs, "results", TRIAL + FIGURE),
        examples=_union(runs, "examples", [*TRIAL, "norm", "index"]),
        history=_union(runs, "history", [*TRIAL, "step"]),
        tuning=_union(runs, "tuning", [*tables.GROUP, "settings"]),
        samples=[samples for run in runs for samples in run.samples],
    )


def _obstacles(first: Run, second: Run) -> list[str]:
    a, b = first.manifest, second.manifest
    if a.kind != b.kind:
        return ["One was written by `run-bench run`, and the other by `run-bench eval`."]
    reasons = list(protocol.differences(a, b))
    for name, facts in a.datasets.items():
        if name in b.datasets and facts.train != b.datasets[name].train and a.kind == "run":
            reasons.append(f"The training data of {name} differs in its fingerprint.")
    clashes = _recipe_differences if a.kind == "run" else _repeated_models
    reasons = reasons or list(dict.fromkeys(clashes(first, second)))
    return reasons or list(itertools.islice(_conflicts(first, second), 1))


def _origins(run: Run) -> list[dict[str, Any]]:
    """Each source of the run's results, with the [dataset, model, method] that it trained."""
    groups = run.results[["dataset", "model", "method"]].drop_duplicates()
    trained = [list(row.values()) for row in tables.rows(groups)]
    return [{"trained": trained} | origin for origin in origins(run.manifest)]


def _recipe_differences(first: Run, second: Run) -> Iterator[str]:
    """One name must mean one thing, or a mean over seeds would mix two recipes."""
    ours, theirs = (
        {tables.key(row, tables.GROUP): row["settings"] for row in tables.rows(run.tuning) if row["chosen"]}
        for run in (first, second)
    )
    for group, settings in ours.items():
        if theirs.get(group, settings) != settings:
            yield f"Tuning chose differently for {group[-1]}: {settings} against {theirs[group]}."
    for a, b in itertools.product(_origins(first), _origins(second)):
        for dataset, model, method in a["trained"]:
            if not any(names[:2] == [dataset, model] for names in b["trained"]):
                continue
            shared = method if [dataset, model, method] in b["trained"] else None
            one, other = (_recipe(origin["config"], model, shared) for origin in (a, b))
            for part in (part for part in one if part in other):
                yield from _unequal(part, one[part], other[part])


def _recipe(config: Mapping[str, Any], model: str, method: str | None) -> dict[str, Any]:
    """What a resolved config says about how this model is trained with this method."""
    recipe = {"validation": config.get("validation")}
    recipe |= {f"model.{model}": choice for choice in config.get("model", ()) if choice["name"] == model}
    if own := config.get("methods", {}).get(method):
        recipe[f"methods.{method}"] = own | {"train": config.get("train", {}) | own.get("train", {})}
        if own.get("tune"):
            recipe["tuning"] = config.get("tuning")
    return recipe


def _repeated_models(first: Run, second: Run) -> Iterator[str]:
    """An evaluated model has one row. Two attack seeds are not two trainings, to be averaged."""
    ours, theirs = (
        {tables.key(row, ("dataset", "method")): row["seed"] for row in tables.rows(run.results)}
        for run in (first, second)
    )
    for (dataset, name), seed in ours.items():
        if (other := theirs.get((dataset, name), seed)) != seed:
            yield f"Both hold a model called {name}, attacked with different seeds: {seed} against {other}."


def _unequal(path: str, a: Any, b: Any) -> Iterator[str]:
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        for key in {**a, **b}:
            yield from _unequal(f"{path}.{key}", a.get(key), b.get(key))
    elif a != b:
        one, other = ("unset" if value is None else value for value in (a, b))
        yield f"The setting {path} differs: {one} against {other}."


def _conflicts(first: Run, second: Run) -> Iterator[str]:
    known = {tables.key(row, TRIAL + FIGURE): row for row in tables.rows(first.results)}
    for row in tables.rows(second.results):
        other = known.get(tables.key(row, TRIAL + FIGURE))
        if other and row["metric"] not in _COSTS and _outcome(other) != _outcome(row):
            where = ", ".join(f"{column} {row[column]}" for column in TRIAL if row[column] is not None)
            figure = " ".join(str(part) for part in tables.key(row, FIGURE) if part is not None)
            outcomes = f"{_outcome(other)} against {_outcome(row)}"
            yield f"One trial ({where}) has two results for {figure}: {outcomes}."


def _outcome(row: Row) -> object:
    return row["value"] if row["status"] == "ok" else row["status"]


def _union(runs: Sequence[Run], name: str, identity: list[str]) -> pd.DataFrame:
    frames = [frame for run in runs if len(frame := getattr(run, name))]
    return table(name, pd.concat(frames).drop_duplicates(identity) if frames else ())


def _manifest(runs: Sequence[Run], command: str) -> Manifest:
    manifests = [run.manifest for run in runs]
    packages = _distinct(name for found in manifests for name in found.versions)
    return manifests[0].model_copy(
        update={
            "name": wording.listed(_distinct(found.name for found in manifests)),
            "command": command,
            "config": {MERGED: _distinct(origin for run in runs for origin in _origins(run))},
            "methods": _distinct(method for found in manifests for method in found.methods),
            "seeds": sorted({seed for found in manifests for seed in found.seeds}),
            "datasets": {name: facts for found in manifests for name, facts in found.datasets.items()},
            "versions": {
                name: " and ".join(_distinct(m.versions[name] for m in manifests if name in m.versions))
                for name in packages
            },
            "device": "; ".join(_distinct(found.device for found in manifests)),
            "notes": _distinct(note for found in manifests for note in found.notes),
            "warnings": _distinct(warning for found in manifests for warning in found.warnings),
            "failures": _distinct(failure for found in manifests for failure in found.failures),
        }
    )


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())
