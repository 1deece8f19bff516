"""Several runs as one, where that is honest."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from robustbench_lm.errors import NotComparableError
from robustbench_lm.migration.pairs import comparable
from robustbench_lm.report import wording
from robustbench_lm.report.provenance import MERGED, origins
from robustbench_lm.results import schema
from robustbench_lm.results.comparability import differences
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import METRIC, TRIAL, AttackMetadata, Manifest, Row, Subject, table
from robustbench_lm.results.tables import pack_training_examples
from robustbench_lm.store import content_key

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
        results=_union(runs, "results", TRIAL + METRIC),
        examples=_union(runs, "examples", [*TRIAL, "threat", "index"]),
        history=_union(runs, "history", [*TRIAL, "step"]),
        tuning=_union(runs, "tuning", [*schema.GROUP, "settings"]),
        unfinished=next(filter(None, (run.unfinished for run in runs)), None),
        samples=[samples for run in runs for samples in run.samples],
        packed_training_examples=pack_training_examples(_training_examples(runs)),
    )


def _training_examples(runs: Sequence[Run]) -> Iterator[tuple[Row, pd.DataFrame]]:
    for names, rows in _union(runs, "training_examples", [*TRIAL, "index"]).groupby(TRIAL, sort=False):
        yield dict(zip(TRIAL, names, strict=True)), rows


def _obstacles(first: Run, second: Run) -> list[str]:
    a, b = (run.manifest for run in comparable(first, second))
    if a.kind != b.kind:
        return ["One was written by `run-bench run`, and the other by `run-bench eval`."]
    found = differences(a, b, ("first", "second"))
    reasons = found.data + found.attacks + found.stronger
    for name, metadata in a.datasets.items():
        if name in b.datasets and metadata.train != b.datasets[name].train and a.kind == "run":
            reasons.append(f"The training data of {name} differs in its fingerprint.")
    clashes = _recipe_differences if a.kind == "run" else _repeated_models
    reasons = reasons or list(dict.fromkeys(clashes(first, second)))
    return reasons or list(itertools.islice(_conflicts(first, second), 1))


def _origins(run: Run) -> list[dict[str, Any]]:
    """Each source of the run's results, with the [dataset, model, method] that it trained."""
    groups = run.results[["dataset", "model", "method"]].drop_duplicates()
    trained = [list(row.values()) for row in schema.rows(groups)]
    return [{"trained": trained} | origin for origin in origins(run.manifest)]


def _recipe_differences(first: Run, second: Run) -> Iterator[str]:
    """Yield the settings in which a method or model of one name differs between the runs."""
    ours, theirs = (
        {schema.key(row, schema.GROUP): row["settings"] for row in schema.rows(run.tuning) if row["chosen"]}
        for run in (first, second)
    )
    for group, settings in ours.items():
        if theirs.get(group, settings) != settings:
            yield f"Tuning chose differently for {group[-1]}: {settings} against {theirs[group]}."
    if _validated_under_noise(first) | _validated_under_noise(second) == {True, False}:
        yield "Under label noise, one holds out validation examples and the other does not."
    for a, b in itertools.product(_origins(first), _origins(second)):
        for dataset, model, method in a["trained"]:
            if not any(names[:2] == [dataset, model] for names in b["trained"]):
                continue
            shared = method if [dataset, model, method] in b["trained"] else None
            one, other = (_recipe(origin["config"], model, shared) for origin in (a, b))
            for part in (part for part in one if part in other):
                yield from _unequal(part, one[part], other[part])


def _validated_under_noise(run: Run) -> set[bool]:
    """Whether the run's noisy trials had validation examples. Empty if it has none."""
    noisy = run.results.query("label_noise > 0 and status == 'ok'")
    return {"selected_accuracy" in set(noisy["metric"])} if len(noisy) else set()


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
    """Yield the models that both evals attacked with different seeds, which must not be averaged."""
    ours, theirs = (
        {schema.key(row, ("dataset", "method")): row["seed"] for row in schema.rows(run.results)}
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
    known = {schema.key(row, TRIAL + METRIC): row for row in schema.rows(first.results)}
    for row in schema.rows(second.results):
        other = known.get(schema.key(row, TRIAL + METRIC))
        if other and row["metric"] not in _COSTS and _outcome(other) != _outcome(row):
            where = ", ".join(f"{column} {row[column]}" for column in TRIAL if row[column] is not None)
            metric = " ".join(str(part) for part in schema.key(row, METRIC) if part is not None)
            outcomes = f"{_outcome(other)} against {_outcome(row)}"
            yield f"One trial ({where}) has two results for {metric}: {outcomes}."


def _outcome(row: Row) -> object:
    return row["value"] if row["status"] == "ok" else row["status"]


def _union(runs: Sequence[Run], name: str, identity: list[str]) -> pd.DataFrame:
    frames = [frame for run in runs if len(frame := getattr(run, name))]
    return table(name, pd.concat(frames).drop_duplicates(identity) if frames else ())


def _manifest(runs: Sequence[Run], command: str) -> Manifest:
    manifests = [run.manifest for run in runs]
    packages = _distinct(name for found in manifests for name in found.versions)
    return (
        manifests[0]
        .model_copy(
            update={
                "name": wording.listed(_distinct(found.name for found in manifests)),
                "command": command,
                "config": {MERGED: _distinct(origin for run in runs for origin in _origins(run))},
                "methods": _distinct(method for found in manifests for method in found.methods),
                "seeds": sorted({seed for found in manifests for seed in found.seeds}),
                "datasets": {
                    name: metadata for found in manifests for name, metadata in found.datasets.items()
                },
                "versions": {
                    name: " and ".join(_distinct(m.versions[name] for m in manifests if name in m.versions))
                    for name in packages
                },
                "protocol": manifests[0].protocol.model_copy(update={"attacks": _attacks(manifests)}),
                "models": {},
                "loaded": {
                    method: sorted({seed for other in manifests for seed in other.loaded.get(method, ())})
                    for found in manifests
                    for method in found.loaded
                },
                "format": min(found.format for found in manifests),
                "subject": Subject(kind="merged", key=content_key(sorted(str(run.folder) for run in runs))),
                "remarks": {
                    method: _distinct(text for other in manifests for text in other.remarks.get(method, ()))
                    for found in manifests
                    for method in found.remarks
                },
                "commits": {},
                "descriptions": {
                    name: text for found in manifests for name, text in found.descriptions.items()
                },
                "directions": {name: sign for found in manifests for name, sign in found.directions.items()},
                "device": "; ".join(_distinct(found.device for found in manifests)),
                "notes": _distinct(note for found in manifests for note in found.notes),
                "warnings": _distinct(warning for found in manifests for warning in found.warnings),
                "failures": _distinct(failure for found in manifests for failure in found.failures),
            }
        )
        .without_paths()
    )


def _attacks(manifests: Sequence[Manifest]) -> list[AttackMetadata] | None:
    """The first run's attacks, each replaced by that of a run in which it ran."""
    listed = [entry for found in manifests for entry in found.protocol.attacks or ()]
    if any(found.protocol.attacks is None for found in manifests):
        return None
    return list(({e.name: e for e in listed} | {e.name: e for e in listed if e.ran}).values())


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())
