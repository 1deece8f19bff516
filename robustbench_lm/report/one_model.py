"""The report of an evaluated model: its answer, its classes, its weakest examples, and what to try next."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from robustbench_lm import stats
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.report import audit, boards, wording
from robustbench_lm.report.answer import bar, bar_key
from robustbench_lm.report.blocks import (
    Answer,
    Card,
    Claim,
    Column,
    Line,
    Listing,
    Statement,
    Table,
    TableCell,
)
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import CLEAN, Cell, Measure, RunView
from robustbench_lm.report.wording import amount, listed
from robustbench_lm.threat import NORMS

_MOST_CLASSES, _MOST_EXAMPLES, _MOST_MISTAKES = 20, 10, 50
#: An interval wider than this is worth more examples.
_WIDE = 0.06
_REMEDIES = {
    "collapsed": "Check the normalisation (--mean, --std), the class order (--classes) and the weights.",
    "black-box": "Lend it the gradients of a similar network with --surrogate.",
    "unreliable-gradients": "Lend it the gradients of a similar, smooth network with --surrogate.",
    "solver-stopped": "Give the solver longer with --exact SECONDS.",
    "weak-suite": "Attack again with --suite standard.",
    "unstable-predictions": "Make the model deterministic, and independent of the rest of its batch.",
    "invalid-points": "Find where the model returns NaN or infinite gradients.",
}


def answer(view: RunView) -> Answer:
    cell, (model,) = view.scopes[0].main, view.all_methods
    clean, measure = view.readings(cell, CLEAN)[model], _main_measure(view, cell)
    text = f"classifies {amount(CLEAN.metric, clean.mean)} of the test examples correctly"
    if reading := view.readings(cell, measure).get(model):
        value, threat = (
            amount(measure.metric, reading.mean),
            wording.threat_name(view, measure.threat, measure.eps),
        )
        if measure.attack:
            attack = "any attack" if audit.is_exact(view, cell, measure) else "the strongest attack found"
            attack = attack if view.threat(measure.threat).searches else "the worst change"
            text += f", and {value} under {attack} at {threat}"
        elif measure.threat:
            text += f", with a median {threat} margin of {value}"
    signs = listed(map(audit.sign_name, reading.signs if reading else ()))
    lead = Claim(model, text + ".", f"A warning puts that in doubt: {signs}." * bool(signs))
    measures = boards.leading_measures(view, cell)
    rows = tuple(
        (_name(view, m), (bar(view, cell, model, m),)) for m in measures if wording.is_percent(m.metric)
    )
    said = [
        Statement(_name(view, m), wording.with_interval(m.metric, view.readings(cell, m)[model]) + ".")
        for m in measures
    ]
    if weakest := _weakest_class(view, cell, model):
        said.append(Statement("Weakest class", weakest))
    return Answer("", (lead,), (Card("Accuracy", "", ("",), rows, (tuple(said),), bar_key(rows)),))


def next_steps(view: RunView) -> Iterator[Statement]:
    """Advice that follows from this run's results, the most pressing first."""
    cell, (model,) = view.scopes[0].main, view.all_methods
    found, protocol, measure = audit.findings(view), view.manifest.protocol, _main_measure(view, cell)
    clean, reading = (view.readings(cell, m)[model] for m in (CLEAN, measure))
    signs = [finding.sign for finding in found if finding.doubts_worst_case]
    if (
        stats.near_chance(clean.mean, len(view.manifest.datasets[cell.dataset].classes))
        or "collapsed" in signs
    ):
        yield Statement(
            "Check the set-up", f"The model is hardly better than a guess. {_REMEDIES['collapsed']}"
        )
        return
    known = {
        sign: remedy
        for sign, remedy in _REMEDIES.items()
        if sign != "black-box" or not view.manifest.datasets[cell.dataset].table
    }
    if remedies := dict.fromkeys(known.get(sign, "Attack again with --suite thorough.") for sign in signs):
        yield Statement("Settle the warning", " ".join(remedies))
    if any(finding.sign == audit.MASKED for finding in found):
        yield Statement("Do not rely on PGD", "It overstates this model. Quote and gate the worst case.")
    if measure.attack and measure.threat in NORMS and reading.high < clean.mean / 2:
        text = (
            f"The attack breaks {1 - reading.mean / clean.mean:.0%} of the correct answers. Compare the losses "
            f"adversarial and trades at {wording.threat_name(view, measure.threat, measure.eps)} in a study."
        )
        yield Statement("Train for this threat", text)
    classes = _classes(view, cell, model)
    if weak := listed(
        view.class_name(cell, label) for label in _clearly_weak(classes, _with_examples(view, cell))
    ):
        yield Statement(
            "Look at weak classes", f"Clearly below the rest: {weak}. Check their data and labels."
        )
    if measure.attack and reading.high - reading.low > _WIDE:
        text = f"The interval is {100 * (reading.high - reading.low):.0f} points wide."
        yield Statement("Attack more examples", f"{text} Four times as many examples would halve it.")
    if not protocol.margins:
        yield Statement(
            "Measure margins", "--margins finds how close each example is to being misclassified."
        )
    if not view.measures(cell, "certified_accuracy", "median_margin_lower") and not found:
        yield Statement("Ask for proof", "Attacks give upper bounds only. --certify proves a lower one.")
    yield Statement(
        "Guard it", "run-bench baseline keeps this run, and run-bench check tests the next model on it."
    )


