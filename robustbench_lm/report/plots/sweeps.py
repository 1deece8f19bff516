"""A sweep as a curve over its setting."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.methods import setting_name
from robustbench_lm.report.palette import COLOURS, SHAPES
from robustbench_lm.report.plots.canvas import Canvas, label, log_if_wide, panel
from robustbench_lm.report.plots.curves import tick_at, warned_note
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import CLEAN, RunView, Scope
from robustbench_lm.results.readings import Reading

_MOST_CURVES = 6


@dataclass(frozen=True)
class Sweep:
    """Methods by their value of one `setting`. `name` is what is left of their names."""

    name: str
    setting: str
    methods: dict[float, str]


def sweeps(view: RunView) -> list[Sweep]:
    """Find the methods whose names differ in one `setting=number`. Each is on its longest curve only."""
    groups: dict[tuple[str, str], dict[float, str]] = defaultdict(dict)
    for method, shown in view.shown.items():
        words = method.split(" ")
        for place, word in enumerate(words[1:], 1):
            setting, _, text = word.partition("=")
            try:
                value = float(text)
            except ValueError:
                continue
            if math.isfinite(value):
                groups[" ".join(words[:place] + words[place + 1 :]), setting][value] = shown
    found: list[Sweep] = []
    for (name, setting), methods in sorted(groups.items(), key=lambda group: -len(group[1])):
        if len(methods) > 1 and not any(set(methods.values()) & set(s.methods.values()) for s in found):
            found.append(Sweep(name, setting, dict(sorted(methods.items()))))
    return found


def against_setting(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each sweep, with a curve for clean accuracy and for each accuracy that the answer speaks of."""
    view, charts = canvas.view, []
    asked = [question for question in questions(view, scope) if wording.is_percent(question.measure.metric)]
    curves = {"Clean data": (scope.main, CLEAN)} | {q.title: (q.condition, q.measure) for q in asked}
    for sweep in sweeps(view):
        if sum(method in view.readings(scope.main, CLEAN) for method in sweep.methods.values()) < 2:
            continue
        shown = list(curves.items())[:_MOST_CURVES]
        ax, values = panel(above=0.17 * len(shown) + 0.05), list(sweep.methods)
        for (title, (condition, measure)), colour, marker in zip(shown, COLOURS, SHAPES, strict=False):
            found = [
                view.readings(condition, measure).get(m, Reading(math.nan)) for m in sweep.methods.values()
            ]
            mean, low, high = 100 * np.array([(r.mean, r.low, r.high) for r in found]).T
            ax.plot(values, mean, color=colour, marker=marker, label=label(title, 52))
            ax.vlines(values, low, high, color=colour, linewidth=1.1, alpha=0.7)
        if not log_if_wide(ax, "x", values):
            tick_at(ax, {value: f"{value:g}" for value in values})
        ax.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderaxespad=0, labelspacing=0.25)
        setting = setting_name(sweep.setting)
        ax.set(xlabel=label(setting), ylabel="Accuracy (%)", ylim=(-2, 102))
        note = warned_note(view, scope.main, [q.measure for q in asked], among=list(sweep.methods.values()))
        name = canvas.name(scope.main, "sweep", sweep.name, sweep.setting)
        title = ": ".join(filter(None, (f"{sweep.name} by {setting}", wording.scope_label(view, scope.main))))
        charts.append(canvas.finish(ax, name, title, note=note))
    return charts
