"""The answer: what the metrics say, in sentences."""

import math
from collections import defaultdict
from dataclasses import dataclass

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Statement
from robustbench_lm.report.view import BALANCED, CLEAN, Cell, Measure, RunView, Scope
from robustbench_lm.report.wording import amount, counted, listed
from robustbench_lm.threat import format_eps

#: A budget at which no method keeps this much accuracy is too large to tell methods apart.
_LEAST_TELLING = 0.1
_SENTENCES_IN_LEAD = 3
_METHODS_IN_LEAD = 5


@dataclass(frozen=True)
class Answer:
    """What was found for one data set and model: the gist, a statement per line, then the metrics."""

    title: str
    lead: str
    findings: tuple[Statement, ...]


@dataclass(frozen=True)
class _Topic:
    """One subject of the answer. `name` heads its finding, and `phrase` completes "is better"."""

    name: str
    phrase: str
    cell: Cell
    measure: Measure


def answers(view: RunView) -> list[Answer]:
    found = []
    for scope in view.scopes:
        topics = _topics(view, scope)
        findings = tuple(
            Statement(wording.sentence_case(topic.name), _finding(view, topic) + _lost(view, topic.cell))
            for topic in topics
        )
        lead = _lead(view, scope, topics) + (_losses(view, scope) if topics else "")
        found.append(Answer(wording.scope_name(scope.main), lead, findings))
    return found


def _topics(view: RunView, scope: Scope) -> list[_Topic]:
    """Choose the metrics that the answer speaks of, by a rule that never looks at who wins."""
    main = scope.main
    topics = [_Topic("clean accuracy", "in clean accuracy", main, CLEAN)]
    by_norm = defaultdict(list)
    for measure in view.worst_cases(main):
        by_norm[measure.norm].append(measure)
    for measures in by_norm.values():
        telling = [
            measure
            for measure in measures
            if any(reading.mean >= _LEAST_TELLING for reading in view.readings(main, measure).values())
        ]
        chosen = telling[-1] if telling else measures[0]
        threat = wording.threat_name(chosen.norm, chosen.eps)
        phrase = f"under {wording.norm_name(chosen.norm)} attack (ε = {format_eps(chosen.eps or 0.0)})"
        topics.append(_Topic(f"worst case at {threat}", phrase, main, chosen))
    for measure in view.measures(main, "median_margin"):
        margin = f"{wording.norm_name(measure.norm)} margin"
        topics.append(_Topic(f"median {margin}", f"in {margin}", main, measure))
    noisy = [cell for cell in scope.regimes if cell.noisy]
    noisy = [cell for cell in noisy if cell.train_size == noisy[0].train_size]  # the largest comes first
    small = [cell for cell in scope.regimes if not cell.has_regime]
    by_rate = sorted(noisy, key=lambda cell: cell.label_noise or 0)
    noisiest = {(cell.noise_type or "").partition(":")[0]: cell for cell in by_rate}
    for cell in [*noisiest.values(), *small[-1:]]:
        regime = f"with {wording.regime_name(scope, cell)}"
        topics.append(_Topic(f"accuracy {regime}", regime, cell, CLEAN))
    thinned = (
        cell for cell in scope.regimes if cell.has_regime and not cell.noisy
    )  # the smallest comes last
    for kind, cell in {(cell.noise_type or "").partition(":")[0]: cell for cell in thinned}.items():
        regime = f"with {wording.regime_name(scope, cell)}"
        name, measure = ("balanced accuracy", BALANCED) if kind == "imbalance" else ("accuracy", CLEAN)
        topics.append(_Topic(f"{name} {regime}", regime, cell, measure))
    return [topic for topic in topics if view.readings(topic.cell, topic.measure)]


def _judged(view: RunView, topic: _Topic, verdict: str) -> list[str]:
    """The methods with that verdict, from the largest difference to the smallest."""
    found = {m: view.comparison(topic.cell, m, topic.measure) for m in view.methods(topic.cell)}
    sizes = {method: abs(c.difference) for method, c in found.items() if c and c.verdict == verdict}
    return sorted(sizes, key=lambda method: -sizes[method])


def _lost(view: RunView, cell: Cell) -> str:
    return f" Failed: {names}." if (names := listed(view.lost(cell))) else ""


