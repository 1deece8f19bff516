"""Accuracy against the attack's budget, or the level of another threat."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from robustbench_lm import stats
from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, in_unit, panel
from robustbench_lm.report.plots.curves import bars_note, draw_points, tick_at, warned_note
from robustbench_lm.report.view import CLEAN, Condition, Measure
from robustbench_lm.results.readings import Reading, reading_of_shares
from robustbench_lm.threat import NORMS, format_eps

_GRID_POINTS = 81
_MOST_BANDS = 4


def against_eps(canvas: Canvas, condition: Condition) -> list[Chart]:
    view = canvas.view
    measures = [*view.worst_cases(condition), *view.measures(condition, "median_margin")]
    charts = [
        _against_eps(canvas, condition, norm) for norm in dict.fromkeys(m.threat for m in measures) if norm
    ]
    return [chart for chart in charts if chart]


def _against_eps(canvas: Canvas, condition: Condition, norm: str) -> Chart | None:
    view, ax = canvas.view, panel()
    measures = [measure for measure in view.worst_cases(condition) if measure.threat == norm]
    points = {measure.eps or 0.0: view.readings(condition, measure) for measure in measures}
    examples = {
        m: list(found.values())
        for m in view.methods(condition)
        if (found := view.examples(condition, m, norm))
    }
    if examples and norm in view.manifest.protocol.margins:
        grid = np.linspace(0, _reach(examples, max(points, default=0.0)), _GRID_POINTS)
        grid = np.union1d(grid, list(points))
        _draw_survival(canvas, ax, examples, grid, marked=list(points))
        in_unit(ax.xaxis, view, norm)
        note = "The whole curve, from each example's smallest attack."
        note += " Bands are 95% intervals." * (len(examples) <= _MOST_BANDS)
    elif points:
        # The curve starts from the accuracy on the attacked examples, which may not be all of them.
        start = {method: _reading(seeds, 0.0) for method, seeds in examples.items()}
        # A mean has no examples of its own, and any member has the same clean ones.
        for member in view.threat(norm).members[:1]:
            start = {
                m: _reading(list(e.values()), 0.0)
                for m in view.methods(condition)
                if (e := view.examples(condition, m, member))
            }
        points = {0.0: start or view.readings(condition, CLEAN)} | points
        grid = np.array(sorted(points))
        methods = draw_points(canvas, ax, points, dodge=False)
        tick_at(ax, {eps: format_eps(eps) for eps in points})
        note = f"Measured at the marked levels only. {bars_note(canvas, methods)}"
    else:
        return None
    if _draw_certified(canvas, ax, examples, grid):
        note += " Dotted lines are certified accuracy; the true accuracy lies in the hatched band above."
        if norm in view.manifest.protocol.margins:
            note += _draw_estimates(canvas, ax, examples, grid)
    ax.set(
        xlabel=f"{wording.threat_name(view, norm)}{' ' if norm in NORMS else ': '}{view.threat(norm).unit}",
        ylabel="Worst-case accuracy (%)",
        ylim=(-2, 102),
    )
    note += " " + warned_note(view, condition, [*measures, Measure("median_margin", threat=norm)])
    name, title = canvas.name(condition, "accuracy-eps", norm), f"Under {wording.attacks_name(view, norm)}"
    return canvas.finish(ax, name, title, note=note.strip())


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


def _reading(seeds: list[pd.DataFrame], eps: float) -> Reading:
    """The accuracy at any budget, with the interval that the tables would give it."""
    return reading_of_shares(_shares(seeds, "margin_upper", np.array([eps]))[:, 0], len(seeds[0]))


def _draw_survival(
    canvas: Canvas,
    ax: Axes,
    examples: Mapping[str, list[pd.DataFrame]],
    grid: np.ndarray,
    marked: list[float],
) -> None:
    marks = np.flatnonzero(np.isin(grid, marked or grid[::20])).tolist()
    for method, seeds in examples.items():
        canvas.line(ax, method, grid, 100 * _shares(seeds, "margin_upper", grid).mean(0), markevery=marks)
        if len(examples) <= _MOST_BANDS:
            low, high = 100 * np.array([(r.low, r.high) for r in (_reading(seeds, eps) for eps in grid)]).T
            colour = canvas.styles[method].colour
            canvas.tag(method, ax.fill_between(grid, low, high, color=colour, alpha=0.13, linewidth=0))
    ax.set_xlim(0, grid[-1])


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
        canvas.line(ax, method, grid, lower, linestyle=":", marker="")
        band = ax.fill_between(
            grid, lower, upper, facecolor="none", edgecolor=colour, hatch="///", alpha=0.25, linewidth=0
        )
        canvas.tag(method, band)
    return bool(proved)


def _draw_estimates(
    canvas: Canvas, ax: Axes, examples: Mapping[str, list[pd.DataFrame]], grid: np.ndarray
) -> str:
    """Draw the accuracy that first-order margins would promise, and say where they fall."""
    for method, seeds in examples.items():
        shares = 100 * _shares(seeds, "margin_estimate", grid).mean(0)
        canvas.line(ax, method, grid, shares, linestyle="-.", linewidth=0.8, marker="")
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
