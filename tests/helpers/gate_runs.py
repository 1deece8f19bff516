"""Seeded synthetic runs whose true answers are known."""

from dataclasses import replace
from uuid import uuid4

import numpy as np
import pandas as pd

from robustbench_lm import stats
from robustbench_lm.results.folder import Run
from robustbench_lm.results.schema import TRIAL, DatasetMetadata, Manifest, ProtocolMetadata, rows, table

EPS = 0.03


def margins(count=1000, seed=0):
    """Linf margins of a model with about 95% clean and 80% robust accuracy at EPS."""
    random = np.random.default_rng(seed)
    return np.where(random.random(count) < 0.05, 0.0, random.lognormal(np.log(0.06), 0.7, count))


def broken(margin, count):
    """The margins with the `count` narrowest robust examples moved inside EPS, and those examples' rows."""
    robust = np.flatnonzero(margin > EPS)
    places = np.sort(robust[np.argsort(margin[robust])[:count]])
    changed = margin.copy()
    changed[places] = EPS / 2
    return changed, places


def index_of(places):
    """Test-set indices differ from row numbers, so that mixing them up shows."""
    return 3 * np.asarray(places) + 7


def _manifest(kind, dataset, methods, seeds, count, config, fingerprint):
    metadata = DatasetMetadata(
        train=None,
        test="t" * 32,
        sample="s" * 32,
        examples=count,
        train_size=None,
        input_shape=[1, 28, 28],
        classes=list("0123456789"),
        eps_unit="pixel",
    )
    return Manifest(
        kind=kind,
        name="synthetic",
        command="run-bench",
        config=config,
        models=dict.fromkeys(methods, fingerprint),
        methods=methods,
        seeds=seeds,
        datasets={dataset: metadata},
        protocol=ProtocolMetadata(
            suite=["standard"], suite_fingerprint="f", threats={"linf": [EPS]}, margins=["linf"]
        ),
        versions={},
        device="cpu",
    )


def _results(trial, clean, robust, margin, count):
    common = trial | {"n": count, "status": "ok"}
    attacked = common | {"metric": "robust_accuracy", "norm": "linf", "eps": EPS}
    return [
        common | {"metric": "clean_accuracy", "value": clean},
        attacked | {"attack": "fgsm", "value": clean},
        attacked | {"attack": "worst_case", "value": robust},
        common | {"metric": "median_margin", "norm": "linf", "value": margin},
    ]


def _examples(trial, margin, label=None):
    label = np.arange(len(margin)) % 10 if label is None else label
    columns = {"index": index_of(np.arange(len(margin))), "label": label, "margin_upper": margin}
    columns |= {"prediction": np.where(margin > 0, label, (label + 1) % 10), "margin_estimate": margin * 0.9}
    return pd.DataFrame(trial | {"norm": "linf"} | columns)


def evaluation(margin, *, name="net", dataset="mnist", weights=None, label=None):
    """What `run-bench eval` writes for a model with these margins. Each is another model, unless `weights` agree."""
    trial = {"dataset": dataset, "model": name, "method": name, "seed": 0}
    figures = (margin > 0).mean(), (margin > EPS).mean(), stats.quantile(margin, 0.5)
    manifest = _manifest("eval", dataset, [name], [0], len(margin), {"model": name}, weights or uuid4().hex)
    results = table("results", _results(trial, *figures, len(margin)))
    return Run(manifest, results, table("examples", _examples(trial, margin, label)))


def trial(method="hinge", seed=0, noise=0.0):
    cell = {"dataset": "mnist", "model": "mlp", "label_noise": noise, "train_size": 4000}
    return cell | {"noise_type": "symmetric" if noise else "none", "method": method, "seed": seed}


def study(robust, *, clean=0.95, margin=0.06, methods=("hinge",), noisy=None, count=500, recipe="old"):
    """What `run-bench run` writes, given each seed's figures. `noisy` adds a cell that is not attacked."""
    seeds = list(range(len(robust)))
    clean, margin = (np.broadcast_to(values, len(seeds)) for values in (clean, margin))
    results, examples = [], []
    for method in methods:
        for seed in seeds:
            results += _results(trial(method, seed), clean[seed], robust[seed], margin[seed], count)
            holds = np.arange(count) < round(robust[seed] * count)
            examples.append(_examples(trial(method, seed), np.where(holds, np.inf, EPS)))
            if noisy is not None:
                results += _results(trial(method, seed, 0.5), noisy[seed], 0, 0, count)[:1]
    manifest = _manifest("run", "mnist", list(methods), seeds, count, {"recipe": recipe}, uuid4().hex)
    return Run(manifest, table("results", results), table("examples", pd.concat(examples)))


def with_manifest(run, **changes):
    return replace(run, manifest=run.manifest.model_copy(update=changes))


def with_protocol(run, **changes):
    return with_manifest(run, protocol=run.manifest.protocol.model_copy(update=changes))


def with_data(run, **changes):
    datasets = {name: metadata.model_copy(update=changes) for name, metadata in run.manifest.datasets.items()}
    return with_manifest(run, datasets=datasets)


def with_warning(run, sign, seed=0):
    first = {column: rows(run.results)[0][column] for column in TRIAL}
    warning = first | {
        "seed": seed if run.manifest.kind == "run" else 0,
        "sign": sign,
        "message": "The audit's sentence.",
        "norm": "linf",
        "eps": EPS,
    }
    return with_manifest(run, warnings=[*run.manifest.warnings, warning])


def without(run, query):
    """The run less the rows of its results that match."""
    return replace(run, results=run.results[~query(run.results).fillna(False).astype(bool)])


def finding(result, metric):
    return next(found for found in result.findings if found.metric.metric == metric)