def class_tables(view: RunView, cell: Cell, model: str) -> list[Table]:
    """Each class's accuracy and what it is confused with, from the weakest class to the strongest."""
    measure, classes, lines = _with_examples(view, cell), _classes(view, cell, model), []
    for label, frame in classes.items():
        correct = frame["prediction"] == label
        entries = [TableCell(f"{len(frame):,}", value=len(frame)), _share(correct)]
        entries.append(_commonest(view, cell, frame.loc[~correct, "prediction"]))
        if measure.attack:
            robust = _survives(frame, measure)
            entries += [
                _share(robust),
                _commonest(view, cell, frame.loc[correct & ~robust, "adversarial_prediction"]),
            ]
        lines.append(Line(view.class_name(cell, label), tuple(entries)))
    if not lines:
        return []
    columns = [Column("Examples"), Column("Clean accuracy", "%"), Column("Mistaken for", "without attack")]
    columns += [Column("Worst case", wording.measure_detail(view, measure))] * bool(measure.attack)
    if measure.attack and any(frame["adversarial_prediction"].notna().any() for frame in classes.values()):
        columns.append(Column("Turned into", "by the attack"))
    lines = [Line(line.name, line.entries[: len(columns)]) for line in lines]
    key, of = "Ranges are 95% intervals over the class's examples.", _of(view, model)
    parts = {
        f"Classes{of}" * bool(of): lines[:_MOST_CLASSES],
        f"The other classes{of}": lines[_MOST_CLASSES:],
    }
    return [
        Table(title, "Class", tuple(columns), tuple(part), key, folded=place > 0)
        for place, (title, part) in enumerate(parts.items())
        if part
    ]


def example_listings(view: RunView, cell: Cell, model: str) -> list[Listing]:
    """The correct examples that the smallest change breaks, and those that are wrong without any."""
    measure = _with_examples(view, cell)
    if (frame := _examples(view, cell, model)) is None:
        return []
    correct, norm, of = (
        frame["prediction"] == frame["label"],
        wording.size_name(view, measure.threat),
        _of(view, model),
    )
    broken = frame[correct & np.isfinite(frame["margin_upper"])]
    weakest = broken.nsmallest(_MOST_EXAMPLES, "margin_upper")
    turned = broken["adversarial_prediction"].notna().any()
    rows = tuple(
        (
            example_name(row),
            view.class_name(cell, row["label"]),
            *([view.class_name(cell, row["adversarial_prediction"])] if turned else []),
            wording.distance(view, measure.threat, row["margin_upper"]),
        )
        for _, row in weakest.iterrows()
    )
    header = (
        "Example",
        "Class",
        *["Turned into"] * bool(turned),
        norm,
    )
    title, key = "Correct, but broken by the smallest change", ""
    if measure.threat not in view.manifest.protocol.margins and view.threat(measure.threat).searches:
        title = f"Correct, but broken by an attack: {len(rows)} of {len(broken):,}"
        key = "The attacks stop at any success within a budget."
        key += " --margins finds which examples are the weakest." * (measure.threat in NORMS)
    found = [Listing(title + of, header, rows, key)]
    wrong = frame[~correct]
    rows = tuple(
        (example_name(row), *(view.class_name(cell, row[column]) for column in ("label", "prediction")))
        for _, row in wrong.head(_MOST_MISTAKES).iterrows()
    )
    key = f"These are the first {len(rows)}." * (len(wrong) > len(rows))
    title = f"{wording.counted(len(wrong), 'example')} misclassified without any attack{of}"
    found.append(Listing(title, ("Example", "Class", "Mistaken for"), rows, key, folded=True))
    return [listing for listing in found if listing.rows]


