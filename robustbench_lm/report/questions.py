"""Choose the metrics that the answer speaks of, by rules that never look at who wins."""

from collections import defaultdict
from dataclasses import dataclass

from robustbench_lm.report import wording
from robustbench_lm.report.view import BALANCED, CLEAN, Cell, Measure, RunView, Scope
from robustbench_lm.results.schema import TEST_SET

#: A budget at which no method keeps this much accuracy is too large to tell methods apart.
LEAST_TELLING = 0.1
_TOPICS = {"file": "Labels from a file", "imbalance": "Class imbalance", "none": "Little data"}


@dataclass(frozen=True)
class Question:
    """Which method is best on `measure` in `cell`?

    `topic` is shared by the same question for other data sets and models. `where` completes "is best".
    """

    topic: str
    title: str
    where: str
    cell: Cell
    measure: Measure

    @property
    def about_attacks(self) -> bool:
        return self.measure.threat is not None


def questions(view: RunView, scope: Scope) -> list[Question]:
    """One question for each threat, further test set and kind of regime. Without any, it is clean accuracy."""
    found = [*_attacks(view, scope.main), *_regimes(scope)]
    fallback = [Question("Clean data", "Clean data", "on clean data", scope.main, CLEAN)]
    return _answerable(view, found) or _answerable(view, fallback)


def main_measure(view: RunView, cell: Cell) -> Measure:
    return next((question.measure for question in questions(view, view.scope_of(cell))), CLEAN)


def ranking(view: RunView, question: Question) -> list[str]:
    readings = view.readings(question.cell, question.measure)
    return sorted(readings, key=lambda method: -readings[method].mean)


def by_prominence(view: RunView) -> list[str]:
    """The methods with the baseline first, and the rest by their best place on any question."""
    places = defaultdict(list)
    for question in (question for scope in view.scopes for question in questions(view, scope)):
        for place, method in enumerate(ranking(view, question)):
            places[method].append(place)
    return sorted(view.all_methods, key=lambda m: (m != view.baseline, not places[m], sorted(places[m])))


def is_telling(view: RunView, cell: Cell, worst: Measure) -> bool:
    """Whether some method keeps enough accuracy at that budget. A model that predicts one class does not count."""
    readings = view.readings(cell, worst).values()
    return any(found.mean >= LEAST_TELLING and "collapsed" not in found.signs for found in readings)


def _answerable(view: RunView, found: list[Question]) -> list[Question]:
    return [question for question in found if view.readings(question.cell, question.measure)]


def _attacks(view: RunView, cell: Cell) -> list[Question]:
    by_norm, found = defaultdict(list), []
    for measure in view.worst_cases(cell):
        by_norm[measure.threat].append(measure)
    for norm, measures in by_norm.items():
        chosen = next((worst for worst in reversed(measures) if is_telling(view, cell, worst)), measures[0])
        under, level = (
            wording.attacks_name(view, norm, plural=False),
            view.threat(norm).level(chosen.eps or 0.0),
        )
        topic = wording.sentence_case(under)
        found.append(Question(topic, f"{topic}, {level}", f"under {under} ({level})", cell, chosen))
    for measure in view.measures(cell, "median_margin"):
        if measure.threat not in by_norm:
            topic = f"{wording.threat_name(view, measure.threat)} margin"
            found.append(Question(topic, topic, f"in {topic}", cell, measure))
    for name in view.manifest.protocol.test_sets:
        found.append(
            Question(
                f"Test set {name}", f"Test set {name}", f"on {name}", cell, Measure(TEST_SET, threat=name)
            )
        )
    return found


def _regimes(scope: Scope) -> list[Question]:
    """The hardest cell of each kind: the most noise on the most data, or else the least data."""
    noisy = [cell for cell in scope.regimes if cell.noisy]
    noisy.sort(key=lambda cell: (cell.train_size or 0, cell.label_noise or 0))
    rest = sorted((cell for cell in scope.regimes if not cell.noisy), key=lambda cell: cell.has_regime)
    found, one_size = [], len({cell.train_size for cell in noisy}) == 1
    for kind, cell in {cell.kind: cell for cell in (*noisy, *rest)}.items():
        regime = wording.regime_name(scope, cell)
        topic = _TOPICS.get(kind) or wording.sentence_case(kind + " noise" * cell.noisy)
        measure = BALANCED if kind == "imbalance" else CLEAN
        where = wording.noise_name(cell) if cell.noisy and one_size else regime  # the title gives the size
        found.append(Question(topic, wording.sentence_case(regime), f"with {where}", cell, measure))
    return found
