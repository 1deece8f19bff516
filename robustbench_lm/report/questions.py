"""Choose the metrics that the answer speaks of, by rules that never look at who wins."""

from collections import defaultdict
from dataclasses import dataclass

from robustbench_lm.report import wording
from robustbench_lm.report.view import BALANCED, CLEAN, Condition, Measure, RunView, Scope
from robustbench_lm.results.schema import TEST_SET

#: A budget at which no method keeps this much accuracy is too large to tell methods apart.
LEAST_TELLING = 0.1
_TOPICS = {"file": "Labels from a file", "imbalance": "Class imbalance", "none": "Little data"}


@dataclass(frozen=True)
class Question:
    """Which method is best on `measure` in `condition`?

    `topic` is shared by the same question for other data sets and models. `where` completes "is best".
    """

    topic: str
    title: str
    where: str
    condition: Condition
    measure: Measure

    @property
    def about_attacks(self) -> bool:
        return self.measure.threat is not None


def questions(view: RunView, scope: Scope) -> list[Question]:
    """One question for each threat, further test set and kind of regime. Without any, it is clean accuracy."""
    found = [*_attacks(view, scope.main), *_regimes(scope)]
    fallback = [Question("Clean data", "Clean data", "on clean data", scope.main, CLEAN)]
    return _answerable(view, found) or _answerable(view, fallback)


def main_measure(view: RunView, condition: Condition) -> Measure:
    return next((question.measure for question in questions(view, view.scope_of(condition))), CLEAN)


def ranking(view: RunView, question: Question) -> list[str]:
    readings = view.readings(question.condition, question.measure)
    return sorted(readings, key=lambda method: -readings[method].mean)


def by_prominence(view: RunView) -> list[str]:
    """The methods with the baseline first, and the rest by their best place on any question."""
    places = defaultdict(list)
    for question in (question for scope in view.scopes for question in questions(view, scope)):
        for place, method in enumerate(ranking(view, question)):
            places[method].append(place)
    return sorted(view.all_methods, key=lambda m: (m != view.baseline, not places[m], sorted(places[m])))


def is_telling(view: RunView, condition: Condition, worst: Measure) -> bool:
    """Whether some method keeps enough accuracy at that budget. A model that predicts one class does not count."""
    readings = view.readings(condition, worst).values()
    return any(found.mean >= LEAST_TELLING and "collapsed" not in found.signs for found in readings)


def _answerable(view: RunView, found: list[Question]) -> list[Question]:
    return [question for question in found if view.readings(question.condition, question.measure)]


def _attacks(view: RunView, condition: Condition) -> list[Question]:
    by_norm, found = defaultdict(list), []
    for measure in view.worst_cases(condition):
        by_norm[measure.threat].append(measure)
    for norm, measures in by_norm.items():
        chosen = next(
            (worst for worst in reversed(measures) if is_telling(view, condition, worst)), measures[0]
        )
        under, level = (
            wording.attacks_name(view, norm, plural=False),
            view.threat(norm).level(chosen.eps or 0.0),
        )
        topic = wording.sentence_case(under)
        found.append(Question(topic, f"{topic}, {level}", f"under {under} ({level})", condition, chosen))
    for measure in view.measures(condition, "median_margin"):
        if measure.threat not in by_norm:
            topic = f"{wording.threat_name(view, measure.threat)} margin"
            found.append(Question(topic, topic, f"in {topic}", condition, measure))
    for name in view.manifest.protocol.test_sets:
        found.append(
            Question(
                f"Test set {name}",
                f"Test set {name}",
                f"on {name}",
                condition,
                Measure(TEST_SET, threat=name),
            )
        )
    return found


def _regimes(scope: Scope) -> list[Question]:
    """The hardest condition of each kind: the most noise on the most data, or else the least data."""
    noisy = [condition for condition in scope.regimes if condition.noisy]
    noisy.sort(key=lambda condition: (condition.train_size or 0, condition.label_noise or 0))
    rest = sorted(
        (condition for condition in scope.regimes if not condition.noisy),
        key=lambda condition: condition.has_regime,
    )
    found, one_size = [], len({condition.train_size for condition in noisy}) == 1
    for kind, condition in {condition.kind: condition for condition in (*noisy, *rest)}.items():
        regime = wording.regime_name(scope, condition)
        topic = _TOPICS.get(kind) or wording.sentence_case(kind + " noise" * condition.noisy)
        measure = BALANCED if kind == "imbalance" else CLEAN
        where = (
            wording.noise_name(condition) if condition.noisy and one_size else regime
        )  # the title gives the size
        found.append(Question(topic, wording.sentence_case(regime), f"with {where}", condition, measure))
    return found
