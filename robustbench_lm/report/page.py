"""report.html: one file that needs nothing beside it."""

import base64
import hashlib
import re
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from robustbench_lm.report import provenance
from robustbench_lm.report.blocks import Section
from robustbench_lm.report.opening import Opening
from robustbench_lm.report.palette import styles
from robustbench_lm.report.sections import WITH_EXAMPLES
from robustbench_lm.report.view import RunView
from robustbench_lm.results.tables import text_as_csv

_UNBROKEN = re.compile(r"(?:L[∞12] )?ε = |\bp [=<] ")
_COMMAND = re.compile(r"((?<![\w-])--[a-z]+(?:-[a-z]+)?\b|run-bench (?:check|baseline))")


def render(view: RunView, opening: Opening, sections: Sequence[Section]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "base64": _base64,
        "unbroken": _unbroken,
        "commands": _commands,
        "csv": lambda listing: _base64(text_as_csv(listing.header, listing.whole)),
        "percent": lambda part: f"{part:.2%}",
    }
    script = _source("report.js")
    return environment.from_string(_source("report.html.j2")).render(
        manifest=view.manifest,
        baseline=view.baseline if len(view.all_methods) > 1 and not view.is_eval else None,
        overview=provenance.overview(view),
        opening=opening,
        sections=sections,
        anchors={section.anchor for section in sections},
        shows_data=any(section.anchor in WITH_EXAMPLES for section in sections),
        metadata=provenance.metadata(view),
        recipes=provenance.recipes(view.manifest),
        report_options=provenance.report_options(view),
        styles=styles(view),
        css=Markup(_source("report.css")),
        script=Markup(script),
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _unbroken(text: str) -> str:
    """Make the spaces inside a budget or a p-value non-breaking."""
    return _UNBROKEN.sub(lambda found: found[0].replace(" ", "\xa0"), text)


def _commands(text: str) -> Markup:
    """Set options and commands as code, which is not broken across lines."""
    parts = _COMMAND.split(_unbroken(text))
    return Markup().join(Markup("<code>{}</code>").format(p) if i % 2 else p for i, p in enumerate(parts))


def _source(name: str) -> str:
    return (files("robustbench_lm.report") / "templates" / name).read_text(encoding="utf-8")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
