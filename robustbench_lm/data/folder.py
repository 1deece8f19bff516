"""Image files, in a subfolder for each class or as a table lists them. Only the files' names are kept in memory."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from robustbench_lm.data.examples import Examples, Part, merged_spellings, numbered
from robustbench_lm.data.images import SUFFIXES, ImageFormat, measure_image, read_image
from robustbench_lm.data.stream import Stream
from robustbench_lm.errors import InputError

PARTS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}
_LITTER = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}
#: Up to this many images are checked for damage at the start. In a larger folder it shows when they are read.
_CHECKED = 10_000
_CACHE_BYTES = 2**24
_LONGEST_KEPT_SIDE = 640
_PHOTO_SIDE = 224
#: Files with more pixels than this take longer to decode than a thread takes to start.
_THREADED_PIXELS = 128 * 128


@dataclass(frozen=True)
class _Images:
    root: Path
    files: np.ndarray  # paths under `root`, as bytes: a third of the memory that strings take
    shape: tuple[int, ...]
    image_format: ImageFormat
    threads: int
    cache: dict[int, Tensor] = field(default_factory=dict)
    thread_safe: ClassVar[bool] = True

    def path(self, row: int) -> Path:
        return self.root / os.fsdecode(self.files[row])

    def name(self, row: int) -> str:
        return self.files[row].decode(errors="replace").replace(os.sep, "/")

    def read(self, rows: Sequence[int]) -> list[Tensor]:
        if self.threads == 1:
            return [self._image(row) for row in rows]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(self._image, rows))

    def _image(self, row: int) -> Tensor:
        if row in self.cache:
            return self.cache[row]
        image = read_image(self.path(row), self.shape, self.image_format.fit)
        # Batches are shuffled, so keeping the first to come hits as often as any other rule would.
        if len(self.cache) * (image.nbytes + 1024) < _CACHE_BYTES:
            self.cache[row] = image
        return image

    @cached_property
    def _treatment(self) -> bytes:
        return repr((self.shape, self.image_format.fit)).encode()

    def digest(self, row: int) -> bytes:
        try:
            return hashlib.sha256(self._treatment + self.path(row).read_bytes()).digest()
        except OSError as error:
            raise InputError(f"cannot read the image {self.path(row)}: {error.strerror}") from None


def read_folder(folder: Path, part: Part, image_format: ImageFormat) -> Examples | None:
    """That part of the folder, or None if it has no such part."""
    root = _part_folder(folder, part)
    if root is None:
        return None
    files, skipped = _list_images(root)
    if not files:
        raise InputError(f"{root} has no images in subfolders; expected one subfolder for each class")
    classes, names = numbered(list(files))
    y = classes.repeat_interleave(torch.tensor([len(found) for found in files.values()]))
    examples = _examples(root, np.concatenate(list(files.values())), y, names, image_format)
    notes = [*merged_spellings(files), *examples.notes]
    if skipped:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common(5))
        notes.append(f"Left out of {root.name}, as not images in a class's folder: {kinds}.")
    return replace(examples, notes=tuple(notes))


def read_listed(
    root: Path, files: Sequence[str], labels: Sequence[str], image_format: ImageFormat
) -> Examples:
    """The images at these paths under `root`, with their labels."""
    examples = _examples(root, np.array(list(map(os.fsencode, files))), *numbered(labels), image_format)
    return replace(examples, notes=(*merged_spellings(labels), *examples.notes))


def _examples(
    root: Path, listed: np.ndarray, y: Tensor, names: tuple[str, ...], image_format: ImageFormat
) -> Examples:
    thorough = len(listed) <= _CHECKED
    shapes = Counter(measure_image(root / os.fsdecode(file), thorough=thorough) for file in listed)
    shape = (image_format.channels or max(shapes)[0], *(image_format.size or _usual_size(shapes)))
    large = any(height * width > _THREADED_PIXELS for _, height, width in shapes)
    images = _Images(root, listed, shape, image_format, min(8, os.cpu_count() or 1) if large else 1)
    notes = []
    if resized := sum(count for found, count in shapes.items() if found[1:] != shape[1:] or image_format.fit):
        how = "as the model prescribes" if image_format.fit else "at the centre"
        notes.append(
            f"{resized:,} of {len(y):,} images in {root.resolve().name} are scaled and cropped {how}, "
            f"to {shape[1]} x {shape[2]} pixels."
        )
    stream = Stream(images, torch.arange(len(y)))
    return Examples(
        stream, y, names, lambda row: str(images.path(row)), notes=tuple(notes), name_of=images.name
    )


def _visible(names: Sequence[str]) -> list[str]:
    return sorted(name for name in names if name[0] != "." and name.casefold() not in _LITTER)


def _walk(folder: Path) -> Iterator[tuple[str, list[str], list[str]]]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot list {error.filename}: {error.strerror}")

    for place, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = _visible(folders)
        yield place, folders, _visible(files)


def _part_folder(folder: Path, part: Part) -> Path | None:
    """Find the subfolder of that part. One called `test` that holds no folders is a class, and no part."""
    inner = {name.casefold(): folder / name for name in next(_walk(folder))[1]}
    found = {}
    for kind, names in PARTS.items():
        if places := [inner[name] for name in names if name in inner and next(_walk(inner[name]))[1]]:
            found[kind] = places[0]
    if len(found) == len(PARTS):
        return found.get(part)
    return next(iter(found.values()), folder) if part == "whole" else None


def _list_images(root: Path) -> tuple[dict[str, np.ndarray], Counter[str]]:
    """Each class's files in a fixed order, and a count of the other files by suffix."""
    _, classes, loose = next(_walk(root))
    files, skipped = {}, Counter(Path(name).suffix.lower() or name for name in loose)
    for name in classes:
        found = []
        for place, _, inside in _walk(root / name):
            within = Path(place).relative_to(root)
            for file in inside:
                if (suffix := Path(file).suffix.lower()) in SUFFIXES:
                    found.append(os.fsencode(within / file))
                else:
                    skipped[suffix or file] += 1
        if found:
            files[name] = np.array(found)
    return files, skipped


def _usual_size(shapes: Counter[tuple[int, int, int]]) -> tuple[int, int]:
    """The size that most images have, or else a square of the median shorter side."""
    sizes: Counter[tuple[int, int]] = Counter()
    for (_, height, width), count in shapes.items():
        sizes[height, width] += count
    size, count = sizes.most_common(1)[0]
    if 2 * count > sizes.total() and max(size) <= _LONGEST_KEPT_SIDE:
        return size
    side = min(_PHOTO_SIDE, median_low(map(min, sizes.elements())))
    return side, side
