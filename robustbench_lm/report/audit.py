"""The audit's warnings, gathered over seeds. Every mention of a warning in a report derives from these findings."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Listing
from robustbench_lm.report.view import WORST_CASE, Condition, Measure, RunView, Scope
from robustbench_lm.results.schema import with_threat
from robustbench_lm.warning_codes import TEXTBOOK_ONLY, doubts_worst_case

MASKED = "masked-gradients"
_SIGNS = {
    "black-box": "no gradients",
    "black-box-beats-white-box": "attacks without gradients do better",
    "collapsed": "collapsed model",
    "not-converged": "attacks not converged",
    "one-step-beats-many": "FGSM beats PGD",
    "probability-output": "outputs are probabilities",
    "random-model": "scored by its vote",
    "solver-stopped": "solver stopped at its time limit",
    "unlimited-budget": "attacks fail at any budget",
    "weak-suite": "only textbook attacks",
}
_NUMBER = re.compile(r"(-?\d+(?:\.\d+)?%?)")


@dataclass(frozen=True)
class Finding:
    """One sign for one method and threat, raised in `seeds` of the `trials` that finished.

    For masked gradients, `pgd` and `worst` are the accuracies as the tables have them: means over all seeds.
    """

    condition: Condition
    method: str
    sign: str
    threat: str | None
    eps: float | None
    seeds: int
    trials: int
    text: str
    pgd: float | None = None
    worst: float | None = None

    @property
    def doubts_worst_case(self) -> bool:
        return doubts_worst_case(self.sign)

    @property
    def overstatement(self) -> float:
        return (self.pgd or 0.0) - (self.worst or 0.0)

    @property
    def how_often(self) -> str:
        return f"{self.seeds} of {self.trials} seeds" * (self.trials > 1)


_findings: WeakKeyDictionary[RunView, dict[tuple[object, ...], Finding]] = WeakKeyDictionary()


def findings(view: RunView) -> list[Finding]:
    return list(_indexed(view).values())


def masking(view: RunView, condition: Condition, method: str, measure: Measure) -> Finding | None:
    """The finding that PGD overstates the method at that measure's threat, if there is one."""
    found = _indexed(view).get((condition, method, MASKED, measure.threat, measure.eps))
    return found if found and found.pgd is not None and measure.attack else None


def is_exact(view: RunView, condition: Condition, measure: Measure) -> bool:
    """Whether a proof meets that worst case or median margin, for every method."""
    if view.threat(measure.threat).exhaustive:
        return not view.measures(condition, "single_draw_accuracy")
    metric = "certified_accuracy" if measure.attack else "median_margin_lower"
    proved = view.readings(condition, Measure(metric, threat=measure.threat, eps=measure.eps))
    return all(
        method in proved and proved[method].mean >= found.mean * (1 if measure.attack else 1 - 1e-4)
        for method, found in view.readings(condition, measure).items()
    )


def sign_name(sign: str) -> str:
    return _SIGNS.get(sign, sign.replace("-", " "))


def masking_listing(view: RunView, scope: Scope) -> list[Listing]:
    rows = [
        (
            _who(view, found),
            wording.threat_name(view, found.threat, found.eps),
            f"{100 * found.overstatement:.1f} points",
            f"{found.pgd:.1%}",
            f"{found.worst:.1%}",
            *[found.how_often or "1 seed"] * (not view.is_eval),
        )
        for found in findings(view)
        if found.condition in scope.conditions and found.pgd is not None
    ]
    header: tuple[str, ...] = (view.subject.title(), "Threat", "Overstated by", "PGD reports", "Worst case")
    key = "Accuracies are means over all seeds, flagged or not." * (not view.is_eval)
    header += ("Flagged in",) * (not view.is_eval)
    return [Listing("Where PGD is fooled", header, tuple(rows), key, main=2)] if rows else []


def warning_listing(view: RunView, scope: Scope) -> list[Listing]:
    """The findings other than those of `masking_listing`, with those that cast doubt first."""
    others = [found for found in findings(view) if found.condition in scope.conditions and found.pgd is None]
    rows = [
        (
            _who(view, found),
            ", ".join(filter(None, (wording.sentence_case(sign_name(found.sign)), found.how_often))),
            "The worst case"
            if found.doubts_worst_case
            else "FGSM, PGD and CW only"
            if found.sign in TEXTBOOK_ONLY
            else "No figure",
            found.text,
        )
        for found in sorted(others, key=lambda found: not found.doubts_worst_case)
    ]
    header = (view.subject.title(), "Warning", "Casts doubt on", "What was found")
    return [Listing("Warnings", header, tuple(rows), main=1)] if rows else []


def _who(view: RunView, found: Finding) -> str:
    scope = view.scope_of(found.condition)
    return found.method + f" ({wording.regime_name(scope, found.condition)})" * (
        found.condition != scope.main
    )


def _indexed(view: RunView) -> dict[tuple[object, ...], Finding]:
    if view not in _findings:
        groups: dict[tuple[Condition, str, str, str | None, float | None], dict[int, str]] = defaultdict(dict)
        for condition, method, row in view.located(
            w for w in view.manifest.warnings if w.get("evaluated", True)
        ):
            groups[condition, method, row["sign"], with_threat(row)["threat"], row.get("eps")][
                row["seed"]
            ] = row["message"]
        order = sorted(
            groups, key=lambda key: (view.all_methods.index(key[1]), view.place(key[3]), key[4] or 0)
        )
        _findings[view] = {key: _finding(view, groups[key], *key) for key in order}
    return _findings[view]


def _finding(
    view: RunView,
    messages: dict[int, str],
    condition: Condition,
    method: str,
    sign: str,
    norm: str | None,
    eps: float | None,
) -> Finding:
    about = (condition, method, sign, norm, eps, len(messages), len(view.finished(condition, method)))
    pgd, worst = (
        view.readings(condition, Measure("robust_accuracy", attack, norm, eps)).get(method)
        for attack in ("pgd", WORST_CASE)
    )
    if sign != MASKED or not (pgd and worst):
        text = re.sub(
            r"\b(linf|l2|l1)\b", lambda found: wording.threat_name(view, found[0]), _merged(messages)
        )
        return Finding(*about, text)
    text = (
        f"At {wording.threat_name(view, norm, eps)}, PGD reports {pgd.mean:.1%} where the worst case is "
        f"{worst.mean:.1%}: {100 * (pgd.mean - worst.mean):.1f} points too high."
    )
    return Finding(*about, text, pgd.mean, worst.mean)


def _merged(messages: dict[int, str]) -> str:
    """One message for all seeds, in which a number that differs between them becomes its range."""
    pieces = [_NUMBER.split(message) for message in messages.values()]
    if any(other[::2] != pieces[0][::2] for other in pieces):
        return " ".join(f"Seed {seed}: {message}" for seed, message in messages.items())
    return "".join(map(_range, zip(*pieces, strict=True)))


def _range(texts: Sequence[str]) -> str:
    if len(set(texts)) == 1:
        return texts[0]
    ordered = sorted(texts, key=lambda text: float(text.rstrip("%")))
    return f"{ordered[0]} to {ordered[-1]}"
