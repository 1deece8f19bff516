"""What `run` and `eval` have in common: options, and the closing table."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from robustbench_lm.errors import BenchError

if TYPE_CHECKING:
    from robustbench_lm.results.folder import Run

FOLDER = click.Path(file_okay=False, path_type=Path)


def _remember_out(ctx: click.Context, _option: click.Parameter, folder: Path | None) -> Path | None:
    """Note the run folder before any other option can fail, so that a failure is marked in it."""
    ctx.meta["out"] = folder and folder.expanduser()
    return folder


out_option = click.option(
    "--out",
    type=FOLDER,
    is_eager=True,
    callback=_remember_out,
    metavar="DIR",
    help="The run folder.  [default: reports/NAME]",
)
store_option = click.option(
    "--store", type=FOLDER, metavar="DIR", help="Where finished work is kept.  [default: reports/.store]"
)
device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
plugin_option = click.option(
    "--plugin",
    "plugins",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="A file that registers components.",
)

_MOST_LINES = 8


def show_outcome(run: Run) -> None:
    """Print the leaderboard, what went wrong and the report's path. Exits 3 if a trial failed."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    from robustbench_lm.report import headline

    header, rows = headline(run)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # a log has no width, and a folded value cannot be searched for
    console.print(table)

    manifest = run.manifest
    key = ["Each eps shows the worst case over all attacks."] * bool(manifest.protocol.threats)
    click.echo(
        " ".join(
            key
            + ["! marks a value that the audit doubts."]
            * any("!" in cell[-1:] for row in rows for cell in row)
        )
    )
    warnings = {(found["method"], found["sign"]): found["message"] for found in reversed(manifest.warnings)}
    _some([f"Warning for {method} ({sign}): {text}" for (method, sign), text in reversed(warnings.items())])
    _some([f"Failed: {_trial(failure)}: {failure['reason']}" for failure in manifest.failures])
    if run.folder and (run.folder / "tracebacks.txt").exists():
        click.echo(f"Tracebacks: {run.folder}/tracebacks.txt")
    click.echo(f"Report: {run.folder}/report.html")
    if manifest.failures:
        click.get_current_context().exit(BenchError.exit_code)


def _trial(labels: dict) -> str:
    return "{method}, seed {seed}, noise {label_noise:g}, {train_size} examples".format_map(labels)


def _some(lines: list[str]) -> None:
    for line in lines[:_MOST_LINES]:
        click.echo(line)
    if len(lines) > _MOST_LINES:
        click.echo(f"... and {len(lines) - _MOST_LINES} more in the report.")
