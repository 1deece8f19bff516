"""Progress bars, for a terminal and for a log."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

_LOG_SECONDS = 300


@contextmanager
def progress_bars(totals: Mapping[str, int], *, shown: bool) -> Iterator[Callable[[str, int], None]]:
    """Show progress bars on standard error. Yields a function to call with a bar's title and an amount done."""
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
