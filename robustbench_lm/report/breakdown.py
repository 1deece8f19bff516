"""One model's results by class, by group and by example."""

import json
from collections.abc import Iterator

import numpy as np
import pandas as pd

from robustbench_lm import stats
from robustbench_lm.paths import without_absolute_paths
from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Column, Line, Listing, Table, TableCell
from robustbench_lm.report.questions import main_measure
from robustbench_lm.report.view import CLEAN, Condition, Measure, RunView
from robustbench_lm.threat import NORMS

_MOST_CLASSES, _MOST_EXAMPLES, _MOST_MISTAKES = 20, 10, 50


def detailed_measure(view: RunView, condition: Condition) -> Measure:
    """The main measure, or where that is a mean the member that leaves the least."""
    measure = main_measure(view, condition)
    members = [measure._replace(threat=member) for member in view.threat(measure.threat).members]
    return min(
        members, key=lambda m: min(r.mean for r in view.readings(condition, m).values()), default=measure
    )


def examples_of(view: RunView, condition: Condition, model: str) -> pd.DataFrame | None:
    """The examples under that measure, with which are `correct`, and which `survive` it."""
    measure = detailed_measure(view, condition)
    if (frame := next(iter(view.examples(condition, model, measure.threat).values()), None)) is None:
        return None
    correct = (frame["prediction"] == frame["label"]).astype(bool)
    return frame.assign(
        correct=correct, survives=frame["margin_upper"] > measure.eps if measure.attack else correct
    )


def shares_by(frame: pd.DataFrame, by: pd.Series) -> pd.DataFrame:
    """For each value of `by`, weakest first: its `size`, how many are `correct` and `survive`, and if it is `weak`."""
    found = frame.groupby(by).agg(
        size=("correct", "size"), correct=("correct", "sum"), survive=("survives", "sum")
    )
    found["weak"] = stats.below_the_rest(found["survive"].tolist(), found["size"].tolist())
    return found.iloc[
        np.lexsort((-found["size"], found["correct"] / found["size"], found["survive"] / found["size"]))
    ]


