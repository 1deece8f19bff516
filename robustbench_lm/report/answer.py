"""The answer of a comparison: who is best on each question, by how much, how surely, and at what cost."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from robustbench_lm.report import audit, methods, tabulation, wording
from robustbench_lm.report.blocks import Answer, Bar, Card, Claim, Statement
from robustbench_lm.report.questions import LEAST_TELLING, Question, is_telling, questions, ranking
from robustbench_lm.report.view import CLEAN, SECONDS, Condition, Measure, RunView
from robustbench_lm.report.wording import amount, listed
from robustbench_lm.results.readings import Comparison, Reading
from robustbench_lm.results.schema import AT_CHECKPOINTS
from robustbench_lm.threat import format_eps

_MOST_BARS = 9
#: A smaller loss under another threat is not worth a sentence.
_NOTABLE = 0.01
_BEATS_ALL = "it beats every other method"
_OF_WEIGHTS = "which is about these weights and not the method"


def answers(view: RunView) -> list[Answer]:
    """The answer about attacks, then the one about training data."""
    asked = [question for scope in view.scopes for question in questions(view, scope)]
    if not asked:
        return [Answer("", (Claim("", "Every trial failed, so there is nothing to compare."),))]
    found = []
    for title, about_attacks in (("Under attack", True), ("By training data", False)):
        if group := [question for question in asked if question.about_attacks == about_attacks]:
            topics = defaultdict(list)
            for question in group:
                topics[question.topic].append(question)
            cards = tuple(_card(view, alike) for alike in topics.values())
            found.append(Answer(title, (*_lead(view, group), *_clearly_worse(view, group)), cards))
    return found


def bar(view: RunView, condition: Condition, method: str, measure: Measure, scale: float = 1.0) -> Bar:
    """A method's value on an axis from 0 to `scale`."""
    if not (reading := view.readings(condition, measure).get(method)):
        return Bar(tabulation.value(view, condition, method, measure).text)
    length, low, high = (min(value / scale, 1.0) for value in (reading.mean, reading.low, reading.high))
    masking = audit.masking(view, condition, method, measure)
    text = amount(wording.quantity(view, measure), reading.mean) + tabulation.marks(
        view, condition, method, measure
    )
    return Bar(text, length, None if math.isnan(low) else (low, high), masking.pgd if masking else None)


def bar_key(rows: Sequence[tuple[str, Sequence[Bar]]]) -> str:
    bars = [found for _, row in rows for found in row]
    meanings = ["Lines are 95% intervals."] * any(found.span for found in bars)
    meanings += ["○ What PGD alone reports, where it is fooled."] * any(found.pgd for found in bars)
    return " ".join([*meanings, *tabulation.mark_meanings(found.text for found in bars)])


def _lead(view: RunView, asked: Sequence[Question]) -> Iterator[Claim]:
    """One claim for each method that leads, with all the places where it does."""
    by_leader, chosen = defaultdict(list), "chosen " * (len(view.shown) < len(view.run_methods))
    unbeaten = f"no {chosen}method is shown to beat {view.baseline}"
    # Under noise a lead may be that of one checkpoint, so it is named only where some method beats the baseline.
    level = [question for question in asked if question.condition.noisy and not _standing(view, question)]
    for question in (question for question in asked if question not in level):
        by_leader[ranking(view, question)[0]].append(question)
    for leader, led in by_leader.items():
        by_standing = defaultdict(list)
        for question in led:
            by_standing[_standing(view, question) or unbeaten].append(question)
        if list(by_standing) == [unbeaten]:
            level += led
        elif all(len(ranking(view, question)) == 1 for question in led):
            yield from (_alone(view, question) for question in led)
        elif len(by_standing) == 1:
            (standing,) = by_standing
            verb = "is best" if standing.startswith(_BEATS_ALL) else _verb(view, led)
            yield Claim(leader, f"{verb} {_places(view, led)}.", f"{wording.sentence_case(standing)}.")
        else:
            parts = (f"{_places(view, some, led)}, {standing}." for standing, some in by_standing.items())
            yield Claim(
                leader,
                f"{_verb(view, led)} {_places(view, led)}.",
                " ".join(map(wording.sentence_case, parts)),
            )
    if level:
        text = f"{wording.sentence_case(unbeaten)} {_places(view, level, joint='or')}."
        parts = (
            f"{wording.sentence_case(_places(view, [question]))}, {wins}" if level[1:] else wins
            for question in level
            for wins in _wins_at_one_checkpoint(view, question)
        )
        yield Claim("", text, " ".join(parts))


