"""What every plot shares: theme, size, axes, and the files that it becomes.

Each panel is a figure of its own, so that the page can rearrange them on a phone. Margins are fixed in
inches, since a layout engine draws every figure once more to measure it.
"""

import io
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import matplotlib
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patheffects import Normal
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike

from robustbench_lm.report import palette, wording
from robustbench_lm.report.blocks import Chart
from robustbench_lm.report.escaping import one_line
from robustbench_lm.report.view import Condition, RunView

INK = "#24292f"
WIDTH, HEIGHT = 4.2, 2.9
FONT_SIZE = 8.5
_LONGEST_LABEL = 26
_LEGEND_LINE = 0.18
_THEME = {
    "font.size": FONT_SIZE,
    "font.sans-serif": ["DejaVu Sans"],  # ships with matplotlib, so files are the same on every machine
    "text.parse_math": False,  # a method may be called $x_1$
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#8c959f",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e8ebee",
    "lines.linewidth": 1.5,
    "lines.markersize": 5,
    "svg.fonttype": "none",
    "svg.hashsalt": "robustbench-lm",
}
_TAG = re.compile(r"<[^>]*>")
_ID = re.compile(r'( id="|url\(#|href="#)')


@contextmanager
def theme() -> Iterator[None]:
    """Draw in the report's style whatever the caller's settings are, and leave those as they were."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        # The page sets names in the reader's own fonts, so only the PDF can lack a glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="seaborn")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(sns.axes_style("whitegrid") | _THEME)
        yield


def label(name: str, longest: int = _LONGEST_LABEL) -> str:
    """A name of bounded length. The middle goes, since a sweep's names differ at the end."""
    name, half = one_line(name), longest // 2
    return name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}"


def row_label(name: str) -> str:
    """A name beside an axis, on two lines if it is long."""
    name = label(name, 2 * _LONGEST_LABEL)
    if len(name) <= _LONGEST_LABEL:
        return name
    fitting = range(len(name) - _LONGEST_LABEL, _LONGEST_LABEL + 1)
    cut = min(fitting, key=lambda i: (name[i - 1] not in " ,-_[", abs(2 * i - len(name))))
    return f"{name[:cut].rstrip()}\n{name[cut:]}"


def text_width(texts: Iterable[str]) -> float:
    """The width of the longest line, in inches."""
    font = FontProperties(size=FONT_SIZE)
    lines = (line for text in texts for line in text.split("\n"))
    return max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines) / 72


def _slug(*parts: object) -> str:
    text = "-".join(str(part) for part in parts if part is not None)
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:120]


def panel(*, height: float = HEIGHT, left: float = 0.58, bottom: float = 0.47, above: float = 0.0) -> Axes:
    """Axes on a figure of their own, with `above` inches of room for a legend."""
    height += above
    box = (
        left / WIDTH,
        bottom / height,
        (WIDTH - left - 0.18) / WIDTH,
        (height - bottom - above - 0.1) / height,
    )
    ax = Figure(figsize=(WIDTH, height)).add_axes(box)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        axis.set_major_formatter(FuncFormatter(_plain))
    return ax


def rows_panel(names: Sequence[str], *, above: float = 0.0) -> Axes:
    """A panel with a labelled row for each name. Call `Canvas.name_rows` once it is drawn."""
    height = 0.6 + max(1.0, len(names) * min(0.5, max(0.3, 2 / len(names))))
    return panel(height=height, left=min(text_width(map(row_label, names)) + 0.2, WIDTH / 2), above=above)


