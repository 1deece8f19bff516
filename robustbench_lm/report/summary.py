"""summary.md: the answer and the leaderboards, for a pull request or a message. It names no example."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from robustbench_lm.report import audit, breakdown, caveats, provenance, tabulation, wording
from robustbench_lm.report.blocks import Claim, Listing, Statement, Table, TableCell
from robustbench_lm.report.escaping import markdown
from robustbench_lm.report.opening import Opening, is_one_model
from robustbench_lm.report.view import RunView


def render(view: RunView, opening: Opening) -> str:
    parts = [f"# {markdown(view.manifest.name)}", markdown(" · ".join(provenance.overview(view)))]
    for answer in opening.answers:
        parts.append(f"## {markdown(answer.title or 'The answer')}")
        parts += map(claim, answer.lead)
        for card in answer.cards:
            for column, statements in zip(card.columns, card.statements, strict=True):
                parts += [
                    f"### {markdown(': '.join(filter(None, (card.title, column))))}",
                    bullets(statements),
                ]
    parts += ["## How far to trust it", bullets(opening.caveats)]
    parts += ["## What to try next", bullets(opening.next_steps)] * bool(opening.next_steps)
    for title, block in _blocks(view):
        parts += [f"## {markdown(title)}", table(block) if isinstance(block, Table) else _listing(block)]
        parts.append(markdown(block.key))
    parts += ["## Make it again", *map(markdown, view.manifest.notes), *_recipes(view)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _blocks(view: RunView) -> Iterator[tuple[str, Table | Listing]]:
    if is_one_model(view):
        condition, model = view.scopes[0].main, view.all_methods[0]
        found = [*tabulation.by_attack(view, condition), *tabulation.by_corruption(view, condition)]
        yield from (
            (one.title or "Classes", one)
            for one in (*breakdown.class_tables(view, condition, model)[:1], *found)
        )
    else:
        yield from ((one.title, one) for one in tabulation.published(view))
    for listings in (audit.masking_listing, audit.warning_listing, caveats.failure_listing):
        for scope in view.scopes:
            for listing in listings(view, scope):
                yield f"{listing.title or 'Failed trials'}: {wording.scope_name(scope.main)}", listing


def _recipes(view: RunView) -> Iterator[str]:
    for recipe in provenance.recipes(view.manifest):
        yield markdown(f"Commit: {recipe.commit}")
        yield from (markdown(recipe.instruction), _fenced("sh", recipe.command))
        if recipe.file:
            yield from ("<details><summary>Config</summary>", _fenced("yaml", recipe.config), "</details>")
    if options := provenance.report_options(view):
        yield from ("Then give these options to run-bench report:", _fenced("sh", options))


def _fenced(language: str, code: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"


def bullets(found: Iterable[Statement]) -> str:
    def bullet(line: Statement) -> str:
        command = "\n" + textwrap.indent(_fenced("sh", line.command), "  ") if line.command else ""
        return f"- **{markdown(line.topic)}:** {markdown(line.text)}{command}"

    return "\n".join(map(bullet, found))


def claim(line: Claim) -> str:
    return f"**{markdown(line.subject)}** " * bool(line.subject) + markdown(f"{line.text} {line.certainty}")


def table(found: Table) -> str:
    header = [markdown(f"{c.name} ({c.detail})" if c.detail else c.name) for c in found.columns]
    rows = [
        [markdown(line.name + f" ({line.remark})" * bool(line.remark)), *map(_entry, line.entries)]
        for line in found.lines
    ]
    return _grid([found.subject, *header], rows, align="--:")


def _listing(listing: Listing) -> str:
    return _grid(listing.header, ([markdown(field) for field in row] for row in listing.rows))


def _entry(entry: TableCell) -> str:
    text = f"**{markdown(entry.text)}**" if entry.best else markdown(entry.text)
    return " ".join(filter(None, (text, entry.verdict, *(f"({markdown(line)})" for line in entry.details))))


def _grid(header: Sequence[str], rows: Iterable[Sequence[str]], *, align: str = "---") -> str:
    rule = ["---", *[align] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