def _clearly_worse(view: RunView, asked: Sequence[Question]) -> Iterator[Claim]:
    """Name the methods that the baseline beats. Those that lose in the same places share a sentence."""
    by_places = defaultdict(list)
    for method in view.all_methods:
        compared = (
            (question, view.comparison(question.condition, method, question.measure)) for question in asked
        )
        if lost := [question for question, found in compared if found and found.loses]:
            by_places[_places(view, lost)].append(method)
    parts = [f"{listed(names)} {places}" for places, names in by_places.items()]
    if parts:
        yield Claim("", f"Clearly worse than {view.baseline}: {'; '.join(parts)}.")


def _wins_at_one_checkpoint(view: RunView, question: Question) -> Iterator[str]:
    winners = defaultdict(list)
    for method in ranking(view, question):
        found = view.comparison(question.condition, method, question.measure)
        for checkpoint in (c for c, there in found.checkpoints.items() if there.wins) if found else ():
            winners[checkpoint].append(method)
    for checkpoint, names in winners.items():
        yield f"{listed(names, most=2)} {'do' if names[1:] else 'does'} at the {checkpoint} checkpoint only."


def _alone(view: RunView, question: Question) -> Claim:
    ((method, found),) = view.readings(question.condition, question.measure).items()
    text = (
        f"reaches {amount(wording.quantity(view, question.measure), found.mean)} {_places(view, [question])}."
    )
    return Claim(method, text, "A warning puts that in doubt." * bool(found.signs))


def _verb(view: RunView, led: Sequence[Question]) -> str:
    means = (sorted(r.mean for r in view.readings(q.condition, q.measure).values()) for q in led)
    ties = {found.count(found[-1]) > 1 for found in means}
    return "leads or ties" if len(ties) > 1 else "ties for the lead" if True in ties else "leads"


def _places(
    view: RunView, some: Sequence[Question], among: Sequence[Question] = (), *, joint: str = "and"
) -> str:
    """Say where these questions were asked. The data sets and models are enough if they tell them `among` others."""
    scopes = defaultdict(list)
    for question in some:
        scopes[question.where].append(wording.scope_label(view, question.condition))
    labels = dict.fromkeys(label for found in scopes.values() for label in found)
    if sum(wording.scope_label(view, question.condition) in labels for question in among) == len(some):
        return f"for {listed(labels)}"
    wheres = defaultdict(list)
    for where, found in scopes.items():
        wheres[listed(found)].append(where)
    parts = (
        listed(found, most=len(found), joint=joint) + f" for {names}" * bool(names)
        for names, found in wheres.items()
    )
    return f", {joint} ".join(parts)


def _standing(view: RunView, question: Question) -> str | None:
    """The most that the statistics allow to be said of the leader. None if no method beats the baseline."""
    condition, measure = question.condition, question.measure
    readings, (leader, *others) = view.readings(condition, measure), ranking(view, question)
    if not others:
        return f"it is the only {view.subject} with a result"
    if readings[leader].mean == 0:
        return f"every {view.subject} scores zero"
    if readings[leader].signs or view.failed(condition, leader):
        return f"{'a warning' if readings[leader].signs else 'a failed seed'} puts its value in doubt"
    compared = {other: view.comparison(condition, leader, measure, other) for other in others}
    if not any(found and not math.isnan(found.p) for found in compared.values()):
        return _untested(view, compared[others[0]])
    unbeaten = [other for other, found in compared.items() if not (found and found.wins)]
    if not unbeaten:
        standing = _BEATS_ALL + " ranked here" * (len(readings) < len(view.run_methods))
        of_weights = any(found and found.of_weights for found in compared.values())
        return f"{standing}, {_OF_WEIGHTS}" if of_weights else standing
    if view.baseline in (leader, *unbeaten):
        gains = {method: view.comparison(condition, method, measure) for method in others}
        winners = listed((method for method, found in gains.items() if found and found.wins), most=2)
        return f"only {winners} can be shown to beat {view.baseline}" if winners else None
    rivals = "every rival" if len(view.scopes) > 1 else listed(unbeaten, most=2)
    return f"it {'beats the baseline, but ' * (view.baseline in readings)}is not shown to beat {rivals}"


