"""An LFW-style list of image pairs."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from robustbench_lm.data.images import read_image
from robustbench_lm.errors import InputError, describe, located

FOLDS = 10


@dataclass(frozen=True)
class Pairs:
    """Row numbers of two examples [P], whether they show the same class, and each pair's fold."""

    first: Tensor
    second: Tensor
    same: Tensor
    fold: Tensor


def read_pairs(file: Path, folder: Path, shape: tuple[int, ...]) -> tuple[Tensor, Pairs]:
    """The images as uint8 [N, *shape], and the pairs among them.

    A line is `name i j` for one person or `name i other j` for two, and means `folder/name/name_000i.*`.
    A first line `FOLDS PAIRS` makes folds of consecutive lines; without it, lines are dealt to ten folds.
    """
    with located(file):
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError("pairs of images need a data set of grey or colour images")
        try:
            text = file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(describe(error)) from None
        lines = [
            (n, words)
            for n, line in enumerate(text.splitlines(), 1)
            if (words := line.replace(",", " ").split())
        ]
        header = lines.pop(0)[1] if lines and len(lines[0][1]) < 3 else []
        rows: dict[Path, int] = {}
        pairs = []
        for number, words in lines:
            with located(f"line {number}"):
                if len(words) not in (3, 4):
                    raise InputError("expected `name i j` or `name i other j`")
                people = [words[:2], words[2:] if len(words) == 4 else words[::2]]
                paths = [_image_path(folder, *person) for person in people]
                pairs.append(
                    [*(rows.setdefault(path, len(rows)) for path in paths), people[0][0] == people[1][0]]
                )
        if len({same for *_, same in pairs}) < 2 or len(pairs) < 2 * FOLDS:
            raise InputError(f"needs at least {2 * FOLDS} pairs, some matching and some not")
        first, second, same = torch.tensor(pairs).T
        fold = torch.arange(len(pairs)) % FOLDS
        if len(header) == 2 and header[0].isdecimal() and int(header[0]) > 1:
            fold = torch.arange(len(pairs)) * int(header[0]) // len(pairs)
        return torch.stack([read_image(path, shape) for path in rows]), Pairs(
            first, second, same.bool(), fold
        )


def _image_path(folder: Path, name: str, number: str) -> Path:
    if not number.isdecimal():
        raise InputError(f"{number!r} is not an image number")
    stem, person = f"{name}_{int(number):04d}", folder / name
    found = [path for path in sorted(person.iterdir()) if path.stem == stem] if person.is_dir() else []
    if not found:
        raise InputError(f"there is no image {person / stem}.*")
    return found[0]
