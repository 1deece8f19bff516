"""Clean inputs beside the closest misclassified points that were found."""

import io
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Exhibit, Gallery
from robustbench_lm.report.breakdown import detailed_measure, example_name
from robustbench_lm.report.plots.canvas import Canvas, as_pdf, label, row_label, text_width
from robustbench_lm.report.view import Condition, RunView
from robustbench_lm.results.schema import ThreatMetadata
from robustbench_lm.threat import NORMS, format_eps, get_norm

#: The figure for a paper has room for so many of a row's changed columns.
_MOST_COLUMNS = 40
#: How many examples of a model are shown, and at how many pixels at most: if it is alone, and among others.
_ALONE, _AMONG_OTHERS = (6, 224), (2, 96)


def galleries(canvas: Canvas, condition: Condition) -> list[Gallery]:
    view, found = canvas.view, []
    count, side = _ALONE if len(view.run.samples) == 1 else _AMONG_OTHERS
    threats, first = (
        {*view.manifest.protocol.threats, *view.manifest.protocol.margins},
        detailed_measure(view, condition).threat,
    )
    for norm in sorted(threats, key=lambda name: (name != first, view.place(name))):
        rows = {
            m: tuple(islice(_exhibits(view, condition, m, norm, side), count))
            for m in view.methods(condition)
        }
        if rows := {method: exhibits for method, exhibits in rows.items() if exhibits}:
            name, title = (
                canvas.name(condition, "witnesses", norm),
                wording.sentence_case(wording.attacks_name(view, norm)),
            )
            found.append(Gallery(name, title, tuple(rows.items()), _sheet(rows)))
    return found


def _exhibits(view: RunView, condition: Condition, method: str, norm: str, side: int) -> Iterator[Exhibit]:
    """Yield the examples that were kept for pictures, those within a budget first."""
    samples = view.samples(condition, method)
    if not samples or f"{norm}/clean" not in samples.arrays:
        return
    names = ("clean", "witness", "index", "label", "witness_prediction")
    budgets = sorted(view.manifest.protocol.threats.get(norm, ()))
    frame, found = view.examples(condition, method, norm).get(samples.trial["seed"]), []
    for clean, adversarial, index, truth, prediction in zip(
        *(samples.arrays[f"{norm}/{n}"] for n in names), strict=True
    ):
        change = adversarial.astype(float) - clean
        if truth == prediction or not change.any() or not np.isfinite(change).all():
            continue
        name = f"test example {index}"
        distance = float(np.linalg.norm(change.ravel(), get_norm(norm).p)) if norm in NORMS else math.nan
        if frame is not None and len(rows := frame[frame["index"] == index]):
            # The referee's distance decides the accuracy, and the rounded picture's may fall across a budget.
            name, distance = example_name(index, rows["name"].iloc[0]), rows["margin_upper"].iloc[0]
        exhibit = Exhibit(
            name,
            view.class_name(condition, truth),
            view.class_name(condition, prediction),
            f"{wording.size_name(view, norm)} {wording.distance(view, norm, distance)}",
            _budget(distance, budgets, view.threat(norm)),
            over_budget=distance > max(budgets, default=math.inf),
        )
        found.append((exhibit, clean, adversarial))
    for exhibit, clean, adversarial in sorted(found, key=lambda parts: parts[0].over_budget):
        yield _illustrated(view, condition, exhibit, clean, adversarial, side)


def _budget(distance: float, budgets: list[float], threat: ThreatMetadata) -> str:
    if not budgets:
        return "no budget was set"
    exceeded = [eps for eps in budgets if distance > eps]
    if len(exceeded) < len(budgets):
        smaller = f", but over {format_eps(exceeded[-1])}" if exceeded else ""
        return f"within the budget {threat.level(budgets[len(exceeded)])}{smaller}"
    largest = budgets[-1]
    times = f", {distance / largest:.1f}{wording.TIMES} as far" if distance >= 1.05 * largest > 0 else ""
    return f"over the budget {threat.level(largest)}{times}"


def _illustrated(
    view: RunView,
    condition: Condition,
    exhibit: Exhibit,
    clean: np.ndarray,
    adversarial: np.ndarray,
    side: int,
) -> Exhibit:
    if table := view.manifest.datasets[condition.dataset].table:
        changes = table.changes(clean.tolist(), adversarial.tolist())
        lines = [f"{label(name)}: {label(a)} → {label(b)}" for name, a, b in changes]
        return replace(exhibit, columns=tuple(lines))
    (low, high), change = view.manifest.protocol.bounds, adversarial.astype(float) - clean
    if not math.isfinite(high - low):
        low, high = min(clean.min(), adversarial.min()), max(clean.max(), adversarial.max())
    pictures = [_as_picture((values - low) / (high - low)) for values in (clean, adversarial)]
    pictures.append(_tinted(_as_picture(change / np.abs(change).max())))
    # Grey is no change, so the largest one gets half of the scale.
    times = wording.number(
        "factor", (high - low) / np.abs(change).max() / (2 if pictures[0].ndim == 3 else 1)
    )
    captions = (
        f"Clean: {exhibit.truth}",
        f"Changed: {exhibit.prediction}",
        f"Difference {wording.TIMES}{times}",
    )
    return replace(exhibit, images=tuple(_png(picture, side) for picture in pictures), captions=captions)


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


def _png(picture: np.ndarray, side: int) -> bytes:
    image, file = Image.fromarray((255 * picture.clip(0, 1)).round().astype(np.uint8)), io.BytesIO()
    image.thumbnail((side, side))
    image.save(file, "PNG")
    return file.getvalue()


def _sheet(by_method: dict[str, tuple[Exhibit, ...]]) -> bytes:
    """The gallery as one figure for a paper, two examples to a row. Lengths are in inches."""
    rows = [
        (m, found[start : start + 2]) for m, found in by_method.items() for start in range(0, len(found), 2)
    ]
    side = max(
        0.85, *(0.115 * min(len(exhibit.columns), _MOST_COLUMNS + 1) for _, pair in rows for exhibit in pair)
    )
    left, pitch_x, pitch_y = text_width(map(row_label, by_method)) + 0.2, 3.0, side + 0.4
    width, height = left + 2 * pitch_x, pitch_y * len(rows)
    figure = Figure(figsize=(width, height))
    ax = figure.add_axes((0, 0, 1, 1))
    ax.set_axis_off()
    for row, (method, pair) in enumerate(rows):
        top = height - row * pitch_y - 0.3
        ax.text(left - 0.1, top - side / 2, row_label(method), ha="right", va="center")
        for column, exhibit in enumerate(pair):
            x = left + column * pitch_x
            caption = (
                f"{label(exhibit.truth)} → {label(exhibit.prediction)}\n{exhibit.distance}, {exhibit.budget}"
            )
            ax.text(x, top + 0.03, caption, va="bottom", fontsize=6)
            if exhibit.columns:
                more = [f"and {len(rest)} more"] if (rest := exhibit.columns[_MOST_COLUMNS:]) else []
                ax.text(
                    x,
                    top - 0.03,
                    "\n".join([*exhibit.columns[:_MOST_COLUMNS], *more]),
                    va="top",
                    fontsize=6.5,
                )
                continue
            strip = np.hstack(
                [np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) for png in exhibit.images]
            )
            ax.imshow(strip, extent=(x, x + 3 * side, top - side, top), interpolation="none", aspect="auto")
    ax.set(xlim=(0, width), ylim=(0, height))
    return as_pdf(figure)
