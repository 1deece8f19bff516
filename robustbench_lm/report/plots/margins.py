"""How far examples lie from the decision boundary, at the input and at hidden layers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns

from robustbench_lm import stats
from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import (
    INK,
    Canvas,
    in_unit,
    label,
    log_if_wide,
    log_ticks,
    panel,
    rows_panel,
)
from robustbench_lm.report.plots.curves import warned_note
from robustbench_lm.report.view import Condition, Measure

_MOST_POINTS = 600
_MOST_LAYER_LABELS = 12


def at_the_input(canvas: Canvas, condition: Condition) -> list[Chart]:
    view, charts = canvas.view, []
    for norm in view.manifest.protocol.margins:
        found = {
            m: pd.concat(seeds.values())
            for m in view.methods(condition)
            if (seeds := view.examples(condition, m, norm))
        }
        charts += _distribution(canvas, condition, norm, found) + _estimate_against_measured(
            canvas, condition, norm, found
        )
    return charts


def at_hidden_layers(canvas: Canvas, condition: Condition) -> list[Chart]:
    view = canvas.view
    measures = view.measures(condition, "normalised_layer_margin") or view.measures(condition, "layer_margin")
    layers = [view.readings(condition, measure) for measure in measures]
    means = {
        m: np.array([found[m].mean if m in found else np.nan for found in layers])
        for m in view.methods(condition)
    }
    means = {m: np.where(np.isfinite(v) & (v > 0), v, np.nan) for m, v in means.items()}
    means = {method: values for method, values in means.items() if not np.isnan(values).all()}
    if len(layers) < 2 or not means:
        return []
    names = [label(measure.layer or "", 14) for measure in measures]
    slanted = sum(len(name) + 2 for name in names) > 48
    ax = panel(left=0.7, bottom=0.8 if slanted else 0.47)
    for method, values in means.items():
        canvas.line(ax, method, range(len(values)), values)
    every = -(-len(names) // _MOST_LAYER_LABELS)
    slant: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    ax.set_xticks(range(len(names))[::every], names[::every], **slant)
    name = wording.metric_name(measures[0].metric)
    ax.set(xlabel="" if slanted else "Layer", ylabel=name)
    log_if_wide(ax, "y", [value for values in means.values() for value in values if value > 0])
    note = "First-order estimates; the median over examples."
    return [canvas.finish(ax, canvas.name(condition, "layer-margins"), "Margin at each layer", note=note)]


def _distribution(
    canvas: Canvas, condition: Condition, norm: str, found: Mapping[str, pd.DataFrame]
) -> list[Chart]:
    margins = {method: frame["margin_upper"].to_numpy() for method, frame in found.items()}
    finite = {method: values[np.isfinite(values)] for method, values in margins.items()}
    if not any(values.any() for values in finite.values()):
        return []
    methods, ax = list(margins), rows_panel(list(margins))
    for row, (method, values) in enumerate(finite.items()):
        drawn = len(ax.collections)
        shape = {"cut": 0, "gridsize": 60, "inner": None, "saturation": 1, "linewidth": 0, "alpha": 0.75}
        if np.unique(values).size > 1:
            colour = canvas.styles[method].colour
            sns.violinplot(
                x=values, y=[row] * len(values), orient="y", native_scale=True, color=colour, ax=ax, **shape
            )
        canvas.tag(method, *ax.collections[drawn:])
    # A few far-flung examples would squeeze every shape into the left of the panel.
    right = 1.15 * max(stats.quantile(values[values > 0], 0.99) for values in finite.values() if values.any())
    # Quartiles count the unbroken examples too; those beyond the axis end at its edge.
    for row, (method, values) in enumerate(margins.items()):
        first, median, third = (stats.quantile(values, q) for q in (0.25, 0.5, 0.75))
        canvas.tag(method, ax.hlines(row, min(first, right), min(third, right), color=INK, linewidth=2))
        canvas.tag(method, *ax.plot(median, row, "o", color="white", markeredgecolor=INK, markersize=4.5))
    canvas.name_rows(ax, methods)
    ax.set(xlim=(0, right), xlabel=f"{wording.threat_name(canvas.view, norm)} margin")
    in_unit(ax.xaxis, canvas.view, norm)
    note = "Dot and bar: median and quartiles. A misclassified example counts as 0."
    if unbroken := sum(len(margins[method]) - len(finite[method]) for method in methods):
        note += f" The shapes leave out {wording.counted(unbroken, 'case')} in which no attack succeeded."
    note += " " + warned_note(canvas.view, condition, [Measure("median_margin", threat=norm)])
    title = f"Measured {wording.threat_name(canvas.view, norm)} margins"
    return [canvas.finish(ax, canvas.name(condition, "margins", norm), title, note=note.strip(), named=True)]


def _estimate_against_measured(
    canvas: Canvas, condition: Condition, norm: str, found: Mapping[str, pd.DataFrame]
) -> list[Chart]:
    points = {}
    for method, frame in found.items():
        pairs = frame[["margin_upper", "margin_estimate"]].to_numpy()
        pairs = pairs[(np.isfinite(pairs) & (pairs > 0)).all(1)]
        if len(pairs):
            count = min(len(pairs), _MOST_POINTS // len(found) + 1)
            points[method] = pairs[np.linspace(0, len(pairs) - 1, count).astype(int)]
    if not points:
        return []
    ax, pairs = panel(left=0.66), np.concatenate(list(points.values()))
    for method, own in points.items():
        canvas.line(
            ax, method, own[:, 0], own[:, 1], linestyle="", markersize=3, markeredgewidth=0, alpha=0.6
        )
    (left, bottom), (right, top) = np.quantile(pairs, 0.005, axis=0) / 1.3, pairs.max(0) * 1.3
    ends = (min(left, bottom), max(right, top))
    ax.plot(ends, ends, color=INK, linewidth=0.8, linestyle="--")
    ax.set(xscale="log", yscale="log", xlim=(left, right), ylim=(ends[0], ends[1]))
    log_ticks(ax.xaxis, left, right)
    log_ticks(ax.yaxis, *ends)
    for axis in (ax.xaxis, ax.yaxis):
        in_unit(axis, canvas.view, norm)
    ax.set(xlabel=f"Measured {wording.threat_name(canvas.view, norm)} margin", ylabel="First-order estimate")
    note = "A sample of examples. Above the dashed line, the estimate claims a margin that an attack refutes."
    name = canvas.name(condition, "margin-estimates", norm)
    return [canvas.finish(ax, name, "Estimate against measured", note=note)]