def _losses(view: RunView, scope: Scope) -> str:
    """Name the methods that failed on every seed somewhere, and would otherwise look unbeaten there."""
    places = defaultdict(list)
    for method in view.all_methods:
        if cells := [cell for cell in scope.cells if method in view.lost(cell)]:
            regimes = listed((f"with {wording.regime_name(scope, cell)}" for cell in cells), most=2)
            places["" if len(cells) == len(scope.cells) else f" {regimes}"].append(method)
    return "".join(f"\n{listed(methods)} failed on every seed{where}." for where, methods in places.items())


def _lead(view: RunView, scope: Scope, topics: list[_Topic]) -> str:
    if not topics:
        return "Every trial failed, so there is nothing to compare."
    if not any(view.compares(topic.cell) for topic in topics):
        return _lead_without_verdicts(view, scope, topics)
    records: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for verdict in ("better", "worse"):
        for topic in topics:
            for method in _judged(view, topic, verdict):
                records[method][verdict].append(topic.phrase)
    if not records:
        return f"No method is shown to be better or worse than {view.baseline} on the metrics below."
    alike = defaultdict(list)
    for method in sorted(
        records, key=lambda m: (-len(records[m].get("better", ())), view.all_methods.index(m))
    ):
        alike[
            tuple((verdict, listed(phrases, most=6)) for verdict, phrases in records[method].items())
        ].append(method)
    if len(alike) > _SENTENCES_IN_LEAD or len(records) > _METHODS_IN_LEAD:
        return _lead_for_many(view, scope, topics)
    sentences: list[str] = []
    for ((verdict, where), *others), methods in alike.items():
        than = "" if sentences else f" than {view.baseline}"
        but = "".join(f", but {word} {phrases}" for word, phrases in others)
        sentences.append(
            f"{listed(methods)} {'is' if len(methods) == 1 else 'are'} {verdict}{than} {where}{but}."
        )
    finished = view.readings(topics[0].cell, topics[0].measure)
    if rest := [method for method in finished if method not in (*records, view.baseline)]:
        sentences.append(f"For {listed(rest)}, the main metrics give no verdict.")
    return "\n".join(sentences)


def _lead_for_many(view: RunView, scope: Scope, topics: list[_Topic]) -> str:
    """Write the lead for too many methods to name: count them, and name who gains most on each metric."""
    better, worse = (
        len({method for topic in topics for method in _judged(view, topic, verdict)})
        for verdict in ("better", "worse")
    )
    others = len({method for cell in scope.cells for method in view.methods(cell)} - {view.baseline})
    text = (
        f"Of {counted(others, 'other method')}, {better or 'none'} {'are' if better > 1 else 'is'} better than "
        f"{view.baseline} on at least one main metric, "
        f"and {worse or 'none'} {'are' if worse > 1 else 'is'} shown to be worse."
    )
    leaders = defaultdict(list)
    for topic in topics:
        if winners := _judged(view, topic, "better"):
            leaders[winners[0]].append(topic.phrase)
    gains = [f"{method} {listed(phrases, most=6)}" for method, phrases in leaders.items()]
    return f"{text}\nThe largest gains with a verdict: {'; '.join(gains)}." if gains else text


def _lead_without_verdicts(view: RunView, scope: Scope, topics: list[_Topic]) -> str:
    topic = next((topic for topic in topics if topic.measure.attack), topics[0])
    readings = view.readings(topic.cell, topic.measure)
    method = max(readings, key=lambda name: readings[name].mean)
    value = amount(topic.measure.metric, readings[method].mean) + wording.WARNED * bool(
        readings[method].signs
    )
    if len(view.methods(scope.main)) == 1:
        clean = view.readings(topic.cell, CLEAN).get(method)
        if not clean or not topic.measure.attack:
            return f"{method} has {value} {topic.name}."
        threat = wording.threat_name(topic.measure.norm, topic.measure.eps)
        return (
            f"{method} classifies {amount(CLEAN.metric, clean.mean)} of clean test examples correctly, "
            f"and {value} survive every attack tried at {threat}."
        )
    text = f"No method scores above {method} on {topic.name}, with {value}."
    if view.is_eval:
        return text.replace("No method", "No model", 1)
    if view.baseline not in readings:
        return f"{text} There is no verdict, because the baseline, {view.baseline}, has no result here."
    return f"{text} There is no verdict, because that takes at least two seeds shared with the baseline."


