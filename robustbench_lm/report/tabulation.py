"""Tables of values by method: the leaderboard and its relatives."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from robustbench_lm.report import audit, wording
from robustbench_lm.report.blocks import Column, Line, Table, TableCell
from robustbench_lm.report.view import (
    BALANCED,
    CLEAN,
    SECONDS,
    TEXTBOOK,
    WORST_CASE,
    Condition,
    Measure,
    RunView,
    Scope,
)
from robustbench_lm.results.readings import Comparison
from robustbench_lm.results.schema import AT_CHECKPOINTS, RECORDED, TEST_SET

#: More columns of values than this do not fit on a printed page, so the table is continued.
MAX_COLUMNS = 8
#: The mark of each verdict, by whether it is firm.
_VERDICTS = {("better", True): "▲", ("worse", True): "▼", ("better", False): "△", ("worse", False): "▽"}
_MARKS = {
    wording.WARNED: f"{wording.WARNED}\xa0The audit doubts this value, so it cannot be called better.",
    wording.FAILED: f"{wording.FAILED}\xa0Some seeds failed and are left out.",
}


_MARGINS = {
    "median_margin",
    "median_margin_lower",
    "median_margin_estimate",
    "layer_margin",
    "normalised_layer_margin",
}
_NO_GRADIENT = "∞ for an estimate: half of the examples have no gradient to divide by."
_INFINITE = {
    "median_margin": "∞ for a margin: no attack succeeded on half of the examples.",
    "median_margin_lower": "∞ for a proved margin: no valid change can break half of the examples.",
}


@dataclass(frozen=True)
class ColumnSource:
    """Where one column's values come from."""

    column: Column
    condition: Condition
    measure: Measure


def sources(view: RunView, condition: Condition, measures: Iterable[Measure]) -> list[ColumnSource]:
    return [ColumnSource(wording.column(view, measure), condition, measure) for measure in measures]


def across_conditions(view: RunView, scope: Scope, measure: Measure) -> list[ColumnSource]:
    """One measure, with a column for each condition that has it."""
    unit = wording.measure_detail(view, measure)
    found = []
    for condition in scope.conditions:
        if view.readings(condition, measure) or measure == CLEAN:
            detail = ",\xa0".join(filter(None, (wording.examples_name(view, condition), unit)))
            found.append(
                ColumnSource(
                    Column(wording.sentence_case(wording.noise_name(condition)), detail), condition, measure
                )
            )
    return found


def leading_measures(view: RunView, condition: Condition) -> list[Measure]:
    further = [
        m
        for m in view.measures(condition, TEST_SET)
        if m.threat in view.manifest.protocol.test_sets and not m.eps
    ]
    proved = view.measures(condition, "certified_accuracy", "abstention_rate", "median_margin")
    return [
        CLEAN,
        *view.measures(condition, "single_draw_accuracy"),
        *view.worst_cases(condition),
        *proved,
        *further,
    ]


def is_attacked(view: RunView, condition: Condition) -> bool:
    return bool(view.measures(condition, "robust_accuracy", "median_margin"))


def further_metrics(view: RunView) -> list[str]:
    """The registered metrics that the study asked for."""
    unasked = {BALANCED.metric, "wrong_label_auc"} - view.directions.keys()
    return [name for name in view.run.results["metric"].unique() if name not in (*RECORDED, *unasked)]


def of_metrics(view: RunView, condition: Condition, title: str, *metrics: str) -> list[Table]:
    return values(view, title, sources(view, condition, view.measures(condition, *metrics)))


def by_corruption(view: RunView, condition: Condition) -> list[Table]:
    """Each corruption and each file of a further test set, with one table for each level."""
    by_title = defaultdict(list)
    worst = [m for m in view.measures(condition, "robust_accuracy") if m.threat in view.members]
    for measure in (*view.measures(condition, "corrupted_accuracy"), *worst):
        threat = view.threat(measure.threat)
        title = "Right at every level up to" if measure.attack else "Accuracy at"
        name = "Mean" if threat.members else threat.title
        by_title[f"{title} {threat.level(measure.eps or 0)}"].append(
            ColumnSource(Column(name, "%"), condition, measure)
        )
    for measure in view.measures(condition, TEST_SET):
        name, _, file = (measure.threat or "").partition("/")
        if file or measure.eps:
            title = f"Accuracy on {name}" + (f" at severity {measure.eps:g}" if measure.eps else "")
            by_title[title].append(ColumnSource(Column(file or "All", "%"), condition, measure))
    return [table for title, columns in by_title.items() for table in values(view, title, columns)]


