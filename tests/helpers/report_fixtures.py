"""Seeded, made-up runs with the shape of real ones. The later a method comes, the wider its margins."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from robustbench_lm.results.folder import Run, Samples
from robustbench_lm.results.schema import DatasetMetadata, Manifest, ProtocolMetadata, table

METHODS = ("plain", "masking", "wide")
HOSTILE = ("<script>alert(1)</script>", "=1+1", "a|b", "$x_1$", "_hidden \\frac{ & 100%")
THREATS = {"linf": [0.05, 0.1], "l2": [1.0, 2.0]}
EXAMPLES, TRAIN_SIZE = 200, 4000
CELLS = (("none", 0.0, TRAIN_SIZE), ("symmetric", 0.5, TRAIN_SIZE), ("none", 0.0, 100))


def make_run(
    methods: Sequence[str] = METHODS,
    *,
    seeds: Sequence[int] = (0, 1, 2),
    datasets: Sequence[str] = ("digits",),
    failed: Iterable[tuple[str, int]] = (),
    kind: str = "run",
    shape: tuple[int, ...] = (1, 8, 8),
    threats: dict[str, list[float]] = THREATS,
    certified: bool = False,
    extras: bool = True,
    lr: float = 0.002,
) -> Run:
    """A method called `masking` fools PGD in all seeds but 1, and is doubted.

    Without `extras`, only accuracy is measured.
    """
    rows: dict[str, list[Any]] = {name: [] for name in ("results", "examples", "history")}
    samples, warnings, failures, failed = [], [], [], set(failed)
    cells = [(None, None, None)] if kind == "eval" else CELLS if extras else CELLS[:1]
    for dataset, cell, method, seed in (
        (d, c, m, s) for d in datasets for c in cells for m in methods for s in seeds
    ):
        trial = dict(zip(("noise_type", "label_noise", "train_size"), cell, strict=True))
        trial |= {
            "dataset": dataset,
            "model": method if kind == "eval" else "mlp",
            "method": method,
            "seed": seed,
        }
        if (method, seed) in failed:
            rows["results"].append(trial | {"metric": "clean_accuracy", "status": "failed"})
            failures.append(trial | {"reason": "the loss became NaN at step 12"})
            continue
        rng = np.random.default_rng(zlib.crc32(repr(trial).encode()))
        rank = (METHODS if method in METHODS else list(methods)).index(method)
        strength = rank / max(2, len(methods) - 1)
        clean = 0.96 if cell == cells[0] else 0.7 + 0.15 * strength * (cell[0] != "none")
        figures = [{"metric": "clean_accuracy", "value": round(clean + rng.normal(0, 0.004), 3), "n": 1000}]
        if cell == cells[0]:
            figures += _attack(trial, rng, strength, threats, certified, rows["examples"])
            if method == "masking":
                message = "PGD leaves 30 points more accuracy than the worst case."
                for eps in threats.get("linf", ()) if seed != 1 else ():
                    warnings.append(
                        trial | {"sign": "masked-gradients", "message": message, "norm": "linf", "eps": eps}
                    )
                message = f"For the linf margins, no gradient predicts the outputs (cosine 0.{seed + 1}0)."
                warnings.append(
                    trial | {"sign": "unreliable-gradients", "message": message, "norm": "linf", "eps": None}
                )
            if extras:
                figures += _measures(rng, strength)
                samples += [Samples(trial, _arrays(rng, strength, shape))] * (seed == seeds[0])
        if extras and kind == "run":
            figures += [{"metric": "train_seconds", "value": 4 + 6 * strength + rng.random()}]
            figures += [{"metric": "train_steps", "value": 600}]
            figures += [{"metric": "memorised_noise", "value": 0.3 - 0.2 * strength}] * (cell[0] != "none")
            for step in range(60, 601, 60):
                fall = np.exp(-step / (100 + 100 * strength))
                rows["history"].append(
                    trial
                    | {"step": step, "loss": 2 * fall + 0.02, "train_accuracy": clean - fall / 2}
                    | {"wrong_label_accuracy": None if cell[0] == "none" else 0.3 * (1 - fall)}
                )
        rows["results"] += [trial | figure | {"status": "ok"} for figure in figures]
    metadata = {"train": "a" * 32, "test": "b" * 32, "sample": "c" * 32, "examples": EXAMPLES}
    metadata |= {"train_size": TRAIN_SIZE, "input_shape": shape, "classes": [str(i) for i in range(10)]}
    manifest = Manifest(
        kind=kind,
        name="made-up",
        command="run-bench made-up.yaml",
        config={
            "train": {"lr": lr},
            "methods": {method: {"loss": "hinge", "train": {}} for method in methods},
        },
        methods=list(methods),
        seeds=list(seeds),
        datasets={
            name: DatasetMetadata(**metadata, eps_unit="pixel values scaled to [0, 1]") for name in datasets
        },
        protocol=ProtocolMetadata(
            suite=["textbook"], suite_fingerprint="d" * 32, threats=threats, margins=["l2"] * extras
        ),
        versions={"torch": "2.11"},
        device="cpu",
        notes=["Validation labels are as noisy as the training labels."],
        warnings=warnings,
        failures=failures,
    )
    return Run(manifest, samples=samples, **{name: table(name, found) for name, found in rows.items()})


@cache
def hostile_run() -> Run:
    """Eleven methods with awkward names, a sweep and failures."""
    failed = [("=1+1", 1), *(("a|b", seed) for seed in range(3))]
    run = make_run(
        [*METHODS, *HOSTILE, "long" * 20, "swept m=1", "swept m=4"], failed=failed, shape=(3, 32, 32)
    )
    return replace(run, samples=run.samples[2:5])


def edited(run: Run, **changes: Any) -> Run:
    """The run with other fields in its manifest."""
    return replace(run, manifest=run.manifest.model_copy(update=changes))


def with_values(run: Run, query: str, **values: Sequence[float] | float) -> Run:
    """The run with each named method's values, by seed, in the results that `query` selects."""
    results = run.results.copy()
    for method, by_seed in values.items():
        results.loc[results.query(f"({query}) and method == '{method}'").index, "value"] = by_seed
    return replace(run, results=results)


