"""`run-bench report`."""

import shlex
from functools import partial
from pathlib import Path

import click

from robustbench_lm.errors import InputError

_MERGED = Path("reports/merged")


@click.command()
@click.argument("run_dirs", metavar="RUN_DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help=f"Where to write. [default: RUN_DIR itself, or {_MERGED.as_posix()} for several]",
)
@click.option(
    "--methods",
    multiple=True,
    metavar="LIST",
    help="Show only these methods, in this order. Separate them by commas, or repeat the option.",
)
@click.option("--rename", multiple=True, metavar="METHOD=NAME", help="A display name. Can be repeated.")
@click.option("--deviation", is_flag=True, help="Give tables the mean and standard deviation over seeds.")
@click.option("--no-examples", is_flag=True, help="Leave out the pictures, rows and names of examples.")
def report(
    run_dirs: tuple[Path, ...],
    out: Path | None,
    methods: tuple[str, ...],
    rename: tuple[str, ...],
    deviation: bool,
    no_examples: bool,
) -> None:
    """Rebuild a run's report, or merge several runs into one.

    Reads run folders alone: nothing is trained or attacked. Runs with different protocols, data or
    recipes are not merged (exit code 3).
    """
    from robustbench_lm.report import write_report
    from robustbench_lm.report.merging import merge
    from robustbench_lm.results.destination import make_room, subject_of
    from robustbench_lm.results.folder import read_run, write_run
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
    known = run.manifest.methods
    chosen = [
        name for text in methods for name in ([text] if text in known else map(str.strip, text.split(",")))
    ]
    names = dict(_renaming(text, known) for text in rename)
    write = partial(write_report, methods=chosen, names=names, deviation=deviation, examples=not no_examples)
    if out.resolve() in sources:
        write(run, out)
    else:
        make_room(out, subject_of(run.manifest))
        with replacing(out, "tables", "report") as new:
            write_run(run.without_examples() if no_examples else run, new)
            write(run, new)
    click.echo(f"Report: {out / 'report.html'}")


def _renaming(text: str, known: list[str]) -> tuple[str, str]:
    """Split METHOD=NAME, where both may hold an equals sign, as the methods of a sweep do."""
    if "=" not in text or text in known:
        raise InputError(f"--rename takes METHOD=NAME, not {text!r}")
    fitting = (method for method in known if text.startswith(f"{method}="))
    method = max(fitting, key=len, default=text.rpartition("=")[0])
    return method, text[len(method) + 1 :]
