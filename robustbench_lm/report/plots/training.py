"""How training went."""

import numpy as np
import pandas as pd

from robustbench_lm.report import wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.plots.canvas import Canvas, log_ticks, panel
from robustbench_lm.report.study import Cell, Scope

_NAMES = {
    "loss": "Training loss",
    "train_accuracy": "Training accuracy",
    "validation_score": "Validation score",
}
_MARKS_PER_CURVE = 4


def curves(canvas: Canvas, scope: Scope) -> list[Chart]:
    """The main cell, and the noisiest one, in which rising training accuracy is memorisation."""
    wanted = [(scope.main, column) for column in _NAMES]
    if noisy := [cell for cell in scope.regimes if cell.noisy]:
        noisiest = max(noisy, key=lambda cell: (cell.train_size or 0, cell.label_noise or 0))
        wanted += [(noisiest, "train_accuracy"), (noisiest, "validation_score")]
    return [chart for cell, column in wanted for chart in _curve(canvas, scope, cell, column)]


def _curve(canvas: Canvas, scope: Scope, cell: Cell, column: str) -> list[Chart]:
    study, means = canvas.study, {}
    for method in study.methods(cell):
        if seeds := study.history(cell, method):
            mean = pd.concat(seeds).groupby("step")[column].mean()
            if len(mean := mean[np.isfinite(mean)]):
                means[method] = mean
    if not means:
        return []
    ax, percent = panel(left=0.7), column == "train_accuracy"
    for position, (method, mean) in enumerate(means.items()):
        style, every = canvas.styles[method], max(1, len(mean) // _MARKS_PER_CURVE)
        steps, values = mean.index.to_numpy(float), mean.to_numpy() * (100 if percent else 1)
        ax.plot(steps, values, color=style.colour, marker=style.marker, markevery=(position % every, every))
    low, high = min(mean.min() for mean in means.values()), max(mean.max() for mean in means.values())
    if column == "loss" and 0 < 20 * low < high:
        ax.set_yscale("log")
        log_ticks(ax.yaxis, *ax.get_ylim())
    ax.set(xlabel="Step", ylabel=_NAMES[column] + " (%)" * percent)
    regime = None if cell == scope.main else wording.regime_name(scope, cell)
    title = _NAMES[column] + (f" with {regime}" if regime else "")
    note = "Each loss has its own scale: compare shapes, not heights." if column == "loss" else ""
    return [
        canvas.finish(ax, canvas.name(cell, _NAMES[column], regime), title, note=note, legend=list(means))
    ]
