"""How far the answer can be trusted: in sentences, and the list of failed trials."""

from collections import defaultdict
from collections.abc import Iterator

from robustbench_lm import stats
from robustbench_lm.report import audit, wording
from robustbench_lm.report.blocks import Listing, Statement
from robustbench_lm.report.view import CLEAN, RunView, Scope
from robustbench_lm.report.wording import counted, listed
from robustbench_lm.threat import NORMS
from robustbench_lm.warning_codes import ADVICE, REMARKS, TEXTBOOK_ONLY, UNPROVED

_MOST_DOUBTS = 4
_SECTIONS = {"Masked gradients": "audit", "Failed trials": "failures"}


def caveats(view: RunView) -> list[Statement]:
    found = [*_doubts(view)]
    texts = {
        "Masked gradients": _masking(view),
        "Random model": _messages(view, REMARKS - UNPROVED),
        "Certificates": " ".join(filter(None, (_messages(view, UNPROVED), _smoothing(view)))),
        "Threat model": _messages(view, ADVICE),
        "Checkpoints": _checkpoints(view),
        "Failed trials": _failures(view),
        "Unequal terms": _remarks(view),
        "Loaded models": _loaded(view),
        "Left out": _left_out(view),
        "How sure": certainty(view),
    }
    return found + [
        Statement(topic, text, see=_SECTIONS.get(topic, "")) for topic, text in texts.items() if text
    ]


def unequal_terms(view: RunView) -> str:
    """What a table that stands alone must say of how its methods differ."""
    return " ".join(filter(None, (_remarks(view), _loaded(view))))


def certainty(view: RunView) -> str:
    """What the intervals and verdicts mean."""
    groups = [
        (condition, method)
        for scope in view.scopes
        for condition in scope.conditions
        for method in view.methods(condition)
    ]
    attacked = {view.count(c, m, worst) for c, m in groups for worst in view.worst_cases(c)} - {None}
    clean = {view.count(condition, method, CLEAN) for condition, method in groups} - {None}
    examples = " ".join(filter(None, (_range(attacked or clean), "test examples")))
    if attacked and attacked != clean:
        examples += f" ({_range(clean)} for accuracy without attack)"
    seeds = {view.trials(*group) for group in groups}
    if view.is_eval or max(seeds, default=0) < 2:
        text = (
            f"Ranges are 95% intervals for the choice of {examples}. They say nothing about training again."
        )
        advice = " One seed gives no verdict: run three or more to compare methods."
        return text + advice * (not view.is_eval and len(_trained(view)) > 1)
    text = f"Ranges are 95% intervals for the luck of both the {_range(seeds)} seeds and the {examples}."
    if len(view.all_methods) > 1:
        paired = "" if view.manifest.loaded else " paired by seed"
        text += (
            f" p is from a t-test{paired}, Holm-corrected across methods but not across metrics. "
            "To beat a method takes p < 0.05 and an interval without zero. Inconclusive does not mean equal."
        )
    return text


def failure_listing(view: RunView, scope: Scope) -> list[Listing]:
    groups = defaultdict(list)
    for condition, method, failure in view.located(view.manifest.failures):
        if condition in scope.conditions:
            groups[method, wording.regime_name(scope, condition), failure["reason"]].append(
                str(failure["seed"])
            )
    rows = tuple(
        (method, wording.sentence_case(regime), ", ".join(seeds), reason)
        for (method, regime, reason), seeds in groups.items()
    )
    return [Listing("", (view.subject.title(), "Trained with", "Seeds", "Reason"), rows)] if rows else []


def _range(counts: set[int] | set[int | None]) -> str:
    known = sorted(count for count in counts if count)
    return " to ".join(f"{count:,}" for count in dict.fromkeys(known[:1] + known[-1:]))


def _doubts(view: RunView) -> Iterator[Statement]:
    """Name each model whose worst case is in doubt, with what was found."""
    doubts = [found for found in audit.findings(view) if found.doubts_worst_case]
    for found in doubts[:_MOST_DOUBTS]:
        who = ", ".join(
            filter(None, (wording.trained_name(view, found.condition, found.method), found.how_often))
        )
        yield Statement(f"Warning {wording.WARNED}", f"{who}: {found.text}", see="audit")
    if rest := doubts[_MOST_DOUBTS:]:
        names = listed(
            dict.fromkeys(wording.trained_name(view, found.condition, found.method) for found in rest)
        )
        yield Statement(
            f"Warning {wording.WARNED}", f"The audit has {len(rest)} more, on {names}.", see="audit"
        )
    conditions = [condition for scope in view.scopes for condition in scope.conditions]
    attacked = [
        (c, m) for c in conditions for m in (*view.worst_cases(c), *view.measures(c, "median_margin"))
    ]
    if attacked and not doubts and all(audit.is_exact(view, *each) for each in attacked):
        yield Statement(
            "Audit", "The figures are exact on these examples: it is proved that no attack can lower them."
        )
    elif attacked and not doubts:
        threats = {measure.threat for _, measure in attacked}
        suites = f" (attacks: {listed(view.manifest.protocol.suite)})" * (not threats.isdisjoint(NORMS))
        lower = " A stronger attack may still lower it." * any(view.threat(name).searches for name in threats)
        yield Statement("Audit", f"No warning found on the worst case{suites}.{lower}")


