"""Means with their intervals, joined by lines."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes

from robustbench_lm.report import wording
from robustbench_lm.report.plots.canvas import Canvas
from robustbench_lm.report.study import Cell, Measure, Reading, Study

#: With more methods than this, their intervals hide the curves, and are left to the tables.
MOST_WITH_INTERVALS = 6
_MOST_TICKS = 7

Points = Mapping[float, Mapping[str, Reading]]


def draw_points(canvas: Canvas, ax: Axes, points: Points, *, dodge: bool = True) -> list[str]:
    """Means joined by lines, with their intervals. Returns the methods that have any point."""
    methods = [m for m in canvas.study.all_methods if any(m in found for found in points.values())]
    xs = np.array(sorted(points))
    with_bars = len(methods) <= MOST_WITH_INTERVALS
    step = 0.018 * np.ptp(xs) if dodge and with_bars else 0.0  # so that the bars do not cover one another
    missing = Reading(math.nan, math.nan, math.nan, 0, ())
    for position, method in enumerate(methods):
        style, found = canvas.styles[method], [points[x].get(method, missing) for x in xs]
        mean, low, high = 100 * np.array([(r.mean, r.low, r.high) for r in found]).T
        shifted = xs + step * (position - (len(methods) - 1) / 2)
        ax.plot(shifted, mean, color=style.colour, marker=style.marker)
        if with_bars:
            ax.vlines(shifted, low, high, color=style.colour, linewidth=1.1, alpha=0.7)
    return methods


def tick_at(ax: Axes, labels: Mapping[float, str]) -> None:
    """Ticks at the values that were tried, but for those that would crowd their neighbour."""
    room, kept = (max(labels) - min(labels)) / (_MOST_TICKS + 2), [min(labels)]
    for position in sorted(labels):
        if position - kept[-1] > room:
            kept.append(position)
    ax.set_xticks(kept, [labels[position] for position in kept])


def bars_note(methods: Sequence[str]) -> str:
    return "" if len(methods) <= MOST_WITH_INTERVALS else "Intervals are in the tables."


def warned_note(study: Study, cell: Cell, measures: Sequence[Measure]) -> str:
    warned = {m for measure in measures for m, found in study.readings(cell, measure).items() if found.signs}
    names = wording.listed(method for method in study.all_methods if method in warned)
    return f"{wording.WARNED}\xa0The audit has warnings on {names}." if warned else ""
