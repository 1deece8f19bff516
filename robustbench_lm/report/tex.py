"""leaderboard.tex: the leaderboards as tables for a paper."""

from robustbench_lm.report import caveats, tabulation
from robustbench_lm.report.blocks import Table, TableCell
from robustbench_lm.report.escaping import latex
from robustbench_lm.report.view import RunView

_PREAMBLE = r"% Written by run-bench. Needs \usepackage{booktabs,graphicx}."
# Shrinks a table that is wider than the text, and leaves a narrower one at its size.
_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"


def render(view: RunView) -> str:
    return (
        "\n\n".join(
            [_PREAMBLE, *(_table(table, caveats.unequal_terms(view)) for table in tabulation.published(view))]
        )
        + "\n"
    )


def _table(table: Table, caveat: str) -> str:
    rows: list[str] = []
    for line in table.lines:
        rows += [r"\addlinespace[2pt]"] * bool(rows)
        rows.append(_row(latex(line.name), *map(_entry, line.entries)))
        if line.remark or any(entry.details for entry in line.entries):
            rows[-1] += "[-3pt]"  # an interval belongs to the value above it
            rows.append(
                _row(*map(_small, (line.remark, *(" ".join(entry.details) for entry in line.entries))))
            )
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{latex(f'{table.title}. {table.key} {caveat}'.strip())}}}",
            r"\smallskip",
            _FIT,
            rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}",
            r"\toprule",
            _row(table.subject, *(latex(column.name) for column in table.columns)),
            _row("", *(_small(column.detail) for column in table.columns)),
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _row(*fields: str) -> str:
    return " & ".join(fields) + r" \\"


def _small(text: str) -> str:
    return rf"{{\scriptsize {latex(text)}}}" if text else ""


def _entry(entry: TableCell) -> str:
    text = rf"\textbf{{{latex(entry.text)}}}" if entry.best else latex(entry.text)
    return latex(entry.verdict) + text
