"""Progress bars for a terminal, and a line now and then for a log."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, Progress, Task, TextColumn
from rich.text import Text

#: Seconds until a log's first line, and the most between two. A CI job that stays silent gets killed.
_FIRST_LINE, _LONGEST_SILENCE = 3, 30


@contextmanager
def progress_bars(totals: Mapping[str, int], *, shown: bool) -> Iterator[Callable[[str, float], None]]:
    """Show progress on standard error. Yields a function to call with a bar's title and an amount done.

    An amount of 0 says that the work is overdue, and no time left is shown until it advances again.
    """
    console, ended = Console(stderr=True, highlight=False), threading.Event()
    shown = shown and any(totals.values())
    columns = ("{task.description:<11}", BarColumn(), _Status(""))
    with Progress(
        *columns, console=console, disable=not (shown and console.is_terminal), refresh_per_second=2
    ) as bars:
        # A later bar's clock starts with its own first result, or its wait would count as slowness.
        tasks = {title: bars.add_task(title, total=total, start=False) for title, total in totals.items()}
        for task in [task for title, task in tasks.items() if totals[title]][:1]:
            bars.start_task(task)

        def advance(title: str, done: float) -> None:
            bars.start_task(tasks[title])
            bars.update(
                tasks[title], advance=done, advanced_at=bars.tasks[tasks[title]].elapsed, overdue=not done
            )

        def log() -> None:
            wait = _FIRST_LINE
            while not ended.wait(wait):
                console.out(
                    "; ".join(f"{task.description} {_status(task)}" for task in bars.tasks if task.total)
                )
                wait = min(2 * wait, _LONGEST_SILENCE)

        if shown and not console.is_terminal:
            threading.Thread(target=log, daemon=True).start()
        try:
            yield advance
        finally:
            ended.set()


@contextmanager
def progress_bar(title: str, total: int, *, shown: bool) -> Iterator[Callable[[float], None]]:
    with progress_bars({title: total}, shown=shown) as advance:
        yield partial(advance, title)


class _Status(TextColumn):
    def render(self, task: Task) -> Text:
        return Text(_status(task))


def _status(task: Task) -> str:
    """As in `3/6 (52%), 0:00:20 so far, 0:00:18 left`."""
    done, total, seconds = task.completed + 1e-6, task.total or 0, task.elapsed or 0
    parts = [f"{int(done):,}/{int(total):,} ({min(1, done / total) if total else 1:.0%})"]
    parts += [f"{clock(seconds)} so far"] * task.started
    if task.fields.get("overdue") and done < total:
        parts.append("longer than expected")
    elif 0.001 < done < total:
        left = seconds_left(done, total, seconds, task.fields.get("advanced_at", seconds))
        parts.append(f"{clock(left)} left")
    return ", ".join(parts)


def seconds_left(done: float, total: float, now: float, advanced_at: float) -> float:
    """The time to go, which counts down between two results until the next one is overdue."""
    each = max(advanced_at / done, now / min(done + 1, total))
    return max(0, each * total - now)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
