"""Tables of values by method: the leaderboard and its relatives."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Column, Line, Table, TableCell
from robustbench_lm.report.view import (
    BALANCED,
    CLEAN,
    ITERATIVE,
    TEXTBOOK,
    WORST_CASE,
    Cell,
    Measure,
    RunView,
    Scope,
)
from robustbench_lm.results import schema

#: More columns of values than this do not fit on a printed page, so the table is continued.
MAX_COLUMNS = 7
#: PGD or CW is highlighted if it leaves this much more accuracy than the worst case.
OVERSTATEMENT = 0.1


@dataclass(frozen=True)
class ColumnSource:
    """Where one column's values come from."""

    column: Column
    cell: Cell
    measure: Measure


def sources(cell: Cell, measures: Iterable[Measure]) -> list[ColumnSource]:
    return [
        ColumnSource(Column(wording.metric_name(m.metric), wording.measure_detail(m)), cell, m)
        for m in measures
    ]


def across_cells(view: RunView, scope: Scope, measure: Measure) -> list[ColumnSource]:
    """One measure, with a column for each cell that has it."""
    unit = wording.measure_detail(measure)
    return [
        ColumnSource(Column(wording.sentence_case(wording.regime_name(scope, cell)), unit), cell, measure)
        for cell in scope.cells
        if view.readings(cell, measure) or measure == CLEAN
    ]


def leading_measures(view: RunView, cell: Cell) -> list[Measure]:
    return [CLEAN, *view.worst_cases(cell), *view.measures(cell, "certified_accuracy", "median_margin")]


def leaderboard(view: RunView, cell: Cell, title: str = "") -> list[Table]:
    return values(view, title, sources(cell, leading_measures(view, cell)))


def regime_boards(view: RunView, scope: Scope) -> list[Table]:
    """Clean accuracy in every cell, then the whole leaderboard of each other cell that was attacked."""
    if not scope.regimes:
        return []
    found = values(view, "Clean accuracy by training set", across_cells(view, scope, CLEAN))
    if BALANCED.metric in view.directions:
        found += values(view, "Balanced accuracy by training set", across_cells(view, scope, BALANCED))
    for cell in scope.regimes:
        if len(leading_measures(view, cell)) > 1:
            title = f"Leaderboard with {wording.regime_name(scope, cell)}"
            found += folded(leaderboard(view, cell, title))
    return found


def values(view: RunView, title: str, columns: Sequence[ColumnSource]) -> list[Table]:
    """Each method's mean and interval."""
    return _tabulate(view, title, columns, _value)


def differences(view: RunView, title: str, columns: Sequence[ColumnSource]) -> list[Table]:
    """Each method minus the baseline, with the verdict."""
    columns = [
        replace(source, column=replace(source.column, detail=_in_points(source.column.detail)))
        for source in columns
        if view.compares(source.cell)
    ]
    return _tabulate(view, title, columns, _difference, without=view.baseline)


def by_attack(view: RunView, cell: Cell, worst: Measure) -> list[Table]:
    """The accuracy that each attack leaves at one threat, beside the worst case."""
    measures = [m for m in view.measures(cell, worst.metric) if m._replace(attack=WORST_CASE) == worst]
    order: list[str | None] = [WORST_CASE, *TEXTBOOK]
    measures.sort(key=lambda m: order.index(m.attack) if m.attack in order else len(order))
    if len(measures) < 2:
        return []
    columns = [ColumnSource(Column(wording.attack_name(m.attack)), cell, m) for m in measures]
    title = f"Accuracy (%) left by each attack at {wording.threat_name(worst.norm, worst.eps)}"
    return _tabulate(view, title, columns, _attack)


def key(view: RunView, found: Iterable[Table], *, better: str = "▲", worse: str = "▼") -> str:
    """What the marks in these tables mean. Those that do not occur go unexplained."""
    entries = [entry for table in found for line in table.lines for entry in line.entries]
    over = "test examples" if view.is_eval else "seeds"
    meanings = {
        f"Ranges are 95% intervals over {over}.": any(e.detail for e in entries),
        f"{better}\xa0better and {worse}\xa0worse than {view.baseline}.": any(
            e.verdict in ("better", "worse") for e in entries
        ),
        "Bold: the best mean, unless it is in doubt.": any(e.best for e in entries),
        f"{wording.WARNED}\xa0The audit has a warning on this value.": any(e.warned for e in entries),
        f"{wording.FAILED}\xa0Some seeds failed and are left out.": any(
            wording.FAILED in e.text for e in entries
        ),
        "∞: no attack succeeded on half of the examples.": any("∞" in e.text for e in entries),
    }
    return " ".join(meaning for meaning, occurs in meanings.items() if occurs)


def published(view: RunView) -> list[Table]:
    """The tables that are also written as Markdown and LaTeX, each titled so that it stands alone."""
    found = []
    for scope in view.scopes:
        name = wording.scope_name(scope.main)
        for table in leaderboard(view, scope.main, "Leaderboard") + regime_boards(view, scope):
            found.append(replace(table, title=f"{table.title}: {name}"))
    return found


