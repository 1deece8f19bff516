"""`run-bench report`."""

import shlex
from pathlib import Path

import click

_MERGED = Path("reports/merged")


@click.command()
@click.argument("run_dirs", metavar="RUN_DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help=f"Where to write. [default: RUN_DIR itself, or {_MERGED.as_posix()} for several]",
)
def report(run_dirs: tuple[Path, ...], out: Path | None) -> None:
    """Rebuild a run's report, or merge several runs into one.

    Reads run folders alone: nothing is trained or attacked. Runs with different protocols, data or
    recipes are not merged (exit code 3).
    """
    from robustbench_lm.errors import InputError
    from robustbench_lm.report import write_report
    from robustbench_lm.report.merging import merge
    from robustbench_lm.results.folder import check_destination, read_run, write_run
    from robustbench_lm.results.replacing import replacing

    sources = {folder.resolve(): folder for folder in run_dirs}
    runs = [read_run(folder) for folder in sources.values()]
    run = runs[0]
    out = out or (run_dirs[0] if len(runs) == 1 else _MERGED)
    if len(runs) > 1:
        if out.resolve() in sources:
            raise InputError(
                f"{out} is one of the runs to merge and would be overwritten; give another --out"
            )
        words = ["run-bench", "report", *map(str, sources.values()), "--out", str(out)]
        run = merge(runs, command=shlex.join(words))
    if out.resolve() in sources:
        write_report(run, out)
    else:
        check_destination(out)
        with replacing(out, "tables", "report") as new:
            write_run(run, new)
            write_report(run, new)
    click.echo(f"Report: {out / 'report.html'}")
