"""Line plots: accuracy against label noise and against the amount of data, and training curves."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, log_if_wide, panel
from robustbench_lm.report.questions import questions
from robustbench_lm.report.view import CLEAN, Condition, Measure, RunView, Scope
from robustbench_lm.results.readings import Reading

#: With more methods than this, their intervals hide the curves, and are left to the tables.
_MOST_WITH_INTERVALS = 6
_MOST_TICKS = 7

Points = Mapping[float, Mapping[str, Reading]]
_NAMES = {
    "loss": "Training loss",
    "train_accuracy": "Training accuracy",
    "validation_score": "Validation score",
    "wrong_label_accuracy": "Wrong labels memorised",
    "wrong_label_corrected": "Wrong labels corrected",
}
_SAMPLE = "It is taken on a sample of them, so it may differ from the tables, which count all."
_NOTES = {
    "loss": "Each loss has its own scale: compare shapes, not heights.",
    "train_accuracy": "On a sample of the training examples, so it may differ from the tables.",
    "wrong_label_accuracy": f"The share of wrongly labelled examples that get the wrong label. {_SAMPLE}",
    "wrong_label_corrected": f"The share of wrongly labelled examples that get the true label. {_SAMPLE}",
}
_MARKS_PER_CURVE = 4


def has_intervals(canvas: Canvas, methods: Iterable[str]) -> bool:
    return sum(canvas.styles[method].shown for method in methods) <= _MOST_WITH_INTERVALS


def draw_points(canvas: Canvas, ax: Axes, points: Points, *, dodge: bool = True, least: int = 1) -> list[str]:
    """Means joined by lines, with their intervals. Returns the methods that have at `least` so many points."""
    methods = [m for m in canvas.view.all_methods if sum(m in found for found in points.values()) >= least]
    xs, with_bars = np.array(sorted(points)), has_intervals(canvas, methods)
    step = 0.06 * np.ptp(xs) / max(4, len(methods)) * (dodge and with_bars)  # so that no bar covers another
    for position, method in enumerate(methods):
        found = [points[x].get(method, Reading(math.nan)) for x in xs]
        mean, low, high = 100 * np.array([(r.mean, r.low, r.high) for r in found]).T
        shifted = xs + step * (position - (len(methods) - 1) / 2)
        canvas.line(ax, method, shifted, mean)
        if with_bars:
            canvas.bars(ax, method, shifted, low, high)
    return methods


def tick_at(ax: Axes, labels: Mapping[float, str]) -> None:
    """Ticks at the values that were tried, but for those that would crowd their neighbour."""
    room, kept = (max(labels) - min(labels)) / (_MOST_TICKS + 2), [min(labels)]
    for position in sorted(labels):
        if position - kept[-1] > room:
            kept.append(position)
    ax.set_xticks(kept, [labels[position] for position in kept])


def bars_note(canvas: Canvas, methods: Iterable[str]) -> str:
    return "" if has_intervals(canvas, methods) else "Intervals are in the tables."


def warned_note(
    view: RunView, condition: Condition, measures: Sequence[Measure], among: Sequence[str] = ()
) -> str:
    warned = {
        m for measure in measures for m, found in view.readings(condition, measure).items() if found.signs
    }
    names = wording.listed(method for method in among or view.all_methods if method in warned)
    return f"{wording.WARNED}\xa0The audit doubts values of {names}." if names else ""


def against_label_noise(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each kind of noise that has a rate, and each size of training set."""
    view, charts = canvas.view, []
    rated = [
        condition
        for condition in scope.regimes
        if condition.noisy and condition.kind not in ("file", "transition")
    ]
    for kind, size in dict.fromkeys((condition.noise_type, condition.train_size) for condition in rated):
        conditions = [
            c for c in scope.conditions if c.train_size == size and (c.noise_type == kind or not c.has_regime)
        ]
        points = {
            100 * (condition.label_noise or 0.0): view.readings(condition, CLEAN) for condition in conditions
        }
        ax = panel()
        if not (methods := draw_points(canvas, ax, points)):
            continue
        tick_at(ax, {rate: f"{rate:g}" for rate in points})
        ax.set(xlabel=f"Training labels with {kind} noise (%)", ylabel="Test accuracy (%)")
        subset = None if size == scope.main.train_size else size
        title = f"Against {kind} label noise" + (f", with {subset:,} examples" if subset else "")
        name = canvas.name(scope.main, "accuracy", kind, "noise", subset)
        charts.append(canvas.finish(ax, name, title, note=_regime_note(canvas, conditions, methods)))
    return charts


