"""Tables of figures by method: the leaderboard and its relatives."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from robustbench_lm import tables
from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Column, Entry, Line, Table
from robustbench_lm.report.study import CLEAN, ITERATIVE, TEXTBOOK, WORST_CASE, Cell, Measure, Scope, Study

#: More columns of figures than this do not fit on a printed page, so the table is continued.
MAX_COLUMNS = 7
#: PGD or CW is highlighted if it leaves this much more accuracy than the worst case.
OVERSTATEMENT = 0.1


@dataclass(frozen=True)
class Source:
    """Where one column's figures come from."""

    column: Column
    cell: Cell
    measure: Measure


def sources(cell: Cell, measures: Iterable[Measure]) -> list[Source]:
    return [
        Source(Column(wording.metric_name(m.metric), wording.measure_detail(m)), cell, m) for m in measures
    ]


def across_cells(study: Study, scope: Scope, measure: Measure) -> list[Source]:
    """One measure, with a column for each cell that has it."""
    return [
        Source(Column(wording.sentence_case(wording.regime_name(scope, cell)), "%"), cell, measure)
        for cell in scope.cells
        if study.readings(cell, measure) or measure == CLEAN
    ]


def leading_measures(study: Study, cell: Cell) -> list[Measure]:
    return [CLEAN, *study.worst_cases(cell), *study.measures(cell, "certified_accuracy", "median_margin")]


def leaderboard(study: Study, cell: Cell, title: str = "") -> list[Table]:
    return figures(study, title, sources(cell, leading_measures(study, cell)))


def regime_boards(study: Study, scope: Scope) -> list[Table]:
    """Clean accuracy in every cell, then the whole leaderboard of each other cell that was attacked."""
    if not scope.regimes:
        return []
    found = figures(study, "Clean accuracy by training set", across_cells(study, scope, CLEAN))
    for cell in scope.regimes:
        if len(leading_measures(study, cell)) > 1:
            title = f"Leaderboard with {wording.regime_name(scope, cell)}"
            found += folded(leaderboard(study, cell, title))
    return found


def figures(study: Study, title: str, columns: Sequence[Source]) -> list[Table]:
    """Each method's mean and interval."""
    return _tabulate(study, title, columns, _figure)


def differences(study: Study, title: str, columns: Sequence[Source]) -> list[Table]:
    """Each method minus the baseline, with the verdict."""
    columns = [
        replace(source, column=replace(source.column, detail=_in_points(source.column.detail)))
        for source in columns
        if study.compares(source.cell)
    ]
    return _tabulate(study, title, columns, _difference, without=study.baseline)


def by_attack(study: Study, cell: Cell, worst: Measure) -> list[Table]:
    """The accuracy that each attack leaves at one threat, beside the worst case."""
    measures = [m for m in study.measures(cell, worst.metric) if m._replace(attack=WORST_CASE) == worst]
    order: list[str | None] = [WORST_CASE, *TEXTBOOK]
    measures.sort(key=lambda m: order.index(m.attack) if m.attack in order else len(order))
    if len(measures) < 2:
        return []
    columns = [Source(Column(wording.attack_name(m.attack)), cell, m) for m in measures]
    title = f"Accuracy (%) left by each attack at {wording.threat_name(worst.norm, worst.eps)}"
    return _tabulate(study, title, columns, _attack)


def key(study: Study, found: Iterable[Table], *, better: str = "▲", worse: str = "▼") -> str:
    """What the marks in these tables mean. Those that do not occur go unexplained."""
    entries = [entry for table in found for line in table.lines for entry in line.entries]
    over = "test examples" if study.is_eval else "seeds"
    meanings = {
        f"Ranges are 95% intervals over {over}.": any(e.detail for e in entries),
        f"{better}\xa0better and {worse}\xa0worse than {study.baseline}.": any(
            e.verdict in ("better", "worse") for e in entries
        ),
        "Bold: the best mean, unless it is in doubt.": any(e.best for e in entries),
        f"{wording.WARNED}\xa0The audit has a warning on this figure.": any(e.warned for e in entries),
        f"{wording.FAILED}\xa0Some seeds failed and are left out.": any(
            wording.FAILED in e.text for e in entries
        ),
        "∞: no attack succeeded on half of the examples.": any("∞" in e.text for e in entries),
    }
    return " ".join(meaning for meaning, occurs in meanings.items() if occurs)


def published(study: Study) -> list[Table]:
    """The tables that are also written as Markdown and LaTeX, each titled so that it stands alone."""
    found = []
    for scope in study.scopes:
        name = wording.scope_name(scope.main)
        for table in leaderboard(study, scope.main, "Leaderboard") + regime_boards(study, scope):
            found.append(replace(table, title=f"{table.title}: {name}"))
    return found


