"""Line plots: accuracy against label noise and against the amount of data, and training curves."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, log_ticks, panel
from robustbench_lm.report.view import CLEAN, Cell, Measure, Reading, RunView, Scope

#: With more methods than this, their intervals hide the curves, and are left to the tables.
MOST_WITH_INTERVALS = 6
_MOST_TICKS = 7

Points = Mapping[float, Mapping[str, Reading]]
_NAMES = {
    "loss": "Training loss",
    "train_accuracy": "Training accuracy",
    "validation_score": "Validation score",
}
_MARKS_PER_CURVE = 4


def draw_points(canvas: Canvas, ax: Axes, points: Points, *, dodge: bool = True) -> list[str]:
    """Means joined by lines, with their intervals. Returns the methods that have any point."""
    methods = [m for m in canvas.view.all_methods if any(m in found for found in points.values())]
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


def warned_note(view: RunView, cell: Cell, measures: Sequence[Measure]) -> str:
    warned = {m for measure in measures for m, found in view.readings(cell, measure).items() if found.signs}
    names = wording.listed(method for method in view.all_methods if method in warned)
    return f"{wording.WARNED}\xa0The audit has warnings on {names}." if warned else ""


def against_label_noise(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each kind of noise that has a rate, and each size of training set."""
    view, charts = canvas.view, []
    rated = [cell for cell in scope.regimes if cell.noisy and not _is_from_file(cell)]
    for kind, size in dict.fromkeys((cell.noise_type, cell.train_size) for cell in rated):
        cells = [
            c for c in scope.cells if c.train_size == size and (c.noise_type == kind or not c.has_regime)
        ]
        points = {100 * (cell.label_noise or 0.0): view.readings(cell, CLEAN) for cell in cells}
        ax = panel()
        if not (methods := draw_points(canvas, ax, points)):
            continue
        tick_at(ax, {rate: f"{rate:g}" for rate in points})
        ax.set(xlabel=f"Training labels with {kind} noise (%)", ylabel="Clean accuracy (%)")
        subset = None if size == scope.main.train_size else size
        title = f"Against {kind} label noise" + (f", with {subset:,} examples" if subset else "")
        name = canvas.name(scope.main, "accuracy", kind, "noise", subset)
        charts.append(canvas.finish(ax, name, title, note=_regime_note(view, cells, methods), legend=methods))
    return charts


def _is_from_file(cell: Cell) -> bool:
    return (cell.noise_type or "").partition(":")[0] in ("file", "transition")


def against_train_size(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each labelling that was tried at several sizes."""
    view, charts = canvas.view, []
    for noise in dict.fromkeys(map(wording.noise_name, scope.cells)):
        cells = [cell for cell in scope.cells if wording.noise_name(cell) == noise]
        points = {math.log10(c.train_size): view.readings(c, CLEAN) for c in cells if c.train_size}
        if len(points) < 2 or not (methods := draw_points(canvas, ax := panel(), points)):
            continue
        tick_at(ax, {position: f"{10**position:,.0f}" for position in points})
        ax.set(xlabel="Training examples (log scale)", ylabel="Clean accuracy (%)")
        suffix = noise if cells[0].has_regime else None
        title = "Against the amount of data" + (f", with {suffix}" if suffix else "")
        name = canvas.name(scope.main, "accuracy-train-size", suffix)
        charts.append(canvas.finish(ax, name, title, note=_regime_note(view, cells, methods), legend=methods))
    return charts


def _regime_note(view: RunView, cells: Sequence[Cell], methods: Sequence[str]) -> str:
    lost = wording.listed(dict.fromkeys(method for cell in cells for method in view.lost(cell)))
    gaps = f"Points are missing for {lost}, where every seed failed." if lost else ""
    return f"{gaps} {bars_note(methods)}".strip()


def training_curves(canvas: Canvas, scope: Scope) -> list[Chart]:
    """The main cell, and the noisiest one, in which rising training accuracy is memorisation."""
    wanted = [(scope.main, column) for column in _NAMES]
    if noisy := [cell for cell in scope.regimes if cell.noisy]:
        noisiest = max(noisy, key=lambda cell: (cell.train_size or 0, cell.label_noise or 0))
        wanted += [(noisiest, "train_accuracy"), (noisiest, "validation_score")]
    return [chart for cell, column in wanted for chart in _curve(canvas, scope, cell, column)]


def _curve(canvas: Canvas, scope: Scope, cell: Cell, column: str) -> list[Chart]:
    view, means = canvas.view, {}
    for method in view.methods(cell):
        if seeds := view.history(cell, method):
            mean = pd.concat(seeds).groupby("step")[column].mean()
            if len(mean := mean[np.isfinite(mean)]):
                means[method] = mean
    if not means:
        return []
    ax, percent = panel(left=0.7), column == "train_accuracy"
    for position, (method, mean) in enumerate(means.items()):
        style, every = canvas.styles[method], max(1, len(mean) // _MARKS_PER_CURVE)
        steps, values = mean.index.to_numpy(float), mean.to_numpy() * (100 if percent else 1)
        ax.plot(steps, values, color=style.colour, marker=style.marker, markevery=(position % every, every))
    low, high = min(mean.min() for mean in means.values()), max(mean.max() for mean in means.values())
    if column == "loss" and 0 < 20 * low < high:
        ax.set_yscale("log")
        log_ticks(ax.yaxis, *ax.get_ylim())
    ax.set(xlabel="Step", ylabel=_NAMES[column] + " (%)" * percent)
    regime = None if cell == scope.main else wording.regime_name(scope, cell)
    title = _NAMES[column] + (f" with {regime}" if regime else "")
    note = "Each loss has its own scale: compare shapes, not heights." if column == "loss" else ""
    return [
        canvas.finish(ax, canvas.name(cell, _NAMES[column], regime), title, note=note, legend=list(means))
    ]
