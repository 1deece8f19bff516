"""Accuracy against the attack's budget, the label noise, the amount of data and Gaussian noise."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from robustbench_lm import stats
from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, panel
from robustbench_lm.report.study import CLEAN, Cell, Measure, Reading, Scope, Study
from robustbench_lm.threat import format_eps

#: With more methods than this, their intervals hide the curves, and are left to the tables.
MOST_WITH_INTERVALS = 6
_GRID_POINTS = 81
_MOST_TICKS = 7

Points = Mapping[float, Mapping[str, Reading]]


def against_eps(canvas: Canvas, cell: Cell) -> list[Chart]:
    study = canvas.study
    measures = [*study.worst_cases(cell), *study.measures(cell, "median_margin")]
    charts = [_against_eps(canvas, cell, norm) for norm in dict.fromkeys(m.norm for m in measures) if norm]
    return [chart for chart in charts if chart]


def against_gaussian_noise(canvas: Canvas, cell: Cell) -> list[Chart]:
    study = canvas.study
    points = {m.eps or 0.0: study.readings(cell, m) for m in study.measures(cell, "gaussian_accuracy")}
    if not points:
        return []
    ax = panel()
    methods = _draw_points(canvas, ax, {0.0: study.readings(cell, CLEAN)} | points)
    ax.set(xlabel=f"Standard deviation {wording.SIGMA} of the noise", ylabel="Accuracy (%)")
    name = canvas.name(cell, "accuracy-gaussian-noise")
    return [canvas.finish(ax, name, "Under Gaussian noise", note=_bars_note(methods), legend=methods)]


def against_label_noise(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each kind of noise that has a rate, and each size of training set."""
    study, charts = canvas.study, []
    rated = [cell for cell in scope.regimes if cell.noise_type in ("symmetric", "asymmetric")]
    for kind, size in dict.fromkeys((cell.noise_type, cell.train_size) for cell in rated):
        cells = [c for c in scope.cells if c.train_size == size and (c.noise_type == kind or not c.noisy)]
        points = {100 * (cell.label_noise or 0.0): study.readings(cell, CLEAN) for cell in cells}
        ax = panel()
        if not (methods := _draw_points(canvas, ax, points)):
            continue
        _tick_at(ax, {rate: f"{rate:g}" for rate in points})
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
        if len(points) < 2 or not (methods := _draw_points(canvas, ax := panel(), points)):
            continue
        _tick_at(ax, {position: f"{10**position:,.0f}" for position in points})
        ax.set(xlabel="Training examples (log scale)", ylabel="Clean accuracy (%)")
        suffix = noise if cells[0].noisy else None
        title = "Against the amount of data" + (f", with {suffix}" if suffix else "")
        name = canvas.name(scope.main, "accuracy-train-size", suffix)
        charts.append(
            canvas.finish(ax, name, title, note=_regime_note(study, cells, methods), legend=methods)
        )
    return charts


def warned_note(study: Study, cell: Cell, measures: Sequence[Measure]) -> str:
    warned = {m for measure in measures for m, found in study.readings(cell, measure).items() if found.signs}
    names = wording.listed(method for method in study.all_methods if method in warned)
    return f"{wording.WARNED}\xa0The audit has warnings on {names}." if warned else ""


def _against_eps(canvas: Canvas, cell: Cell, norm: str) -> Chart | None:
    study, ax = canvas.study, panel()
    measures = [measure for measure in study.worst_cases(cell) if measure.norm == norm]
    points = {measure.eps or 0.0: study.readings(cell, measure) for measure in measures}
    examples = {m: found for m in study.methods(cell) if (found := study.examples(cell, m, norm))}
    if examples and norm in study.manifest.protocol.margins:
        grid = np.linspace(0, _reach(examples, max(points, default=0.0)), _GRID_POINTS)
        grid = np.union1d(grid, list(points))
        methods = _draw_survival(canvas, ax, examples, grid, marked=list(points))
        note = "The whole curve, from each example's smallest attack."
        note += " Bands are 95% intervals." * (len(methods) <= MOST_WITH_INTERVALS and _has_intervals(study))
    elif points:
        # The curve starts from the accuracy on the attacked examples, which may not be all of them.
        start = {method: _reading(study, seeds, 0.0) for method, seeds in examples.items()}
        points = {0.0: start or study.readings(cell, CLEAN)} | points
        grid = np.array(sorted(points))
        methods = _draw_points(canvas, ax, points, dodge=False)
        _tick_at(ax, {eps: format_eps(eps) for eps in points})
        note = f"Measured at the marked budgets only. {_bars_note(methods) * _has_intervals(study)}"
    else:
        return None
    if _draw_certified(canvas, ax, examples, grid):
        note += " Dotted lines are certified accuracy; the true accuracy lies in the hatched band above."
        if norm in study.manifest.protocol.margins:
            note += _draw_estimates(canvas, ax, examples, grid)
    ax.set(xlabel=f"{wording.norm_name(norm)} budget ε", ylabel="Worst-case accuracy (%)", ylim=(-2, 102))
    note += " " + warned_note(study, cell, [*measures, Measure("median_margin", norm=norm)])
    name, title = canvas.name(cell, "accuracy-eps", norm), f"Under {wording.norm_name(norm)} attacks"
    return canvas.finish(ax, name, title, note=note.strip(), legend=methods)


