"""How far the answer can be trusted, in sentences."""

from collections import defaultdict

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Statement
from robustbench_lm.report.study import ITERATIVE, Study
from robustbench_lm.report.wording import amount, counted, listed
from robustbench_lm.tables import UNPROVED


def caveats(study: Study) -> list[Statement]:
    """How far the answer can be trusted."""
    texts = {"Audit": _audit(study), "Certificates": _unproved(study)}
    texts |= {"Failed trials": _failures(study), "How sure": certainty(study)}
    return [Statement(topic, text) for topic, text in texts.items() if text]


def certainty(study: Study) -> str:
    """What the intervals and verdicts mean."""
    if study.is_eval:
        text = "Intervals are 95% intervals over test examples; they say nothing about retraining the model."
        if len(study.all_methods) > 1:
            text += " For a verdict between two models, paired by example, use run-bench check."
        return text
    counts = {
        study.trials(cell, m) for scope in study.scopes for cell in scope.cells for m in study.methods(cell)
    }
    if max(counts, default=0) < 2:
        return "One seed gives no interval and no verdict. Run three or more to compare methods."
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))  # merged runs may be uneven
    text = f"Intervals are 95% t intervals over {seeds} seeds."
    if any(study.compares(scope.main) for scope in study.scopes):
        text += (
            f" Verdicts pair each method with {study.baseline} by seed, and are Holm-corrected across "
            "methods but not across figures. Inconclusive does not mean equal."
        )
    return text


def _audit(study: Study) -> str:
    attacked = any(
        study.measures(cell, "robust_accuracy", "median_margin")
        for scope in study.scopes
        for cell in scope.cells
    )
    doubts = [warning for warning in study.manifest.warnings if warning["sign"] not in UNPROVED]
    if not doubts:
        return "No warning found. A stronger attack may still lower these figures." if attacked else ""
    signs: dict[str, set[str]] = defaultdict(set)
    for warning in doubts:
        signs[warning["method"]].add(warning["sign"])
    doubted = (f"{m} ({', '.join(sorted(signs[m]))})" for m in study.all_methods if m in signs)
    return (
        f"Distrust the figures marked {wording.WARNED}: there are warnings on {listed(doubted)}."
        + _widest_gap(study)
    )


def _unproved(study: Study) -> str:
    return " ".join(dict.fromkeys(w["message"] for w in study.manifest.warnings if w["sign"] in UNPROVED))


def _widest_gap(study: Study) -> str:
    """The plainest case of masked gradients: where PGD or CW misses the most."""
    widest, text = 0.0, ""
    for cell in (scope.main for scope in study.scopes):
        for worst in study.worst_cases(cell):
            attacks = {name: study.readings(cell, worst._replace(attack=name)) for name in ITERATIVE}
            for method, reading in study.readings(cell, worst).items():
                left = [(found[method].mean, name) for name, found in attacks.items() if method in found]
                if (
                    "masked-gradients" not in reading.signs
                    or not left
                    or max(left)[0] - reading.mean <= widest
                ):
                    continue
                accuracy, attack = max(left)
                widest = accuracy - reading.mean
                where = f" for {wording.scope_name(cell)}" * (len(study.scopes) > 1)
                text = (
                    f" At {wording.threat_name(worst.norm, worst.eps)}{where}, {wording.attack_name(attack)} "
                    f"leaves {method} {amount(worst.metric, accuracy)}, and the worst case only "
                    f"{amount(worst.metric, reading.mean)}."
                )
    return text


def _failures(study: Study) -> str:
    groups = [(cell, m) for scope in study.scopes for cell in scope.cells for m in study.methods(cell)]
    failed = sum(study.failed(*group) for group in groups)
    if not failed:
        return ""
    total = counted(sum(study.trials(*group) for group in groups), "trial")
    methods = listed(dict.fromkeys(method for cell, method in groups if study.failed(cell, method)))
    return (
        f"{failed} of {total} failed, in {methods}. Failed seeds are never averaged in; "
        f"a mean that lacks one is marked {wording.FAILED}."
    )