def groupings(view: RunView, frame: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """The shares by each further column of the user's file."""
    if view.shows_examples and frame["groups"].notna().all():
        groups = pd.DataFrame(map(json.loads, frame["groups"]), index=frame.index).replace("", "(empty)")
        yield from ((name, shares_by(frame, values)) for name, values in groups.items())


def class_tables(view: RunView, condition: Condition, model: str) -> list[Table]:
    """Each class's accuracy and what it is confused with, from the weakest class to the strongest."""
    if (frame := examples_of(view, condition, model)) is None:
        return []
    confused = {Column("Mistaken for", "without attack"): frame["prediction"][~frame["correct"]]}
    if detailed_measure(view, condition).attack and frame["adversarial_prediction"].notna().any():
        turned = frame["adversarial_prediction"][frame["correct"] & ~frame["survives"]]
        confused[Column("Turned into", "by the attack")] = turned
    by_label = [dict(iter(found.groupby(frame["label"]))) for found in confused.values()]
    shares, of = shares_by(frame, frame["label"]), _of(view, model)
    columns, entries = _share_columns(view, condition, shares)
    lines = [
        Line(
            view.class_name(condition, label),
            (*own, *(_commonest(view, condition, found.get(label)) for found in by_label)),
            remark,
        )
        for label, (own, remark) in zip(shares.index, entries, strict=True)
    ]
    parts = {
        f"Classes{of}" * bool(of): lines[:_MOST_CLASSES],
        f"The other classes{of}": lines[_MOST_CLASSES:],
    }
    key = "Ranges are 95% intervals over the class's examples."
    return [
        Table(title, "Class", (*columns, *confused), tuple(part), key, folded=place > 0, of_methods=False)
        for place, (title, part) in enumerate(parts.items())
        if part
    ]


def group_tables(view: RunView, condition: Condition, model: str) -> list[Table]:
    """The accuracy by each further column. Those with a group that is clearly below the rest come first."""
    frame, found = examples_of(view, condition, model), list[Table]()
    for name, shares in sorted(
        () if frame is None else groupings(view, frame), key=lambda g: not g[1]["weak"].any()
    ):
        columns, entries = _share_columns(view, condition, shares)
        lines = tuple(Line(value, *entry) for value, entry in zip(shares.index, entries, strict=True))
        found.append(
            Table(
                f"By {name}{_of(view, model)}", name, columns, lines, folded=len(found) > 1, of_methods=False
            )
        )
    return found


def example_listings(view: RunView, condition: Condition, model: str) -> list[Listing]:
    """The correct examples that the smallest change breaks, and those that are wrong without any."""
    if (frame := examples_of(view, condition, model)) is None:
        return []
    threat, of, samples = (
        detailed_measure(view, condition).threat,
        _of(view, model),
        view.samples(condition, model),
    )
    broken = frame[frame["correct"] & np.isfinite(frame["margin_upper"])]
    # Among equals, those that have a picture come first.
    pictured = {
        int(index): at
        for at, index in enumerate(samples.arrays.get(f"{threat}/index", ()) if samples else ())
    }
    broken = broken.assign(picture=broken["index"].map(pictured)).sort_values(
        ["margin_upper", "picture"], kind="stable"
    )

    def named(found: pd.DataFrame, columns: dict[str, str]) -> dict[str, list[str]]:
        names = {"Example": list(map(example_name, found["index"], found["name"]))}
        known = {title: found[column] for title, column in columns.items() if found[column].notna().all()}
        return names | {
            title: [view.class_name(condition, n) for n in numbers] for title, numbers in known.items()
        }

    weakest = named(broken, {"Class": "label", "Turned into": "adversarial_prediction"})
    weakest[wording.size_name(view, threat)] = [
        wording.distance(view, threat, d) for d in broken["margin_upper"]
    ]
    title, key = "Correct, but broken by the smallest change", ""
    if threat not in view.manifest.protocol.margins and view.threat(threat).searches:
        title = f"Correct, but broken by an attack: {min(_MOST_EXAMPLES, len(broken))} of {len(broken):,}"
        key = "The attacks stop at any success within a budget."
        key += " --margins finds which examples are the weakest." if threat in NORMS else ""
    wrong = named(frame[~frame["correct"]], {"Class": "label", "Mistaken for": "prediction"})
    mistakes = f"{wording.counted(len(wrong['Example']), 'example')} misclassified without any attack{of}"
    found = _cut(title + of, weakest, _MOST_EXAMPLES, key), _cut(mistakes, wrong, _MOST_MISTAKES, folded=True)
    return [listing for listing in found if listing.rows]


def example_name(index: int, name: str | None) -> str:
    return without_absolute_paths(name) if isinstance(name, str) else f"test example {index}"


def _cut(
    title: str, columns: dict[str, list[str]], most: int, key: str = "", *, folded: bool = False
) -> Listing:
    rows = tuple(zip(*columns.values(), strict=True))
    return Listing(
        title, tuple(columns), rows[:most], key, folded, len(columns) - 1, rows if rows[most:] else ()
    )


def _of(view: RunView, model: str) -> str:
    return f": {model}" if view.all_methods[1:] else ""


def _share_columns(
    view: RunView, condition: Condition, shares: pd.DataFrame
) -> tuple[tuple[Column, ...], list[tuple[tuple[TableCell, ...], str]]]:
    """The headings for `shares_by`, and each row's entries and remark."""
    measure = detailed_measure(view, condition)
    counted = (
        {Column("Worst case", wording.measure_detail(view, measure)): "survive"} if measure.attack else {}
    )
    counted[Column("Clean accuracy", "%")] = "correct"
    return (*counted, Column("Examples")), [
        (
            (
                *(_share(row[name], row["size"]) for name in counted.values()),
                TableCell(f"{row['size']:,}", value=row["size"]),
            ),
            "clearly below the rest" if row["weak"] else "",
        )
        for row in shares.to_dict("records")
    ]


def _share(hits: int, total: int) -> TableCell:
    found = stats.share_interval(hits, total)
    span = wording.interval(CLEAN.metric, found.low, found.high)
    return TableCell(wording.number(CLEAN.metric, found.mean), (span,), found.mean)


def _commonest(view: RunView, condition: Condition, predictions: pd.Series | None) -> TableCell:
    if predictions is None or predictions.isna().all():
        return TableCell("none")
    counts = predictions.dropna().value_counts().sort_index().sort_values(ascending=False, kind="stable")[:3]
    first, *rest = (
        f"{view.class_name(condition, number)} {wording.TIMES}{count}" for number, count in counts.items()
    )
    return TableCell(first, (", ".join(rest),) if rest else (), counts.iloc[0])
