"""summary.md: the answer and the leaderboard, to paste into a pull request or a message."""

import re
from collections.abc import Iterable, Sequence

from robustbench_lm.report import boards, incidents, provenance, wording
from robustbench_lm.report.answer import answers
from robustbench_lm.report.blocks import Entry, Statement, Table
from robustbench_lm.report.caveats import caveats
from robustbench_lm.report.escaping import markdown
from robustbench_lm.report.study import Study

_VERDICTS = {"better": " ▲", "worse": " ▼"}


def render(study: Study) -> str:
    parts = [f"# {markdown(study.manifest.name)}", markdown(" · ".join(provenance.overview(study)))]
    for answer in answers(study):
        parts += [f"## {markdown(answer.title)}", markdown(answer.lead), _bullets(answer.findings)]
    parts += ["## How far to trust it", _bullets(caveats(study))]
    published = boards.published(study)
    for table in published:
        parts += [f"## {markdown(table.title)}", _table(study, table)]
    parts.append(markdown(boards.key(study, published)))
    for title, listings in (("Audit warnings", incidents.warnings), ("Failed trials", incidents.failures)):
        for scope in study.scopes:
            for listing in listings(study, scope):
                rows = [[markdown(field) for field in row] for row in listing.rows]
                parts += [
                    f"## {title}: {markdown(wording.scope_name(scope.main))}",
                    _grid(listing.header, rows),
                ]
    commands = "\n".join(recipe.command for recipe in provenance.recipes(study.manifest))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", commands)), default=0))
    parts += ["## Reproduce", *map(markdown, study.manifest.notes), f"{fence}sh\n{commands}\n{fence}"]
    return "\n\n".join(filter(None, parts)) + "\n"


def _bullets(found: Iterable[Statement]) -> str:
    return "\n".join(f"- **{markdown(finding.topic)}.** {markdown(finding.text)}" for finding in found)


def _table(study: Study, table: Table) -> str:
    header = [markdown(f"{c.name} ({c.detail})" if c.detail else c.name) for c in table.columns]
    rows = [
        [markdown(line.method) + f" ({line.remark})" * bool(line.remark), *map(_entry, line.entries)]
        for line in table.lines
    ]
    return _grid(["Model" if study.is_eval else "Method", *header], rows, align="--:")


def _entry(entry: Entry) -> str:
    text = f"**{entry.text}**" if entry.best else entry.text
    text += wording.WARNED * entry.warned + _VERDICTS.get(entry.verdict, "")
    return f"{text} ({entry.detail})" if entry.detail else text


def _grid(header: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "---") -> str:
    rule = ["---", *[align] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
