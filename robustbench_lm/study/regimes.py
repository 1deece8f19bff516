"""Turn the `regimes` of a config into the conditions of one data set."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from robustbench_lm.config import Regimes, ValidationSettings
from robustbench_lm.data import Dataset, Regime
from robustbench_lm.data.examples import class_number
from robustbench_lm.data.label_file import read_labels
from robustbench_lm.data.matrix_file import read_matrix
from robustbench_lm.data.regimes import LEFT_OUT, draw, relabelled
from robustbench_lm.errors import InputError, located, unknown
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.plugins import with_dependencies
from robustbench_lm.registry import component, components


@dataclass(frozen=True)
class _Wanted:
    """One entry of the config: its `key` there, and the registered regime that it stands for."""

    key: str
    regime: str
    settings: dict[str, Any]
    noise_type: str | None = None


def regimes_for(
    dataset: Dataset, wanted: Regimes, folder: Path, notes: list[str], *, aside: int = 0
) -> list[Regime]:
    """List the conditions: the clean, full-data one, then each noise and each size, or each pair if crossed.

    `aside` examples are for validation, and no subset can have them. Remarks on the conditions are added to `notes`.
    """
    full = len(dataset.train)
    with located("noise_train_size"):
        noisy_size = subset_size(dataset, wanted.noise_train_size or full, aside)
    with located("train_size"):
        counts = [subset_size(dataset, size, aside) for size in wanted.train_size]
    sizes = [size for size in dict.fromkeys([*counts, noisy_size]) if size < full]
    noises: dict[tuple[str, float], Regime] = {}
    for entry in (*_shorthands(dataset, wanted, folder, notes), *_registered(wanted)):
        with located(entry.key):
            noise = _resolve(entry, dataset)
            if noises.setdefault((noise.noise_type, noise.label_noise), noise) is not noise:
                raise InputError(f"two conditions would both be {noise.noise_type} at {noise.label_noise:g}")
    noisy = [replace(noise, train_size=noisy_size) for noise in noises.values()]
    crossed = [
        replace(noise, train_size=n) for n in sizes if wanted.cross and n != noisy_size for noise in noisy
    ]
    return [Regime(full), *noisy, *map(Regime, sizes), *crossed]


def _shorthands(dataset: Dataset, wanted: Regimes, folder: Path, notes: list[str]) -> Iterator[_Wanted]:
    """Read the config's keys for the built-in regimes. A rate of 0 or a ratio of 1 is the main condition."""
    yield from (_Wanted("label_noise", "symmetric", {"rate": rate}) for rate in wanted.label_noise if rate)
    if asymmetric := wanted.asymmetric_noise:
        with located("asymmetric_noise.map"):
            pairs = _class_map(dataset, asymmetric.map)
        for rate in filter(None, asymmetric.rates):
            yield _Wanted("asymmetric_noise", "asymmetric", {"rate": rate, "class_map": pairs})
    if file := wanted.label_file:
        path = folder / Path(file.path).expanduser()
        for column in file.columns:
            with located("label_file"):
                labels, found = read_labels(path, column, dataset.classes, dataset.train.y.numpy())
            notes += found
            yield _Wanted("label_file", "file", {"labels": labels}, f"file:{column}")
    yield from (
        _Wanted("instance_noise", "instance", {"rate": rate}) for rate in wanted.instance_noise if rate
    )
    for source in wanted.transition_noise:
        path = folder / Path(source.path).expanduser()
        with located(key := f"transition_noise: {path}"):
            matrix = read_matrix(path, dataset.classes)
        name = f"transition:{path.stem}" if len(wanted.transition_noise) > 1 else None
        yield _Wanted(key, "transition", {"matrix": matrix}, name)
    yield from (
        _Wanted("imbalance", "imbalance", {"ratio": ratio}) for ratio in wanted.imbalance if ratio > 1
    )


