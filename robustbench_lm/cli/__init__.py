"""The `run-bench` command. Each command imports what it needs when it runs, so that help is instant."""

import signal
import tempfile
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from robustbench_lm import __version__
from robustbench_lm.cli.check import baseline, check
from robustbench_lm.cli.evaluate import eval_command
from robustbench_lm.cli.export import export
from robustbench_lm.cli.listing import list_command
from robustbench_lm.cli.report import report
from robustbench_lm.cli.run import run
from robustbench_lm.cli.store import store_command
from robustbench_lm.errors import BenchError, InputError, describe, foreign_traceback


class _Terminated(KeyboardInterrupt):
    """SIGTERM, which is how Slurm and container runtimes press Ctrl-C."""


def _terminate(*_: object) -> None:
    raise _Terminated


def _mark_failed(args: list[str], error: BaseException) -> Path | None:
    """Mark the run folder that a failed `run`, `eval` or merger was to write, and return the note's path.

    It reads the words itself, allowing for typing errors, since the command line may be what failed.
    """
    from robustbench_lm.results.destination import mark_failed, meant_folders
    from robustbench_lm.results.files import model_name

    name, *words = (word for arg in args for word in (arg.split("=", 1) if arg.startswith("-") else [arg]))
    if name not in ("run", "eval", "report") or get_close_matches("--dry-run", words, cutoff=0.8):
        return None
    valued = {flag for p in main.commands[name].params if not getattr(p, "is_flag", True) for flag in p.opts}
    sources = [
        word for before, word in pairwise(["", *words]) if before not in valued and not word.startswith("-")
    ]

    def after(option: str) -> list[str]:
        meant = {
            w for w in words if w not in valued and get_close_matches(w[: len(option)], [option], cutoff=0.79)
        }
        meant |= {option, option[1:3]}  # -o for --out
        return [word for before, word in pairwise(words) if before.startswith("-") and before in meant]

    out = next(reversed(after("--out")), None)
    if name == "report":
        return mark_failed(meant_folders("merged", out, ()) if out and len(sources) > 1 else [], error)
    if name == "run":
        return mark_failed(meant_folders("run", out, sources), error)
    names = [Path(file).stem for file in after("--weights")] or list(map(model_name, sources))
    return mark_failed(meant_folders("eval", out, names), error)


def _report(args: list[str], error: BaseException) -> None:
    """Print an error as one line, and mark the run folder that the command was to write."""
    if isinstance(error, click.ClickException):
        error.show()
        error = InputError(error.format_message())
    else:
        click.echo(f"Error: {describe(error)}", err=True)
    traceback, note = foreign_traceback(error), _mark_failed(args, error)
    if traceback and note:
        click.echo(f"The traceback is in {note}", err=True)
    elif traceback and not isinstance(error, BenchError | OSError):
        with tempfile.NamedTemporaryFile("w", prefix="run-bench-", suffix=".txt", delete=False) as file:
            file.write(traceback)
        click.echo(f"The traceback is in {file.name}", err=True)


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Insert the command `run` where none is named."""
        if args and args[0] not in (*self.commands, "--help", "-h", "--version"):
            meant = get_close_matches(args[0], self.commands, n=1, cutoff=0.66)
            if meant and not Path(args[0]).exists():
                error = click.UsageError(f"no command or preset {args[0]!r}. Did you mean {meant[0]!r}?", ctx)
                _report([*meant, *args[1:]], error)
                ctx.exit(InputError.exit_code)
            args = ["run", *args]
        ctx.meta["args"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        previous = signal.signal(signal.SIGTERM, _terminate)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as stop:
            _mark_failed(ctx.meta["args"], BenchError("it was stopped"))
            click.echo("Stopped. Finished work is in the store: run the same command to resume.", err=True)
            ctx.exit(128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT))
        except (click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (Exception, SystemExit) as error:
            # Python's own exit code for a crash is 1, a regression, and that of a model's `sys.exit()` is 0.
            _report(ctx.meta["args"], error)
            ctx.exit(getattr(error, "exit_code", BenchError.exit_code))
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group("run-bench", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Compare losses for robustness, evaluate a model, and fail CI when robustness regresses.

    Start with `run-bench quick`, which compares three losses on MNIST in a few minutes.

    Exit codes: 0 done or passed, 1 regression, 2 bad usage or input, 3 failed or not comparable,
    4 inconclusive.
    """


for command in (run, eval_command, report, check, baseline, export, list_command, store_command):
    main.add_command(command)