def against_train_size(canvas: Canvas, scope: Scope) -> list[Chart]:
    """A panel for each labelling that was tried at several sizes."""
    view, charts = canvas.view, []
    for noise in dict.fromkeys(map(wording.noise_name, scope.conditions)):
        conditions = [condition for condition in scope.conditions if wording.noise_name(condition) == noise]
        points = {math.log10(c.train_size): view.readings(c, CLEAN) for c in conditions if c.train_size}
        if len(points) < 2 or not (methods := draw_points(canvas, ax := panel(), points, least=2)):
            continue
        tick_at(ax, {position: f"{10**position:,.0f}" for position in points})
        ax.set(xlabel="Training examples (log scale)", ylabel="Test accuracy (%)")
        suffix = noise if conditions[0].has_regime else None
        title = "Against the amount of data" + (f", with {suffix}" if suffix else "")
        name = canvas.name(scope.main, "accuracy-train-size", suffix)
        charts.append(canvas.finish(ax, name, title, note=_regime_note(canvas, conditions, methods)))
    return charts


def _regime_note(canvas: Canvas, conditions: Sequence[Condition], methods: Sequence[str]) -> str:
    lost = wording.listed(
        dict.fromkeys(method for condition in conditions for method in canvas.view.lost(condition))
    )
    gaps = f"Points are missing for {lost}, where every seed failed." if lost else ""
    return f"{gaps} {bars_note(canvas, methods)}".strip()


def training_curves(canvas: Canvas, scope: Scope) -> list[Chart]:
    columns = ["loss", "train_accuracy", "validation_score"]
    history = canvas.view.run.history.dropna(subset="robust_accuracy")
    if len(history) and history["robust_accuracy"].equals(history["validation_score"]):
        columns.remove("validation_score")
    return [chart for column in columns for chart in _curve(canvas, scope, scope.main, column)]


def robust_overfitting(canvas: Canvas, condition: Condition) -> list[Chart]:
    """Robust accuracy during training: on validation examples, with a mark at its best, and on training examples."""
    held, seen = (
        _means(canvas.view, condition, column) for column in ("robust_accuracy", "train_robust_accuracy")
    )
    if not (held or seen):
        return []
    ax = panel()
    for method, mean in seen.items():
        canvas.line(
            ax, method, mean.index.to_numpy(float), 100 * mean, linestyle="--", linewidth=1, marker=""
        )
    for method, mean in held.items():
        canvas.line(
            ax, method, mean.index.to_numpy(float), 100 * mean, markevery=[int(mean.argmax())], markersize=7
        )
    ax.set(xlabel="Step", ylabel="Robust accuracy (%)")
    note = "Solid: validation examples, marked at the best step. " if held else "No examples were held out. "
    note += "Dashed: training examples. A quick attack on a small sample, so higher than the tables."
    return [canvas.finish(ax, canvas.name(condition, "robust-overfitting"), "Robust overfitting", note=note)]


def memorisation(canvas: Canvas, scope: Scope) -> list[Chart]:
    """What becomes of the wrong labels during training. Older runs have only the accuracy on all given labels."""
    charts = []
    for condition in (
        question.condition for question in questions(canvas.view, scope) if question.condition.noisy
    ):
        found = [
            _curve(canvas, scope, condition, f"wrong_label_{fate}") for fate in ("accuracy", "corrected")
        ]
        charts += [*found[0], *found[1]] or _curve(canvas, scope, condition, "train_accuracy")
    return charts


def _means(view: RunView, condition: Condition, column: str) -> dict[str, pd.Series]:
    """Each method's mean over seeds, by step."""
    means = {}
    for method in view.methods(condition):
        if seeds := view.history(condition, method):
            mean = pd.concat(seeds.values()).groupby("step")[column].mean()
            if len(mean := mean[np.isfinite(mean)]):
                means[method] = mean
    return means


def _curve(canvas: Canvas, scope: Scope, condition: Condition, column: str) -> list[Chart]:
    if not (means := _means(canvas.view, condition, column)):
        return []
    ax, percent = panel(left=0.7), column not in ("loss", "validation_score")
    for position, (method, mean) in enumerate(means.items()):
        every = max(1, len(mean) // _MARKS_PER_CURVE)
        steps, values = mean.index.to_numpy(float), mean.to_numpy() * (100 if percent else 1)
        canvas.line(ax, method, steps, values, markevery=(position % every, every))
    if column == "loss":
        log_if_wide(ax, "y", pd.concat(means.values()).tolist())
    ax.set(xlabel="Step", ylabel=_NAMES[column] + " (%)" * percent)
    regime = None if condition == scope.main else wording.regime_name(scope, condition)
    title = _NAMES[column] + (f" with {regime}" if regime else "")
    return [
        canvas.finish(ax, canvas.name(condition, _NAMES[column], regime), title, note=_NOTES.get(column, ""))
    ]
