"""The answer: what the figures say, in sentences."""

import math
from collections import defaultdict
from dataclasses import dataclass

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Statement
from robustbench_lm.report.study import CLEAN, Cell, Measure, Scope, Study
from robustbench_lm.report.wording import amount, counted, listed
from robustbench_lm.threat import format_eps

#: A budget at which no method keeps this much accuracy is too large to tell methods apart.
_LEAST_TELLING = 0.1
_SENTENCES_IN_LEAD = 3
_METHODS_IN_LEAD = 5


@dataclass(frozen=True)
class Answer:
    """What was found for one data set and model: the gist, a statement per line, then the figures."""

    title: str
    lead: str
    findings: tuple[Statement, ...]


@dataclass(frozen=True)
class _Topic:
    """`name` heads a finding, and `phrase` completes "is better"."""

    name: str
    phrase: str
    cell: Cell
    measure: Measure


def answers(study: Study) -> list[Answer]:
    found = []
    for scope in study.scopes:
        topics = _topics(study, scope)
        findings = tuple(
            Statement(wording.sentence_case(topic.name), _finding(study, topic) + _lost(study, topic.cell))
            for topic in topics
        )
        lead = _lead(study, scope, topics) + (_losses(study, scope) if topics else "")
        found.append(Answer(wording.scope_name(scope.main), lead, findings))
    return found


def _topics(study: Study, scope: Scope) -> list[_Topic]:
    """The figures that the answer speaks of. The rule for choosing them never looks at who wins."""
    main = scope.main
    topics = [_Topic("clean accuracy", "in clean accuracy", main, CLEAN)]
    by_norm = defaultdict(list)
    for measure in study.worst_cases(main):
        by_norm[measure.norm].append(measure)
    for measures in by_norm.values():
        telling = [
            measure
            for measure in measures
            if any(reading.mean >= _LEAST_TELLING for reading in study.readings(main, measure).values())
        ]
        chosen = telling[-1] if telling else measures[0]
        threat = wording.threat_name(chosen.norm, chosen.eps)
        phrase = f"under {wording.norm_name(chosen.norm)} attack (ε = {format_eps(chosen.eps or 0.0)})"
        topics.append(_Topic(f"worst case at {threat}", phrase, main, chosen))
    for measure in study.measures(main, "median_margin"):
        margin = f"{wording.norm_name(measure.norm)} margin"
        topics.append(_Topic(f"median {margin}", f"in {margin}", main, measure))
    noisy = [cell for cell in scope.regimes if cell.noisy]
    noisy = [cell for cell in noisy if cell.train_size == noisy[0].train_size]  # the largest comes first
    small = [cell for cell in scope.regimes if not cell.noisy]
    by_rate = sorted(noisy, key=lambda cell: cell.label_noise or 0)
    noisiest = {(cell.noise_type or "").partition(":")[0]: cell for cell in by_rate}
    for cell in [*noisiest.values(), *small[-1:]]:
        regime = f"with {wording.regime_name(scope, cell)}"
        topics.append(_Topic(f"accuracy {regime}", regime, cell, CLEAN))
    return [topic for topic in topics if study.readings(topic.cell, topic.measure)]


def _judged(study: Study, topic: _Topic, verdict: str) -> list[str]:
    """The methods with that verdict, from the largest difference to the smallest."""
    found = {m: study.comparison(topic.cell, m, topic.measure) for m in study.methods(topic.cell)}
    sizes = {method: abs(c.difference) for method, c in found.items() if c and c.verdict == verdict}
    return sorted(sizes, key=lambda method: -sizes[method])


def _lost(study: Study, cell: Cell) -> str:
    return f" Failed: {names}." if (names := listed(study.lost(cell))) else ""


def _losses(study: Study, scope: Scope) -> str:
    """A method that cannot train somewhere has no verdict there, and would otherwise look unbeaten."""
    places = defaultdict(list)
    for method in study.all_methods:
        if cells := [cell for cell in scope.cells if method in study.lost(cell)]:
            regimes = listed((f"with {wording.regime_name(scope, cell)}" for cell in cells), most=2)
            places["" if len(cells) == len(scope.cells) else f" {regimes}"].append(method)
    return "".join(f"\n{listed(methods)} failed on every seed{where}." for where, methods in places.items())