def _untested(view: RunView, found: Comparison | None) -> str:
    if view.is_eval:
        return "a verdict between models takes run-bench check"
    if not found:
        return "this metric gets no verdict"
    if found.of_weights:
        return "one checkpoint allows no test of this"
    if found.seeds < 2:
        return "one seed gives no verdict" if found.seeds else "they have no seed in common"
    return "an infinite value allows no verdict"


def _card(view: RunView, alike: Sequence[Question]) -> Card:
    first, same = alike[0], len({question.title for question in alike}) == 1
    labels = [(wording.scope_label(view, q.condition), "" if same else q.title) for q in alike]
    scale = 1.0
    if not wording.is_percent(first.measure.metric):
        readings = [found for q in alike for found in view.readings(q.condition, q.measure).values()]
        scale = max((v for r in readings for v in (r.mean, r.high) if 0 < v < math.inf), default=1.0)
    order = _order(view, alike)
    leaders = {view.baseline} | {ranking(view, q)[0] for s in view.scopes for q in questions(view, s)}
    others = [method for method in order if method not in leaders][: max(2, _MOST_BARS - len(leaders))]
    shown = order if len(order) <= _MOST_BARS + 1 else [m for m in order if m in leaders or m in others]
    rows = tuple((m, tuple(bar(view, q.condition, m, q.measure, scale) for q in alike)) for m in shown)
    section = "leaderboard" if first.condition == view.scope_of(first.condition).main else "regimes"
    searched = view.threat(first.measure.threat).searches
    axis = (
        f"Accuracy left by the {'strongest attack on' if searched else 'worst change to'} each example"
        * bool(first.measure.attack)
    )
    axis = axis or wording.metric_name(first.measure.metric).replace("Clean", "Test")
    means = {method: found.mean for method, found in view.readings(first.condition, first.measure).items()}
    both = _at_checkpoints(view, first).items()
    drawn = [checkpoint for checkpoint, found in both if {m: r.mean for m, r in found.items()} == means]
    return Card(
        first.title if same else first.topic,
        f"{axis}, {drawn[0]} checkpoint" if drawn else axis,
        tuple(": ".join(filter(None, label)) for label in labels),
        rows,
        tuple(tuple(_statements(view, question)) for question in alike),
        bar_key(rows),
        (len(order) - len(shown), section) if len(order) > len(shown) else None,
    )


def _order(view: RunView, alike: Sequence[Question]) -> list[str]:
    """The methods by their places: the best one first, so that every column's leader is among the bars."""
    places = defaultdict(list)
    for question in alike:
        for place, method in enumerate([*ranking(view, question), *view.lost(question.condition)]):
            places[method].append(place)
    return sorted(places, key=lambda method: sorted(places[method]))


def _statements(view: RunView, question: Question) -> Iterator[Statement]:
    condition, measure = question.condition, question.measure
    readings, (leader, *others) = view.readings(condition, measure), ranking(view, question)
    best, both = (
        f"{leader}, {wording.with_interval(wording.quantity(view, measure), readings[leader])}",
        _at_checkpoints(view, question),
    )
    if both and all(leader in found for found in both.values()):
        values = (
            f"{wording.with_interval(measure.metric, r[leader])} at the {c} checkpoint"
            for c, r in both.items()
        )
        best = f"{leader}, {listed(values)}"
    proof = Measure("certified_accuracy", threat=measure.threat, eps=measure.eps)
    if certified := view.readings(condition, proof).get(leader):
        best += f", with {amount(proof.metric, certified.mean)} proved robust"
    yield Statement("Highest" if others else "Result", best + ".")
    baseline = None if view.is_eval else view.baseline
    for other in dict.fromkeys([*others[:1], *(m for m in others if m == baseline)]):
        topic = "Over the baseline" if other == baseline else "Over the runner-up"
        yield Statement(topic, _against(view, question, leader, other))
    texts = {
        "Cost": _cost(view, question, leader),
        "Other budgets": _other_budgets(view, question, leader),
        "Note": " ".join(_notes(view, question, leader)),
    }
    yield from (Statement(topic, text) for topic, text in texts.items() if text)


