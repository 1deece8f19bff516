"""Clean inputs beside the closest misclassified points that were found."""

import io
import math
from dataclasses import dataclass, replace

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Exhibit, Gallery
from robustbench_lm.report.plots.canvas import Canvas, as_pdf, label, row_label, text_width
from robustbench_lm.report.view import Cell
from robustbench_lm.threat import NORMS, get_norm

_MOST_EXAMPLES, _MOST_COLUMNS = 4, 12
_LONGEST_SIDE = 96
#: Uncompressed bytes of pictures in a whole report. Noise hardly compresses, and the page must stay small.
_BUDGET = 900_000


@dataclass(frozen=True)
class _Triple:
    images: tuple[Image.Image, ...]
    change: str
    distance: str
    columns: tuple[str, ...] = ()


def galleries(canvas: Canvas, cell: Cell) -> list[Gallery]:
    view, found = canvas.view, []
    for norm in NORMS:
        rows = {method: _triples(canvas, cell, method, norm) for method in view.methods(cell)}
        if not (rows := {method: triples for method, triples in rows.items() if triples}):
            continue
        exhibits = tuple(
            (
                method,
                tuple(Exhibit(tuple(map(_png, t.images)), t.change, t.distance, t.columns) for t in triples),
            )
            for method, triples in rows.items()
        )
        tight = norm in view.manifest.protocol.margins
        title = f"{wording.norm_name(norm)} adversarial examples" + ", found at the budgets tried" * (
            not tight
        )
        found.append(
            (not tight, Gallery(canvas.name(cell, "witnesses", norm), title, exhibits, _sheet(rows)))
        )
    return [gallery for _, gallery in sorted(found, key=lambda pair: pair[0])]


def _triples(canvas: Canvas, cell: Cell, method: str, norm: str) -> list[_Triple]:
    view, triples = canvas.view, []
    arrays = view.samples(cell, method)
    if f"{norm}/clean" not in arrays:
        return []
    classes, (low, high) = view.manifest.datasets[cell.dataset].classes, view.manifest.protocol.bounds
    fields = [arrays[f"{norm}/{name}"] for name in ("clean", "witness", "label", "witness_prediction")]
    for clean, adversarial, truth, prediction in zip(*fields, strict=True):
        change = adversarial.astype(float) - clean
        if truth == prediction or not change.any() or not np.isfinite(change).all():
            continue
        pictures = [_as_picture((values - low) / (high - low)) for values in (clean, adversarial)]
        images = (*map(_image, pictures), _image(_tinted(_as_picture(change / np.abs(change).max()))))
        distance = np.linalg.norm(change.ravel(), get_norm(norm).p)
        names = [label(classes[i] if i < len(classes) else str(i)) for i in (truth, prediction)]
        triple = _Triple(images, " → ".join(names), f"{wording.norm_name(norm)} {distance:.3g}")
        if table := view.manifest.datasets[cell.dataset].table:
            lines = [
                f"{label(name)}: {label(a)} → {label(b)}" for name, a, b in table.changes(clean, adversarial)
            ]
            more = [f"and {len(lines) - _MOST_COLUMNS} more columns"] * (len(lines) > _MOST_COLUMNS)
            triple = replace(triple, images=(), columns=(*lines[:_MOST_COLUMNS], *more))
        triples.append(triple)
        cost = sum(len(image.tobytes()) for image in images) * len(view.run.samples) * _norms_shown(arrays)
        if len(triples) >= min(_MOST_EXAMPLES, _BUDGET // cost):
            break
    return triples


def _as_picture(values: np.ndarray) -> np.ndarray:
    """[H, W] or [H, W, 3]. Whatever is not an image is laid out in a square, row by row."""
    if values.ndim == 3:
        return values.transpose(1, 2, 0) if len(values) == 3 else values.mean(0)
    if values.ndim == 2:
        return values
    width = math.ceil(math.sqrt(values.size))
    return np.pad(values.ravel(), (0, -values.size % width)).reshape(-1, width)


def _tinted(change: np.ndarray) -> np.ndarray:
    """Changes from -1 to 1 as colours: blue to red for one channel, around mid-grey for three."""
    shifted = (change + 1) / 2
    return shifted if change.ndim == 3 else colormaps["RdBu_r"](shifted)[..., :3]


def _image(picture: np.ndarray) -> Image.Image:
    image = Image.fromarray((255 * picture.clip(0, 1)).round().astype(np.uint8))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return image


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def _sheet(rows: dict[str, list[_Triple]]) -> bytes:
    """The gallery as one figure for a paper. Lengths are in inches."""
    lines = [line for triples in rows.values() for triple in triples for line in triple.columns]
    side = max(0.45, *(0.115 * len(triple.columns) for triples in rows.values() for triple in triples))
    pitch_x, pitch_y = max(1.5, text_width(lines) if lines else 0), side + 0.27
    left = text_width(map(row_label, rows)) + 0.2
    width, height = left + pitch_x * max(map(len, rows.values())), pitch_y * len(rows)
    figure = Figure(figsize=(width, height))
    ax = figure.add_axes((0, 0, 1, 1))
    ax.set_axis_off()
    for row, (method, triples) in enumerate(rows.items()):
        top = height - row * pitch_y - 0.04
        ax.text(left - 0.1, top - side / 2, row_label(method), ha="right", va="center")
        for column, triple in enumerate(triples):
            x = left + column * pitch_x
            caption = f"{triple.change}, {triple.distance}"
            if triple.columns:
                ax.text(x, top, "\n".join([caption, *triple.columns]), va="top", fontsize=6.5)
                continue
            strip = np.hstack([np.asarray(image.convert("RGB")) for image in triple.images])
            ax.imshow(strip, extent=(x, x + 3 * side, top - side, top), interpolation="none", aspect="auto")
            ax.text(x + 1.5 * side, top - side - 0.04, caption, ha="center", va="top", fontsize=6.5)
    ax.set(xlim=(0, width), ylim=(0, height))
    return as_pdf(figure)


def _norms_shown(arrays: dict[str, np.ndarray]) -> int:
    return max(2, sum(f"{norm}/clean" in arrays for norm in NORMS))
