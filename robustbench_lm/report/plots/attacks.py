"""Each textbook attack beside the worst case."""

from typing import Any

from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from robustbench_lm.report import audit, wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import INK, Canvas, rows_panel
from robustbench_lm.report.plots.curves import warned_note
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import TEXTBOOK, Condition, Measure, RunView
from robustbench_lm.results.readings import Reading

_MARKERS = {"fgsm": "s", "pgd": "o", "cw": "|"}


def beside_worst_case(canvas: Canvas, condition: Condition) -> list[Chart]:
    """A panel for each norm, at the budget where PGD is most fooled, or else at that of the answer."""
    view = canvas.view
    chosen = {
        q.measure.threat: q.measure for q in questions(view, view.scope_of(condition)) if q.measure.attack
    }
    for found in sorted(audit.findings(view), key=lambda found: found.overstatement):
        if found.condition == condition and found.pgd is not None:
            chosen[found.threat] = chosen[found.threat]._replace(eps=found.eps)
    return [
        _chart(canvas, condition, worst) for worst in chosen.values() if _textbook(view, condition, worst)
    ]


def _textbook(view: RunView, condition: Condition, worst: Measure) -> dict[str, dict[str, Reading]]:
    return {
        name: found for name in TEXTBOOK if (found := view.readings(condition, worst._replace(attack=name)))
    }


def _chart(canvas: Canvas, condition: Condition, worst: Measure) -> Chart:
    readings, attacks = canvas.view.readings(condition, worst), _textbook(canvas.view, condition, worst)
    marks = {method: f" {wording.WARNED}" for method, reading in readings.items() if reading.signs}
    ax, keys = rows_panel([method + marks.get(method, "") for method in readings], above=0.25), {}
    for row, (method, reading) in enumerate(readings.items()):
        own = {attack: 100 * found[method].mean for attack, found in attacks.items() if method in found}
        floor, colour = 100 * reading.mean, canvas.styles[method].colour
        canvas.tag(method, *ax.barh(row, floor, height=0.56, color=colour, linewidth=0, alpha=0.62))
        canvas.tag(
            method, ax.hlines(row, floor, max(own.values(), default=floor), color="#8c959f", linewidth=0.8)
        )
        for attack, value in own.items():
            look: dict[str, Any] = {
                "marker": _MARKERS[attack],
                "markersize": 9 if attack == "cw" else 5.5,
                "color": INK,
            }
            look |= {"linestyle": "", "markerfacecolor": "white", "markeredgewidth": 1.2, "clip_on": False}
            canvas.tag(method, *ax.plot(value, row, **look))
            keys[attack] = Line2D([], [], label=wording.attack_name(attack), **look)
    ax.legend(
        handles=[Patch(color="#8c959f", label="Worst case"), *keys.values()],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=4,
        frameon=False,
        borderaxespad=0,
        handlelength=1,
        handletextpad=0.4,
        columnspacing=1,
    )
    canvas.name_rows(ax, list(readings), marks)
    threat = wording.threat_name(canvas.view, worst.threat, worst.eps)
    ax.set(xlim=(0, 100), xlabel=f"Accuracy (%) at {threat}")
    note = warned_note(canvas.view, condition, [worst])
    return canvas.finish(
        ax,
        canvas.name(condition, "attacks", worst.threat),
        f"Textbook attacks at {threat}",
        note=note,
        named=True,
    )
