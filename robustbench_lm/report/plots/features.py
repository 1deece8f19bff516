"""Where each class lies in a model's feature space."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import INK, Canvas, label, text_width
from robustbench_lm.report.view import Condition

MOST_CLASSES = 10
_MOST_POINTS = 600
_SIDE = 2.3


def projections(canvas: Canvas, condition: Condition) -> list[Chart]:
    view, charts = canvas.view, []
    classes = view.manifest.datasets[condition.dataset].classes
    found = {
        m: s.arrays
        for m in view.methods(condition)
        if (s := view.samples(condition, m)) and "features" in s.arrays
    }
    # One scale for all, so that methods can be compared by eye.
    extents = (
        np.abs(np.nan_to_num(arrays["features"], posinf=0, neginf=0)).max(initial=0)
        for arrays in found.values()
    )
    reach = 1.08 * float(max(extents, default=0)) or 1.0
    for method, arrays in found.items():
        points, labels = arrays["features"], arrays["feature_labels"]
        shown = np.unique(labels)[:MOST_CLASSES]
        kept = np.flatnonzero(np.isin(labels, shown) & np.isfinite(points).all(1))
        if not len(kept):
            continue
        kept = kept[:: -(-len(kept) // _MOST_POINTS)]
        points, labels = points[kept], labels[kept]
        ax = Figure(figsize=(_SIDE, _SIDE)).add_axes((0.02, 0.02, 0.96, 0.96))
        ax.set_axis_off()
        colours = np.array(sns.color_palette("colorblind", MOST_CLASSES))[np.searchsorted(shown, labels)]
        ax.scatter(
            points[:, 0],
            points[:, 1],
            c=colours,
            s=7 if len(points) > 300 else 13,
            linewidth=0,
            alpha=0.75,
            rasterized=True,
        )
        # Named in place, so that nobody has to tell ten colours apart.
        names = {n: label(classes[n] if n < len(classes) else str(n), 12) for n in np.unique(labels)}
        centres = np.array([np.median(points[labels == number], axis=0) for number in names])
        for name, centre, place in zip(
            names.values(), centres, _apart(centres, names.values(), reach), strict=True
        ):
            box = {"boxstyle": "round,pad=0.12", "facecolor": "white", "alpha": 0.8, "linewidth": 0}
            ax.plot(*zip(centre, place, strict=True), color=INK, linewidth=0.5)
            ax.text(place[0], place[1], name, ha="center", va="center", fontsize=7, weight="bold", bbox=box)
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach))
        chart = canvas.finish(ax, canvas.name(condition, "features", method), method)
        charts.append(replace(chart, methods=(method,), named=True))
    return charts


def _apart(centres: np.ndarray, names: Iterable[str], reach: float) -> np.ndarray:
    """A place for each name: the nearest above or below its centre at which it covers no other, nor the edge."""
    per_inch = 2 * reach / _SIDE
    halves, height = np.array([text_width([name]) + 0.06 for name in names]) * per_inch / 2, 0.15 * per_inch
    places = np.stack([centres[:, 0].clip(halves - reach, reach - halves), centres[:, 1]], 1)
    for at, (x, y) in enumerate(places):
        beside = places[:at, 1][abs(places[:at, 0] - x) < halves[:at] + halves[at]]
        tried = (y + step * height / 3 for step in sorted(range(-45, 46), key=abs))
        places[at, 1] = next(
            (t for t in tried if abs(t) < reach - height / 2 and (abs(beside - t) >= height).all()), y
        )
    return places
