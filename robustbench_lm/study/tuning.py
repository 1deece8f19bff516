"""Choose among a method's candidates. Only trainings' records are read, and they never saw test data."""

import json
import math
from statistics import fmean

from robustbench_lm.results.schema import Row
from robustbench_lm.store import Store
from robustbench_lm.study.conditions import Group


def _scores(group: Group, store: Store) -> list[float]:
    """Each candidate's mean validation score, or NaN if any of its trainings failed."""
    scores = []
    for position in range(len(group.candidates)):
        metadata = (store.metadata("trainings", training.key) or {} for training in group.tuning(position))
        scores.append(fmean(found.get("validation_score", math.nan) for found in metadata))
    return scores


def _best(scores: list[float]) -> int:
    return max(range(len(scores)), key=lambda i: -math.inf if math.isnan(scores[i]) else scores[i])


def choose(group: Group, store: Store) -> int:
    """The position of the best candidate. A tie goes to the one listed first."""
    return _best(_scores(group, store)) if len(group.candidates) > 1 else 0


def tuning_rows(group: Group, store: Store) -> list[Row]:
    if not (group.candidates[0].repeats and group.selection):
        return []
    scores = _scores(group, store)
    return [
        group.labels
        | {"settings": json.dumps(candidate.point, default=str), "score": scores[position]}
        | {"trainings": candidate.repeats, "chosen": int(position == _best(scores))}
        | {"scored_by": group.selection.metric}
        for position, candidate in enumerate(group.candidates)
    ]