def folded(found: Iterable[Table], when: bool = True) -> list[Table]:
    return [replace(table, folded=when) for table in found]


def _failures(study: Study, cell: Cell, method: str) -> str:
    failed = study.failed(cell, method)
    if failed and study.is_eval:
        return "failed"
    return f"{failed} of {wording.counted(study.trials(cell, method), 'seed')} failed" if failed else ""


def _remark(study: Study, cell: Cell, method: str) -> str:
    trials = study.trials(cell, method)
    fewer = trials < len(study.manifest.seeds) and not study.is_eval
    return _failures(study, cell, method) or f"only {wording.counted(trials, 'seed')}" * fewer


def _in_points(detail: str) -> str:
    return detail.replace("%", "pts")


def _tabulate(
    study: Study,
    title: str,
    columns: Sequence[Source],
    entry: Callable[[Study, Source, str], Entry],
    *,
    without: str | None = None,
) -> list[Table]:
    cells = list(dict.fromkeys(source.cell for source in columns))
    tried = {method for cell in cells for method in study.methods(cell)} - {without}
    if not tried:
        return []
    width = math.ceil(len(columns) / math.ceil(len(columns) / MAX_COLUMNS))
    found = []
    for start in range(0, len(columns), width):
        part = columns[start : start + width]
        lines = tuple(
            Line(
                method,
                tuple(entry(study, source, method) for source in part),
                _remark(study, cells[0], method) if len(cells) == 1 else "",
            )
            for method in study.all_methods
            if method in tried
        )
        name = f"{title or 'Leaderboard'}, continued" if start else title
        found.append(Table(name, tuple(source.column for source in part), lines))
    return found


def _absent(study: Study, cell: Cell, method: str) -> Entry:
    return Entry("failed" if method in study.lost(cell) else "n/a")


def _figure(study: Study, source: Source, method: str) -> Entry:
    cell, measure = source.cell, source.measure
    readings = study.readings(cell, measure)
    if not (reading := readings.get(method)):
        return _absent(study, cell, method)
    comparison = study.comparison(cell, method, measure)
    remark = _failures(study, cell, method)
    hints = [f"Audit warning: {', '.join(reading.signs)}" if reading.signs else "", remark]
    # Nothing measured here is negative but an angular margin, whatever a t interval says.
    low = max(reading.low, 0.0) if measure.metric != "angular_margin" else reading.low
    varies = wording.number(measure.metric, low) != wording.number(measure.metric, reading.high)
    return Entry(
        wording.number(measure.metric, reading.mean) + (wording.FAILED if remark else ""),
        wording.interval(measure.metric, low, reading.high) if varies else "",
        reading.mean,
        verdict=comparison.verdict if comparison and comparison.verdict != "inconclusive" else "",
        warned=bool(reading.signs),
        best=_is_best(study, source, method),
        hint="; ".join(filter(None, hints)),
    )


def _is_best(study: Study, source: Source, method: str) -> bool:
    """A figure that a warning or a lost seed may flatter is never set in bold, nor is an all-round tie."""
    direction = tables.DIRECTION.get(source.measure.metric, 0)
    readings = study.readings(source.cell, source.measure)
    scores = [direction * reading.mean for reading in readings.values()]
    leads = direction * readings[method].mean == max(scores) > min(scores)
    return leads and not readings[method].signs and not study.failed(source.cell, method)


def _difference(study: Study, source: Source, method: str) -> Entry:
    found, metric = study.comparison(source.cell, method, source.measure), source.measure.metric
    if not found or math.isnan(found.difference):
        return _absent(study, source.cell, method)
    readings = study.readings(source.cell, source.measure)
    p = "" if math.isnan(found.p) else f"Holm-corrected p = {found.p:.2g}"
    return Entry(
        wording.number(metric, found.difference, signed=True),
        wording.interval(metric, found.low, found.high, signed=True),
        found.difference,
        verdict=found.verdict,
        warned=any(readings[name].signs for name in (method, study.baseline) if name in readings),
        hint="; ".join(filter(None, (p, found.note))),
    )


def _attack(study: Study, source: Source, method: str) -> Entry:
    entry = replace(_figure(study, source, method), verdict="", best=False)
    worst = study.readings(source.cell, source.measure._replace(attack=WORST_CASE)).get(method)
    if entry.value is None or not worst or source.measure.attack == WORST_CASE:
        return entry
    gap = entry.value - worst.mean
    return replace(
        entry,
        detail=wording.number(source.measure.metric, gap, signed=True),
        overstated=source.measure.attack in ITERATIVE and gap >= OVERSTATEMENT,
    )
