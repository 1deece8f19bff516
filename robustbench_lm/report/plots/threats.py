"""Every method against every threat, in one picture."""

from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from robustbench_lm.report import tabulation, wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import INK, WIDTH, Canvas, label, row_label, text_width
from robustbench_lm.report.view import CLEAN, Condition

_ROW, _COLUMN = 0.27, 0.5
#: A difference from the baseline gets the deepest colour only from this size on.
_LEAST_SCALE = 0.1


def methods_by_threat(canvas: Canvas, condition: Condition) -> list[Chart]:
    """Each worst case as a number, on a colour for its difference from the baseline's."""
    view = canvas.view
    measures = [CLEAN, *view.worst_cases(condition)]
    methods = list(view.readings(condition, CLEAN))
    if len(measures) < 3 or len(methods) < 2 or view.baseline not in methods:
        return []
    means = np.array(
        [
            [getattr(view.readings(condition, m).get(method), "mean", np.nan) for m in measures]
            for method in methods
        ]
    )
    gains = np.nan_to_num(means - means[methods.index(view.baseline)])
    colours = colormaps["RdBu"](0.5 + 0.3 * gains / max(_LEAST_SCALE, np.abs(gains).max()))
    names = [label(wording.threat_name(view, m.threat, m.eps) or "Clean") for m in measures]
    left, above = text_width(map(row_label, methods)) + 0.15, 0.65 * text_width(names) + 0.25
    right, rows = 0.7 * text_width(names[-1:]), _ROW * len(methods)
    width = max(WIDTH, left + _COLUMN * len(measures) + right)
    box = left / width, 0.01, 1 - (left + right) / width, rows / (rows + above)
    ax = Figure(figsize=(width, rows + above)).add_axes(box)
    for (row, column), mean in np.ndenumerate(means):
        method, measure = methods[row], measures[column]
        if np.isfinite(mean):
            patch = ax.add_patch(
                Rectangle((column - 0.48, row - 0.46), 0.96, 0.92, color=colours[row, column], linewidth=0)
            )
            text = wording.number(CLEAN.metric, mean) + tabulation.marks(view, condition, method, measure)
            canvas.tag(
                method, patch, ax.text(column, row, text, ha="center", va="center", color=INK, fontsize=8)
            )
    canvas.name_rows(ax, methods)
    ax.set_xticks(range(len(names)), names, rotation=38, ha="left", rotation_mode="anchor")
    ax.tick_params(labeltop=True, labelbottom=False, pad=1)
    ax.set(xlim=(-0.5, len(names) - 0.5), frame_on=False)
    ax.grid(False)
    note = f"Blue is above {view.baseline} and red below it; colour is no verdict."
    name, title = canvas.name(condition, "methods-by-threat"), "Worst-case accuracy, %"
    return [replace(canvas.finish(ax, name, title, note=note, named=True), width=width / WIDTH)]
