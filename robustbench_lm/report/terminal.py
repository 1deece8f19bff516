"""The few figures that are printed when a run ends."""

from robustbench_lm.report import wording
from robustbench_lm.report.escaping import one_line
from robustbench_lm.report.study import CLEAN, Cell, Measure, Study
from robustbench_lm.threat import format_eps

WARNED = "!"


def short_leaderboard(study: Study) -> tuple[list[str], list[list[str]]]:
    """A row for each method in the main cell of each data set and model. ASCII, but for users' names."""
    cells = [scope.main for scope in study.scopes]
    others = ("certified_accuracy", "median_margin")
    found = (m for cell in cells for m in (*study.worst_cases(cell), *study.measures(cell, *others)))
    measures = [CLEAN, *dict.fromkeys(found)]
    header = ["model" if study.is_eval else "method", *map(_heading, measures)]
    any_failed = any(
        study.failed(cell, m) for s in study.scopes for cell in s.cells for m in study.methods(cell)
    )
    rows = []
    for scope in study.scopes:
        for method in study.all_methods:
            if not (trials := sum(study.trials(cell, method) for cell in scope.cells)):
                continue
            row = [one_line(method), *(_text(study, scope.main, method, measure) for measure in measures)]
            if any_failed:
                failed = sum(study.failed(cell, method) for cell in scope.cells)
                row.append(f"{failed} of {trials}" if failed else "")
            rows.append([wording.scope_name(scope.main), *row] if len(cells) > 1 else row)
    return ["setting"] * (len(cells) > 1) + header + ["failed trials"] * any_failed, rows


def _heading(measure: Measure) -> str:
    if measure == CLEAN:
        return "clean"
    threat = f"{measure.norm} {'margin' if measure.eps is None else format_eps(measure.eps)}"
    return f"certified {threat}" if measure.metric == "certified_accuracy" else threat


def _text(study: Study, cell: Cell, method: str, measure: Measure) -> str:
    if not (reading := study.readings(cell, measure).get(method)):
        return "-"
    return wording.amount(measure.metric, reading.mean).replace("∞", "inf") + WARNED * bool(reading.signs)