def _lead(study: Study, scope: Scope, topics: list[_Topic]) -> str:
    if not topics:
        return "Every trial failed, so there is nothing to compare."
    if not any(study.compares(topic.cell) for topic in topics):
        return _lead_without_verdicts(study, scope, topics)
    records: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for verdict in ("better", "worse"):
        for topic in topics:
            for method in _judged(study, topic, verdict):
                records[method][verdict].append(topic.phrase)
    if not records:
        return f"No method is shown to be better or worse than {study.baseline} on the figures below."
    alike = defaultdict(list)
    for method in sorted(
        records, key=lambda m: (-len(records[m].get("better", ())), study.all_methods.index(m))
    ):
        alike[
            tuple((verdict, listed(phrases, most=6)) for verdict, phrases in records[method].items())
        ].append(method)
    if len(alike) > _SENTENCES_IN_LEAD or len(records) > _METHODS_IN_LEAD:
        return _lead_for_many(study, scope, topics)
    sentences: list[str] = []
    for ((verdict, where), *others), methods in alike.items():
        than = "" if sentences else f" than {study.baseline}"
        but = "".join(f", but {word} {phrases}" for word, phrases in others)
        sentences.append(
            f"{listed(methods)} {'is' if len(methods) == 1 else 'are'} {verdict}{than} {where}{but}."
        )
    finished = study.readings(topics[0].cell, topics[0].measure)
    if rest := [method for method in finished if method not in (*records, study.baseline)]:
        sentences.append(f"For {listed(rest)}, the main figures give no verdict.")
    return "\n".join(sentences)


def _lead_for_many(study: Study, scope: Scope, topics: list[_Topic]) -> str:
    """Too many methods to name: count them, and name who gains most on each figure."""
    better, worse = (
        len({method for topic in topics for method in _judged(study, topic, verdict)})
        for verdict in ("better", "worse")
    )
    rivals = len({method for cell in scope.cells for method in study.methods(cell)} - {study.baseline})
    text = (
        f"Of {counted(rivals, 'other method')}, {better or 'none'} {'are' if better > 1 else 'is'} better than "
        f"{study.baseline} on at least one main figure, "
        f"and {worse or 'none'} {'are' if worse > 1 else 'is'} shown to be worse."
    )
    leaders = defaultdict(list)
    for topic in topics:
        if winners := _judged(study, topic, "better"):
            leaders[winners[0]].append(topic.phrase)
    gains = [f"{method} {listed(phrases, most=6)}" for method, phrases in leaders.items()]
    return f"{text}\nThe largest gains with a verdict: {'; '.join(gains)}." if gains else text


def _lead_without_verdicts(study: Study, scope: Scope, topics: list[_Topic]) -> str:
    topic = next((topic for topic in topics if topic.measure.attack), topics[0])
    readings = study.readings(topic.cell, topic.measure)
    method = max(readings, key=lambda name: readings[name].mean)
    value = amount(topic.measure.metric, readings[method].mean) + wording.WARNED * bool(
        readings[method].signs
    )
    if len(study.methods(scope.main)) == 1:
        clean = study.readings(topic.cell, CLEAN).get(method)
        if not clean or not topic.measure.attack:
            return f"{method} has {value} {topic.name}."
        threat = wording.threat_name(topic.measure.norm, topic.measure.eps)
        return (
            f"{method} classifies {amount(CLEAN.metric, clean.mean)} of clean test examples correctly, "
            f"and {value} survive every attack tried at {threat}."
        )
    text = f"No method scores above {method} on {topic.name}, with {value}."
    if study.is_eval:
        return text.replace("No method", "No model", 1)
    if study.baseline not in readings:
        return f"{text} There is no verdict, because the baseline, {study.baseline}, has no result here."
    return f"{text} There is no verdict, because that takes at least two seeds shared with the baseline."


