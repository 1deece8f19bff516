"""The pieces of a report. They hold plain text, which each output format escapes in its own way."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Statement:
    """Text that starts with an emphasised `topic`. It may end in a `command` to paste, or name a section to `see`."""

    topic: str
    text: str
    command: str = ""
    see: str = ""


@dataclass(frozen=True)
class Column:
    name: str
    detail: str = ""


@dataclass(frozen=True)
class TableCell:
    """One value in a table, with lines of `details` beneath it. `value` sorts it."""

    text: str
    details: tuple[str, ...] = ()
    value: float | None = None
    #: The mark of a verdict against the baseline.
    verdict: str = ""
    best: bool = False
    masked: bool = False


@dataclass(frozen=True)
class Line:
    """One row of a table. `remark` tells of a model of the method's own, or of failed or missing seeds."""

    name: str
    entries: tuple[TableCell, ...]
    remark: str = ""


@dataclass(frozen=True)
class Table:
    """Values by method or class, as `subject` says. `key` explains its marks. A folded table is shown on request."""

    kind: ClassVar[str] = "table"
    title: str
    subject: str
    columns: tuple[Column, ...]
    lines: tuple[Line, ...]
    key: str = ""
    folded: bool = False
    #: The position in `columns` of the one that a narrow screen starts at.
    main: int = 0
    of_methods: bool = True


@dataclass(frozen=True)
class Listing:
    """Rows of text. A list that is cut has all its rows as `whole`, or names the `file` of the run that has them."""

    kind: ClassVar[str] = "listing"
    title: str
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    key: str = ""
    folded: bool = False
    #: The position in `header` of the column that a narrow screen starts at.
    main: int = 0
    whole: tuple[tuple[str, ...], ...] = ()
    file: str = ""


@dataclass(frozen=True)
class Bar:
    """A value and its interval as fractions of the axis. `pgd` is what PGD leaves, where PGD is fooled."""

    text: str
    length: float | None = None
    span: tuple[float, float] | None = None
    pgd: float | None = None


@dataclass(frozen=True)
class Card:
    """The answer to one question: a row of bars per method, and statements, for each data set and model."""

    title: str
    axis: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, tuple[Bar, ...]], ...]
    statements: tuple[tuple[Statement, ...], ...]
    key: str = ""
    #: How many methods have no bar, and the section that has them.
    left_out: tuple[int, str] | None = None


@dataclass(frozen=True)
class Claim:
    """A sentence of the answer, which starts with the emphasised `subject`, and how sure it is."""

    subject: str
    text: str
    certainty: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.subject, self.text, self.certainty)))


@dataclass(frozen=True)
class Answer:
    """A few sentences, and the cards that back them."""

    title: str
    lead: tuple[Claim, ...]
    cards: tuple[Card, ...] = ()


@dataclass(frozen=True)
class Chart:
    """One panel: `svg` to set in the page, and `pdf` for a paper, to be saved under `name`."""

    name: str
    title: str
    note: str
    svg: str
    pdf: bytes
    #: The methods that the reader can show and hide in it.
    methods: tuple[str, ...] = ()
    #: Whether it names them itself, as by a row for each.
    named: bool = False
    #: Its width, as a multiple of the usual one.
    width: float = 1.0


@dataclass(frozen=True)
class Charts:
    """Panels side by side, beneath one choice of methods."""

    kind: ClassVar[str] = "charts"
    charts: tuple[Chart, ...]
    small: bool = False
    title: str = ""
    folded: bool = False

    @property
    def methods(self) -> set[str]:
        return {method for chart in self.charts for method in chart.methods}

    @property
    def starts_with_all(self) -> bool:
        """A panel with a row for each method must not start with empty rows."""
        return any(chart.named and chart.methods for chart in self.charts)


@dataclass(frozen=True)
class Exhibit:
    """One adversarial example: three PNG files with `captions`, or the changed `columns` of a table's row."""

    name: str
    truth: str
    prediction: str
    distance: str
    budget: str
    over_budget: bool
    images: tuple[bytes, ...] = ()
    captions: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gallery:
    """Exhibits by method, and the same as one `pdf` to be saved under `name`."""

    kind: ClassVar[str] = "gallery"
    name: str
    title: str
    rows: tuple[tuple[str, tuple[Exhibit, ...]], ...]
    pdf: bytes
    folded: bool = False


Block = Table | Listing | Charts | Gallery


@dataclass(frozen=True)
class Part:
    """What a section shows of one data set and model. It has no title if there is only one."""

    title: str
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    introduction: str
    parts: tuple[Part, ...]
    folded: bool
