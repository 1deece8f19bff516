"""Where a run goes, and its progress on the way."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from robustbench_lm.errors import InputError
from robustbench_lm.report import write_report
from robustbench_lm.runfolder import Run, check_destination, write_run
from robustbench_lm.store import writing

REPORTS = Path("reports")
STORE = REPORTS / ".store"


def file_name(text: str) -> str:
    """`text` as one harmless part of a path."""
    return re.sub(r"[^\w.=+-]+", "-", text).strip(".-")[:80] or "run"


def destination(out: str | Path | None, name: str) -> Path:
    """The run folder, checked now so that a bad one does not surface after hours of work."""
    folder = Path(out).expanduser() if out else REPORTS / file_name(name)
    check_destination(folder)
    existing = next(parent for parent in (folder.resolve(), *folder.resolve().parents) if parent.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"cannot write {folder}: {existing} is not a writable folder")
    return folder


def publish(run: Run, folder: Path) -> Run:
    with writing(folder):
        write_run(run, folder)
        write_report(run, folder)
    return replace(run, folder=folder)


@contextmanager
def progress_bar(title: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. The bar goes to standard error."""
    columns = ("{task.description:<11}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left")
    console = Console(stderr=True)
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=console,
        disable=not (shown and total),
        refresh_per_second=2,
        speed_estimate_period=24 * 3600,
    ) as bar:
        task = bar.add_task(title, total=total)
        bar.advance(task, 0)  # the first sample, without which the time left stays unknown for two jobs
        yield lambda done: bar.advance(task, done)
