"""Each method's colour and marker, the same in every table and plot."""

from dataclasses import dataclass

from robustbench_lm.report.questions import by_prominence
from robustbench_lm.report.view import RunView

# Grey for the baseline, then colours from Okabe and Ito's and Paul Tol's colour-blind-safe sets. No twelve
# colours are distinct to every reader, so each also has its own marker.
COLOURS = (
    *("#4d4d4d", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00"),
    *("#56b4e9", "#332288", "#999933", "#882255", "#44aa99", "#aaaaaa"),
)
#: Matplotlib's name for a marker, and the same shape as an SVG path in a box from -6 to 6.
SHAPES = {
    "o": "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
    "s": "M-4-4h8v8h-8z",
    "D": "M0-5.5 5.5 0 0 5.5-5.5 0z",
    "P": "M-1.7-5h3.4v3.3H5v3.4H1.7V5h-3.4V1.7H-5v-3.4h3.3z",
    "X": "M-2.5-5 0-2.5 2.5-5 5-2.5 2.5 0 5 2.5 2.5 5 0 2.5-2.5 5-5 2.5-2.5 0-5-2.5z",
    "<": "M-5 0 4.5-5V5z",
    ">": "M5 0-4.5-5V5z",
    "p": "M0-5 5-1.4 3 4.5h-6L-5-1.4z",
    "d": "M0-5.5 3.3 0 0 5.5-3.3 0z",
    # Last, because the tables mark verdicts with these two.
    "^": "M0-5 5 4.5H-5z",
    "v": "M0 5 5-4.5H-5z",
}
#: Plots start with every method of a run that has at most the first number, and else with the second number.
_ALL_LINES, _SOME_LINES = 9, 6


@dataclass(frozen=True)
class Style:
    """`tag` is the class of a method's lines in the page, and `shown` whether plots start with them."""

    colour: str
    marker: str
    tag: str
    shown: bool

    @property
    def path(self) -> str:
        return SHAPES[self.marker]


def styles(view: RunView) -> dict[str, Style]:
    """Style each method. Among many, the most prominent get the first colours, so that those shown never share one."""
    few, markers = len(view.all_methods) <= _ALL_LINES, list(SHAPES)
    order = view.all_methods if few else by_prominence(view)
    found = {
        method: Style(COLOURS[i % len(COLOURS)], markers[i % len(markers)], f"m{i}", few or i < _SOME_LINES)
        for i, method in enumerate(order)
    }
    return {method: found[method] for method in view.all_methods}
