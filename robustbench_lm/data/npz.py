"""Examples from a NumPy archive, or from an array with a `labels.npy` beside it."""

import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from robustbench_lm.data.examples import Examples, Layout, Part, merged_spellings, numbered
from robustbench_lm.data.split import as_labels, as_tensor
from robustbench_lm.errors import InputError, describe

#: In the layout of CIFAR-10-C, each .npy file holds the test set at so many severities, one after the other.
LABELS, SEVERITIES = "labels.npy", 5
_PAIRS = (("x", "y"), ("images", "labels"))
_PATTERNS = {
    "train": ("{}_train", "train_{}"),
    "test": ("{}_test", "test_{}", "{}_val", "val_{}"),
    "whole": ("{}", "{}_train", "train_{}"),
}


def read_archive(path: Path, part: Part, shape: tuple[int, ...] | None = None) -> Examples | None:
    """That part of the archive, or None if it has no such part. Inputs already of `shape` stay as they are."""
    if (arrays := (_beside_labels if path.suffix.lower() == ".npy" else _arrays)(path, part)) is None:
        return None
    stored, y = arrays
    arranged = stored if stored.shape[1:] == shape else _channels_first(stored)
    x = as_tensor(arranged, "the inputs")
    if x.ndim < 2 or x.numel() == 0:
        raise InputError(f"expected inputs of shape [examples, ...] and got {tuple(x.shape)}")
    what = "example" if part == "whole" else f"{part} example"
    if x.is_floating_point() and not (finite := x.flatten(1).isfinite().all(1)).all():
        raise InputError(f"{what} {int((~finite).nonzero()[0])} holds NaN or infinity")
    if y.dtype.kind in "US":
        as_labels(torch.zeros(y.shape), len(x))
        labels = y.astype(str).ravel().tolist()
    else:
        labels = list(map(str, as_labels(y, len(x)).tolist()))
    layout: Layout = "without channels" if stored.ndim == 3 else "with channels last"
    return Examples(
        x,
        *numbered(labels),
        lambda row: f"{what} {row}",
        merged_spellings(labels),
        None if arranged is stored else layout,
    )


def _beside_labels(path: Path, part: str) -> tuple[np.ndarray, np.ndarray] | None:
    if part != "whole":
        return None
    labels, x = labels_beside(path), _array(path)
    # Some copies of that layout list the labels once for all severities.
    return x, np.tile(labels, SEVERITIES) if x.shape[:1] == (SEVERITIES * len(labels),) else labels


def labels_beside(path: Path) -> np.ndarray:
    if not path.with_name(LABELS).is_file():
        raise InputError(f"an .npy file needs its labels in a {LABELS} beside it")
    return np.atleast_1d(_array(path.with_name(LABELS)))


def _array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path.name} cannot be read as a plain array: {describe(error)}") from None


def _arrays(path: Path, part: str) -> tuple[np.ndarray, np.ndarray] | None:
    try:
        with np.load(path, allow_pickle=False) as archive:
            names = {name.lower(): name for name in archive.files}
            found = {kind: pair for kind in _PATTERNS if (pair := _pair(names, kind))}
            if part in found and (part != "train" or "test" in found):
                return archive[found[part][0]], archive[found[part][1]]
    except FileNotFoundError:
        raise InputError("no such file") from None
    except MemoryError:
        raise InputError("its arrays do not fit in memory; a folder of images is streamed") from None
    except (OSError, ValueError, TypeError, EOFError, BadZipFile, zlib.error):
        raise InputError(
            "not an .npz archive of plain arrays. Arrays of Python objects are refused, as they are pickled."
        ) from None
    if part == "whole":
        raise InputError(
            f"expected arrays x and y, or x_train, y_train, x_test and y_test; found {', '.join(names)}"
        )
    return None


def _pair(names: dict[str, str], part: str) -> list[str] | None:
    pairs = ([pattern.format(name) for name in pair] for pattern in _PATTERNS[part] for pair in _PAIRS)
    return next(([names[name] for name in pair] for pair in pairs if set(pair) <= set(names)), None)


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] not in (1, 3) and x.shape[1] >= x.shape[3]:
        return x.transpose(0, 3, 1, 2)
    return x
