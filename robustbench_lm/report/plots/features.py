"""Where each class lies in a model's feature space."""

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, label
from robustbench_lm.report.view import Cell

MOST_CLASSES = 10
_MOST_POINTS = 600
_SIDE = 2.3


def projections(canvas: Canvas, cell: Cell) -> list[Chart]:
    view, charts = canvas.view, []
    classes = view.manifest.datasets[cell.dataset].classes
    found = {
        m: s.arrays for m in view.methods(cell) if (s := view.samples(cell, m)) and "features" in s.arrays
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
        for number in np.unique(labels):  # named in place, so that nobody has to tell ten colours apart
            x, y = np.median(points[labels == number], axis=0)
            name = label(classes[number] if number < len(classes) else str(number), 12)
            box = {"boxstyle": "round,pad=0.15", "facecolor": "white", "alpha": 0.75, "linewidth": 0}
            ax.text(
                x,
                y,
                name,
                ha="center",
                va="center",
                fontsize=9 if len(name) < 3 else 7,
                weight="bold",
                bbox=box,
            )
        ax.set(xlim=(-reach, reach), ylim=(-reach, reach))
        charts.append(canvas.finish(ax, canvas.name(cell, "features", method), method))
    return charts