def folded(found: Iterable[Table], when: bool = True) -> list[Table]:
    return [replace(table, folded=when) for table in found]


def _failures(view: RunView, cell: Cell, method: str) -> str:
    failed = view.failed(cell, method)
    if failed and view.is_eval:
        return "failed"
    return f"{failed} of {wording.counted(view.trials(cell, method), 'seed')} failed" if failed else ""


def _remark(view: RunView, cells: Sequence[Cell], method: str) -> str:
    trials = view.trials(cells[0], method)
    fewer = trials < len(view.manifest.seeds) and not view.is_eval
    seeds = _failures(view, cells[0], method) or f"only {wording.counted(trials, 'seed')}" * fewer
    return ", ".join(filter(None, (view.architectures.get(method), seeds * (len(cells) == 1))))


def _in_points(detail: str) -> str:
    return detail.replace("%", "pts")


def _tabulate(
    view: RunView,
    title: str,
    columns: Sequence[ColumnSource],
    entry: Callable[[RunView, ColumnSource, str], TableCell],
    *,
    without: str | None = None,
) -> list[Table]:
    cells = list(dict.fromkeys(source.cell for source in columns))
    tried = {method for cell in cells for method in view.methods(cell)} - {without}
    if not tried:
        return []
    width = math.ceil(len(columns) / math.ceil(len(columns) / MAX_COLUMNS))
    found = []
    for start in range(0, len(columns), width):
        part = columns[start : start + width]
        lines = tuple(
            Line(
                method,
                tuple(entry(view, source, method) for source in part),
                _remark(view, cells, method),
            )
            for method in view.all_methods
            if method in tried
        )
        name = f"{title or 'Leaderboard'}, continued" if start else title
        found.append(Table(name, tuple(source.column for source in part), lines))
    return found


def _absent(view: RunView, cell: Cell, method: str) -> TableCell:
    return TableCell("failed" if method in view.lost(cell) else "n/a")


def _value(view: RunView, source: ColumnSource, method: str) -> TableCell:
    cell, measure = source.cell, source.measure
    readings = view.readings(cell, measure)
    if not (reading := readings.get(method)):
        return _absent(view, cell, method)
    comparison = view.comparison(cell, method, measure)
    remark = _failures(view, cell, method)
    hints = [f"Audit warning: {', '.join(reading.signs)}" if reading.signs else "", remark]
    # None of our own metrics is negative but an angular margin, whatever a t interval says.
    low = max(reading.low, 0.0) if measure.metric in schema.RECORDED - {"angular_margin"} else reading.low
    varies = wording.number(measure.metric, low) != wording.number(measure.metric, reading.high)
    return TableCell(
        wording.number(measure.metric, reading.mean) + (wording.FAILED if remark else ""),
        wording.interval(measure.metric, low, reading.high) if varies else "",
        reading.mean,
        verdict=comparison.verdict if comparison and comparison.verdict != "inconclusive" else "",
        warned=bool(reading.signs),
        best=_is_best(view, source, method),
        hint="; ".join(filter(None, hints)),
    )


def _is_best(view: RunView, source: ColumnSource, method: str) -> bool:
    """Whether a value is set in bold. One that a warning or a lost seed may flatter is not, nor a full tie."""
    direction = view.directions.get(source.measure.metric, 0)
    readings = view.readings(source.cell, source.measure)
    scores = [direction * reading.mean for reading in readings.values()]
    leads = direction * readings[method].mean == max(scores) > min(scores)
    return leads and not readings[method].signs and not view.failed(source.cell, method)


def _difference(view: RunView, source: ColumnSource, method: str) -> TableCell:
    found, metric = view.comparison(source.cell, method, source.measure), source.measure.metric
    if not found or math.isnan(found.difference):
        return _absent(view, source.cell, method)
    readings = view.readings(source.cell, source.measure)
    p = "" if math.isnan(found.p) else f"Holm-corrected p = {found.p:.2g}"
    return TableCell(
        wording.number(metric, found.difference, signed=True),
        wording.interval(metric, found.low, found.high, signed=True),
        found.difference,
        verdict=found.verdict,
        warned=any(readings[name].signs for name in (method, view.baseline) if name in readings),
        hint="; ".join(filter(None, (p, found.note))),
    )


def _attack(view: RunView, source: ColumnSource, method: str) -> TableCell:
    entry = replace(_value(view, source, method), verdict="", best=False)
    worst = view.readings(source.cell, source.measure._replace(attack=WORST_CASE)).get(method)
    if entry.value is None or not worst or source.measure.attack == WORST_CASE:
        return entry
    gap = entry.value - worst.mean
    return replace(
        entry,
        detail=wording.number(source.measure.metric, gap, signed=True),
        overstated=source.measure.attack in ITERATIVE and gap >= OVERSTATEMENT,
    )
