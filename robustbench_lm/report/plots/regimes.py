"""Accuracy against the label noise and the amount of data."""

import math
from collections.abc import Sequence

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, panel
from robustbench_lm.report.plots.lines import (
    bars_note,
    draw_points,
    tick_at,
)
from robustbench_lm.report.study import CLEAN, Cell, Scope, Study


def against_label_noise(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each kind of noise that has a rate, and each size of training set."""
    study, charts = canvas.study, []
    rated = [cell for cell in scope.regimes if cell.noise_type in ("symmetric", "asymmetric")]
    for kind, size in dict.fromkeys((cell.noise_type, cell.train_size) for cell in rated):
        cells = [c for c in scope.cells if c.train_size == size and (c.noise_type == kind or not c.noisy)]
        points = {100 * (cell.label_noise or 0.0): study.readings(cell, CLEAN) for cell in cells}
        ax = panel()
        if not (methods := draw_points(canvas, ax, points)):
            continue
        tick_at(ax, {rate: f"{rate:g}" for rate in points})
        ax.set(xlabel=f"Training labels with {kind} noise (%)", ylabel="Clean accuracy (%)")
        subset = None if size == scope.main.train_size else size
        title = f"Against {kind} label noise" + (f", with {subset:,} examples" if subset else "")
        name = canvas.name(scope.main, "accuracy", kind, "noise", subset)
        charts.append(
            canvas.finish(ax, name, title, note=_regime_note(study, cells, methods), legend=methods)
        )
    return charts


def against_train_size(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each labelling that was tried at several sizes."""
    study, charts = canvas.study, []
    for noise in dict.fromkeys(map(wording.noise_name, scope.cells)):
        cells = [cell for cell in scope.cells if wording.noise_name(cell) == noise]
        points = {math.log10(c.train_size): study.readings(c, CLEAN) for c in cells if c.train_size}
        if len(points) < 2 or not (methods := draw_points(canvas, ax := panel(), points)):
            continue
        tick_at(ax, {position: f"{10**position:,.0f}" for position in points})
        ax.set(xlabel="Training examples (log scale)", ylabel="Clean accuracy (%)")
        suffix = noise if cells[0].noisy else None
        title = "Against the amount of data" + (f", with {suffix}" if suffix else "")
        name = canvas.name(scope.main, "accuracy-train-size", suffix)
        charts.append(
            canvas.finish(ax, name, title, note=_regime_note(study, cells, methods), legend=methods)
        )
    return charts


def _regime_note(study: Study, cells: Sequence[Cell], methods: Sequence[str]) -> str:
    lost = wording.listed(dict.fromkeys(method for cell in cells for method in study.lost(cell)))
    gaps = f"Points are missing for {lost}, where every seed failed." if lost else ""
    return f"{gaps} {bars_note(methods)}".strip()