def _finding(study: Study, topic: _Topic) -> str:
    cell, measure = topic.cell, topic.measure
    readings = study.readings(cell, measure)
    ranked = sorted(readings, key=lambda method: -readings[method].mean)
    rivals = [
        method
        for method in ranked
        if (found := study.comparison(cell, method, measure)) and not math.isnan(found.p)
    ]
    if not rivals:
        return "; ".join(_standing(study, topic, method) for method in ranked[:3]) + "."
    better, worse = _judged(study, topic, "better"), _judged(study, topic, "worse")
    sentences = []
    if rivals[0] not in (*better, *worse):
        ahead = readings[rivals[0]].mean > readings[study.baseline].mean
        role = "has the highest mean" if rivals[0] == ranked[0] else "is ahead" if ahead else "comes closest"
        sentences.append(
            f"{rivals[0]} {role}, {_against(study, topic, rivals[0])}: {_doubt(study, topic, rivals[0])}."
        )
    if better:
        sentences.append(f"{better[0]} is better, {_against(study, topic, better[0])}.")
    if better[1:]:
        sentences.append(f"Also better: {listed(better[1:])}.")
    if worse and sentences:
        sentences.append(f"Worse: {listed(_with_difference(study, topic, method) for method in worse)}.")
    elif worse:
        sentences.append(f"{worse[0]} is worse, {_against(study, topic, worse[0])}.")
        sentences += [f"Also worse: {listed(worse[1:])}."] * (len(worse) > 1)
    last = study.comparison(cell, rivals[-1], measure)
    if rivals[1:] and last and last.high < 0 and last.verdict == "inconclusive" and not last.note:
        trailing = _with_difference(study, topic, rivals[-1])
        sentences.append(f"{trailing} is furthest behind: {_doubt(study, topic, rivals[-1])}.")
    blocked = (m for m in rivals[1:] if (found := study.comparison(cell, m, measure)) and found.note)
    if names := listed(f"{method} ({_value(study, topic, method)})" for method in blocked):
        sentences.append(f"A warning or a failed seed blocks the verdict on {names}.")
    unpaired = (method for method in ranked if method not in (*rivals, study.baseline))
    if names := listed(f"{method} ({_value(study, topic, method)})" for method in unpaired):
        sentences.append(f"Too few finite results for a verdict: {names}.")
    return " ".join(sentences)


def _doubt(study: Study, topic: _Topic, method: str) -> str:
    """Why there is no verdict, which needs saying where the interval seems to give one."""
    found = study.comparison(topic.cell, method, topic.measure)
    if found and found.note:
        return found.note
    excludes_zero = found and (found.low > 0 or found.high < 0)
    return "inconclusive after Holm's correction" if excludes_zero else "inconclusive"


def _value(study: Study, topic: _Topic, method: str) -> str:
    reading = study.readings(topic.cell, topic.measure)[method]
    marks = wording.WARNED * bool(reading.signs) + wording.FAILED * bool(study.failed(topic.cell, method))
    return amount(topic.measure.metric, reading.mean) + marks


def _standing(study: Study, topic: _Topic, method: str) -> str:
    readings, measure = study.readings(topic.cell, topic.measure), topic.measure
    text = _value(study, topic, method)
    if span := wording.interval(measure.metric, readings[method].low, readings[method].high):
        text += f" (interval {span})"
    if math.isinf(readings[method].mean):
        text += ", as no attack succeeded on half of the examples"
    proof = Measure("certified_accuracy", norm=measure.norm, eps=measure.eps)
    if certified := study.readings(topic.cell, proof).get(method):
        text += f", with {amount(proof.metric, certified.mean)} proved robust"
    return text if len(study.methods(topic.cell)) == 1 else f"{method} has {text}"


def _against(study: Study, topic: _Topic, method: str) -> str:
    found, metric = study.comparison(topic.cell, method, topic.measure), topic.measure.metric
    text = f"{_value(study, topic, method)} against {_value(study, topic, study.baseline)}"
    if not found:
        return text
    span = wording.interval(metric, found.low, found.high, signed=True)
    return f"{text} ({_points(metric, found.difference)}, interval {span})"


def _with_difference(study: Study, topic: _Topic, method: str) -> str:
    found = study.comparison(topic.cell, method, topic.measure)
    return f"{method} ({_points(topic.measure.metric, found.difference)})" if found else method


def _points(metric: str, difference: float) -> str:
    return wording.number(metric, difference, signed=True) + " points" * wording.is_percent(metric)
