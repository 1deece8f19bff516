"""Where a run goes, and its progress on the way."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from robustbench_lm.errors import InputError
from robustbench_lm.report import write_report
from robustbench_lm.runfolder import Run, check_destination, write_run
from robustbench_lm.store import PARTIAL, waiting_for, writing

REPORTS = Path("reports")
_LOG_SECONDS = 300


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


def publish(run: Run, folder: Path, *, then: Callable[[], None] | None = None) -> Run:
    """Write the tables, whatever `then` adds, and the report. Runs that share the folder take turns."""
    with writing(folder), waiting_for(folder / ".lock"):
        for leftover in (*folder.glob(PARTIAL), *folder.glob(f"*/{PARTIAL}")):
            if leftover.parent == folder or leftover.parent.name in ("checkpoints", "figures"):
                leftover.unlink(missing_ok=True)
        write_run(run, folder)
        if then:
            then()
        write_report(run, folder)
    return replace(run, folder=folder)


@contextmanager
def progress_bars(totals: Mapping[str, int], *, shown: bool) -> Iterator[Callable[[str, int], None]]:
    """Gives a function to call with a bar's title and each amount done. The bars go to standard error."""
    columns = ("{task.description:<11}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "left")
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not (shown and any(totals.values())),
        refresh_per_second=2,
        speed_estimate_period=24 * 3600,
    ) as bars:
        # A later bar's clock starts with its own first result, or its wait would count as slowness.
        tasks = {title: bars.add_task(title, total=total, start=False) for title, total in totals.items()}
        for task in list(tasks.values())[:1]:
            bars.start_task(task)
            bars.advance(task, 0)  # the first sample, without which the time left stays unknown for two jobs
        logged = time.monotonic()

        def advance(title: str, done: int) -> None:
            nonlocal logged
            bars.start_task(tasks[title])
            bars.advance(tasks[title], done)
            # A log would otherwise stay empty until the end, which on a cluster may be days away.
            if shown and not bars.console.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                bars.console.print(bars.get_renderable())

        yield advance


@contextmanager
def progress_bar(title: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    with progress_bars({title: total}, shown=shown) as advance:
        yield partial(advance, title)
