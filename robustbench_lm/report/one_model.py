"""The answer about an evaluated model: what was allowed, what is left, and where it is weakest."""

import re
from collections.abc import Iterator

from robustbench_lm.report import audit, breakdown, tabulation, wording
from robustbench_lm.report.answer import bar, bar_key
from robustbench_lm.report.blocks import Answer, Card, Claim, Statement
from robustbench_lm.report.questions import main_measure
from robustbench_lm.report.view import CLEAN, Condition, Measure, RunView
from robustbench_lm.report.wording import amount, listed
from robustbench_lm.threat import NORMS, format_eps

_COMBINED = {"l2": "as a Euclidean length", "l1": "in sum"}


def answer(view: RunView) -> Answer:
    condition, (model,) = view.scopes[0].main, view.all_methods
    clean, measure = view.readings(condition, CLEAN)[model], main_measure(view, condition)
    text = f"classifies {amount(CLEAN.metric, clean.mean)} of the test examples correctly"
    reading, threat = view.readings(condition, measure)[model], view.threat(measure.threat)
    value, where = (
        amount(wording.quantity(view, measure), reading.mean),
        wording.threat_name(view, *measure[2:4]),
    )
    if measure.attack and threat.searches:
        attack = "any attack" if audit.is_exact(view, condition, measure) else "the strongest attack found"
        text += f", and {value} under {attack} at {where}"
    elif measure.attack:
        under = wording.attacks_name(view, measure.threat)
        text += f", and {value} under {under} of up to {threat.level(measure.eps or 0)}"
    elif measure.threat:
        text += f", with a median {where} margin of {value}"
    doubts = listed(map(audit.sign_name, reading.signs))
    lead = Claim(model, text + ".", f"A warning puts that in doubt: {doubts}." if doubts else "")
    measures = tabulation.leading_measures(view, condition)
    rows = tuple(
        (_name(view, m), (bar(view, condition, model, m),)) for m in measures if wording.is_percent(m.metric)
    )
    said = [
        Statement(
            _name(view, m),
            wording.with_interval(wording.quantity(view, m), view.readings(condition, m)[model]) + ".",
        )
        for m in measures
    ]
    said += [*_allowed(view, condition), *_weakest(view, condition, model)]
    return Answer("", (lead,), (Card("Accuracy", "", ("",), rows, (tuple(said),), bar_key(rows)),))


def _name(view: RunView, measure: Measure) -> str:
    return ", ".join(
        filter(None, (wording.metric_name(measure.metric), wording.threat_name(view, *measure[2:4])))
    )


def _allowed(view: RunView, condition: Condition) -> Iterator[Statement]:
    """Say what each threat allows: for a norm, at the level of the answer, or else at its largest."""
    main = main_measure(view, condition)
    for name, level in {
        m.threat: main.eps if m.threat == main.threat else m.eps for m in view.worst_cases(condition)
    }.items():
        if name in NORMS and level is not None:
            yield Statement(
                f"{wording.threat_name(view, name, level)} means", _in_norm(view, condition, name, level)
            )
        elif description := view.threat(name).description:
            filled = re.sub("(?i)so many", format_eps(level or 0), description)
            yield Statement(f"{wording.threat_name(view, name, level)} means", filled)


def _in_norm(view: RunView, condition: Condition, norm: str, eps: float) -> str:
    data, (low, high) = view.manifest.datasets[condition.dataset], view.manifest.protocol.bounds
    if data.table and data.table.scaled:
        thing, share = "column", f"{100 * eps:.3g}%"
        widest = max(
            (c for c in data.table.columns if c.is_free_number and not c.unused),
            key=lambda c: c.span,
            default=None,
        )
        example = f", which is {float(f'{eps * widest.span:.3g}'):,.10g} for {widest.name}" if widest else ""
        alone, together = f"{share} of its range{example}", f"{share} of a range{example}"
    elif len(data.input_shape) == 3 and norm == "linf":
        thing, alone, together = "pixel", f"{255 * eps / (high - low):.3g} of 255 levels", ""
    else:
        thing = "pixel value" if len(data.input_shape) == 3 else "value"
        alone = together = format_eps(eps) + ("" if data.table else f", on a scale from {low:g} to {high:g}")
    if norm == "linf":
        return f"Every {thing} may change by {alone}."
    return f"The changes of all {thing}s may, {_COMBINED[norm]}, come to {together}."


def _weakest(view: RunView, condition: Condition, model: str) -> Iterator[Statement]:
    if (frame := breakdown.examples_of(view, condition, model)) is None:
        return
    measure = breakdown.detailed_measure(view, condition)
    what = (
        "withstand the attack"
        if view.threat(measure.threat).searches
        else f"withstand {wording.attacks_name(view, measure.threat)}"
    )
    what, classes = what if measure.attack else "are correct", breakdown.shares_by(frame, frame["label"])
    if (classes["survive"] / classes["size"]).nunique() > 1:
        label, (size, _, survive, weak) = next(classes.iterrows())
        doubt = "" if weak else ", which may be the luck of the sample"
        yield Statement(
            "Weakest class",
            f"{view.class_name(condition, label)}: {survive} of {size} {what}{doubt}.",
            see="classes",
        )