def _attack(trial, rng, strength, threats, certified, examples):
    figures, masking = [], trial["method"] == "masking"
    for norm, budgets in threats.items():
        scale = (0.09 if norm == "linf" else 1.3) * (1 + 0.8 * strength)
        upper = rng.gamma(6, scale / 6, EXAMPLES) * (rng.random(EXAMPLES) > 0.04)
        upper[:2] = np.inf
        estimate = upper * rng.lognormal(1.5 * masking, 0.25, EXAMPLES)
        lower = np.minimum(upper, 3 * scale) / 2 if certified else np.full(EXAMPLES, np.nan)
        for i in range(EXAMPLES):
            margins = {"margin_upper": upper[i], "margin_estimate": estimate[i], "margin_lower": lower[i]}
            examples.append(
                trial
                | {"norm": norm, "index": i, "label": i % 10, "prediction": (i + (upper[i] == 0)) % 10}
                | margins
            )
        for eps in budgets:
            where = {"norm": norm, "eps": eps, "n": EXAMPLES}
            slack = {"fgsm": 1.4, "pgd": 1.03} | ({"cw": 1.05} if norm == "l2" else {})
            slack = {name: value + (masking and norm == "linf") for name, value in slack.items()}
            for attack, factor in (slack | {"logit-gap": 1.01, "worst_case": 1.0}).items():
                value = (upper * factor > eps).mean()
                figures.append(where | {"metric": "robust_accuracy", "attack": attack, "value": value})
            figures += [where | {"metric": "certified_accuracy", "value": (lower > eps).mean()}] * certified
        if norm == "l2":
            figures.append(
                {"metric": "median_margin", "norm": norm, "value": np.median(upper), "n": EXAMPLES}
            )
    return figures


def _measures(rng, strength):
    values = {"angular_margin": 10 + 20 * strength, "intra_class_angle": 30 - 10 * strength}
    values |= {"inter_class_angle": 70.0, "verification_accuracy": 0.93, "verification_auc": 0.97}
    figures = [{"metric": name, "value": value * rng.normal(1, 0.005)} for name, value in values.items()]
    for depth, layer in enumerate(("input", "hidden1", "hidden2")):
        value = (1 + strength) * (1 + depth) * rng.normal(0.1, 0.003)
        figures.append({"metric": "normalised_layer_margin", "norm": "l2", "layer": layer, "value": value})
    return figures


def _arrays(rng, strength, shape):
    labels = np.arange(500) % 10
    angles = labels * 2 * np.pi / 10
    features = 0.7 * np.stack([np.cos(angles), np.sin(angles)], 1) + rng.normal(
        0, 0.1 - 0.06 * strength, (500, 2)
    )
    arrays = {"features": features.astype(np.float32), "feature_labels": labels}
    for norm in THREATS:
        clean = rng.random((6, *shape), dtype=np.float32)
        found = {
            "clean": clean,
            "witness": (clean + rng.normal(0, 0.05, clean.shape)).clip(0, 1).astype(np.float32),
        }
        found |= {"index": np.arange(6), "label": np.arange(6), "witness_prediction": np.arange(6) + 1}
        arrays |= {f"{norm}/{name}": values for name, values in found.items()}
    return arrays