def _finding(view: RunView, topic: _Topic) -> str:
    cell, measure = topic.cell, topic.measure
    readings = view.readings(cell, measure)
    ranked = sorted(readings, key=lambda method: -readings[method].mean)
    others = [
        method
        for method in ranked
        if (found := view.comparison(cell, method, measure)) and not math.isnan(found.p)
    ]
    if not others:
        return "; ".join(_standing(view, topic, method) for method in ranked[:3]) + "."
    better, worse = _judged(view, topic, "better"), _judged(view, topic, "worse")
    sentences = []
    if others[0] not in (*better, *worse):
        ahead = readings[others[0]].mean > readings[view.baseline].mean
        role = "has the highest mean" if others[0] == ranked[0] else "is ahead" if ahead else "comes closest"
        sentences.append(
            f"{others[0]} {role}, {_against(view, topic, others[0])}: {_doubt(view, topic, others[0])}."
        )
    if better:
        sentences.append(f"{better[0]} is better, {_against(view, topic, better[0])}.")
    if better[1:]:
        sentences.append(f"Also better: {listed(better[1:])}.")
    if worse and sentences:
        sentences.append(f"Worse: {listed(_with_difference(view, topic, method) for method in worse)}.")
    elif worse:
        sentences.append(f"{worse[0]} is worse, {_against(view, topic, worse[0])}.")
        sentences += [f"Also worse: {listed(worse[1:])}."] * (len(worse) > 1)
    last = view.comparison(cell, others[-1], measure)
    if others[1:] and last and last.high < 0 and last.verdict == "inconclusive" and not last.note:
        trailing = _with_difference(view, topic, others[-1])
        sentences.append(f"{trailing} is furthest behind: {_doubt(view, topic, others[-1])}.")
    blocked = (m for m in others[1:] if (found := view.comparison(cell, m, measure)) and found.note)
    if names := listed(f"{method} ({_value(view, topic, method)})" for method in blocked):
        sentences.append(f"A warning or a failed seed blocks the verdict on {names}.")
    unpaired = (method for method in ranked if method not in (*others, view.baseline))
    if names := listed(f"{method} ({_value(view, topic, method)})" for method in unpaired):
        sentences.append(f"Too few finite results for a verdict: {names}.")
    return " ".join(sentences)


def _doubt(view: RunView, topic: _Topic, method: str) -> str:
    """Why there is no verdict, which needs saying where the interval seems to give one."""
    found = view.comparison(topic.cell, method, topic.measure)
    if found and found.note:
        return found.note
    excludes_zero = found and (found.low > 0 or found.high < 0)
    return "inconclusive after Holm's correction" if excludes_zero else "inconclusive"


def _value(view: RunView, topic: _Topic, method: str) -> str:
    reading = view.readings(topic.cell, topic.measure)[method]
    marks = wording.WARNED * bool(reading.signs) + wording.FAILED * bool(view.failed(topic.cell, method))
    return amount(topic.measure.metric, reading.mean) + marks


def _standing(view: RunView, topic: _Topic, method: str) -> str:
    readings, measure = view.readings(topic.cell, topic.measure), topic.measure
    text = _value(view, topic, method)
    if span := wording.interval(measure.metric, readings[method].low, readings[method].high):
        text += f" (interval {span})"
    if math.isinf(readings[method].mean):
        text += ", as no attack succeeded on half of the examples"
    proof = Measure("certified_accuracy", norm=measure.norm, eps=measure.eps)
    if certified := view.readings(topic.cell, proof).get(method):
        text += f", with {amount(proof.metric, certified.mean)} proved robust"
    return text if len(view.methods(topic.cell)) == 1 else f"{method} has {text}"


def _against(view: RunView, topic: _Topic, method: str) -> str:
    found, metric = view.comparison(topic.cell, method, topic.measure), topic.measure.metric
    text = f"{_value(view, topic, method)} against {_value(view, topic, view.baseline)}"
    if not found:
        return text
    span = wording.interval(metric, found.low, found.high, signed=True)
    return f"{text} ({_points(metric, found.difference)}, interval {span})"


def _with_difference(view: RunView, topic: _Topic, method: str) -> str:
    found = view.comparison(topic.cell, method, topic.measure)
    return f"{method} ({_points(topic.measure.metric, found.difference)})" if found else method


def _points(metric: str, difference: float) -> str:
    return wording.number(metric, difference, signed=True) + " points" * wording.is_percent(metric)