def _at_checkpoints(view: RunView, question: Question) -> dict[str, dict[str, Reading]]:
    """The readings at the last and the selected checkpoint, where the question is about more than little data."""
    condition, measure = question.condition, question.measure
    names = AT_CHECKPOINTS.get(measure.metric, {}) if condition.noisy or measure != CLEAN else {}
    return {
        checkpoint: view.readings(condition, measure._replace(metric=m)) for checkpoint, m in names.items()
    }


def _against(view: RunView, question: Question, leader: str, other: str) -> str:
    condition, measure = question.condition, question.measure
    found, readings = view.comparison(condition, leader, measure, other), view.readings(condition, measure)
    if not found or math.isnan(found.p):
        gap = readings[leader].mean - readings[other].mean
        ahead = (
            f"{wording.points(wording.quantity(view, measure), gap)} against"
            if math.isfinite(gap)
            else "Not measurable against"
        )
        return f"{ahead} {other}; {_untested(view, found)}."
    uneven = found.paired and found.seeds < max(readings[method].seeds for method in (leader, other))
    whom = f" against {other}" * (other != view.baseline) + f" on {found.seeds} shared seeds" * uneven
    names = {c: AT_CHECKPOINTS[measure.metric][c] for c in _at_checkpoints(view, question)}
    both = {
        c: view.comparison(condition, leader, measure._replace(metric=m), other) for c, m in names.items()
    }
    places = {f" at the {c} checkpoint": there for c, there in both.items() if there}
    return " ".join(
        f"{_difference(view, measure, there)}{whom}{place}: {_verdict(there)}."
        for place, there in (places if len(places) > 1 else {"": found}).items()
    )


def _verdict(found: Comparison) -> str:
    """The verdict with its p. One that the sample of test examples could explain is not called better or worse."""
    if found.verdict != "inconclusive" and not (found.note or found.firm):
        cause = "other test examples could" if found.low <= 0 <= found.high else "the other checkpoint may"
        return f"not shown, since {cause} reverse it, although the seeds agree ({wording.p_value(found.p)})"
    return f"{_plain_verdict(found)}, {wording.p_value(found.p)}"


def _plain_verdict(found: Comparison) -> str:
    if found.note:
        return f"no verdict, given the {'warning' if 'warning' in found.note else 'failed seeds'}"
    if found.verdict == "inconclusive":
        return found.verdict + " once corrected for the number of methods" * (
            not found.low <= 0 <= found.high
        )
    return f"{found.verdict}, {_OF_WEIGHTS}" if found.of_weights else found.verdict


def _difference(view: RunView, measure: Measure, found: Comparison) -> str:
    span = wording.interval(wording.quantity(view, measure), found.low, found.high, signed=True)
    return wording.points(wording.quantity(view, measure), found.difference) + f" ({span})" * bool(span)


def _cost(view: RunView, question: Question, leader: str) -> str:
    """The leader's accuracy on clean data and its training time, both against the baseline's."""
    condition, scope = question.condition, view.scope_of(question.condition)
    if leader == view.baseline or view.is_eval:
        return ""
    alike = (
        c
        for c in scope.conditions
        if condition.noisy and not c.has_regime and c.train_size == condition.train_size
    )
    clean, parts = next(alike, scope.main), []
    found = view.comparison(clean, leader, CLEAN)
    if found and not math.isnan(found.difference) and (clean, CLEAN) != (condition, question.measure):
        what = (
            "on clean data"
            if clean == condition
            else "with clean labels"
            if condition.noisy
            else "with all data"
        )
        apart = methods.chosen_settings(view, clean, leader) != methods.chosen_settings(
            view, condition, leader
        )
        parts.append(
            f"Accuracy {what}{', tuned separately,' * apart} changes by {_difference(view, CLEAN, found)}."
        )
    parts += _greatest_loss(view, question, leader)
    seconds = view.readings(condition, SECONDS)
    if {leader, view.baseline} <= seconds.keys() and seconds[view.baseline].mean > 0:
        ratio = seconds[leader].mean / seconds[view.baseline].mean
        parts.append(f"Training takes {ratio:.1f}{wording.TIMES} the baseline's time.")
    return " ".join(parts)


