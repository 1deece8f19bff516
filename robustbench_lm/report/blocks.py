"""The pieces of a report. They hold plain text, which each output format escapes in its own way."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Statement:
    topic: str
    text: str


@dataclass(frozen=True)
class Column:
    name: str
    detail: str = ""


@dataclass(frozen=True)
class TableCell:
    """One value in a table. `value` sorts it, and `hint` explains its marks."""

    text: str
    detail: str = ""
    value: float | None = None
    verdict: str = ""
    warned: bool = False
    best: bool = False
    overstated: bool = False
    hint: str = ""


@dataclass(frozen=True)
class Line:
    """One method's row. `remark` tells of failed or missing seeds."""

    method: str
    entries: tuple[TableCell, ...]
    remark: str = ""


@dataclass(frozen=True)
class Table:
    """Values by method. A folded table is shown on request."""

    kind: ClassVar[str] = "table"
    title: str
    columns: tuple[Column, ...]
    lines: tuple[Line, ...]
    folded: bool = False


@dataclass(frozen=True)
class Listing:
    """Rows of prose. The first field of each is a method."""

    kind: ClassVar[str] = "listing"
    title: str
    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    folded: bool = False


@dataclass(frozen=True)
class Chart:
    """One panel: `svg` for the page, and `pdf` for a paper, to be saved under `name`."""

    name: str
    title: str
    note: str
    svg: bytes
    pdf: bytes


@dataclass(frozen=True)
class Charts:
    """Panels side by side, beneath one key to the methods in `legend`."""

    kind: ClassVar[str] = "charts"
    charts: tuple[Chart, ...]
    legend: tuple[str, ...] = ()
    small: bool = False


@dataclass(frozen=True)
class Exhibit:
    """A clean input, its adversarial example and their difference, as PNG files; or a table's changed columns."""

    images: tuple[bytes, ...]
    change: str
    distance: str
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
    """What a section shows of one data set and model."""

    title: str
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    introduction: str
    parts: tuple[Part, ...]
