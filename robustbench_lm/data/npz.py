"""Test examples from a NumPy archive."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from robustbench_lm.data.dataset import Split, as_split
from robustbench_lm.errors import InputError, located
from robustbench_lm.threat import Bounds


def read_npz(path: Path, bounds: Bounds = (0.0, 1.0)) -> Split:
    """`x_test` and `y_test`, or else `x` and `y`, with images turned channels first."""
    with located(path):
        try:
            with np.load(path, allow_pickle=False) as archive:
                names = {name.lower(): name for name in archive.files}
                pair = next((p for p in (("x_test", "y_test"), ("x", "y")) if set(p) <= set(names)), ())
                arrays = [archive[names[name]] for name in pair]
        except FileNotFoundError:
            raise InputError("no such file") from None
        except (OSError, ValueError, TypeError, EOFError, BadZipFile):
            raise InputError("not an .npz archive of plain numeric arrays") from None
        if not arrays:
            raise InputError(f"expected arrays x and y, or x_test and y_test; found {', '.join(names)}")
        return as_split(_channels_first(arrays[0]), arrays[1], bounds)


def _channels_first(x: np.ndarray) -> np.ndarray:
    if x.ndim == 3:
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in (1, 3, 4) and x.shape[1] > 4:
        return x.transpose(0, 3, 1, 2)
    return x
