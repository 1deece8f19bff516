"""What is printed when a run ends: the leaderboard, then the answer, so that the answer stays in view."""

import io
import sys
import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table as Grid

from robustbench_lm.report import tabulation, wording
from robustbench_lm.report.blocks import Statement, Table
from robustbench_lm.report.escaping import one_line
from robustbench_lm.report.opening import is_one_model, opening
from robustbench_lm.report.view import RunView
from robustbench_lm.results.folder import Run

_MOST_FAILURES = 8
_ASCII = {
    "ε": "eps",
    wording.SIGMA: "sigma",
    "°": " degrees",
    "∞": "inf",
    "▲": "+",
    "▼": "-",
    "△": "(+)",
    "▽": "(-)",
}
_ASCII |= {wording.MINUS: "-", wording.TIMES: "x", wording.WARNED: "!", wording.FAILED: "*"}


def render(run: Run, *, width: int | None = None, encoding: str = "utf-8") -> str:
    """The summary as plain text. Without a `width`, as in a log, no line is broken, so each can be searched for."""
    view, out = RunView(run), _Writer(width, encoding)
    found = opening(view)
    for scope in () if is_one_model(view) else view.scopes:
        for table in tabulation.leaderboard(view, scope.main):
            entries = [entry for line in table.lines for entry in line.entries]
            key = [
                *tabulation.verdict_meanings(view, entries),
                *tabulation.mark_meanings(e.text for e in entries),
            ]
            out.paragraph(wording.scope_name(scope.main), apart=True)
            out.table(table)
            out.paragraph(" ".join(key))
    for answer in found.answers:
        for place, claim in enumerate(answer.lead):
            out.paragraph(str(claim), apart=not place)
        for card in answer.cards:
            for column, statements in zip(card.columns, card.statements, strict=True):
                out.paragraph(": ".join(filter(None, (card.title, column))), indent=2)
                for line in statements:
                    out.paragraph(f"{line.topic}: {line.text}", indent=4)
    for place, line in enumerate([*found.caveats, *found.next_steps[:1], *_failures(view)]):
        out.paragraph(f"{line.topic}: {line.text}", apart=not place)
        out.lines += [f"  {one_line(line.command)}"] if line.command else []
    return "\n".join(out.lines)


class _Writer:
    """Collects lines that fit the terminal's width and encoding."""

    def __init__(self, width: int | None, encoding: str) -> None:
        self.width, self.encoding, self.lines = width, encoding, list[str]()

    def paragraph(self, text: str, *, indent: int = 0, apart: bool = False) -> None:
        first, rest = " " * indent, " " * (indent + 2)
        self.lines += [""] * apart + textwrap.wrap(
            self._plain(text),
            self.width or sys.maxsize,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
        )

    def table(self, table: Table) -> None:
        grid = Grid(box=None, pad_edge=False, collapse_padding=True)
        grid.add_column(table.subject, overflow="fold")
        for column in table.columns:
            # Short lines, so that seven columns fit in 80 characters.
            name, detail = (self._plain(text) for text in (column.name, column.detail.replace(" ε = ", " ")))
            grid.add_column("\n".join([*name.split(), *detail.split(", ")]), justify="right", overflow="fold")
        for line in table.lines:
            fields = [line.name + f" ({line.remark})" * bool(line.remark)]
            grid.add_row(
                *map(self._plain, fields + [f"{entry.verdict} {entry.text}" for entry in line.entries])
            )
        text = io.StringIO()
        Console(file=text, width=self.width or 240, markup=False, emoji=False, color_system=None).print(grid)
        self.lines += [line.rstrip() for line in text.getvalue().splitlines()]

    def _plain(self, text: str) -> str:
        text = one_line(text).replace("\xa0", " ").strip()
        if not self.encoding.lower().startswith("utf"):
            text = text.translate(str.maketrans(_ASCII))
        return text.encode(self.encoding, "replace").decode(self.encoding)


def _failures(view: RunView) -> Iterator[Statement]:
    failures = list(view.located(view.manifest.failures))
    for condition, method, failure in failures[:_MOST_FAILURES]:
        who = wording.trained_name(view, condition, method)
        yield Statement("Failed", f"{who}, seed {failure['seed']}: {failure['reason']}")
    if failures[_MOST_FAILURES:]:
        yield Statement("Failed", f"{len(failures) - _MOST_FAILURES} more, which the report lists.")