def leaderboard(view: RunView, condition: Condition, title: str = "") -> list[Table]:
    measures = [*leading_measures(view, condition), *view.measures(condition, SECONDS.metric)]
    return values(view, title, sources(view, condition, measures))


def checkpoint_boards(
    view: RunView, scope: Scope, conditions: Iterable[Condition], measures: Sequence[Measure], title: str
) -> list[Table]:
    """Each measure at the last and at the selected checkpoint, side by side."""
    columns = []
    for condition, measure in product(conditions, measures):
        regime = wording.regime_name(scope, condition) if condition != scope.main else ""
        for checkpoint, metric in AT_CHECKPOINTS[measure.metric].items():
            if view.readings(condition, there := measure._replace(metric=metric)):
                name = f"{wording.sentence_case(regime) or wording.metric_name(measure.metric)}, {checkpoint}"
                columns.append(
                    ColumnSource(Column(name, wording.measure_detail(view, measure)), condition, there)
                )
    return values(view, title, columns)


def attacked_checkpoints(view: RunView, scope: Scope) -> list[Table]:
    """The main condition's leaderboard at both checkpoints, if both were attacked."""
    if not view.measures(scope.main, "selected_robust_accuracy"):
        return []
    measures = [CLEAN, *view.worst_cases(scope.main)]
    return checkpoint_boards(view, scope, [scope.main], measures, "Leaderboard by checkpoint")


def regime_tables(view: RunView, scope: Scope) -> list[Table]:
    """Clean accuracy in every condition, then the whole leaderboard of each other condition that was attacked."""
    if not scope.regimes:
        return []
    found = values(view, "Test accuracy by training set", across_conditions(view, scope, CLEAN))
    found += checkpoint_boards(
        view,
        scope,
        [condition for condition in scope.regimes if condition.noisy],
        [CLEAN],
        "Test accuracy by checkpoint",
    )
    if BALANCED.metric in view.directions:
        found += values(view, "Balanced accuracy by training set", across_conditions(view, scope, BALANCED))
        imbalanced = [condition for condition in scope.regimes if condition.kind == "imbalance"]
        found += checkpoint_boards(view, scope, imbalanced, [BALANCED], "Balanced accuracy by checkpoint")
    for condition in scope.regimes:
        if is_attacked(view, condition):
            found += leaderboard(view, condition, f"Leaderboard with {wording.regime_name(scope, condition)}")
    return found


def values(view: RunView, title: str, columns: Sequence[ColumnSource]) -> list[Table]:
    """Each method's mean, with its interval or its standard deviation."""
    return _tabulate(view, title, columns, partial(value, view), partial(_spread, view))


def differences(view: RunView, title: str, columns: Sequence[ColumnSource]) -> list[Table]:
    """Each method minus the baseline, with both intervals, p and the verdict."""
    columns = [
        replace(source, column=replace(source.column, detail=source.column.detail.replace("%", "points")))
        for source in columns
        if any(
            _tested(view.comparison(source.condition, m, source.measure))
            for m in view.methods(source.condition)
        )
    ]
    key = (
        "Beneath each difference: its 95% interval over seeds and test examples, the interval over seeds alone, "
        "and p. Only p is corrected for the number of methods."
    )
    return _tabulate(view, title, columns, partial(_difference, view), lambda _: key, without=view.baseline)


def by_attack(view: RunView, condition: Condition) -> list[Table]:
    """For each threat with compared attacks: clean accuracy, each attack's and the worst case, at each checkpoint."""
    order: list[str | None] = [*TEXTBOOK, "autoattack"]
    found = []
    for worst in view.worst_cases(condition):
        attacks = [
            m for m in view.measures(condition, worst.metric) if m != worst == m._replace(attack=WORST_CASE)
        ]
        if not attacks:
            continue
        attacks.sort(key=lambda m: order.index(m.attack) if m.attack in order else len(order))
        columns = [
            ColumnSource(Column(wording.attack_name(m.attack) or "Clean", "%"), condition, m)
            for m in (CLEAN, *attacks, worst)
        ]
        title = f"Accuracy under each attack at {wording.threat_name(view, worst.threat, worst.eps)}"
        both = view.measures(condition, "selected_robust_accuracy")
        each = {
            checkpoint: _tabulate(
                view,
                title,
                [_at(c, checkpoint) for c in columns],
                partial(_attack, view),
                partial(_spread, view),
            )
            for checkpoint in (("selected", "last") if both else ("",))
        }
        found += [
            _interleaved(view, dict(zip(each, parts, strict=True)))
            for parts in zip(*each.values(), strict=True)
        ]
    return found