def _greatest_loss(view: RunView, question: Question, leader: str) -> Iterator[str]:
    """The other threat at which the leader is furthest below the baseline, or else below the best method."""
    condition = question.condition
    means = {
        worst: {method: found.mean for method, found in view.readings(condition, worst).items()}
        for worst in view.worst_cases(condition)
        if question.about_attacks and worst.threat != question.measure.threat
    }
    for rival in (lambda _: view.baseline, lambda found: max(found, key=found.get)):
        gaps = {w: m[rival(m)] - m[leader] for w, m in means.items() if {leader, rival(m)} <= m.keys()}
        if gaps and gaps[worst := max(gaps, key=gaps.__getitem__)] > _NOTABLE:
            found, where = means[worst], wording.threat_name(view, worst.threat, worst.eps)
            last = "comes last, " * (len(found) > 2 and found[leader] == min(found.values()))
            whom = "the baseline" if rival(found) == view.baseline else rival(found)
            yield f"It loses most at {where}, where it {last or 'is '}{100 * gaps[worst]:.1f} points below {whom}."
            return


def _other_budgets(view: RunView, question: Question, leader: str) -> str:
    """Say where another level of the same threat tells another story."""
    condition, found, written = (
        question.condition,
        defaultdict(list),
        view.threat(question.measure.threat).level_format,
    )
    for worst in view.worst_cases(condition):
        if worst.threat == question.measure.threat and worst != question.measure:
            means = {m: r.mean for m, r in view.readings(condition, worst).items()}
            best = max(means, key=means.__getitem__)
            if not is_telling(view, condition, worst):
                who = f"no {view.subject}" if means[best] < LEAST_TELLING else "only a collapsed model"
                found[f"{who} keeps {LEAST_TELLING:.0%}"].append(worst)
            elif means[best] > means.get(leader, 0):
                doubt = ", though it is in doubt" * bool(tabulation.marks(view, condition, best, worst))
                found[f"{best} has the highest mean{doubt}"].append(worst)
    return " ".join(
        f"At {written.replace('{}', listed(format_eps(m.eps or 0.0) for m in measures))}, {text}."
        for text, measures in found.items()
    )


def _notes(view: RunView, question: Question, leader: str) -> Iterator[str]:
    condition = question.condition
    best = view.readings(condition, question.measure)[leader]
    if not best.sampled and not math.isnan(best.low):
        yield f"Intervals of {wording.metric_name(question.measure.metric).lower()} cover the seeds only."
    if signs := best.signs:
        yield f"{leader} has a warning: {listed(map(audit.sign_name, signs))}."
    sound = [m for m in ranking(view, question) if not tabulation.marks(view, condition, m, question.measure)]
    if sound and leader not in sound:
        yield f"Of the values that are not in doubt, that of {sound[0]} is the highest."
    for checkpoint, found in _at_checkpoints(view, question).items():
        top = max(found, key=lambda method: found[method].mean, default=leader)
        if leader in found and found[top].mean > found[leader].mean:
            value = amount(question.measure.metric, found[top].mean)
            yield f"At the {checkpoint} checkpoint, {top} has the highest mean, {value}."
    for remark in view.manifest.remarks.get(view.original[leader], ()):
        yield f"{leader} {remark}."
    if lost := listed(view.lost(condition)):
        yield f"Every seed failed for {lost}."
    tried = view.methods(condition)
    if absent := listed((m for m in view.methods(view.scope_of(condition).main) if m not in tried), most=3):
        yield f"Not run here: {absent}."
