"""What `run` and `eval` have in common: options, and the closing summary."""

from __future__ import annotations

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from robustbench_lm.errors import BenchError

if TYPE_CHECKING:
    from robustbench_lm.results.folder import Run

FOLDER = click.Path(file_okay=False, path_type=Path)


out_option = click.option(
    "--out", type=FOLDER, metavar="DIR", help="The run folder.  [default: reports/NAME]"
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


def show_outcome(run: Run) -> None:
    """Print the leaderboard, the answer, what went wrong and the report's path. Exits 3 if a trial failed."""
    from robustbench_lm.report import terminal

    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    click.echo(terminal.render(run, width=width, encoding=sys.stdout.encoding or "utf-8"))
    if run.folder and (run.folder / "tracebacks.txt").exists():
        click.echo(f"Tracebacks: {run.folder}/tracebacks.txt")
    click.echo(f"Report: {run.folder}/report.html")
    if run.manifest.failures:
        click.get_current_context().exit(BenchError.exit_code)
