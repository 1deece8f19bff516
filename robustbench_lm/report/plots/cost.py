"""What each method gains against what it costs to train."""

import math

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, log_if_wide, panel
from robustbench_lm.report.plots.curves import warned_note
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import SECONDS, Scope

_MOST_PANELS = 3


def against_training_time(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each of the first threats, or for the first question if nothing was attacked."""
    view, charts = canvas.view, []
    asked = questions(view, scope)
    for question in [question for question in asked if question.about_attacks][:_MOST_PANELS] or asked[:1]:
        condition, measure = question.condition, question.measure
        seconds, percent = view.readings(condition, SECONDS), wording.is_percent(measure.metric)
        readings = view.readings(condition, measure)
        readings = {m: found for m, found in readings.items() if m in seconds and math.isfinite(found.mean)}
        if len(readings) < 2:
            continue
        ax, scale = panel(), 100 if percent else 1
        for method, found in readings.items():
            canvas.line(ax, method, [seconds[method].mean], [scale * found.mean], markersize=7)
            canvas.bars(ax, method, [seconds[method].mean], [scale * found.low], [scale * found.high])
        times = [seconds[method].mean for method in readings]
        if not log_if_wide(ax, "x", times):
            ax.set_xlim(0, 1.08 * max(times) or None)
        ax.set(xlabel="Training time (s)", ylabel=wording.metric_name(measure.metric) + " (%)" * percent)
        name = canvas.name(condition, "training-time", measure.threat)
        note = f"Up and left is better. {warned_note(view, condition, [measure])}".strip()
        charts.append(canvas.finish(ax, name, f"{question.title}, against training time", note=note))
    return charts
