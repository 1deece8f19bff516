"""`run-bench list`."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from robustbench_lm.cli.shared import plugin_option

_KINDS = {
    "losses": "loss",
    "attacks": "attack",
    "threats": "threat",
    "models": "model",
    "datasets": "dataset",
}
_KINDS |= {"regimes": "regime", "metrics": "metric", "optimizers": "optimizer", "schedules": "schedule"}
_KINDS |= {"augmentations": "augmentation", "trackers": "tracker"}
_FOLDERS = {"suites": "attacks", "presets": "configs"}
_TOPICS = ("losses", "attacks", "suites", *list(_KINDS)[2:], "presets")


@click.command("list")
@click.argument("topic", type=click.Choice(_TOPICS), required=False)
@plugin_option
def list_command(topic: str | None, plugins: tuple[Path, ...]) -> None:
    """Show the components, with their settings and defaults."""
    for heading in [topic] if topic else _TOPICS:
        click.secho(heading.capitalize(), bold=True)
        rows = _files(_FOLDERS[heading]) if heading in _FOLDERS else _components(_KINDS[heading], plugins)
        for name, summary, details in rows:
            click.echo(f"  {name:<19} {summary}" if len(name) <= 19 else f"  {name}\n{'':22}{summary}")
            if details:
                click.echo(click.wrap_text(details, 100, " " * 22, " " * 22))
        click.echo()


def _files(folder: Any) -> Iterator[tuple[str, str, str]]:
    from robustbench_lm.config import read_yaml, shipped

    for name, path in shipped(folder).items():
        content = read_yaml(path)
        yield name, content.get("description", ""), ", ".join(content.get("attacks") or content["methods"])


def _components(kind: Any, plugins: tuple[Path, ...]) -> Iterator[tuple[str, str, str]]:
    from robustbench_lm import attacks, data, losses, models, registry  # noqa: F401  (they register the built-ins)
    from robustbench_lm.evaluation import metrics  # noqa: F401
    from robustbench_lm.plugins import load_plugins
    from robustbench_lm.study import tracking  # noqa: F401
    from robustbench_lm.training import recipe  # noqa: F401

    load_plugins(plugins)
    for name, found in sorted(registry.components(kind).items()):
        settings = [
            key
            if field.is_required()
            else f"{key}={json.dumps(field.default, default=str, separators=(',', ':'))}"
            for key, field in found.schema.model_fields.items()
        ]
        yield (
            name,
            (inspect.getdoc(found.factory) or "").partition("\n")[0],
            "  ".join(settings).replace('"', ""),
        )
    if kind == "model":
        yield (
            "timm:NAME",
            "Any model of timm. Needs the extra.",
            "pretrained=true if NAME has a tag, else false",
        )
    if kind == "augmentation":
        yield "shift", "Random shifts of up to so many pixels, filled with black.", ""
        yield "flip", "Random left-right flips.", ""
    if kind == "attack":
        yield "foolbox:NAME", "Any attack class of Foolbox, with its own settings.", ""
        yield (
            "torchattacks:NAME",
            "Any attack class of torchattacks, with its own settings. Needs the extra.",
            "",
        )