def _has_intervals(study: Study) -> bool:
    return study.is_eval or len(study.manifest.seeds) > 1


def _bars_note(methods: Sequence[str]) -> str:
    return "" if len(methods) <= MOST_WITH_INTERVALS else "Intervals are in the tables."


def _regime_note(study: Study, cells: Sequence[Cell], methods: Sequence[str]) -> str:
    lost = wording.listed(dict.fromkeys(method for cell in cells for method in study.lost(cell)))
    gaps = f"Points are missing for {lost}, where every seed failed." if lost else ""
    return f"{gaps} {_bars_note(methods)}".strip()


def _reach(examples: Mapping[str, list[pd.DataFrame]], largest_eps: float) -> float:
    """A budget by which nearly every example that can be broken is."""
    reach = 1.05 * largest_eps
    for seeds in examples.values():
        margins = np.concatenate([seed["margin_upper"].to_numpy() for seed in seeds])
        if np.isfinite(margins).any():
            reach = max(reach, stats.quantile(margins[np.isfinite(margins)], 0.98))
    return reach or 1.0


def _shares(seeds: list[pd.DataFrame], column: str, grid: np.ndarray) -> np.ndarray:
    """The share of examples whose margin exceeds each budget: [seeds, budgets]."""
    return np.array([(seed[column].to_numpy()[:, None] > grid).mean(0) for seed in seeds])


def _estimate(study: Study, shares: np.ndarray, count: int) -> stats.Estimate:
    if study.is_eval:
        return stats.share_interval(round(shares.mean() * count), count)
    return stats.mean_interval(shares, resolution=1 / count)


def _reading(study: Study, seeds: list[pd.DataFrame], eps: float) -> Reading:
    found = _estimate(study, _shares(seeds, "margin_upper", np.array([eps]))[:, 0], len(seeds[0]))
    return Reading(found.mean, max(found.low, 0.0), min(found.high, 1.0), len(seeds), ())


def _draw_survival(
    canvas: Canvas,
    ax: Axes,
    examples: Mapping[str, list[pd.DataFrame]],
    grid: np.ndarray,
    marked: list[float],
) -> list[str]:
    marks = np.flatnonzero(np.isin(grid, marked or grid[::20])).tolist()
    for method, seeds in examples.items():
        style, shares = canvas.styles[method], _shares(seeds, "margin_upper", grid)
        ax.plot(grid, 100 * shares.mean(0), color=style.colour, marker=style.marker, markevery=marks)
        if len(examples) <= MOST_WITH_INTERVALS:
            found = [_estimate(canvas.study, column, len(seeds[0])) for column in shares.T]
            low, high = 100 * np.clip([[e.low for e in found], [e.high for e in found]], 0, 1)
            ax.fill_between(grid, low, high, color=style.colour, alpha=0.13, linewidth=0)
    ax.set_xlim(0, grid[-1])
    return list(examples)


def _draw_certified(
    canvas: Canvas, ax: Axes, examples: Mapping[str, list[pd.DataFrame]], grid: np.ndarray
) -> bool:
    proved = {
        m: seeds for m, seeds in examples.items() if any(s["margin_lower"].notna().any() for s in seeds)
    }
    for method, seeds in proved.items():
        colour = canvas.styles[method].colour
        lower, upper = (
            100 * _shares(seeds, column, grid).mean(0) for column in ("margin_lower", "margin_upper")
        )
        ax.plot(grid, lower, color=colour, linestyle=":")
        ax.fill_between(
            grid, lower, upper, facecolor="none", edgecolor=colour, hatch="///", alpha=0.25, linewidth=0
        )
    return bool(proved)


def _draw_estimates(
    canvas: Canvas, ax: Axes, examples: Mapping[str, list[pd.DataFrame]], grid: np.ndarray
) -> str:
    """Draw the accuracy that first-order margins would promise, and say where they fall."""
    for method, seeds in examples.items():
        shares = 100 * _shares(seeds, "margin_estimate", grid).mean(0)
        ax.plot(grid, shares, color=canvas.styles[method].colour, linestyle="-.", linewidth=0.8)
    pooled = pd.concat([seed for seeds in examples.values() for seed in seeds])
    return " Dash-dotted lines take the first-order estimate for the margin." + estimate_note(pooled)


def estimate_note(examples: pd.DataFrame) -> str:
    """The shares of correct examples whose estimate lies below, inside and above their bracket."""
    known = examples.dropna(subset=["margin_lower", "margin_estimate"]).query("margin_upper > 0")
    if known.empty:
        return ""
    below = (known["margin_estimate"] < known["margin_lower"]).mean()
    above = (known["margin_estimate"] > known["margin_upper"]).mean()
    return (
        f" It is below the proved margin for {below:.0%} of correct examples, between the bounds for "
        f"{abs(1 - below - above):.0%}, and refuted by an attack for {above:.0%}."
    )


def _draw_points(canvas: Canvas, ax: Axes, points: Points, *, dodge: bool = True) -> list[str]:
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


def _tick_at(ax: Axes, labels: Mapping[float, str]) -> None:
    """Ticks at the values that were tried, but for those that would crowd their neighbour."""
    room, kept = (max(labels) - min(labels)) / (_MOST_TICKS + 2), [min(labels)]
    for position in sorted(labels):
        if position - kept[-1] > room:
            kept.append(position)
    ax.set_xticks(kept, [labels[position] for position in kept])
