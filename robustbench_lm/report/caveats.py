"""How far the answer can be trusted, in sentences."""

from collections import defaultdict

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Statement
from robustbench_lm.report.view import ITERATIVE, RunView
from robustbench_lm.report.wording import amount, counted, listed
from robustbench_lm.signs import TEXTBOOK_ONLY, UNPROVED


def caveats(view: RunView) -> list[Statement]:
    """How far the answer can be trusted."""
    texts = {"Audit": _audit(view), "Certificates": _unproved(view)}
    texts |= {"Methods": _remarks(view), "Failed trials": _failures(view), "How sure": certainty(view)}
    return [Statement(topic, text) for topic, text in texts.items() if text]


def certainty(view: RunView) -> str:
    """What the intervals and verdicts mean."""
    if view.is_eval:
        text = "Intervals are 95% intervals over test examples; they say nothing about retraining the model."
        if len(view.all_methods) > 1:
            text += " For a verdict between two models, paired by example, use run-bench check."
        return text
    counts = {
        view.trials(cell, m) for scope in view.scopes for cell in scope.cells for m in view.methods(cell)
    }
    if max(counts, default=0) < 2:
        return "One seed gives no interval and no verdict. Run three or more to compare methods."
    seeds = " to ".join(map(str, sorted({min(counts), max(counts)})))  # merged runs may be uneven
    text = f"Intervals are 95% t intervals over {seeds} seeds."
    if any(view.compares(scope.main) for scope in view.scopes):
        text += (
            f" Verdicts pair each method with {view.baseline} by seed, and are Holm-corrected across "
            "methods but not across metrics. Inconclusive does not mean equal."
        )
    return text


def _remarks(view: RunView) -> str:
    methods = defaultdict(list)
    for method, remarks in view.manifest.remarks.items():
        for remark in remarks:
            methods[remark].append(method)
    return " ".join(
        f"{'Each of ' * (len(names) > 1)}{listed(names)} {text}." for text, names in methods.items()
    )


def _audit(view: RunView) -> str:
    attacked = any(
        view.measures(cell, "robust_accuracy", "median_margin")
        for scope in view.scopes
        for cell in scope.cells
    )
    warnings = [warning for warning in view.manifest.warnings if warning["sign"] not in UNPROVED]
    if not warnings:
        return "No warning found. A stronger attack may still lower these values." if attacked else ""
    signs: dict[str, set[str]] = defaultdict(set)
    for warning in warnings:
        signs[warning["method"]].add(warning["sign"])
    methods = [method for method in view.all_methods if method in signs]
    doubted = listed(
        f"{m} ({', '.join(sorted(found))})" for m in methods if (found := signs[m] - TEXTBOOK_ONLY)
    )
    fooling = listed(method for method in methods if signs[method] & TEXTBOOK_ONLY)
    sentences = [
        f"Distrust the values marked {wording.WARNED}: there are warnings on {doubted}."
        if doubted
        else "No warning casts doubt on the worst case.",
        f"Textbook attacks are weak on {fooling}; the worst case does not rest on them." * bool(fooling),
    ]
    return " ".join(filter(None, sentences)) + _widest_gap(view)


def _unproved(view: RunView) -> str:
    return " ".join(dict.fromkeys(w["message"] for w in view.manifest.warnings if w["sign"] in UNPROVED))


def _widest_gap(view: RunView) -> str:
    """Describe the plainest case of masked gradients: where PGD or CW misses the most."""
    widest, text = 0.0, ""
    for cell in (scope.main for scope in view.scopes):
        for worst in view.worst_cases(cell):
            attacks = {name: view.readings(cell, worst._replace(attack=name)) for name in ITERATIVE}
            for method, reading in view.readings(cell, worst).items():
                left = [(found[method].mean, name) for name, found in attacks.items() if method in found]
                if (
                    not any(
                        "masked-gradients" in found[method].signs
                        for found in attacks.values()
                        if method in found
                    )
                    or not left
                    or max(left)[0] - reading.mean <= widest
                ):
                    continue
                accuracy, attack = max(left)
                widest = accuracy - reading.mean
                where = f" for {wording.scope_name(cell)}" * (len(view.scopes) > 1)
                text = (
                    f" At {wording.threat_name(worst.norm, worst.eps)}{where}, {wording.attack_name(attack)} "
                    f"leaves {method} {amount(worst.metric, accuracy)}, and the worst case only "
                    f"{amount(worst.metric, reading.mean)}."
                )
    return text


def _failures(view: RunView) -> str:
    groups = [(cell, m) for scope in view.scopes for cell in scope.cells for m in view.methods(cell)]
    failed = sum(view.failed(*group) for group in groups)
    if not failed:
        return ""
    total = counted(sum(view.trials(*group) for group in groups), "trial")
    methods = listed(dict.fromkeys(method for cell, method in groups if view.failed(cell, method)))
    return (
        f"{failed} of {total} failed, in {methods}. Failed seeds are never averaged in; "
        f"a mean that lacks one is marked {wording.FAILED}."
    )
