"""report.html: one file that needs nothing beside it."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from robustbench_lm.report import boards, palette, provenance
from robustbench_lm.report.answer import answers
from robustbench_lm.report.blocks import Section, Table
from robustbench_lm.report.caveats import caveats
from robustbench_lm.report.view import RunView


def render(view: RunView, sections: Sequence[Section]) -> str:
    environment = Environment(
        autoescape=True,
        finalize=_keep_together,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = _base64
    script = _source("report.js")
    blocks = [block for section in sections[:1] for part in section.parts for block in part.blocks]
    return environment.from_string(_source("report.html.j2")).render(
        manifest=view.manifest,
        subject="Model" if view.is_eval else "Method",
        baseline=view.baseline if len(view.all_methods) > 1 and not view.is_eval else None,
        several=len(view.scopes) > 1,
        overview=provenance.overview(view),
        answers=answers(view),
        caveats=caveats(view),
        sections=sections,
        key=boards.key(view, [block for block in blocks if isinstance(block, Table)]),
        metadata=provenance.metadata(view),
        recipes=provenance.recipes(view.manifest),
        styles=palette.styles(view.all_methods),
        css=_source("report.css"),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _keep_together(value: object) -> object:
    """Make the spaces inside a budget non-breaking."""
    return (
        value.replace(" ε = ", "\xa0ε\xa0=\xa0").replace("(ε = ", "(ε\xa0=\xa0")
        if isinstance(value, str)
        else value
    )


def _source(name: str) -> str:
    return (files("robustbench_lm.report") / "templates" / name).read_text(encoding="utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