def _at(source: ColumnSource, checkpoint: str) -> ColumnSource:
    metric = AT_CHECKPOINTS[source.measure.metric].get(checkpoint, source.measure.metric)
    return replace(source, measure=source.measure._replace(metric=metric))


def _interleaved(view: RunView, by_checkpoint: dict[str, Table]) -> Table:
    """One table with a row for each method and checkpoint. A loaded method has only the one that it was given."""
    first, *others = by_checkpoint.values()
    if not others:
        return first
    lines: list[Line] = []
    for same in zip(*(table.lines for table in by_checkpoint.values()), strict=True):
        named = [
            replace(line, remark=", ".join(filter(None, (f"{checkpoint} checkpoint", line.remark))))
            for checkpoint, line in zip(by_checkpoint, same, strict=True)
        ]
        lines += same[-1:] if view.original[same[0].name] in view.manifest.loaded else named
    sentences = dict.fromkeys(
        text for table in by_checkpoint.values() for text in re.split(r"(?<=\.) ", table.key)
    )
    return replace(
        first,
        lines=tuple(lines),
        key=" ".join(["The selected checkpoint is the best on validation data.", *sentences]),
    )


def published(view: RunView) -> list[Table]:
    """The tables that are also written as Markdown and LaTeX, each titled so that it stands alone."""
    found = []
    for scope in view.scopes:
        condition, name = scope.main, wording.scope_name(scope.main)
        tables = (
            leaderboard(view, condition, "Leaderboard")
            + by_attack(view, condition)
            + attacked_checkpoints(view, scope)
        )
        tables += of_metrics(view, condition, "Further metrics", *further_metrics(view)) + by_corruption(
            view, condition
        )
        found += [
            replace(table, title=f"{table.title}: {name}") for table in tables + regime_tables(view, scope)
        ]
    return found


def marks(view: RunView, condition: Condition, method: str, measure: Measure) -> str:
    """The marks of a value that a warning or a failed seed may flatter."""
    warned = view.readings(condition, measure)[method].signs
    return wording.WARNED * bool(warned) + wording.FAILED * bool(view.failed(condition, method))


def mark_meanings(texts: Iterable[str]) -> list[str]:
    """What each mark that occurs in `texts` means."""
    joined = "".join(texts)
    return [meaning for mark, meaning in _MARKS.items() if mark in joined]


def verdict_meanings(view: RunView, entries: Iterable[TableCell]) -> list[str]:
    found = {entry.verdict for entry in entries}
    meanings = [f"▲\xa0better and ▼\xa0worse than {view.baseline}."] * bool(found & {"▲", "▼"})
    return meanings + ["△\xa0better and ▽\xa0worse on these test examples only."] * bool(found & {"△", "▽"})


def value(view: RunView, condition: Condition, method: str, measure: Measure) -> TableCell:
    if not (reading := view.readings(condition, measure).get(method)):
        return _absent(view, condition, method)
    text, low, high = (
        wording.number(wording.quantity(view, measure), v) for v in (reading.mean, reading.low, reading.high)
    )
    span = wording.interval(wording.quantity(view, measure), reading.low, reading.high) * (low != high)
    if view.deviation:
        text += f" ± {wording.number(wording.quantity(view, measure), reading.deviation)}" * (
            not math.isnan(reading.deviation)
        )
    flags = marks(view, condition, method, measure)
    return TableCell(
        text + flags,
        (span,) if span and not view.deviation else (),
        reading.mean,
        verdict=_verdict(view.comparison(condition, method, measure)),
        best=not flags and _leads(view, condition, method, measure),
    )


def _tested(found: Comparison | None) -> bool:
    return bool(found and not math.isnan(found.p))


def _verdict(found: Comparison | None) -> str:
    return _VERDICTS.get((found.verdict, found.firm), "") if found else ""


def _leads(view: RunView, condition: Condition, method: str, measure: Measure) -> bool:
    direction, readings = view.directions.get(measure.metric, 0), view.readings(condition, measure)
    scores = [direction * reading.mean for reading in readings.values()]
    return direction * readings[method].mean == max(scores) > min(scores)


def _spread(view: RunView, columns: Sequence[ColumnSource]) -> str:
    """Say what the ranges in these columns cover."""
    if view.deviation:
        return "Values are the mean ± the standard deviation over seeds."
    covered: dict[str, dict[str, None]] = {}
    for source in columns:
        readings = view.readings(source.condition, source.measure).values()
        parts = ["seeds"] * any(r.seeds > 1 for r in readings) + ["test examples"] * any(
            r.sampled for r in readings
        )
        if parts:
            covered.setdefault(" and ".join(parts), {})[
                wording.metric_name(source.measure.metric).lower()
            ] = None
    if not covered:
        return ""
    first, *rest = covered
    others = "".join(f", and over {what} for {wording.listed(covered[what])}" for what in rest)
    return f"Ranges are 95% intervals over {first}{others}."