def log_ticks(axis: Axis, low: float, high: float) -> None:
    """Plain numbers on a logarithmic axis, whose default labels need math text."""
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    steps = (1, 2, 5) if last - first <= 3 else (1,)
    powers = range(first, last + 1, math.ceil((last - first + 1) / 7))
    axis.set_ticks(
        [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
    )
    axis.set_major_formatter(FuncFormatter(_plain))
    axis.set_minor_locator(NullLocator())


def log_if_wide(ax: Axes, name: Literal["x", "y"], values: Sequence[float]) -> bool:
    """Make that axis logarithmic if the values are positive and span more than a factor of 20."""
    if not 0 < 20 * min(values) < max(values):
        return False
    ax.set(**{f"{name}scale": "log"})
    log_ticks(ax.xaxis if name == "x" else ax.yaxis, *(ax.get_xlim() if name == "x" else ax.get_ylim()))
    return True


def in_unit(axis: Axis, view: RunView, threat: str) -> None:
    """Mark an axis of lengths in the unit in which the threat's budgets are given."""
    if wording.in_levels(view, threat):
        low, high = axis.get_view_interval()
        marks = (
            axis.get_ticklocs() * 255
            if axis.get_scale() == "log"
            else MaxNLocator(4).tick_values(255 * low, 255 * high)
        )
        marks = [float(f"{mark:.2g}") for mark in marks if low <= mark / 255 <= high]
        axis.set_ticks([mark / 255 for mark in marks], [f"{mark:g}/255" if mark else "0" for mark in marks])


def _plain(value: float, _: object) -> str:
    size = abs(value)
    return (wording.MINUS if value < 0 else "") + (f"{size:,.0f}" if 1000 <= size < 1e6 else f"{size:.4g}")


def as_pdf(figure: Figure, **options: Any) -> bytes:
    """Render a figure as PDF with its text as outlines, since publishers refuse Type 3 fonts."""
    for text in figure.findobj(Text):
        text.set_path_effects([Normal()])
    file = io.BytesIO()
    figure.savefig(file, format="pdf", dpi=200, metadata={"CreationDate": None}, **options)
    return file.getvalue()


class Canvas:
    """Turns the panels of one report into charts."""

    def __init__(self, view: RunView) -> None:
        self.view = view
        self.styles = palette.styles(view)
        self._charts = 0

    def tag(self, method: str, *artists: Artist) -> None:
        """Mark artists as a method's, so that the reader can show and hide them."""
        for artist in artists:
            artist.set_gid(self.styles[method].tag)

    def line(self, ax: Axes, method: str, x: ArrayLike, y: ArrayLike, **options: Any) -> None:
        style = self.styles[method]
        options = {"color": style.colour, "marker": style.marker} | options
        self.tag(method, *ax.plot(x, y, **options))

    def bars(self, ax: Axes, method: str, x: ArrayLike, low: ArrayLike, high: ArrayLike) -> None:
        self.tag(method, ax.vlines(x, low, high, color=self.styles[method].colour, linewidth=1.1, alpha=0.7))

    def name_rows(self, ax: Axes, methods: Sequence[str], marks: Mapping[str, str] = {}) -> None:
        """Label a row for each method."""
        ax.set_yticks(range(len(methods)), [row_label(m + marks.get(m, "")) for m in methods], linespacing=1)
        ax.set(ylim=(len(methods) - 0.5, -0.5), ylabel="")
        ax.grid(False, axis="y")
        ax.grid(True, axis="x")
        for method, text in zip(methods, ax.get_yticklabels(), strict=True):
            self.tag(method, text)

    def colours(self, methods: Iterable[str]) -> dict[str, str]:
        return {method: self.styles[method].colour for method in methods}

    def name(self, condition: Condition, *parts: object) -> str:
        return _slug(*parts, *(condition[:2] if len(self.view.scopes) > 1 else ()))

    def finish(self, ax: Axes, name: str, title: str, *, note: str = "", named: bool = False) -> Chart:
        """Render a panel as a chart. Unless it has `named` its methods, the PDF has a legend and the first few."""
        figure, svg = ax.figure, io.StringIO()
        assert isinstance(figure, Figure)
        figure.savefig(
            svg, format="svg", dpi=130, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
        by_tag = {style.tag: method for method, style in self.styles.items()}
        artists = [
            (by_tag[tag], a)
            for a in (*ax.get_children(), *ax.get_yticklabels())
            if (tag := a.get_gid() or "") in by_tag
        ]
        for method, artist in artists:
            artist.set_visible(named or self.styles[method].shown)
        drawn = tuple(dict.fromkeys(method for method, _ in artists))
        legend = [method for method in drawn if self.styles[method].shown and not named]
        width, height = figure.get_size_inches()
        box = Bbox.from_extents(0, -self._add_legend(figure, legend), width, height)
        return Chart(
            name, title, note, self._inline(svg.getvalue()), as_pdf(figure, bbox_inches=box), drawn, named
        )

    def _inline(self, svg: str) -> str:
        """Make an SVG file fit to stand in the page: no style sheet, methods as classes, and ids of its own."""
        self._charts += 1

        def rewritten(tag: re.Match[str]) -> str:
            if group := re.fullmatch(r'<g id="(?:(m\d+)|[^"]*)"', tag[0].rstrip("/>")):
                return tag[0].replace(group[0], f'<g class="{group[1]}"' if group[1] else "<g")
            return _ID.sub(rf"\g<1>c{self._charts}-", " ".join(tag[0].split()))

        svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], count=1, flags=re.DOTALL)
        return _TAG.sub(rewritten, re.sub(r">\s+<", "><", svg))

    def _add_legend(self, figure: Figure, methods: Sequence[str]) -> float:
        """Put the key beneath the figure, and return its height in inches."""
        if not methods:
            return 0.0
        labels = [label(method, 2 * _LONGEST_LABEL) for method in methods]
        columns = max(1, min(len(methods), int(WIDTH / (text_width(labels) + 0.5))))
        handles = [Line2D([], [], color=self.styles[m].colour, marker=self.styles[m].marker) for m in methods]
        legend = figure.legend(
            handles,
            ["-"] * len(methods),  # a label that starts with an underscore would be dropped
            loc="upper center",
            bbox_to_anchor=(0.5, 0),
            ncols=columns,
            frameon=False,
            borderaxespad=0,
            columnspacing=1,
            handlelength=1.6,
        )
        for text, name in zip(legend.get_texts(), labels, strict=True):
            text.set_text(name)
        return _LEGEND_LINE * math.ceil(len(methods) / columns) + 0.1
