"""The training labels that are most likely to be wrong."""

import pandas as pd

from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Listing
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import Condition, RunView, Scope
from robustbench_lm.results.files import TABLES
from robustbench_lm.results.tables import unpack_training_examples

_MOST_LABELS = 10


def suspicious_labels(view: RunView, scope: Scope) -> list[Listing]:
    """The lowest mean margins in the baseline's training: on the data's own labels, then on each kind of noise."""
    conditions = [
        scope.main,
        *(question.condition for question in questions(view, scope) if question.condition.noisy),
    ]
    trials = [
        condition._asdict() | {"method": view.original[view.baseline], "seed": seed}
        for condition in conditions
        # Made-up noise differs between seeds, and only labels that are the same can be averaged.
        for seed in view.finished(condition, view.baseline)[
            : 1 if condition.noisy and condition.kind != "file" else None
        ]
    ]
    examples = unpack_training_examples(view.run.packed_training_examples, trials)
    found: list[Listing] = []
    for condition in conditions:
        rows = examples[(examples["noise_type"] == condition.noise_type) & examples["mean_margin"].notna()]
        if len(rows):
            found.append(_listing(view, scope, condition, rows, folded=bool(found)))
    return found


def _listing(
    view: RunView, scope: Scope, condition: Condition, rows: pd.DataFrame, *, folded: bool
) -> Listing:
    by_example = rows.groupby("index")
    lowest = by_example["mean_margin"].mean().nsmallest(_MOST_LABELS)
    firsts, lines = by_example.first().loc[lowest.index], []
    for (index, row), margin in zip(firsts.iterrows(), lowest, strict=True):
        name = (
            f"training example {index}" if pd.isna(row["source"]) else without_absolute_paths(row["source"])
        )
        own = [view.class_name(condition, row["label"])] * condition.noisy
        lines.append(
            (name, view.class_name(condition, row["given_label"]), *own, wording.number("margin", margin))
        )
    header = ("Example", "Trained as", *["The data set's label"] * condition.noisy, "Mean logit margin")
    key = f"From {view.baseline}, over {wording.counted(rows['seed'].nunique(), 'seed')}."
    if condition.noisy:
        key += f" {(firsts['label'] != firsts['given_label']).sum()} of these {len(firsts)} labels are indeed wrong."
    labels = (
        f"With {wording.regime_name(scope, condition)}"
        if condition.noisy
        else "Among the data set's own labels"
    )
    return Listing(
        labels, header, tuple(lines), key, folded, len(header) - 1, file=TABLES["training_examples"]
    )