def _remark(view: RunView, conditions: Sequence[Condition], method: str) -> str:
    trials, failed, seeds = view.trials(conditions[0], method), view.failed(conditions[0], method), ""
    if len(conditions) == 1 and not view.is_eval:
        fewer = f"only {wording.counted(trials, 'seed')}" * (trials < view.planned(method))
        fewer = "one checkpoint" if trials == 1 and view.original[method] in view.manifest.loaded else fewer
        seeds = f"{failed} of {wording.counted(trials, 'seed')} failed" if failed else fewer
    own = view.architectures.get(method)
    return ", ".join(filter(None, (own if own != conditions[0].model else None, seeds)))


def _tabulate(
    view: RunView,
    title: str,
    columns: Sequence[ColumnSource],
    entry: Callable[[Condition, str, Measure], TableCell],
    key: Callable[[Sequence[ColumnSource]], str],
    *,
    without: str | None = None,
) -> list[Table]:
    conditions = list(dict.fromkeys(source.condition for source in columns))
    tried = {method for condition in conditions for method in view.methods(condition)} - {without}
    if not tried:
        return []
    width = math.ceil(len(columns) / math.ceil(len(columns) / MAX_COLUMNS))
    found = []
    for start in range(0, len(columns), width):
        part = columns[start : start + width]
        lines = tuple(
            Line(
                method,
                tuple(entry(s.condition, method, s.measure) for s in part),
                _remark(view, conditions, method),
            )
            for method in view.all_methods
            if method in tried
        )
        entries = [condition for line in lines for condition in line.entries]
        meanings = [key(part), *verdict_meanings(view, entries), *mark_meanings(e.text for e in entries)]
        infinite = {
            s.measure.metric
            for line in lines
            for s, e in zip(part, line.entries, strict=True)
            if "∞" in e.text
        }
        meanings += dict.fromkeys(
            _INFINITE.get(metric, _NO_GRADIENT) for metric in sorted(infinite & _MARGINS)
        )
        meanings += ["Bold: the best mean, unless it is in doubt."] * any(e.best for e in entries)
        meanings += ["Shaded: the audit finds that PGD is fooled."] * any(e.masked for e in entries)
        name = f"{title or 'Leaderboard'}, continued" if start else title
        headings = tuple(source.column for source in part)
        main = next((at for at, source in enumerate(part) if source.measure.attack == WORST_CASE), 0)
        found.append(
            Table(name, view.subject.title(), headings, lines, " ".join(filter(None, meanings)), main=main)
        )
    return found


def _absent(view: RunView, condition: Condition, method: str) -> TableCell:
    if method not in view.methods(condition):
        return TableCell("not run")
    return TableCell("failed" if method in view.lost(condition) else "not measured")


def _difference(view: RunView, condition: Condition, method: str, measure: Measure) -> TableCell:
    found, metric = view.comparison(condition, method, measure), wording.quantity(view, measure)
    if method not in view.readings(condition, measure):
        return _absent(view, condition, method)
    if not found or math.isnan(found.difference):
        return TableCell("not paired")
    details = [wording.interval(metric, found.low, found.high, signed=True) if found.sampled else ""]
    if _tested(found):
        over_seeds = wording.interval(metric, *found.over_seeds, signed=True)
        details += [over_seeds and f"seeds: {over_seeds}", wording.p_value(found.p)]
        details += ["these weights only"] if found.of_weights else []
    flags = dict.fromkeys("".join(marks(view, condition, name, measure) for name in (method, view.baseline)))
    return TableCell(
        wording.number(metric, found.difference, signed=True) + "".join(flags),
        tuple(filter(None, details)),
        found.difference,
        verdict=_verdict(found),
    )


def _attack(view: RunView, condition: Condition, method: str, measure: Measure) -> TableCell:
    """A loaded model has one checkpoint, which stands for both."""
    if view.original[method] not in view.manifest.loaded and method not in view.readings(condition, measure):
        return _absent(view, condition, method)
    evaluated = measure._replace(metric="robust_accuracy" if measure.attack else CLEAN.metric)
    measure = measure if method in view.readings(condition, measure) else evaluated
    fooled = measure.attack == "pgd" and bool(audit.masking(view, condition, method, evaluated))
    return replace(value(view, condition, method, measure), masked=fooled)
