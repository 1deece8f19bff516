"""Each method's colour and marker, the same in every table and plot."""

from collections.abc import Iterable
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Style:
    colour: str
    marker: str

    @property
    def path(self) -> str:
        return SHAPES[self.marker]


def styles(methods: Iterable[str]) -> dict[str, Style]:
    """Styles by position in the run. 12 colours and 11 markers give 132 pairs before one repeats."""
    markers = list(SHAPES)
    return {
        method: Style(COLOURS[i % len(COLOURS)], markers[i % len(markers)])
        for i, method in enumerate(methods)
    }
