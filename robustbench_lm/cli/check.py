"""`run-bench check` and `run-bench baseline`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from robustbench_lm.errors import BenchError, InputError, located
from robustbench_lm.threat import parse_number

if TYPE_CHECKING:
    from robustbench_lm.gate import CheckResult

# Folders and limits are checked by the command and not by click, so that a refusal reaches the reports too.
_FOLDER = click.Path(path_type=Path, readable=False)
_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command(short_help="Fail if a run is less robust than its baseline.")
@click.argument("baseline_dir", type=_FOLDER)
@click.argument("run_dir", type=_FOLDER)
@click.option(
    "--tolerance",
    "tolerances",
    multiple=True,
    metavar="[METRIC=]DROP",
    help="The drop that is accepted. The default, 0.02, is 2 points of accuracy and 2% of a median margin. "
    "Repeat it to set one for a metric.",
)
@click.option(
    "--floor",
    "floors",
    multiple=True,
    metavar="METRIC=VALUE",
    help="Fail if the metric is below this value, whatever the baseline has. Repeatable.",
)
@click.option("--strict", is_flag=True, help="Fail when the data cannot tell.")
@click.option("--per-class", is_flag=True, help="Fail if one class fell clearly. It is named in any case.")
@click.option("--certified", is_flag=True, help="Check certified accuracy too.")
@click.option("--junit", type=_FILE, help="Write JUnit XML here.")
@click.option("--markdown", type=_FILE, help="Write Markdown for a pull request here.")
def check(
    baseline_dir: Path,
    run_dir: Path,
    tolerances: tuple[str, ...],
    floors: tuple[str, ...],
    junit: Path | None,
    markdown: Path | None,
    **flags: Any,
) -> None:
    """Fail if RUN_DIR is worse than BASELINE_DIR in clean accuracy, robust accuracy or median margin.

    Two evals are paired by example, two runs by seed. A METRIC is clean_accuracy, balanced_accuracy or
    median_margin[:NORM]; or robust_accuracy, balanced_robust_accuracy or certified_accuracy, each with
    [:THREAT[:LEVEL]]; or test_set_accuracy[:NAME].

    \b
    Exit codes:
      0  the evidence rules out a drop of 10 points, or 25% of a margin
      1  regression
      2  bad usage or input
      3  failed or not comparable
      4  inconclusive, with room for such a drop or under --strict
    """
    from robustbench_lm import gate
    from robustbench_lm.results.files import NAMES

    for path in filter(None, (junit, markdown)):
        if path.name in NAMES and path.resolve().parent in (baseline_dir.resolve(), run_dir.resolve()):
            raise InputError(f"{path} is a file of a run that is being checked; give another name")
    # Whatever stops the check, even a kill, an earlier green report is gone.
    _write_reports(gate.CheckResult(problems=("The check did not finish.",)), junit, markdown)
    try:
        result = gate.check(baseline_dir, run_dir, **flags, **_limits(tolerances, floors))
    except BenchError as error:
        _write_reports(
            gate.CheckResult(problems=(str(error).partition(". The last command")[0],)), junit, markdown
        )
        raise
    _write_reports(result, junit, markdown)
    click.echo(str(result))
    if result.exit_code:
        click.get_current_context().exit(result.exit_code)


@click.command(short_help="Save the part of a run that `check` needs, to commit.")
@click.argument("run_dir", type=_FOLDER)
@click.argument("dest", type=_FOLDER)
@click.option(
    "--force",
    is_flag=True,
    help="Accept a run that could hardly show a drop, or replace another study's baseline.",
)
def baseline(run_dir: Path, dest: Path, force: bool) -> None:
    """Write the part of RUN_DIR that `check` needs to the folder DEST, small enough to commit."""
    from robustbench_lm.gate.baseline import write_baseline
    from robustbench_lm.results.files import our_files

    if accepted := write_baseline(run_dir, dest, force=force):
        click.echo("\n  ".join(["Accepted, as the old baseline -> the new:", *accepted]))
    size = sum(path.stat().st_size for path in our_files(dest))
    click.echo(f"Wrote {dest} ({size / 1000:,.0f} kB). Commit it, then: run-bench check {dest} RUN_DIR")


def _limits(tolerances: tuple[str, ...], floors: tuple[str, ...]) -> dict[str, Any]:
    """The options as `gate.check`'s keywords."""
    tolerated, least = _by_metric("--tolerance", tolerances), _by_metric("--floor", floors)
    if "" in least:
        raise InputError("--floor needs a metric, as in --floor clean_accuracy=0.95")
    default = {"tolerance": tolerated.pop("")} if "" in tolerated else {}
    return default | {"tolerances": tolerated, "floors": least}


def _by_metric(option: str, given: tuple[str, ...]) -> dict[str, float]:
    with located(option):
        return {metric: parse_number(number) for metric, _, number in (g.rpartition("=") for g in given)}


def _write_reports(result: CheckResult, junit: Path | None, markdown: Path | None) -> None:
    from robustbench_lm.gate.result import to_junit, to_markdown
    from robustbench_lm.store import writing

    for path, render in ((junit, to_junit), (markdown, to_markdown)):
        if path is not None:
            # In place, not by renaming: CI may hand over a pipe or a file that it already holds open.
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(render(result), encoding="utf-8")
