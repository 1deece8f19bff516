"""The results as short text: summary.md, and the table that is printed when a run ends."""

import re
from collections.abc import Iterable, Sequence

from robustbench_lm.report import boards, incidents, provenance, wording
from robustbench_lm.report.answer import answers
from robustbench_lm.report.blocks import Statement, Table, TableCell
from robustbench_lm.report.caveats import caveats
from robustbench_lm.report.escaping import markdown, one_line
from robustbench_lm.report.view import CLEAN, Cell, Measure, RunView
from robustbench_lm.threat import format_eps

_VERDICTS = {"better": " ▲", "worse": " ▼"}
WARNED = "!"


def render_markdown(view: RunView) -> str:
    parts = [f"# {markdown(view.manifest.name)}", markdown(" · ".join(provenance.overview(view)))]
    for answer in answers(view):
        parts += [f"## {markdown(answer.title)}", markdown(answer.lead), _bullets(answer.findings)]
    parts += ["## How far to trust it", _bullets(caveats(view))]
    published = boards.published(view)
    for table in published:
        parts += [f"## {markdown(table.title)}", _table(view, table)]
    parts.append(markdown(boards.key(view, published)))
    for title, listings in (("Audit warnings", incidents.warnings), ("Failed trials", incidents.failures)):
        for scope in view.scopes:
            for listing in listings(view, scope):
                rows = [[markdown(field) for field in row] for row in listing.rows]
                parts += [
                    f"## {title}: {markdown(wording.scope_name(scope.main))}",
                    _grid(listing.header, rows),
                ]
    commands = "\n".join(recipe.command for recipe in provenance.recipes(view.manifest))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", commands)), default=0))
    parts += ["## Reproduce", *map(markdown, view.manifest.notes), f"{fence}sh\n{commands}\n{fence}"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _bullets(found: Iterable[Statement]) -> str:
    return "\n".join(f"- **{markdown(finding.topic)}.** {markdown(finding.text)}" for finding in found)


def _table(view: RunView, table: Table) -> str:
    header = [markdown(f"{c.name} ({c.detail})" if c.detail else c.name) for c in table.columns]
    rows = [
        [markdown(line.method) + f" ({line.remark})" * bool(line.remark), *map(_entry, line.entries)]
        for line in table.lines
    ]
    return _grid(["Model" if view.is_eval else "Method", *header], rows, align="--:")


def _entry(entry: TableCell) -> str:
    text = f"**{entry.text}**" if entry.best else entry.text
    text += wording.WARNED * entry.warned + _VERDICTS.get(entry.verdict, "")
    return f"{text} ({entry.detail})" if entry.detail else text


def _grid(header: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "---") -> str:
    rule = ["---", *[align] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def short_leaderboard(view: RunView) -> tuple[list[str], list[list[str]]]:
    """A row for each method in the main cell of each data set and model. ASCII, but for users' names."""
    cells = [scope.main for scope in view.scopes]
    others = ("certified_accuracy", "median_margin")
    found = (m for cell in cells for m in (*view.worst_cases(cell), *view.measures(cell, *others)))
    measures = [CLEAN, *dict.fromkeys(found)]
    header = ["model" if view.is_eval else "method", *map(_heading, measures)]
    any_failed = any(
        view.failed(cell, m) for s in view.scopes for cell in s.cells for m in view.methods(cell)
    )
    rows = []
    for scope in view.scopes:
        for method in view.all_methods:
            if not (trials := sum(view.trials(cell, method) for cell in scope.cells)):
                continue
            row = [one_line(method), *(_text(view, scope.main, method, measure) for measure in measures)]
            if any_failed:
                failed = sum(view.failed(cell, method) for cell in scope.cells)
                row.append(f"{failed} of {trials}" if failed else "")
            rows.append([wording.scope_name(scope.main), *row] if len(cells) > 1 else row)
    return ["setting"] * (len(cells) > 1) + header + ["failed trials"] * any_failed, rows


def _heading(measure: Measure) -> str:
    if measure == CLEAN:
        return "clean"
    threat = f"{measure.norm} {'margin' if measure.eps is None else format_eps(measure.eps)}"
    return f"certified {threat}" if measure.metric == "certified_accuracy" else threat


def _text(view: RunView, cell: Cell, method: str, measure: Measure) -> str:
    if not (reading := view.readings(cell, measure).get(method)):
        return "-"
    return wording.amount(measure.metric, reading.mean).replace("∞", "inf") + WARNED * bool(reading.signs)