def _registered(wanted: Regimes) -> Iterator[_Wanted]:
    """Each value under a regime's name is a condition: its settings, or the value of its first setting alone."""
    for name, given in wanted.registered.items():
        if name not in (known := components("regime")):
            own = [other for other, found in known.items() if not found.built_in]
            raise unknown("key", name, {*Regimes.model_fields, *own} - {"registered"})
        first = next(iter(known[name].schema.model_fields), "value")
        for value in given if isinstance(given, list | tuple) else [given]:
            settings = dict(value or {}) if isinstance(value, Mapping | None) else {first: value}
            yield _Wanted(name, name, settings)


def _resolve(entry: _Wanted, dataset: Dataset) -> Regime:
    """Check the settings, and name the condition: by its rate, or else by the share of labels that it changes."""
    train, classes = dataset.train, len(dataset.classes)
    spec, everything = component("regime", entry.regime).resolve(entry.settings), torch.arange(len(train))
    spec = with_dependencies(spec, lambda _: [relabelled(spec, train, everything, classes, 0, "label noise")])
    rate = spec.settings.get("rate")
    if not isinstance(rate, float | int):
        given = relabelled(spec, train, everything, classes, 0, "label noise")
        kept = given != LEFT_OUT
        rate = int((given != train.y)[kept].sum()) / max(1, int(kept.sum()))
    shown = {
        key: f"{value:g}" if isinstance(value, float) else without_absolute_paths(str(value))
        for key in entry.settings
        if key != "rate" and isinstance(value := spec.settings.get(key), float | int | str)
    }
    parts = shown.values() if len(spec.settings) == 1 else map("=".join, shown.items())
    name = ":".join(filter(None, (entry.regime, ",".join(parts))))
    return Regime(len(train), entry.noise_type or name, float(rate), spec)


def _class_map(dataset: Dataset, given: Mapping[int | str, int | str]) -> tuple[tuple[int, int], ...]:
    pairs = sorted(
        (class_number(a, dataset.classes), class_number(b, dataset.classes)) for a, b in given.items()
    )
    if len(dict(pairs)) < len(pairs):
        raise InputError("one class is mapped twice, under two names")
    return tuple(pairs)


def checked_size(
    dataset: Dataset, regime: Regime, validation: ValidationSettings | None, seeds: Iterable[int]
) -> int:
    """Count the examples that a condition keeps. Refuses one that is not what its name says, or that loses a class."""
    if regime.spec is None:
        return regime.train_size
    y, drawn = dataset.train.y, partial(draw, dataset.train, len(dataset.classes), regime)
    rows, given = drawn(None, 0)[0]
    name = f"{regime.noise_type} noise of {regime.label_noise:g}" if regime.label_noise else regime.noise_type
    if len(rows) == regime.train_size and given.equal(y[rows]) and regime.spec.name != "file":
        cause = "; the map must send a class that has examples to another class"
        raise InputError(
            f"{name} changes none of the {len(rows):,} labels{cause * (regime.spec.name == 'asymmetric')}"
        )
    for seed in seeds if len(rows) < regime.train_size else ():
        if lost := set(y.tolist()) - set(y[drawn(validation, seed)[0].rows].tolist()):
            raise InputError(
                f"{name} leaves no example of the class {dataset.classes[max(lost)]!r}, "
                f"from a training set of {regime.train_size:,}{' less its validation part' * bool(validation)}"
            )
    return len(rows)


def subset_size(dataset: Dataset, size: float, aside: int) -> int:
    """Convert a count or a fraction of the training split to a count, and check it."""
    full, classes = len(dataset.train), len(dataset.classes)
    count = round(size * full) if size < 1 else int(size)
    if count > full:
        raise InputError(f"{count} is more than the {full} training examples")
    if full - aside < count < full:
        raise InputError(f"{count} is more than the {full - aside} examples that validation leaves")
    if count < classes:
        raise InputError(f"{size:g} leaves {count} examples, too few for {classes} classes")
    return count