def example_name(row: pd.Series) -> str:
    return f"test example {row['index']}" if pd.isna(row["name"]) else without_absolute_paths(row["name"])


def _of(view: RunView, model: str) -> str:
    return f": {model}" * (len(view.all_methods) > 1)


def _name(view: RunView, measure: Measure) -> str:
    return ", ".join(
        filter(None, (wording.metric_name(measure.metric), wording.threat_name(view, *measure[2:4])))
    )


def _main_measure(view: RunView, cell: Cell) -> Measure:
    return next((question.measure for question in questions(view, view.scope_of(cell))), CLEAN)


def _with_examples(view: RunView, cell: Cell) -> Measure:
    """The main measure, or where that is a mean the member that leaves the least."""
    measure = _main_measure(view, cell)
    members = [measure._replace(threat=member) for member in view.threat(measure.threat).members]
    return min(
        members, key=lambda m: min(found.mean for found in view.readings(cell, m).values()), default=measure
    )


def _examples(view: RunView, cell: Cell, model: str) -> pd.DataFrame | None:
    return next(iter(view.examples(cell, model, _with_examples(view, cell).threat).values()), None)


def _survives(frame: pd.DataFrame, measure: Measure) -> pd.Series:
    return frame["margin_upper"] > measure.eps if measure.attack else frame["prediction"] == frame["label"]


def _classes(view: RunView, cell: Cell, model: str) -> dict[int, pd.DataFrame]:
    """The examples of each class, from the weakest class to the strongest."""
    if (frame := _examples(view, cell, model)) is None:
        return {}
    measure = _with_examples(view, cell)
    parts = (part for _, part in frame.groupby("label"))
    ordered = sorted(parts, key=lambda p: (_survives(p, measure).mean(), _survives(p, CLEAN).mean(), -len(p)))
    return {int(part["label"].iloc[0]): part for part in ordered}


def _clearly_weak(classes: dict[int, pd.DataFrame], measure: Measure) -> list[int]:
    """The classes whose interval lies below the overall accuracy, allowing for the number of classes."""
    hits = {label: int(_survives(frame, measure).sum()) for label, frame in classes.items()}
    overall = sum(hits.values()) / max(1, sum(map(len, classes.values())))
    return [
        label
        for label, frame in classes.items()
        if stats.share_interval(hits[label], len(frame), alpha=stats.ALPHA / len(classes)).high < overall
    ]


def _weakest_class(view: RunView, cell: Cell, model: str) -> str:
    classes, measure = _classes(view, cell, model), _with_examples(view, cell)
    survivors = {label: _survives(frame, measure) for label, frame in classes.items()}
    if len({found.mean() for found in survivors.values()}) < 2:
        return ""
    label, found = next(iter(survivors.items()))
    doubt = "" if label in _clearly_weak(classes, measure) else ", which may be the luck of the sample"
    what = "withstand the attack" if measure.attack else "are correct"
    return f"{view.class_name(cell, label)}: {found.sum()} of {len(found)} {what}{doubt}."


def _share(hits: pd.Series) -> TableCell:
    found = stats.share_interval(int(hits.sum()), len(hits))
    span = wording.interval(CLEAN.metric, found.low, found.high)
    return TableCell(wording.number(CLEAN.metric, found.mean), (span,), found.mean)


def _commonest(view: RunView, cell: Cell, predictions: pd.Series) -> TableCell:
    counts = predictions.dropna().value_counts().sort_index().sort_values(ascending=False, kind="stable")
    names = [
        f"{view.class_name(cell, n)} {wording.TIMES}{count}"
        for n, count in zip(counts.index, counts, strict=True)
    ]
    return (
        TableCell(names[0], (", ".join(names[1:3]),) * (len(names) > 1), counts.iloc[0])
        if names
        else TableCell("none")
    )