def _masking(view: RunView) -> str:
    weak = [found for found in audit.findings(view) if found.sign in TEXTBOOK_ONLY]
    fooled, sentences = [found for found in weak if found.pgd is not None], []
    if fooled:
        fooled.sort(key=lambda found: -found.overstatement)
        widest, (_, *rest) = fooled[0], dict.fromkeys(found.method for found in fooled)
        who = wording.trained_name(view, widest.condition, widest.method)
        often = f", flagged in {widest.how_often}" * bool(widest.how_often)
        sentences += [f"PGD alone would overstate {who}{often}.", widest.text]
        sentences += [f"It also overstates {listed(rest, most=3)}."] * bool(rest)
    if others := [found for found in weak if found.method not in {known.method for known in fooled}]:
        signs = listed(dict.fromkeys(audit.sign_name(found.sign) for found in others))
        who = listed(
            dict.fromkeys(wording.trained_name(view, found.condition, found.method) for found in others)
        )
        sentences.append(f"Textbook attacks may be weak on {who}: {signs}.")
    if fooled and not any(found.sign == "weak-suite" for found in audit.findings(view)):
        sentences.append("The worst case does not rest on PGD.")
    return " ".join(sentences)


def _messages(view: RunView, signs: frozenset[str]) -> str:
    methods: dict[str, dict[str, None]] = defaultdict(dict)
    for found in audit.findings(view):
        if found.sign in signs:
            name = wording.trained_name(view, view.scope_of(found.condition).main, found.method)
            methods[found.text][name] = None
    return " ".join(f"{listed(names)}: {text}" for text, names in methods.items())


def _smoothing(view: RunView) -> str:
    if not any(view.measures(scope.main, "abstention_rate") for scope in view.scopes):
        return ""
    return (
        f"Each certificate of a smoothed classifier holds with {1 - stats.SMOOTHING_ALPHA:.1%} confidence. It "
        "abstains, and is not certified, where no class is shown to get most of the draws."
    )


def _checkpoints(view: RunView) -> str:
    noisy = [
        condition
        for scope in view.scopes
        for condition in scope.regimes
        if condition.noisy and view.readings(condition, CLEAN)
    ]
    if not all(view.measures(condition, "selected_accuracy") for condition in noisy):
        return (
            "Without validation examples, only the last checkpoint is measured. Under label noise, "
            "stopping early can undo a gain that it shows."
        )
    both = "Under label noise, a method beats another only if it does at both the last and the selected checkpoint."
    return both if noisy and view.all_methods[1:] else ""


def _remarks(view: RunView) -> str:
    methods = defaultdict(list)
    for method, name in view.shown.items():
        for remark in view.manifest.remarks.get(method, ()):
            methods[remark].append(name)
    return " ".join(
        f"{'Each of ' * (len(names) > 1)}{listed(names)} {text}." for text, names in methods.items()
    )


def _trained(view: RunView) -> list[str]:
    return [name for method, name in view.shown.items() if method not in view.manifest.loaded]


def _loaded(view: RunView) -> str:
    loaded = [name for name in view.all_methods if name not in _trained(view)]
    if not (loaded and view.all_methods[1:]):
        return ""
    sentences = [f"Trained elsewhere, so the data and the training may differ too: {listed(loaded)}."]
    if any(view.planned(name) > 1 for name in loaded):
        sentences.append("Such seeds are not paired, so their test is Welch's.")
    if single := [name for name in loaded if view.planned(name) == 1]:
        sentences.append(
            f"A verdict on one checkpoint ({listed(single)}) is about these weights and not the method. It is "
            "tested over the test examples against another one, and otherwise over the other method's seeds."
        )
    return " ".join(sentences)


def _left_out(view: RunView) -> str:
    if not (absent := listed(method for method in view.run_methods if method not in view.shown)):
        return ""
    return f"The run also has {absent}. This report ranks only the others; p is still corrected across all."


def _failures(view: RunView) -> str:
    groups = [
        (condition, m)
        for scope in view.scopes
        for condition in scope.conditions
        for m in view.methods(condition)
    ]
    failed = sum(view.failed(*group) for group in groups)
    if not failed:
        return ""
    total = counted(sum(view.trials(*group) for group in groups), "trial")
    methods = listed(dict.fromkeys(method for condition, method in groups if view.failed(condition, method)))
    return (
        f"{failed} of {total} failed, in {methods}. Failed seeds are never averaged in; "
        f"a mean that lacks one is marked {wording.FAILED}."
    )
