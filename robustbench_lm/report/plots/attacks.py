"""Each textbook attack beside the worst case."""

from matplotlib.patches import Patch

from robustbench_lm.report import audit, wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import INK, Canvas, name_rows, rows_panel
from robustbench_lm.report.plots.curves import warned_note
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import TEXTBOOK, Cell, Measure, Reading, RunView

_MARKERS = {"fgsm": "s", "pgd": "o", "cw": "|"}


def beside_worst_case(canvas: Canvas, cell: Cell) -> list[Chart]:
    """A panel for each norm, at the budget where PGD is most fooled, or else at that of the answer."""
    view = canvas.view
    chosen = {q.measure.threat: q.measure for q in questions(view, view.scope_of(cell)) if q.measure.attack}
    for found in sorted(audit.findings(view), key=lambda found: found.overstatement):
        if found.cell == cell and found.pgd is not None:
            chosen[found.threat] = chosen[found.threat]._replace(eps=found.eps)
    return [_chart(canvas, cell, worst) for worst in chosen.values() if _textbook(view, cell, worst)]


def _textbook(view: RunView, cell: Cell, worst: Measure) -> dict[str, dict[str, Reading]]:
    return {name: found for name in TEXTBOOK if (found := view.readings(cell, worst._replace(attack=name)))}


def _chart(canvas: Canvas, cell: Cell, worst: Measure) -> Chart:
    readings, attacks = canvas.view.readings(cell, worst), _textbook(canvas.view, cell, worst)
    names = [method + f" {wording.WARNED}" * bool(reading.signs) for method, reading in readings.items()]
    ax, rows = rows_panel(names, above=0.25), range(len(readings))
    floor = [100 * reading.mean for reading in readings.values()]
    ax.barh(rows, floor, height=0.56, color=list(canvas.colours(readings).values()), linewidth=0, alpha=0.62)
    furthest = [
        100 * max((a[m].mean for a in attacks.values() if m in a), default=r.mean)
        for m, r in readings.items()
    ]
    ax.hlines(rows, floor, furthest, color="#8c959f", linewidth=0.8)
    for attack, found in attacks.items():
        places = [(100 * found[method].mean, row) for row, method in enumerate(readings) if method in found]
        ax.plot(
            [x for x, _ in places],
            [row for _, row in places],
            linestyle="",
            marker=_MARKERS[attack],
            markersize=9 if attack == "cw" else 5.5,
            markerfacecolor="white",
            markeredgewidth=1.2,
            color=INK,
            label=wording.attack_name(attack),
            clip_on=False,
        )
    ax.legend(
        handles=[Patch(color="#8c959f", label="Worst case"), *ax.lines],
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=4,
        frameon=False,
        borderaxespad=0,
        handlelength=1,
        handletextpad=0.4,
        columnspacing=1,
    )
    name_rows(ax, names)
    threat = wording.threat_name(canvas.view, worst.threat, worst.eps)
    ax.set(xlim=(0, 100), xlabel=f"Accuracy (%) at {threat}")
    note = warned_note(canvas.view, cell, [worst])
    return canvas.finish(
        ax, canvas.name(cell, "attacks", worst.threat), f"Textbook attacks at {threat}", note=note
    )
