"""The regimes of a study on one data set."""

from pathlib import Path

import torch

from robustbench_lm.config import Regimes
from robustbench_lm.data import Dataset, Regime
from robustbench_lm.data.label_file import read_labels
from robustbench_lm.errors import InputError, located, unknown


def regimes_for(dataset: Dataset, wanted: Regimes, folder: Path, *, aside: int = 0) -> list[Regime]:
    """The clean, full-data cell first; then one for each noise and each size, or for each pair if crossed.

    `aside` examples are for validation, and no subset can have them.
    """
    full = len(dataset.train)
    with located("noise_train_size"):
        noisy_size = subset_size(dataset, wanted.noise_train_size or full, aside)
    with located("train_size"):
        counts = [subset_size(dataset, size, aside) for size in wanted.train_size]
    sizes = [size for size in dict.fromkeys([*counts, noisy_size]) if size < full]
    noises: list[dict] = [
        {"noise_type": "symmetric", "label_noise": rate} for rate in wanted.label_noise if rate
    ]
    if asymmetric := wanted.asymmetric_noise:
        with located("asymmetric_noise.map"):
            pairs = tuple(sorted((_class(dataset, a), _class(dataset, b)) for a, b in asymmetric.map.items()))
        noises += [
            {"noise_type": "asymmetric", "label_noise": r, "class_map": pairs} for r in asymmetric.rates if r
        ]
    if file := wanted.label_file:
        with located("label_file"):
            noises += [
                _from_file(dataset, folder / Path(file.path).expanduser(), name) for name in file.columns
            ]
    crossed = [Regime(n, **noise) for n in sizes if wanted.cross and n != noisy_size for noise in noises]
    return [Regime(full), *(Regime(noisy_size, **noise) for noise in noises), *map(Regime, sizes), *crossed]


def _from_file(dataset: Dataset, path: Path, column: str) -> dict:
    labels = read_labels(path, column, dataset.classes, len(dataset.train))
    rate = int((torch.from_numpy(labels) != dataset.train.y).sum()) / len(labels)
    return {"noise_type": f"file:{column}", "label_noise": rate, "labels": labels}


def subset_size(dataset: Dataset, size: float, aside: int) -> int:
    """A count or a fraction, as a count."""
    full, classes = len(dataset.train), len(dataset.classes)
    count = round(size * full) if size < 1 else int(size)
    if count > full:
        raise InputError(f"{count} is more than the {full} training examples")
    if full - aside < count < full:
        raise InputError(f"{count} is more than the {full - aside} examples that validation leaves")
    if count < classes:
        raise InputError(f"{size:g} leaves {count} examples, too few for {classes} classes")
    return count


def _class(dataset: Dataset, name: int | str) -> int:
    if str(name) in dataset.classes:
        return dataset.classes.index(str(name))
    if isinstance(name, int) and 0 <= name < len(dataset.classes):
        return name
    raise unknown("class", name, dataset.classes)
